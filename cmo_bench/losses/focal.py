"""Focal loss (Lin et al., ICCV 2017)."""

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from cmo_bench.losses.base import CrossEntropy
from cmo_bench.validation import NonNegative, validate_value


class Focal(CrossEntropy):
    def __init__(self, class_counts: ArrayLike | Tensor, *, gamma: NonNegative = 2.0) -> None:
        super().__init__(class_counts)
        self.gamma = validate_value(float(gamma), NonNegative, "gamma")

    def per_image(self, logits: Tensor, labels: Tensor) -> Tensor:
        cross_entropy = super().per_image(logits, labels)
        # With gamma below 1, the power's slope at 0 is infinite.
        error_probability = (-torch.expm1(-cross_entropy)).clamp_min(1e-12)
        return error_probability**self.gamma * cross_entropy
