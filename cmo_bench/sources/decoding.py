"""A pool of workers that decode batches of image files, in order."""

import os
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import DataLoader, Dataset, default_collate

from cmo_bench.image_files import UnreadableImageError
from cmo_bench.transforms.files import FileTransform


class DecodeRequest(NamedTuple):
    """A batch names its own files, so a worker holds no list of them."""

    root: str
    paths: NDArray[np.bytes_]
    seeds: NDArray[np.int64] | None = None  # of training crops; without them, the evaluation crop
    digests: NDArray[np.bytes_] | None = None  # to verify the files against


class DecodedBatch(NamedTuple):
    images: torch.Tensor  # uint8; black where there is an error
    paths: list[str]
    errors: dict[int, str]  # by row


class _Decoder(Dataset[DecodedBatch]):
    def __init__(self, transform: FileTransform) -> None:
        self.transform = transform

    def __getitem__(self, request: Any) -> DecodedBatch:
        paths = [os.path.join(request.root, os.fsdecode(path)) for path in request.paths]  # noqa: PTH118
        images, errors = [], {}
        for row, path in enumerate(paths):
            digest = None if request.digests is None else request.digests[row]
            try:
                if request.seeds is None:
                    images.append(self.transform.load_evaluation_image(path, digest))
                else:
                    rng = np.random.default_rng(request.seeds[row])
                    images.append(self.transform.load_training_image(path, rng, digest))
            except UnreadableImageError as error:
                errors[row] = str(error)
                images.append(torch.zeros(self.transform.size, self.transform.size, 3, dtype=torch.uint8))
        return DecodedBatch(default_collate(images), paths, errors)  # straight into shared memory


class _RequestSampler:
    """The loader's sampler. Its content changes between passes while the workers persist."""

    pending: Iterable[DecodeRequest] = ()

    def __iter__(self) -> Iterator[DecodeRequest]:
        return iter(self.pending)


def _collate_identity(decoded: Any) -> Any:
    return decoded


class DecodingPool:
    """Serves one pass at a time, so training and evaluation share its workers."""

    def __init__(self, transform: FileTransform, worker_count: int, device: torch.device) -> None:
        self.device, self.requests = device, _RequestSampler()
        self.copy_stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self.loader = DataLoader(
            _Decoder(transform),
            sampler=self.requests,
            batch_size=None,
            collate_fn=_collate_identity,
            num_workers=worker_count,
            persistent_workers=worker_count > 0,
            pin_memory=device.type == "cuda",
            generator=torch.Generator(),  # or starting the workers would advance dropout's generator
        )

    def decode_batches(self, requests: Iterable[DecodeRequest]) -> Iterator[DecodedBatch]:
        """Yield each request's images, on the device as [B, 3, H, W]."""
        self.requests.pending = requests
        for decoded in self.loader:
            yield decoded._replace(images=self._copy_to_device(decoded.images).permute(0, 3, 1, 2))

    def _copy_to_device(self, images: torch.Tensor) -> torch.Tensor:
        if self.copy_stream is None:
            return images.to(self.device)
        # The host runs ahead of the GPU, so on its own stream this copy overlaps the step before.
        with torch.cuda.stream(self.copy_stream):
            device_images = images.to(self.device, non_blocking=True)
        compute_stream = torch.cuda.current_stream(self.device)
        compute_stream.wait_stream(self.copy_stream)
        device_images.record_stream(compute_stream)
        return device_images

    def close(self) -> None:
        self.loader._iterator = None  # its finalizer stops the workers
