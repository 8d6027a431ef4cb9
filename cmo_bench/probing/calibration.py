"""Temperature scaling (Guo et al., ICML 2017)."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

LOG_TEMPERATURE_RANGE = 7.0  # on either side of the logits' own scale
LABEL_SMOOTHING_COUNT = 1  # a pseudo-count of errors


class Calibration(NamedTuple):
    temperature: float
    loss: float  # the class-balanced cross-entropy at that temperature


def fit_temperature(logits: Tensor, labels: Tensor) -> Calibration:
    """Minimize the cross-entropy of held-out `logits` [N, C] over their divisor, weighting classes about equally."""
    from scipy.optimize import minimize_scalar

    image_weights = 1 / (torch.bincount(labels)[labels] + 2.0)  # the 2 keeps a single image from dominating
    image_weights /= image_weights.sum()
    # As in Platt scaling, smoothed targets keep the temperature above 0 when every prediction is correct.
    smoothing = LABEL_SMOOTHING_COUNT / (len(labels) + 2)
    target_logits = torch.lerp(logits.gather(1, labels[:, None])[:, 0], logits.mean(1), smoothing)

    def compute_loss(log_temperature: float) -> float:
        factor = math.exp(-log_temperature)
        return float(((logits * factor).logsumexp(1) - target_logits * factor) @ image_weights)

    log_scale = math.log(float(logits.std(1).mean()) + 1e-12)
    bounds = (log_scale - LOG_TEMPERATURE_RANGE, log_scale + LOG_TEMPERATURE_RANGE)
    solution = minimize_scalar(compute_loss, bounds=bounds, method="bounded", options={"xatol": 0.01})
    return Calibration(math.exp(solution.x), float(solution.fun))
