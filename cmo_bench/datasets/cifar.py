"""CIFAR-100-LT and CIFAR-10-LT (Cao et al. 2019), from the Python archives of Krizhevsky (2009)."""

import hashlib
import pickle
import tarfile
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from cmo_bench.datasets.dataset import Dataset, InMemorySplit
from cmo_bench.datasets.download import download_if_missing
from cmo_bench.datasets.longtail import compute_class_counts, shuffle_indices_by_class
from cmo_bench.errors import MissingDataError, UserError, format_error_summary
from cmo_bench.storage import lock_download, write_file

VALIDATION_IMAGES_PER_CLASS = 100


@dataclass(frozen=True, kw_only=True)
class CifarArchive:
    """The URL, checksum and file layout of one CIFAR archive."""

    url: str
    md5: str
    directory: str
    train_files: tuple[str, ...]
    test_file: str
    meta_file: str
    labels_key: str
    names_key: str
    class_count: int
    images_per_class: int

    @property
    def files(self) -> tuple[str, ...]:
        return (*self.train_files, self.test_file, self.meta_file)

    def has_valid_checksum(self, path: Path) -> bool:
        with path.open("rb") as file:
            return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest() == self.md5


ARCHIVES = {
    "cifar100lt": CifarArchive(
        url="https://www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz",
        md5="eb9058c3a382ffc7106e4002c42a8d85",
        directory="cifar-100-python",
        train_files=("train",),
        test_file="test",
        meta_file="meta",
        labels_key="fine_labels",
        names_key="fine_label_names",
        class_count=100,
        images_per_class=500,
    ),
    "cifar10lt": CifarArchive(
        url="https://www.cs.toronto.edu/~kriz/cifar-10-python.tar.gz",
        md5="c58f30108f718f92721af3b95e74349a",
        directory="cifar-10-batches-py",
        train_files=tuple(f"data_batch_{number}" for number in range(1, 6)),
        test_file="test_batch",
        meta_file="batches.meta",
        labels_key="labels",
        names_key="label_names",
        class_count=10,
        images_per_class=5000,
    ),
}


def read_cifar(
    archive: CifarArchive, root: Path, imbalance_factor: float, profile: str, seed: int, download: bool
) -> Dataset:
    """Read the long-tailed subset that `seed` selects. The validation split uses the discarded training images."""
    class_counts = compute_class_counts(archive.images_per_class, archive.class_count, imbalance_factor, profile)
    class_names, full_train, test = _read_data_directory(archive, _find_data_directory(archive, root, download))
    shuffled_indices = shuffle_indices_by_class(full_train.labels, archive.class_count, seed)
    train_indices = np.concatenate(
        [indices[:count] for indices, count in zip(shuffled_indices, class_counts, strict=True)]
    )
    validation_indices = np.concatenate(
        [
            indices[count:][-VALIDATION_IMAGES_PER_CLASS:]
            for indices, count in zip(shuffled_indices, class_counts, strict=True)
        ]
    )
    # A step discards no image of half the classes, so a validation score would measure the rare classes only.
    has_validation = len(validation_indices) > 0 and profile != "step"
    return Dataset(
        class_names=class_names,
        train=InMemorySplit(full_train.labels[train_indices], full_train.pixels[train_indices]),
        validation=InMemorySplit(full_train.labels[validation_indices], full_train.pixels[validation_indices])
        if has_validation
        else None,
        test=test,
    )


def _find_data_directory(archive: CifarArchive, root: Path, download: bool) -> Path:
    extracted_directory = root / archive.directory
    for directory in (extracted_directory, root):
        if all((directory / name).is_file() for name in archive.files):
            return directory
    archive_path = root / archive.url.rpartition("/")[2]
    if not archive_path.exists() and not download:
        raise MissingDataError(f"{extracted_directory} does not exist yet. Training downloads it.")
    _download_and_extract_archive(archive, archive_path, extracted_directory)
    return extracted_directory


def _download_and_extract_archive(archive: CifarArchive, archive_path: Path, directory: Path) -> None:
    download_if_missing(archive.url, archive_path, archive.has_valid_checksum)
    if not archive.has_valid_checksum(archive_path):
        raise UserError(f"{archive_path} has the wrong checksum. Delete it, or replace it with {archive.url}.")
    member_paths = {f"{archive.directory}/{name}": directory / name for name in archive.files}
    with lock_download(archive_path), tarfile.open(archive_path) as tar:
        for member in tar:
            if member.name in member_paths and (content := tar.extractfile(member)):
                write_file(member_paths[member.name], content.read())


def _read_data_directory(archive: CifarArchive, directory: Path) -> tuple[list[str], InMemorySplit, InMemorySplit]:
    def read_split(*names: str) -> InMemorySplit:
        batches = [_load_pickle(directory / name) for name in names]
        labels = np.concatenate([batch[archive.labels_key] for batch in batches]).astype(np.int64)
        pixels = np.concatenate([batch["data"] for batch in batches], dtype=np.uint8)
        return InMemorySplit(labels, pixels.reshape(len(labels), 3, 32, 32))

    try:
        class_names = [str(name) for name in _load_pickle(directory / archive.meta_file)[archive.names_key]]
        train, test = read_split(*archive.train_files), read_split(archive.test_file)
        if np.bincount(train.labels).tolist() != [archive.images_per_class] * archive.class_count:
            raise ValueError(f"expected {archive.class_count} classes of {archive.images_per_class} images")
        if len(class_names) != archive.class_count or not np.isin(test.labels, train.labels).all():
            raise ValueError("its class names or test labels do not match its training set")
    except (pickle.UnpicklingError, EOFError, KeyError, TypeError, ValueError) as error:
        raise UserError(
            f"{directory} is damaged or is not CIFAR: {format_error_summary(error)}. Delete it to download it again."
        ) from None
    return class_names, train, test


class _ArrayUnpickler(pickle.Unpickler):
    """Allows only NumPy arrays and built-in containers, so that an untrusted pickle cannot execute code."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="latin1")

    def find_class(self, module: str, name: str) -> Any:
        allowed_globals = {"ndarray": np.ndarray, "dtype": np.dtype, "_reconstruct": np.empty(0).__reduce__()[0]}
        if module.partition(".")[0] != "numpy" or name not in allowed_globals:
            raise pickle.UnpicklingError(f"it references the disallowed global {module}.{name}")
        return allowed_globals[name]


def _load_pickle(path: Path) -> Any:
    with path.open("rb") as file:
        return _ArrayUnpickler(file).load()
