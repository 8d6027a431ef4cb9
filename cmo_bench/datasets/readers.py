"""The extension point for custom datasets: a reader class, and validating constructors for its result."""

import abc
import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cmo_bench.datasets.dataset import Dataset, FileSplit, InMemorySplit
from cmo_bench.datasets.image_scan import ScanCache
from cmo_bench.datasets.manifest import Manifest, build_file_splits
from cmo_bench.errors import UserError, format_truncated_list

__all__ = ["Dataset", "DatasetReader", "make_array_dataset", "make_file_dataset"]

LabeledArrays = tuple[ArrayLike, ArrayLike]
LabeledPaths = tuple[Sequence[str | os.PathLike[str]], ArrayLike]


class DatasetReader(abc.ABC):
    """The base class of custom datasets.

    The constructor receives the keys of its YAML, and each `dataset.*` setting that it declares, such as `root`
    (an absolute `Path`), `split_seed` or `imbalance_factor`.
    """

    @abc.abstractmethod
    def read_dataset(self, *, download: bool) -> Dataset:
        """Return the result of `make_array_dataset` or `make_file_dataset`, with the same content on every call.

        Args:
            download: Whether missing data may be downloaded. If not, raise `cmo_bench.errors.MissingDataError`.
        """


def make_array_dataset(
    *,
    train: LabeledArrays,
    test: LabeledArrays,
    validation: LabeledArrays | None = None,
    class_names: Sequence[str] | None = None,
) -> Dataset:
    """Return a dataset of small images, which are kept in the device's memory.

    Args:
        train, test, validation: Pairs of uint8 images, [N, H, W, 3], [N, 3, H, W] or [N, H, W], and integer labels [N].
        class_names: The name of each label, from 0. Defaults to the labels as text.
    """
    pairs = {"train": train, "test": test} | ({} if validation is None else {"validation": validation})
    pixels = {name: _validate_images(name, images) for name, (images, _) in pairs.items()}
    labels, names = _validate_labels(pairs, class_names)
    splits = {name: InMemorySplit(labels[name], pixels[name]) for name in pairs}
    train_hashes = {hash(image.tobytes()) for image in pixels["train"]}
    duplicate_counts = {
        name: sum(hash(image.tobytes()) in train_hashes for image in pixels[name]) for name in pairs if name != "train"
    }
    caveats = [
        f"{count:,} of {len(labels[name]):,} {name} images are also in train."
        for name, count in duplicate_counts.items()
        if count
    ]
    return Dataset.from_splits(splits, names, is_custom=True, caveats=caveats)


def make_file_dataset(
    root: str | os.PathLike[str],
    *,
    train: LabeledPaths,
    test: LabeledPaths,
    validation: LabeledPaths | None = None,
    class_names: Sequence[str] | None = None,
) -> Dataset:
    """Return a dataset of image files, which are decoded during training.

    Args:
        root: The directory of the images. Paths are stored relative to it, so the dataset can be moved.
        train, test, validation: Pairs of N paths, relative to `root` or absolute, and integer labels [N].
        class_names: The name of each label, from 0. Defaults to the labels as text.
    """
    directory = Path(root).absolute()
    pairs = {"train": train, "test": test} | ({} if validation is None else {"validation": validation})
    labels, names = _validate_labels(pairs, class_names)
    manifests = {
        name: Manifest([_make_relative(path, directory) for path in paths], [names[label] for label in labels[name]])
        for name, (paths, _) in pairs.items()
    }
    splits: dict[str, FileSplit] = build_file_splits(directory, manifests, names)
    scan = ScanCache(directory).scan_images([path for split in splits.values() for path in split.get_full_paths()])
    start = 0
    for name, split in splits.items():
        splits[name] = dataclasses.replace(split, scan=scan.select_subset(slice(start, start + len(split.labels))))
        start += len(split.labels)
    return Dataset.from_splits(splits, names, is_custom=True, has_predefined_splits=True)


def _make_relative(path: str | os.PathLike[str], directory: Path) -> str:
    if not isinstance(path, str | os.PathLike):
        raise UserError(
            f"make_file_dataset needs paths, got {type(path).__name__}. For arrays, use make_array_dataset."
        )
    full_path = directory / path
    return (full_path.relative_to(directory) if full_path.is_relative_to(directory) else full_path).as_posix()


def _validate_images(split_name: str, images: Any) -> NDArray[np.uint8]:
    """Return a contiguous copy of shape [N, 3, H, W]."""
    try:
        pixels = np.asarray(images)
    except ValueError:
        raise UserError(f"The {split_name} images differ in shape. Resize them, or use make_file_dataset.") from None
    if pixels.dtype != np.uint8:
        raise UserError(f"The {split_name} images must have dtype uint8, from 0 to 255, got {pixels.dtype}.")
    if pixels.ndim == 3:
        pixels = pixels[:, None]
    elif pixels.ndim == 4 and pixels.shape[3] in (1, 3):
        pixels = pixels.transpose(0, 3, 1, 2)
    if pixels.ndim != 4 or pixels.shape[1] not in (1, 3):
        raise UserError(
            f"The {split_name} images must have shape [N, H, W, 3], [N, 3, H, W] or [N, H, W], "
            f"got {list(pixels.shape)}."
        )
    return np.broadcast_to(pixels, (len(pixels), 3, *pixels.shape[2:])).copy(order="C")


def _validate_labels(
    pairs: Mapping[str, tuple[Any, ArrayLike]], class_names: Sequence[str] | None
) -> tuple[dict[str, NDArray[np.int64]], list[str]]:
    """Return the labels by split, and the class names."""
    labels = {name: np.asarray(values) for name, (_, values) in pairs.items()}
    for name, values in labels.items():
        image_count = len(pairs[name][0])
        if not image_count:
            raise UserError(f"The {name} split has no images.")
        if values.shape != (image_count,):
            raise UserError(f"The {name} labels must have shape [{image_count}], got {list(values.shape)}.")
        if values.dtype.kind not in "iu":
            raise UserError(f"The {name} labels must be integer class indices, got dtype {values.dtype}.")
    default_names = range(len(np.unique(labels["train"])))
    names = [str(name) for name in (default_names if class_names is None else class_names)]
    if len(names) < 2 or len(set(names)) < len(names):
        raise UserError(
            f"A dataset needs at least two classes with distinct names, got {format_truncated_list(names)}."
        )
    for name, values in labels.items():
        if values.min() < 0 or values.max() >= len(names):
            raise UserError(
                f"With {len(names):,} classes, the {name} labels must be from 0 to {len(names) - 1}, "
                f"got {values.min()} to {values.max()}."
            )
    if empty_classes := [names[label] for label in np.setdiff1d(range(len(names)), labels["train"])]:
        raise UserError(f"These classes have no training image: {format_truncated_list(empty_classes)}.")
    return {name: values.astype(np.int64) for name, values in labels.items()}, names
