"""The target of a loss: K hard labels for each of B images, with their weights.

A soft label matrix is not enough: each of the K terms is divided by the weights of its own labels, and
LDAM and IB need the label itself.
"""

from typing import NamedTuple

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from cmo_bench.errors import UserError
from cmo_bench.validation import BelowOne, validate_value


class Target(NamedTuple):
    labels: Tensor  # [K, B]
    weights: Tensor  # [K, B], summing over these gives the re-weighted mean
    shares: Tensor  # [K, B], summing over these gives the plain batch mean
    class_weights: Tensor  # [K, B], the weight of each label's class
    reweighted: Tensor  # [], whether re-weighting is on
    position: Tensor | None  # [], the fraction of the run that is done, if known

    @property
    def fractions(self) -> Tensor:
        """[K, B], each label's fraction of its image. They sum to 1 over K, or to 0 for a rank's padding row."""
        return self.shares / self.shares.sum(0).clamp_min(1e-30)

    def select_shard(self, shard_indices: Tensor, shard_weights: Tensor) -> "Target":
        """Select a rank's images, weighted by `shard_weights`. The divisors stay those of the global batch."""
        return self._replace(
            labels=self.labels[:, shard_indices],
            weights=self.weights[:, shard_indices] * shard_weights,
            shares=self.shares[:, shard_indices] * shard_weights,
            class_weights=self.class_weights[:, shard_indices],
        )


def build_target(
    labels: Tensor,
    label_fractions: Tensor,
    position: Tensor | None = None,
    class_weights: Tensor | None = None,
    reweight_start: float = 0.0,
) -> Target:
    """Build the target for `labels` [K, B] with `label_fractions` [K, B] that sum to 1 over K."""
    reweighted = label_fractions.new_full((), class_weights is not None, dtype=torch.bool)
    if position is not None:
        reweighted &= position >= reweight_start
    label_weights = torch.ones_like(label_fractions)
    if class_weights is not None:
        label_weights = torch.where(reweighted, class_weights[labels], label_weights)
    weights = label_fractions * label_weights / label_weights.sum(1, keepdim=True)
    return Target(labels, weights, label_fractions / labels.shape[1], label_weights, reweighted, position)


def class_balanced_weights(class_counts: ArrayLike | Tensor, beta: float = 0.9999) -> Tensor:
    """Return inverse effective numbers of images, scaled to mean 1 (Cui et al., CVPR 2019)."""
    beta = validate_value(float(beta), BelowOne, "beta")
    weights = (1 - beta) / (1 - beta ** validate_class_counts(class_counts).double())
    return (weights / weights.mean()).float()


def check_labels(labels: Tensor, image_count: int, class_count: int, name: str = "labels") -> None:
    """Require one class index per image. The range check reads from the device, so the trainer does not use it."""
    if not isinstance(labels, Tensor):
        raise UserError(f"{name} must be a tensor of class indices, not a {type(labels).__name__}.")
    if labels.shape != (image_count,):
        raise UserError(
            f"{name} must have shape [{image_count}], one class index per image, not {list(labels.shape)}. "
            "Convert one-hot labels with argmax(1)."
        )
    if labels.is_floating_point() or labels.is_complex() or labels.dtype == torch.bool:
        raise UserError(f"{name} must be integer class indices, not {labels.dtype}. Soft labels are not supported.")
    if not torch.compiler.is_compiling():
        indices = labels.long()
        if invalid := indices[(indices < 0) | (indices >= class_count)].tolist():
            raise UserError(f"{name} must be class indices from 0 to {class_count - 1}, but include {invalid[0]}.")


def validate_class_counts(class_counts: ArrayLike | Tensor) -> Tensor:
    counts = torch.as_tensor(class_counts, dtype=torch.float32)
    if counts.ndim != 1 or not (counts > 0).all():
        raise UserError("class_counts must list at least one training image for each class.")
    return counts
