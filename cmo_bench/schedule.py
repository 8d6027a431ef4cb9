"""The learning rate as a function of progress: the step index divided by the total step count, from 0 to 1."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from cmo_bench.validation import BelowOne, Fraction, Positive, PositiveInt


@dataclass(frozen=True, kw_only=True)
class Schedule:
    kind: Literal["step", "cosine"]
    warmup: BelowOne
    warmup_stairs: PositiveInt
    milestones: list[Fraction]
    gamma: Positive
    # From `late_start` on, either kind is multiplied by `late_factor`. loss=ib uses this for its second phase.
    late_start: Fraction = 1.0
    late_factor: Positive = 1.0

    def compute_lr_factors(self, progress: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return the factor of `optimizer.lr` at each value of `progress`."""
        if self.kind == "cosine":
            decay_progress = np.maximum(progress - self.warmup, 0) / (1 - self.warmup)
            factors = (1 + np.cos(math.pi * decay_progress)) / 2
        else:
            factors = self.gamma ** np.searchsorted(sorted(self.milestones), progress, side="right")
        if self.warmup:
            # Add 1e-9 so that `floor` does not round an exact warm-up boundary down.
            stair_number = np.floor(progress / self.warmup * self.warmup_stairs + 1e-9) + 1
            factors = factors * np.minimum(stair_number / self.warmup_stairs, 1)
        return factors * np.where(progress >= self.late_start, self.late_factor, 1)
