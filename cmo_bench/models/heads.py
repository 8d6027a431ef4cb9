"""Heads map features [experts, B, D] to logits [experts, B, C], with one weight matrix per expert."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class LinearHead(nn.Module):
    """An affine map, initialized as `nn.Linear` is or, with `kaiming`, with Kaiming-normal weights."""

    def __init__(self, expert_count: int, feature_count: int, class_count: int, *, kaiming: bool = False) -> None:
        super().__init__()
        bound = 1 / math.sqrt(feature_count)
        weight = torch.empty(expert_count, class_count, feature_count)
        self.weight = nn.Parameter(
            weight.normal_(0, math.sqrt(2) * bound) if kaiming else weight.uniform_(-bound, bound)
        )
        self.bias = nn.Parameter(torch.empty(expert_count, 1, class_count).uniform_(-bound, bound))

    def forward(self, features: Tensor) -> Tensor:
        return features @ self.weight.mT + self.bias


class NormalizedHead(LinearHead):
    """An affine map of the features, after scaling them to length `scale`."""

    def __init__(self, expert_count: int, feature_count: int, class_count: int, *, scale: float = 30.0) -> None:
        super().__init__(expert_count, feature_count, class_count)
        self.scale = scale

    def forward(self, features: Tensor) -> Tensor:
        return super().forward(self.scale * F.normalize(features, dim=-1))


class CosineHead(nn.Module):
    """`scale` times the cosine similarity between the features and each class vector."""

    def __init__(self, expert_count: int, feature_count: int, class_count: int, *, scale: float = 30.0) -> None:
        super().__init__()
        self.scale = scale
        self.weight = nn.Parameter(
            F.normalize(torch.empty(expert_count, class_count, feature_count).uniform_(-1, 1), dim=-1)
        )

    def forward(self, features: Tensor) -> Tensor:
        return self.scale * F.normalize(features, dim=-1) @ F.normalize(self.weight, dim=-1).mT
