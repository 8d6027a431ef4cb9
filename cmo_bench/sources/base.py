"""The interface of image sources."""

from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Indices = NDArray[np.int64]


class ImageSource(Protocol):
    """Yields uint8 images on the training device. An input is one augmented copy of a training image."""

    def iter_training_batches(
        self, image_indices: Indices, step_inputs: Sequence[Indices], rng: np.random.Generator
    ) -> Iterator[Tensor]:
        """Yield [K, B, 3, H, W] for each of `step_inputs` [K, B]. `image_indices` maps inputs to images."""

    def iter_evaluation_batches(self, split: str, batches: Sequence[Indices]) -> Iterator[Tensor]:
        """Yield batches [B, 3, H, W] of a split's images, unaugmented."""

    def close(self) -> None:
        """Stop any workers."""


def copy_indices_to_device(batches: Sequence[Indices], device: torch.device) -> Sequence[Tensor]:
    """Copy all batches' indices in one transfer, since each transfer makes the host wait for the GPU."""
    if not batches:
        return []
    joined = torch.from_numpy(np.concatenate(batches, axis=-1)).to(device)
    return joined.split([batch.shape[-1] for batch in batches], dim=-1)
