"""Decode every image file of a dataset, to find the missing and corrupt ones, and find conflicting labels."""

import collections
import hashlib
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import NamedTuple

import torch
from tqdm import tqdm

from cmo_bench import build
from cmo_bench.config.schema import Config
from cmo_bench.datasets.dataset import Dataset, FileSplit, Split
from cmo_bench.image_files import read_image_bytes
from cmo_bench.jobs import resolve_transform_config
from cmo_bench.preprocessing import build_file_transform
from cmo_bench.sources.decoding import DecodeRequest, DecodingPool

BATCH_SIZE = 32


class LabeledImage(NamedTuple):
    split: str
    name: str
    class_name: str


def find_label_conflicts(dataset: Dataset) -> list[list[LabeledImage]]:
    """Return each group of byte-identical images, in any splits, that has more than one label."""
    images_by_digest = collections.defaultdict(list)
    for split_name, split in dataset.splits.items():
        image_names = split.get_image_names()
        for index, digest in _iter_image_digests(split):
            class_name = dataset.class_names[split.labels[index]]
            images_by_digest[digest].append(LabeledImage(split_name, image_names[index], class_name))
    return [images for images in images_by_digest.values() if len({image.class_name for image in images}) > 1]


def _iter_image_digests(split: Split) -> Iterator[tuple[int, str]]:
    """Yield each image's index and SHA-256. Files known to be unreadable are left to `iter_decoding_errors`."""
    if not isinstance(split, FileSplit):
        yield from enumerate(hashlib.sha256(pixels.tobytes()).hexdigest() for pixels in split.pixels)
    elif split.scan:
        for index, digest in enumerate(split.get_digests()):
            if split.sizes[index] > 0 and not split.scan.errors[index]:
                yield index, digest
    else:
        for index, path in enumerate(tqdm(split.get_full_paths(), unit="image", leave=False, disable=None)):
            with suppress(OSError):
                if content := read_image_bytes(path):
                    yield index, hashlib.sha256(content).hexdigest()


def iter_decoding_errors(config: Config, dataset: Dataset) -> Iterator[str]:
    """Yield one error message per unreadable file. In-memory splits were decoded when the dataset was read."""
    file_splits = [split for split in dataset.splits.values() if isinstance(split, FileSplit)]
    if not file_splits:
        return
    requests = (
        DecodeRequest(split.root, split.paths[start : start + BATCH_SIZE])
        for split in file_splits
        for start in range(0, len(split.paths), BATCH_SIZE)
    )
    transform = build_file_transform(resolve_transform_config(config, dataset))
    worker_count = build.resolve_worker_count(config.trainer.workers)
    file_count = sum(len(split.paths) for split in file_splits)
    with (
        closing(DecodingPool(transform, worker_count, torch.device("cpu"))) as pool,
        tqdm(total=file_count, unit="image", leave=False, disable=None) as progress_bar,
    ):
        for batch in pool.decode_batches(requests):
            yield from batch.errors.values()
            progress_bar.update(len(batch.paths))
