"""The label-aware smoothing of MiSLAS (Zhong et al., CVPR 2021)."""

import math

from numpy.typing import ArrayLike
from torch import Tensor

from cmo_bench.losses.base import CrossEntropy
from cmo_bench.validation import Fraction


class LabelAwareSmoothing(CrossEntropy):
    """Cross-entropy with label smoothing, spread over all classes, whose strength follows the label's class size.

    Args:
        class_counts: [C], the number of training images of each class.
        head_smoothing: The smoothing of the largest class.
        tail_smoothing: That of the smallest class, and of every class if all have the same size.
    """

    class_smoothing: Tensor

    def __init__(self, class_counts: ArrayLike | Tensor, *, head_smoothing: Fraction, tail_smoothing: Fraction) -> None:
        super().__init__(class_counts)
        excess_counts = self.class_counts - self.class_counts.min()
        head_fractions = (math.pi / 2 * excess_counts / excess_counts.max().clamp_min(1)).sin()
        class_smoothing = tail_smoothing + (head_smoothing - tail_smoothing) * head_fractions
        self.register_buffer("class_smoothing", class_smoothing, persistent=False)

    def per_image(self, logits: Tensor, labels: Tensor) -> Tensor:
        return super().per_image(logits, labels).lerp(-logits.log_softmax(1).mean(1), self.class_smoothing[labels])
