"""List a dataset that has one directory per class, optionally under train/, val/ and test/."""

import os
import unicodedata
from itertools import chain
from pathlib import Path

from cmo_bench.datasets.csv_manifest import read_csv_manifests
from cmo_bench.datasets.csv_rows import CsvColumns, MissingColumnError
from cmo_bench.datasets.layout_validation import SPLIT_NAME_PATTERN, validate_class_directories
from cmo_bench.datasets.manifest import SPLIT_NAMES, Manifest
from cmo_bench.errors import MissingDataError, UserError, format_truncated_list
from cmo_bench.image_files import is_image_name, list_visible_entries, walk_files

UNLABELED_NAMES = {"unknown", "unlabeled", "unlabelled", "test", "images"}
METADATA_NAME = "metadata.csv"


def list_image_directory(root: Path, notes: list[str], detect_layout: bool = True) -> dict[str, Manifest]:
    """Return a manifest for each split, and append a message about skipped paths to `notes`.

    `detect_layout` recognizes directories whose labels are in a CSV file, and unlabeled test images.
    """
    if not root.is_dir():
        raise MissingDataError(
            f"{root} is not a directory. Set dataset.root to a directory with one subdirectory per class."
        )
    if detect_layout and (manifests := _read_metadata(root, root, notes)):
        return manifests
    skipped_paths: list[str] = []
    entries = list_visible_entries(root)
    split_directories = [entry for entry in entries if entry.is_dir() and entry.name.lower() in SPLIT_NAMES]
    split_names = [SPLIT_NAMES[entry.name.lower()] for entry in split_directories]
    other_entries = [entry for entry in entries if entry not in split_directories]
    directory_names = [entry.name for entry in split_directories]
    if len(set(split_names)) < len(split_names):
        raise UserError(f"{root} has two directories for one split, among {format_truncated_list(directory_names, 5)}.")
    _validate_directory_layout(root, [entry for entry in other_entries if entry.is_dir()], split_directories)
    # A class can be named train. A split differs from it by containing subdirectories or a metadata file.
    if any(
        _list_subdirectories(entry) or (detect_layout and Path(entry, METADATA_NAME).is_file())
        for entry in split_directories
    ):
        manifests = {}
        for name, directory in zip(split_names, map(Path, split_directories), strict=True):
            if detect_layout and (metadata := _read_metadata(root, directory, notes)):
                manifests[name] = Manifest(*(list(chain(*column)) for column in zip(*metadata.values(), strict=True)))
            elif detect_layout and name == "test" and _is_unlabeled(directory):
                notes.append(f"{directory} has no class directories, so it is excluded. Label it with predict.")
            else:
                manifests[name] = _list_classes(root, directory, skipped_paths)
        skipped_paths += [entry.name for entry in other_entries]
    else:
        if detect_layout:
            validate_class_directories(root, entries)
        manifests = {"train": _list_classes(root, root, skipped_paths)}
    if skipped_paths:
        notes.append(f"Left out of {root}, as not images of a class: {format_truncated_list(skipped_paths)}.")
    return manifests


def _read_metadata(root: Path, directory: Path, notes: list[str]) -> dict[str, Manifest]:
    """Read Hugging Face's metadata.csv, if `directory` has one with labels."""
    if not (file := directory / METADATA_NAME).is_file():
        return {}
    try:
        manifests = read_csv_manifests(file, directory, CsvColumns(path="file_name"), notes)
    except MissingColumnError:  # it may contain only captions
        return {}
    prefix = "" if directory == root else f"{directory.name}/"
    return {
        name: manifest._replace(paths=[prefix + path for path in manifest.paths])
        for name, manifest in manifests.items()
    }


def _is_unlabeled(directory: Path) -> bool:
    return {entry.name.lower() for entry in list_visible_entries(directory) if entry.is_dir()} <= UNLABELED_NAMES


def _list_subdirectories(directory: os.DirEntry[str]) -> list[str]:
    return [entry.name for entry in list_visible_entries(directory.path) if entry.is_dir()]


def _validate_directory_layout(
    root: Path, directories: list[os.DirEntry[str]], split_directories: list[os.DirEntry[str]]
) -> None:
    """Raise `UserError` if a split directory could be read as a class, or a class directory as a split."""
    hint = "Arrange it as <class>/, or as train/<class>/ with val/<class>/ or test/<class>/."
    split_like_names = [
        entry.name
        for entry in [*split_directories, *directories]
        if SPLIT_NAME_PATTERN.search(entry.name) and _list_subdirectories(entry)
    ]
    if len(split_like_names) > 1 and not {entry.name for entry in split_directories} >= set(split_like_names):
        raise UserError(f"Are {format_truncated_list(split_like_names)} in {root} splits or classes? {hint}")
    for directory in directories:
        if sum(name.lower() in SPLIT_NAMES for name in _list_subdirectories(directory)) > 1:
            raise UserError(f"{directory.path} contains splits. If it is the dataset, set dataset.root to it.\n{hint}")
        if (
            len(split_directories) == 1
            and split_like_names
            and any(is_image_name(entry.name) for entry in list_visible_entries(directory.path))
        ):
            raise UserError(f"Is {split_directories[0].path} a split, or a class like {directory.name}? {hint}")


def _list_classes(root: Path, directory: Path, skipped_paths: list[str]) -> Manifest:
    manifest, prefix_length = Manifest([], []), len(str(root).rstrip("/")) + 1
    for entry in list_visible_entries(directory):
        files = list(walk_files(entry.path)) if entry.is_dir() else []
        images = [file[prefix_length:] for file in files if is_image_name(file)]
        skipped_paths += (
            [file[prefix_length:] for file in files if not is_image_name(file)]
            if images
            else [entry.path[prefix_length:]]
        )
        manifest.paths.extend(images)
        manifest.classes.extend([unicodedata.normalize("NFC", entry.name)] * len(images))  # macOS decomposes names
    if not manifest.paths:
        raise UserError(
            f"{directory} has no subdirectory with images. Put the images of each class in one subdirectory."
        )
    return manifest
