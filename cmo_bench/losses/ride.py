"""The loss of RIDE (Wang et al., ICLR 2021): LDAM for each expert, and a diversity term."""

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from cmo_bench.errors import UserError
from cmo_bench.losses.ldam import LDAM
from cmo_bench.losses.target import Target
from cmo_bench.validation import BelowOne, NonNegative, Positive, validate_value


class RIDE(LDAM):
    """`diversity` weights the diversity term. `temperature_spread` lowers rare classes' temperature under DRW."""

    temperatures: Tensor

    def __init__(
        self,
        class_counts: ArrayLike | Tensor,
        *,
        max_margin: NonNegative = 0.5,
        scale: Positive = 30.0,
        diversity: NonNegative = 0.45,
        temperature_spread: BelowOne = 0.05,
    ) -> None:
        super().__init__(class_counts, max_margin=max_margin, scale=scale)
        self.diversity = validate_value(float(diversity), NonNegative, "diversity")
        spread = validate_value(float(temperature_spread), BelowOne, "temperature_spread")
        relative_counts = self.class_counts / self.class_counts.mean()
        temperatures = spread * relative_counts + 1 - spread
        self.register_buffer("temperatures", temperatures / temperatures.max(), persistent=False)

    def total(self, logits: Tensor, target: Target, features: Tensor | None) -> Tensor:
        if len(logits) < 2:
            raise UserError("RIDE needs at least two experts: model.experts, or logits [experts, B, C].")
        temperatures = torch.where(target.reweighted, self.temperatures, 1.0)
        expert_log_probabilities = (logits / temperatures).log_softmax(-1)
        mean_log_probabilities = (logits.detach().mean(0) / temperatures).log_softmax(-1)
        divergence = (mean_log_probabilities.exp() * (mean_log_probabilities - expert_log_probabilities)).sum(
            -1
        )  # [experts, B]
        diversity_term = self.diversity * temperatures.mean() ** 2 * (divergence * target.shares.sum(0)).sum()
        return super().total(logits, target, features) - diversity_term
