"""The input of a training step. This rank holds b of the global batch's B images, and knows the labels of all."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed


def _sum_over_ranks(values: Tensor) -> Tensor:
    total = values.clone(memory_format=torch.contiguous_format)
    distributed.all_reduce(total)
    return total


class _AllReduceSum(torch.autograd.Function):
    """A differentiable sum over ranks. torch's public one is deprecated, and its replacement is private."""

    @staticmethod
    def forward(context: Any, values: Tensor) -> Tensor:
        return _sum_over_ranks(values)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return _sum_over_ranks(gradient)


class View(NamedTuple):
    """One independently augmented copy of the batch. Its mixer combines K inputs into each image."""

    images: Tensor  # uint8 [K, b, 3, H, W], the backgrounds first
    mix_params: Tensor  # [B, ...]
    labels: Tensor  # [K, B]
    label_fractions: Tensor  # [K, B]


class Batch(NamedTuple):
    views: tuple[View, ...]  # one for each of the method's view_specs
    progress: Tensor  # [], the fraction of the run that is done
    shard_indices: Tensor  # [b], this rank's rows of the global batch
    shard_weights: Tensor  # [b], how much each row counts on this rank; a padding row has 0

    @property
    def size(self) -> int:
        """B, the size of the global batch."""
        return self.views[0].labels.shape[1]

    def compute_mean(self, values: Tensor) -> Tensor:
        """Reduce per-image `values` [b] to a term whose gradient is that of the global batch's mean."""
        return (values * self.shard_weights).sum() / self.size

    def gather_rows(self, values: Tensor) -> Tensor:
        """Collect float `values` [b, ...] from all ranks into [B, ...], with gradients and with each image once."""
        world_size = distributed.get_world_size() if distributed.is_initialized() else 1
        weights = (self.shard_weights / world_size).view(-1, *[1] * (values.ndim - 1))
        weighted = values * weights
        gathered = weighted.new_zeros(self.size, *values.shape[1:]).index_add(0, self.shard_indices, weighted)
        return gathered if world_size == 1 else _AllReduceSum.apply(gathered)

    def list_tensors(self) -> list[Tensor]:
        return [*(tensor for view in self.views for tensor in view), *self[1:]]
