"""The CIFAR ResNet-32 of He et al. (2016), with parameter-free (option A) shortcuts."""

from typing import Annotated

from torch import Tensor, nn
from torch.nn import functional as F

from cmo_bench.models.staged_resnet import EXPERT_WIDTH, Layers, StagedResNet
from cmo_bench.validation import RangeConstraint

BLOCKS_PER_STAGE = 5
STANDARD_WIDTH = 16

# A shortcut pads both ends of the channels equally, also for the narrower experts.
Width = Annotated[int, RangeConstraint("a multiple of 4 from 4 to 256", lambda value: value in range(4, 257, 4))]


def _build_conv3x3(in_channels: int, out_channels: int, stride: int = 1) -> nn.Conv2d:
    conv = nn.Conv2d(in_channels, out_channels, 3, stride, padding=1, bias=False)
    nn.init.kaiming_normal_(conv.weight)
    return conv


class BasicBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.channel_padding = (out_channels - in_channels) // 2
        self.conv1 = _build_conv3x3(in_channels, out_channels, stride=2 if self.channel_padding else 1)
        self.bn1 = nn.BatchNorm2d(out_channels)
        self.conv2 = _build_conv3x3(out_channels, out_channels)
        self.bn2 = nn.BatchNorm2d(out_channels)

    def forward(self, feature_maps: Tensor) -> Tensor:
        residual = self.bn2(self.conv2(self.bn1(self.conv1(feature_maps)).relu_()))
        if self.channel_padding:
            feature_maps = F.pad(feature_maps[:, :, ::2, ::2], (0, 0, 0, 0, self.channel_padding, self.channel_padding))
        return residual.add_(feature_maps).relu_()


def _build_stage(in_channels: int, width: int) -> nn.Sequential:
    return nn.Sequential(
        BasicBlock(in_channels, width), *(BasicBlock(width, width) for _ in range(BLOCKS_PER_STAGE - 1))
    )


class ResNet32(StagedResNet):
    """Outputs feature maps [B, experts·D, H/4, W/4]. With `experts` > 1, each has its own last two stages.

    The stages have 1, 2 and 4 times `width` channels.
    """

    use_kaiming_head_init = True

    def __init__(self, *, experts: int = 1, width: Width = STANDARD_WIDTH) -> None:
        branch_width = 2 * width if experts == 1 else int(2 * width * EXPERT_WIDTH)
        shared_layers: Layers = {
            "conv1": _build_conv3x3(3, width),
            "bn1": nn.BatchNorm2d(width),
            "relu": nn.ReLU(inplace=True),
            "layer1": _build_stage(width, width),
        }
        super().__init__(
            shared_layers,
            [
                {"layer2": _build_stage(width, branch_width), "layer3": _build_stage(branch_width, 2 * branch_width)}
                for _ in range(experts)
            ],
        )
