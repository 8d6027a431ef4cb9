import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn import functional as F

from cmo_bench.losses import Loss, Target


class SeenPriorLoss(Loss):
    """Balanced Softmax with the prior of the labels seen so far, which mixing changes."""

    def __init__(self, class_counts: ArrayLike) -> None:
        super().__init__(class_counts)
        self.register_buffer("seen_counts", torch.zeros_like(self.class_counts, dtype=torch.float64))

    def per_image(self, logits: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(logits + self.seen_counts.log1p().float(), labels, reduction="none")

    def update_state(self, logits: Tensor, target: Target, features: Tensor | None) -> None:
        self.seen_counts.index_add_(0, target.labels.flatten(), target.fractions.flatten().double())
