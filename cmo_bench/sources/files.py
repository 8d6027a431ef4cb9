"""Images that are read from files at every step."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from cmo_bench.datasets.dataset import RESTORE_HINT, FileSplit
from cmo_bench.errors import UserError
from cmo_bench.sources.base import Indices, copy_indices_to_device
from cmo_bench.sources.decoding import DecodeRequest, DecodingPool
from cmo_bench.transforms.base import Transform, apply_transform
from cmo_bench.transforms.files import FileTransform


class FileImageSource:
    def __init__(
        self,
        splits: Mapping[str, FileSplit],
        transform: FileTransform,
        custom_transform: Transform | None,
        worker_count: int,
        device: torch.device,
    ) -> None:
        self.splits, self.transform, self.custom_transform, self.device = splits, transform, custom_transform, device
        self.pool = DecodingPool(transform, worker_count, device)

    def iter_training_batches(
        self, image_indices: Indices, step_inputs: Sequence[Indices], rng: np.random.Generator
    ) -> Iterator[Tensor]:
        seeds = rng.integers(2**62, size=len(image_indices))  # one per input, whichever worker or rank decodes it
        device_params = self.transform.sample_device_params(rng, len(image_indices))
        flips, jitter_factors = (torch.from_numpy(array).to(self.device) for array in device_params)
        # A step decodes each input once, however many of its images use it.
        unique_inputs, inverse_indices = zip(
            *(np.unique(inputs.ravel(), return_inverse=True) for inputs in step_inputs), strict=True
        )
        requests = (_build_request(self.splits["train"], image_indices[rows], seeds[rows]) for rows in unique_inputs)
        device_indices = (copy_indices_to_device(indices, self.device) for indices in (unique_inputs, inverse_indices))
        for images, rows, inverse in zip(self._decode_or_raise(requests), *device_indices, strict=True):
            images = self.transform.apply_device_transforms(images, flips[rows], jitter_factors[rows])
            images = apply_transform(self.custom_transform, images, rng)
            yield images.index_select(0, inverse).unflatten(0, (len(step_inputs[0]), -1))

    def iter_evaluation_batches(self, split: str, batches: Sequence[Indices]) -> Iterator[Tensor]:
        return self._decode_or_raise(_build_request(self.splits[split], batch) for batch in batches)

    def _decode_or_raise(self, requests: Iterable[DecodeRequest]) -> Iterator[Tensor]:
        for decoded in self.pool.decode_batches(requests):
            if error_message := next(iter(decoded.errors.values()), None):
                raise UserError(
                    f"Cannot read {error_message}.\n{RESTORE_HINT} The check command lists unreadable files."
                )
            yield decoded.images

    def close(self) -> None:
        self.pool.close()


def _build_request(split: FileSplit, indices: Indices, seeds: Indices | None = None) -> DecodeRequest:
    return DecodeRequest(split.root, split.paths[indices], seeds, split.scan.digests[indices] if split.scan else None)
