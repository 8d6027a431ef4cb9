"""CMO for a custom training loop, without Hydra. It uses the trainer's sampler, mixer and losses."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.utils.data import Sampler

from cmo_bench.errors import UserError, format_truncated_list
from cmo_bench.losses import (
    LDAM,
    RIDE,
    BalancedSoftmax,
    CrossEntropy,
    Focal,
    InfluenceBalanced,
    Loss,
    Target,
    build_target,
    class_balanced_weights,
)
from cmo_bench.losses.target import check_labels
from cmo_bench.mixing.base import MixContext
from cmo_bench.mixing.paste import Paste
from cmo_bench.sampling import ClassWeightedSampler, Level
from cmo_bench.validation import Fraction, NonNegative, Positive, validate_value

__all__ = [
    "CMO",
    "LDAM",
    "RIDE",
    "BalancedSoftmax",
    "CrossEntropy",
    "Focal",
    "InfluenceBalanced",
    "Loss",
    "Target",
    "class_balanced_weights",
]


class CMO:
    """Context-rich minority oversampling.

    Args:
        labels: [N], the class index of each training image.
        r: The sampler weights a class of n images by n^−r. None uses the inverse of its effective number.
        level: Whether that weight applies to each image or to the class as a whole.
        prob: The probability that a step is mixed.
        alpha: The parameter of the Beta distribution of box sizes.
        seed: By default, one is taken from torch's generator.

    Attributes:
        sampler: For the foregrounds' `DataLoader`.
        class_counts: [C], for the losses.
    """

    def __init__(
        self,
        labels: ArrayLike | Tensor,
        *,
        r: float | None = 1.0,
        level: Level = "image",
        prob: float = 0.5,
        alpha: float = 1.0,
        seed: int | None = None,
    ) -> None:
        labels = np.asarray(labels.cpu() if isinstance(labels, Tensor) else labels)
        if labels.ndim != 1 or labels.dtype.kind not in "iu" or not len(labels) or labels.min() < 0:
            raise UserError("labels must hold one class number, counted from 0, for each training image.")
        self.class_counts = np.bincount(labels)
        if empty_classes := np.flatnonzero(self.class_counts == 0).tolist():
            raise UserError(f"These classes have no training image: {format_truncated_list(empty_classes)}.")
        r, level = validate_value(r, NonNegative | None, "r"), validate_value(level, Level, "level")
        self.prob = validate_value(prob, Fraction, "prob")
        self.paste = Paste(alpha=validate_value(alpha, Positive, "alpha"))
        root_rng = np.random.default_rng(int(torch.randint(2**62, ())) if seed is None else seed)
        sampler_rng, self.rng = root_rng.spawn(2)
        self.sampler = _ForegroundSampler(ClassWeightedSampler(labels, r=r, level=level), sampler_rng)

    def __call__(
        self,
        background: Sequence[Tensor],
        foreground: Sequence[Tensor],
        *,
        mix: bool = True,
        class_weights: ArrayLike | Tensor | None = None,
        position: float | None = None,
    ) -> tuple[Tensor, Target]:
        """Return the images to train on and their target, without modifying the inputs.

        Args:
            background: Images [B, C, H, W] and integer labels [B].
            foreground: The same, from `sampler`, with at least B images.
            mix: False leaves the step unmixed.
            class_weights: [classes], to re-weight the loss.
            position: The fraction of the run that is done, which IB needs.
        """
        (images, labels), (patches, patch_labels) = background, foreground
        self._validate_batch(images, labels, "background")
        self._validate_batch(patches, patch_labels, "foreground")
        if patches.is_floating_point() != images.is_floating_point():
            raise UserError(f"Foregrounds are {patches.dtype} and backgrounds {images.dtype}. Use one transform.")
        (batch_size, _, height, width), device = images.shape, images.device
        if patches.shape[1:] != images.shape[1:] or len(patches) < batch_size:
            raise UserError(f"Foregrounds of shape {list(patches.shape)} do not cover {list(images.shape)}.")
        is_mixed = np.array([mix and self.rng.random() < self.prob])
        context = MixContext(step_indices=np.zeros(batch_size, np.int64), is_mixed=is_mixed, height=height, width=width)
        mix_params = self.paste.sample_params(self.rng, context)
        boxes, label_fractions = (torch.from_numpy(array).float().to(device) for array in mix_params)
        progress = None if position is None else validate_value(float(position), Fraction, "position")
        target = build_target(
            torch.stack([labels.to(device).long(), patch_labels[:batch_size].to(device).long()]),
            label_fractions,
            None if progress is None else torch.tensor(progress, device=device),
            None if class_weights is None else torch.as_tensor(class_weights).to(label_fractions),
        )
        return self.paste(torch.stack([images, patches[:batch_size].to(device)]), boxes), target

    def _validate_batch(self, images: Tensor, labels: Tensor, name: str) -> None:
        if not isinstance(images, Tensor):
            raise UserError(f"The {name} images must be a tensor [B, C, H, W], not a {type(images).__name__}.")
        shape = list(images.shape)
        if len(shape) != 4:
            raise UserError(f"The {name} images must have shape [B, C, H, W], not {shape}.")
        if shape[3] <= 4 < min(shape[1:3]) or shape[1] == shape[2] > shape[3]:
            raise UserError(f"The {name} images of shape {shape} are [B, H, W, C]. Pass images.permute(0, 3, 1, 2).")
        check_labels(labels, len(images), len(self.class_counts), f"The {name} labels")


class _ForegroundSampler(Sampler[int]):
    """Yields as many indices as the training set has, sampled again at each pass."""

    def __init__(self, sampler: ClassWeightedSampler, rng: np.random.Generator) -> None:
        self.sampler, self.rng = sampler, rng

    def __iter__(self) -> Iterator[int]:
        yield from self.sampler.sample_indices(self.rng, len(self)).tolist()

    def __len__(self) -> int:
        return len(self.sampler.labels)
