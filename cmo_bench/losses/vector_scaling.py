"""The vector-scaling (VS) loss (Kini et al., NeurIPS 2021)."""

from numpy.typing import ArrayLike
from torch import Tensor

from cmo_bench.losses.base import CrossEntropy
from cmo_bench.validation import NonNegative


class VectorScaling(CrossEntropy):
    """Cross-entropy of logits that are scaled and shifted by class. `gamma=0` and `tau=1` give Balanced Softmax.

    Args:
        class_counts: [C], the number of training images of each class.
        gamma: The logit of a class of n images is multiplied by (n / n_max)^`gamma`.
        tau: The factor of the log prior that is then added.
    """

    logit_scales: Tensor
    logit_offsets: Tensor

    def __init__(self, class_counts: ArrayLike | Tensor, *, gamma: NonNegative = 0.3, tau: NonNegative = 1.0) -> None:
        super().__init__(class_counts)
        counts = self.class_counts
        self.register_buffer("logit_scales", (counts / counts.max()) ** gamma, persistent=False)
        self.register_buffer("logit_offsets", tau * (counts / counts.sum()).log(), persistent=False)

    def per_image(self, logits: Tensor, labels: Tensor) -> Tensor:
        return super().per_image(logits * self.logit_scales + self.logit_offsets, labels)
