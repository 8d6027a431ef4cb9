"""Balanced Softmax (Ren et al., NeurIPS 2020)."""

from torch import Tensor

from cmo_bench.losses.base import CrossEntropy


class BalancedSoftmax(CrossEntropy):
    """Adds the log of the class prior in training, so that the raw logits are free of it."""

    def per_image(self, logits: Tensor, labels: Tensor) -> Tensor:
        prior = self.class_counts / self.class_counts.sum()
        return super().per_image(logits + prior.log(), labels)
