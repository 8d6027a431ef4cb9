"""Benchmarks that three published split files define. Each lists `relative/path label` lines."""

import hashlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from cmo_bench.datasets.dataset import Dataset
from cmo_bench.datasets.download import download_if_missing
from cmo_bench.datasets.manifest import Manifest, build_file_splits, read_manifest, sort_class_names
from cmo_bench.errors import MissingDataError
from cmo_bench.storage import get_cache_directory

CLASSIFIER_BALANCING_URL = (
    "https://raw.githubusercontent.com/facebookresearch/classifier-balancing/"
    "f162adef63fdf592d0b8a0f6e52bc481fc08785f/data/"
)


@dataclass(frozen=True, kw_only=True)
class SplitFiles:
    """The location and checksums of a benchmark's split files."""

    base_url: str
    directory: str  # under `base_url`, and optionally under the dataset's root
    files: dict[str, tuple[str, str]]  # the file name and git blob SHA-1, by split
    cache_subdirectory: str = ""  # separates sets of split files that have equal names

    def find_file(self, split: str, root: Path, download: bool) -> Path:
        name, sha1 = self.files[split]
        cached_path = get_cache_directory() / self.cache_subdirectory / name
        for path in (root / name, root / self.directory / name, cached_path):
            if path.is_file():
                return path
        if not download:
            raise MissingDataError(f"{root / name} does not exist yet. Training downloads it.")
        destination = root / name if os.access(root, os.W_OK) else cached_path  # a shared dataset is often read-only
        url = f"{self.base_url}{self.directory}/{name}"
        download_if_missing(url, destination, lambda path: compute_git_blob_sha1(path) == sha1)
        return destination


def read_listed_dataset(
    split_files: SplitFiles, root: Path, download: bool, get_class_name: Callable[[PurePosixPath], str]
) -> Dataset:
    """Read the images that `split_files` list. `get_class_name` maps a training image's directory to its class name."""
    manifests = {split: read_manifest(split_files.find_file(split, root, download)) for split in split_files.files}
    train, test = manifests["train"], manifests["test"]
    if not (root / test.paths[0]).parent.is_dir():  # the test directory is flat, as it is downloaded
        flat_paths = [f"{path.partition('/')[0]}/{path.rpartition('/')[2]}" for path in test.paths]
        manifests["test"] = Manifest(flat_paths, test.classes)
    class_ids = sort_class_names(train.classes)
    example_paths = dict(zip(train.classes, train.paths, strict=True))
    class_names = [get_class_name(PurePosixPath(example_paths[class_id]).parent) for class_id in class_ids]
    return Dataset.from_splits(build_file_splits(root, manifests, class_ids), class_names)


def compute_git_blob_sha1(path: Path) -> str:
    content = path.read_bytes()
    return hashlib.sha1(b"blob %d\0" % len(content) + content, usedforsecurity=False).hexdigest()
