"""Small images that stay on the device, where a whole epoch is augmented at once."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from cmo_bench.datasets.dataset import InMemorySplit
from cmo_bench.sources.base import Indices, copy_indices_to_device
from cmo_bench.transforms.base import Transform, apply_transform
from cmo_bench.transforms.geometry import resize_images

Augment = Callable[[Tensor, np.random.Generator], Tensor]

# Enough images for each AutoAugment operation to get a large batch, and few enough for float copies to be small.
CHUNK_SIZE = 4096
# The crop and flip make no float copies, so they can take most epochs in one chunk.
CROP_CHUNK_BYTES = 2**26


class InMemoryImageSource:
    def __init__(
        self,
        splits: Mapping[str, InMemorySplit],
        augment: Augment,
        custom_transform: Transform | None,
        image_size: int,
        device: torch.device,
        chunk_size: int = CHUNK_SIZE,
    ) -> None:
        self.chunk_size = chunk_size
        self.pixels = {name: torch.from_numpy(split.pixels).to(device) for name, split in splits.items()}
        self.augment, self.custom_transform, self.image_size, self.device = (
            augment,
            custom_transform,
            image_size,
            device,
        )

    def iter_training_batches(
        self, image_indices: Indices, step_inputs: Sequence[Indices], rng: np.random.Generator
    ) -> Iterator[Tensor]:
        pixels = self.pixels["train"]
        inputs = self._augment_images(torch.from_numpy(image_indices).to(self.device), rng)
        # Consecutive steps of one shape share a gather. Resized images can be large, so those are gathered per step.
        is_resized = pixels.shape[2:] != (self.image_size, self.image_size)
        index_groups = list(_stack_step_inputs(step_inputs, max_input_count=1 if is_resized else self.chunk_size))
        group_rows = copy_indices_to_device([indices.ravel() for indices in index_groups], self.device)
        for input_indices, rows in zip(index_groups, group_rows, strict=True):
            yield from self._select_and_resize_images(inputs, rows).unflatten(0, input_indices.shape).unbind()

    def iter_evaluation_batches(self, split: str, batches: Sequence[Indices]) -> Iterator[Tensor]:
        for batch in copy_indices_to_device(batches, self.device):
            yield self._select_and_resize_images(self.pixels[split], batch)

    def _augment_images(self, image_indices: Tensor, rng: np.random.Generator) -> Tensor:
        pixels = self.pixels["train"]

        def augment_chunk(indices: Tensor) -> Tensor:
            return apply_transform(self.custom_transform, self.augment(pixels.index_select(0, indices), rng), rng)

        if len(image_indices) <= self.chunk_size:
            return augment_chunk(image_indices).contiguous()
        inputs = pixels.new_empty(len(image_indices), *pixels.shape[1:])
        for chunk, indices in zip(inputs.split(self.chunk_size), image_indices.split(self.chunk_size), strict=True):
            chunk.copy_(augment_chunk(indices))
        return inputs

    def _select_and_resize_images(self, images: Tensor, rows: Tensor) -> Tensor:
        return resize_images(images.index_select(0, rows), self.image_size, self.image_size)

    def close(self) -> None:
        self.pixels.clear()


def _stack_step_inputs(step_inputs: Sequence[Indices], max_input_count: int) -> Iterator[Indices]:
    """Yield consecutive `step_inputs` as [steps, K, B], with one step or at most `max_input_count` inputs."""
    for _, group in itertools.groupby(step_inputs, key=lambda indices: indices.shape):
        stacked_inputs = np.array(list(group))
        step_count = max(max_input_count // stacked_inputs[0].size, 1)
        for start in range(0, len(stacked_inputs), step_count):
            yield stacked_inputs[start : start + step_count]
