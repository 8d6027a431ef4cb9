"""Describe a ResNet-32 as chains of convolution, BatchNorm and ReLU layers."""

from typing import NamedTuple

from torch import nn

from cmo_bench.models.resnet32 import ResNet32


class Layer(NamedTuple):
    conv: nn.Conv2d
    norm: nn.BatchNorm2d
    has_shortcut: bool  # whether the previous layer's input is added before the ReLU


def list_layers(module: nn.Module) -> list[Layer]:
    convs = [child for child in module.modules() if isinstance(child, nn.Conv2d)]
    norms = [child for child in module.modules() if isinstance(child, nn.BatchNorm2d)]
    # Blocks have two layers and only the stem precedes them, so every second layer from the end closes a block.
    return [
        Layer(conv, norm, has_shortcut=index > 0 and (len(convs) - index) % 2 == 1)
        for index, (conv, norm) in enumerate(zip(convs, norms, strict=True))
    ]


def split_into_chains(backbone: ResNet32) -> tuple[list[Layer], list[list[Layer]]]:
    """Return the trunk and the expert branches that consume its output. A single expert is part of the trunk."""
    if len(backbone.branches) == 1:
        return list_layers(backbone), []
    return list_layers(backbone.shared), [list_layers(branch) for branch in backbone.branches]
