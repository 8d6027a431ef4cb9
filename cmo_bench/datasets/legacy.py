"""The holdout and the fingerprint that release 0.3.0 and earlier used for custom datasets."""

import hashlib

import numpy as np
from numpy.typing import NDArray

from cmo_bench.datasets.dataset import Dataset, FileSplit
from cmo_bench.datasets.longtail import shuffle_indices_by_class


def sample_legacy_holdout(images: FileSplit, fraction: float, seed: int) -> NDArray[np.bool_]:
    """Hold out `fraction` of each shuffled class, with identical files on one side."""
    _, first_rows, inverse_indices = np.unique(images.get_digests(), return_index=True, return_inverse=True)
    original_indices, distinct_indices = first_rows[inverse_indices], np.sort(first_rows)
    mask = np.zeros(len(original_indices), bool)
    class_count = int(images.labels.max()) + 1
    for class_indices in shuffle_indices_by_class(images.labels[distinct_indices], class_count, seed):
        test_count = min(max(round(fraction * len(class_indices)), 1), len(class_indices) - 1)
        mask[distinct_indices[class_indices[:test_count]]] = True
    is_emptied = np.bincount(images.labels[~mask[original_indices]], minlength=class_count) == 0
    mask[original_indices[is_emptied[images.labels]]] = False
    return mask[original_indices]


def compute_legacy_fingerprint(dataset: Dataset) -> str:
    """Hash the names, labels and sizes of the files, but not their content."""
    digest = hashlib.sha256(repr(dataset.class_names).encode())
    for name, split in dataset.splits.items():
        assert isinstance(split, FileSplit)
        digest.update(name.encode() + split.labels.astype("<i8").tobytes())
        digest.update(b"\0".join(split.paths.tolist()) + split.sizes.astype("<i8").tobytes())
    return digest.hexdigest()[:16]
