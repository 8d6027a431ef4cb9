from torch import nn


class SmallNet(nn.Sequential):
    """From normalised images to feature maps. The trainer adds the pooling and the head."""

    def __init__(self, *, width: int) -> None:
        super().__init__(
            nn.Conv2d(3, width, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(width, 2 * width, 5, stride=2),
            nn.ReLU(),
        )
