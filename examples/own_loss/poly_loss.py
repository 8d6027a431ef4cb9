from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn import functional as F

from cmo_bench.losses import Loss


class PolyLoss(Loss):
    """Poly-1 (Leng et al. 2022): cross-entropy plus epsilon·(1 − p)."""

    def __init__(self, class_counts: ArrayLike, *, epsilon: float) -> None:
        super().__init__(class_counts)
        self.epsilon = epsilon

    def per_image(self, logits: Tensor, labels: Tensor) -> Tensor:
        cross_entropy = F.cross_entropy(logits, labels, reduction="none")
        return cross_entropy + self.epsilon * (1 - (-cross_entropy).exp())
