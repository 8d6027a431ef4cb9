from torch import nn


class TinyNet(nn.Sequential):
    """Quick to train and to compile. Without BatchNorm, its gradients do not depend on the number of ranks."""

    def __init__(self, *, experts: int = 1, norm: bool = False, dropout: float = 0.0):
        super().__init__(
            nn.Conv2d(3, 8, 3, stride=2),
            nn.BatchNorm2d(8) if norm else nn.Identity(),
            nn.ReLU(),
            nn.Dropout(dropout),
            nn.Conv2d(8, 16 * experts, 3),
            nn.ReLU(),
        )
