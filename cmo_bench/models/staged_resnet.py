"""The base class of the ResNets: shared early stages, then one branch of late stages per expert."""

from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch import Tensor, nn

Layers = dict[str, nn.Module]

# RIDE narrows its experts to keep their cost near that of one full network.
EXPERT_WIDTH = 0.75


class StagedResNet(nn.Module):
    """Layers keep the names that torchvision and the official CMO code give them."""

    supports_batch_norm_fusion = True

    def __init__(self, shared_layers: Layers, branches: Sequence[Layers]) -> None:
        super().__init__()
        self.shared = nn.Sequential(OrderedDict(shared_layers))
        self.branches = nn.ModuleList(nn.Sequential(OrderedDict(branch)) for branch in branches)

    def forward(self, images: Tensor) -> Tensor:
        """Return feature maps [B, experts·D, h, w]."""
        shared_feature_maps = self.shared(images)
        return torch.cat([branch(shared_feature_maps) for branch in self.branches], dim=1)
