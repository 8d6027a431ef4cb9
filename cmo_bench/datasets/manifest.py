"""Manifests of image paths and class names, and their conversion to a `FileSplit`."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from cmo_bench.datasets.dataset import FileSplit
from cmo_bench.errors import UserError, format_truncated_list

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}


class Manifest(NamedTuple):
    """Parallel lists with one entry per image."""

    paths: list[str]  # relative to the dataset's root
    classes: list[str]
    groups: Sequence[str] = ()  # optionally, such as a patient or a camera; an empty string is no group

    def sort_by_path(self) -> "Manifest":
        order = sorted(range(len(self.paths)), key=lambda index: (self.paths[index], self.classes[index]))
        return Manifest(*([column[index] for index in order] if column else [] for column in self))


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8 (in Excel, as CSV UTF-8).") from None


def read_manifest(path: Path) -> Manifest:
    """Parse a file of `relative/path label` lines."""
    manifest = Manifest([], [])
    for line_number, line in enumerate(read_text(path).replace("\\", "/").split("\n"), start=1):
        if fields := line.strip().rsplit(maxsplit=1):
            if len(fields) != 2 or not fields[1].isdecimal():
                raise UserError(f"{path}, line {line_number}: expected a path and a class number, not {line[:80]!r}.")
            manifest.paths.append(fields[0])
            manifest.classes.append(str(int(fields[1])))
    if not manifest.paths:
        raise UserError(f"{path} lists no images.")
    return manifest


def sort_class_names(classes: Iterable[str]) -> list[str]:
    """Return the distinct class names in natural order, with 2 before 10."""

    def get_sort_key(name: str) -> tuple[list[str | int], str]:
        return [int(token) if index % 2 else token for index, token in enumerate(re.split(r"(\d+)", name))], name

    return sorted(set(classes), key=get_sort_key)


def build_file_splits(root: Path, manifests: Mapping[str, Manifest], classes: Sequence[str]) -> dict[str, FileSplit]:
    """Convert each manifest to a `FileSplit` whose labels are indices into `classes`."""
    labels = {name: label for label, name in enumerate(classes)}
    splits = {}
    for name, manifest in manifests.items():
        if unknown_classes := sort_class_names(set(manifest.classes) - labels.keys()):
            raise UserError(
                f"The {name} images have classes that training lacks: {format_truncated_list(unknown_classes)}."
            )
        paths = [os.fsencode(path) for path in manifest.paths]
        prefix = os.fsencode(root) + b"/"
        progress_bar = tqdm(paths, f"finding {name} files", leave=False, delay=2, disable=None)
        splits[name] = FileSplit(
            labels=np.array([labels[class_name] for class_name in manifest.classes], np.int64),
            root=str(root),
            paths=np.array(paths, np.bytes_),
            sizes=np.array(
                [_get_file_size(path if path.startswith(b"/") else prefix + path) for path in progress_bar], np.int64
            ),
        )
    return splits


def _get_file_size(path: bytes) -> int:
    try:
        return os.stat(path).st_size  # noqa: PTH116, pathlib is several times slower
    except (OSError, ValueError):
        return -1
