"""AdaptFormer adapters (Chen et al., NeurIPS 2022), as LIFT (Shi et al., ICML 2024) adds them to a frozen ViT."""

import math
from typing import Any

import torch
from torch import Tensor, nn

# LayerScale keeps tokens small (about 0.04 in DINOv2's first blocks), so LIFT's initial scale of 1 destabilizes SGD.
LAYER_SCALE_INITIAL_SCALE = 0.1


def compute_adapter_width(class_count: int, block_count: int) -> int:
    """LIFT's rule, which gives the adapters fewer parameters than the head."""
    return 2 ** max(0, math.floor(math.log2(class_count / (2 * block_count))))


class Adapter(nn.Module):
    """A bottleneck on tokens [B, T, `feature_count`], whose output starts at zero."""

    def __init__(self, feature_count: int, width: int, initial_scale: float) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(feature_count)
        self.down, self.up = nn.Linear(feature_count, width), nn.Linear(width, feature_count)
        self.scale = nn.Parameter(torch.tensor(initial_scale))
        nn.init.normal_(self.down.weight, std=1 / math.sqrt(3 * feature_count))
        for parameter in (self.down.bias, self.up.weight, self.up.bias):
            nn.init.zeros_(parameter)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.scale * self.up(self.down(self.norm(tokens)).relu())


class AdaptedBlock(nn.Module):
    """A timm `Block` with an adapter in parallel with its MLP. The block's LayerScale and drop path still apply."""

    def __init__(self, block: Any, feature_count: int, width: int) -> None:
        super().__init__()
        initial_scale = 1.0 if isinstance(block.ls2, nn.Identity) else LAYER_SCALE_INITIAL_SCALE
        self.block, self.adapter = block, Adapter(feature_count, width, initial_scale)

    @property
    def norm1(self) -> nn.Module:
        return self.block.norm1

    def forward(self, tokens: Tensor) -> Tensor:
        block = self.block
        tokens = tokens + block.drop_path1(block.ls1(block.attn(block.norm1(tokens))))
        return tokens + block.drop_path2(block.ls2(block.mlp(block.norm2(tokens)))) + self.adapter(tokens)
