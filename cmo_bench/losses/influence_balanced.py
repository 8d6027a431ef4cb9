"""Influence-balanced loss (Park et al., ICCV 2021)."""

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from cmo_bench.errors import UserError
from cmo_bench.losses.base import CrossEntropy
from cmo_bench.losses.target import Target
from cmo_bench.validation import Fraction, Positive, validate_value


class InfluenceBalanced(CrossEntropy):
    """Plain cross-entropy until `start`. Then each image is weighted by the inverse of its influence on the head."""

    def __init__(
        self,
        class_counts: ArrayLike | Tensor,
        *,
        start: Fraction = 0.5,
        alpha: Positive = 1000.0,
        epsilon: Positive = 0.001,
    ) -> None:
        super().__init__(class_counts)
        self.start = validate_value(float(start), Fraction, "start")
        self.alpha = validate_value(float(alpha), Positive, "alpha")
        self.epsilon = validate_value(float(epsilon), Positive, "epsilon")

    def total(self, logits: Tensor, target: Target, features: Tensor | None) -> Tensor:
        if features is None or target.position is None:
            raise UserError("IB needs loss(logits, target, features), with a target from cmo(..., position=...).")
        cross_entropy = self.per_label(logits, target.labels)
        # ‖softmax − onehot‖₁ is 2·(1 − p). As in the authors' code, the gradient flows through it.
        influence = -2 * torch.expm1(-cross_entropy) * features.float().abs().sum(-1).unsqueeze(-2)
        inverse_counts = 1 / self.class_counts
        inverse_frequency_weights = (inverse_counts / inverse_counts.mean())[target.labels]
        class_weights = torch.where(target.reweighted, target.class_weights, inverse_frequency_weights)
        influence_weights = class_weights * self.alpha / (influence + self.epsilon)
        return (
            torch.where(target.position >= self.start, influence_weights, 1.0) * cross_entropy * target.shares
        ).sum()
