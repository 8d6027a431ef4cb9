"""The base class of losses, which handles experts, mixed labels and re-weighting."""

import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn import functional as F

from cmo_bench.errors import UserError
from cmo_bench.losses.target import Target, build_target, check_labels, validate_class_counts
from cmo_bench.term_logging import TermLogger


class Loss(TermLogger):
    """A subclass implements `per_image`, and overrides `total` if it is more than a weighted sum of that.

    A subclass's constructor also receives `feature_count` and `model` if it declares them.

    Args:
        class_counts: [C], the number of training images of each class.
    """

    class_counts: Tensor

    def __init__(self, class_counts: ArrayLike | Tensor) -> None:
        super().__init__()
        self.register_buffer("class_counts", validate_class_counts(class_counts), persistent=False)

    def per_image(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Map logits [n, C] and labels [n] to losses [n]. Each expert and label has a row, so keep no state."""
        raise NotImplementedError

    def total(self, logits: Tensor, target: Target, features: Tensor | None) -> Tensor:
        """Return the batch's loss, from logits [experts, B, C] and features [experts, B, D]."""
        return (self.per_label(logits, target.labels) * target.weights).sum()

    def update_state(self, logits: Tensor, target: Target, features: Tensor | None) -> None:
        """Override to update buffers once per training step, from the global batch. Shapes are those of `total`."""

    @torch.no_grad()
    def finish_step(self, logits: Tensor, target: Target | Tensor, features: Tensor | None = None) -> None:
        """Run `update_state`. A training loop calls this after `backward`, with the arguments of `forward`."""
        if features is not None:
            features = features.detach() if features.ndim == 3 else features.detach()[None]
        self.update_state(*_normalize_arguments(logits.detach(), target), features)

    def per_label(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return `per_image` for every expert and label: [experts, K, B]."""
        shape = (len(logits), *labels.shape)
        repeated_logits = logits[:, None].expand(*shape, -1).flatten(0, 2)
        losses = self.per_image(repeated_logits, labels.expand(shape).flatten())
        if losses.shape != (len(repeated_logits),):
            raise UserError(f"{type(self).__name__}.per_image must return one loss for each image, not their mean.")
        return losses.view(shape)

    def forward(self, logits: Tensor, target: Target | Tensor, features: Tensor | None = None) -> Tensor:
        """Logits are [B, C] or [experts, B, C]. `target` can also be plain labels [B]."""
        return self.total(*_normalize_arguments(logits, target), features)


def _normalize_arguments(logits: Tensor, target: Target | Tensor) -> tuple[Tensor, Target]:
    logits = logits.float() if logits.ndim == 3 else logits.float()[None]
    if not isinstance(target, Target):
        check_labels(target, logits.shape[-2], logits.shape[-1])
        target = build_target(target.long()[None], logits.new_ones(1, len(target)))
    return logits, target


class CrossEntropy(Loss):
    def per_image(self, logits: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(logits, labels, reduction="none")
