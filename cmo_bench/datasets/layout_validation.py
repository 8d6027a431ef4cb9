"""Reject a root whose subdirectories are splits, shards or file types rather than classes."""

import collections
import os
import posixpath
import re
import shlex
import unicodedata
from pathlib import Path
from typing import NoReturn

from cmo_bench.datasets.csv_rows import CsvColumns, iter_csv_records
from cmo_bench.datasets.manifest import SPLIT_NAMES
from cmo_bench.errors import UserError, format_truncated_list
from cmo_bench.image_files import is_image_name, walk_files

SPLIT_NAME_PATTERN = re.compile(
    r"(?<![a-z])(train(ing)?|test(ing)?|val(id(ation)?)?)(set|data)?(?![a-z])", re.IGNORECASE
)
GENERIC_NAME_PATTERN = re.compile(r"image|img|photo|picture|data", re.IGNORECASE)
# These match a whole name after its split name and punctuation are removed, so no_mask and cat_images are classes.
IMAGE_DIRECTORY_PATTERN = re.compile(r"(jpe?g|png|raw|rgb)?(image|img)s?")
ANNOTATION_DIRECTORY_PATTERN = re.compile(r"(mask|annotation|label|segmentation|groundtruth|gt)s?")


def validate_class_directories(root: Path, entries: list[os.DirEntry[str]]) -> None:
    """Raise `UserError` unless the directories among `entries`, the contents of `root`, appear to be classes."""
    names = [entry.name for entry in entries if entry.is_dir()]
    csv_names = [entry.name for entry in entries if entry.is_file() and entry.name.lower().endswith((".csv", ".tsv"))]
    csv_names.sort(key=_rank_training_first)
    if csv_names:
        _validate_csv_labels(root, csv_names, names)
    split_names = [name for name in names if SPLIT_NAME_PATTERN.search(name)]
    image_names = _match_base_names(IMAGE_DIRECTORY_PATTERN, names)
    annotation_names = _match_base_names(ANNOTATION_DIRECTORY_PATTERN, names)
    generic_names = {*split_names, *annotation_names, *filter(GENERIC_NAME_PATTERN.search, names)}
    has_splits = len(split_names) > max(1, (len(names) - 1) // 2)
    if csv_names and (has_splits or len(generic_names) == len(names) or len(names) == 1):
        _raise_csv_command_error(root, csv_names[0], min(names, key=_rank_training_first, default=""))
    if has_splits:
        raise UserError(
            f"{format_truncated_list(split_names)} in {root} need a directory for each class. "
            "For labels in a CSV file, use dataset=csv."
        )
    if image_names and annotation_names:
        raise UserError(
            f"{image_names[0]} and {annotation_names[0]} in {root} appear to be images and annotations, not classes.\n"
            "Put each class in its own directory, or use dataset=csv. If they are classes, rename them."
        )
    if test_names := [name for name in names if SPLIT_NAMES.get(name.lower()) in ("test", "validation")]:
        raise UserError(
            f"Is {root / test_names[0]} a class, or images without labels? Rename it, or move the classes into train/."
        )


def _validate_csv_labels(root: Path, csv_names: list[str], directory_names: list[str]) -> None:
    """Raise `UserError` if a CSV file in `root` assigns the images to classes other than their directories."""
    image_index = _index_images(root, directory_names)
    class_names = {unicodedata.normalize("NFC", name).casefold() for name in directory_names}
    for csv_name in csv_names:
        try:
            records = [
                record for _, record in iter_csv_records(root / csv_name, CsvColumns(split="none", group="none"))
            ]
        except UserError:  # not a label file
            continue
        matches = [
            (record["label"], image_index[path])
            for record in records
            if record["label"] and (path := posixpath.normpath(record["path"].replace("\\", "/"))) in image_index
        ]
        labels = {unicodedata.normalize("NFC", label).casefold() for label, _ in matches}
        if 2 * len(matches) <= len(records) or labels <= class_names:
            continue
        pairs = {(label, directory) for label, directories in matches for directory in directories}
        is_one_to_one = len(pairs) == len(labels) == len({directory for _, directory in pairs})
        if is_one_to_one and len(labels) > 1 and all(map(str.isdecimal, labels)):  # class indices of the directories
            continue
        common_directories = set.intersection(*(directories for _, directories in matches))
        is_relative_to_root = any(re.search(r"[/\\]", posixpath.normpath(record["path"])) for record in records)
        directory = "" if is_relative_to_root else min(sorted(common_directories), key=_rank_training_first, default="")
        _raise_csv_command_error(root, csv_name, directory)


def _index_images(root: Path, directory_names: list[str]) -> dict[str, set[str]]:
    """Map each image's absolute path, relative path and name, with and without suffix, to its top-level directories."""
    image_index = collections.defaultdict(set)
    root_path = root.absolute().as_posix()
    for name in directory_names:
        for path in filter(is_image_name, walk_files(f"{root_path}/{name}")):
            for key in (path, path[len(root_path) + 1 :], posixpath.basename(path)):
                image_index[key].add(name)
                image_index[key.rpartition(".")[0]].add(name)
    return image_index


def _raise_csv_command_error(root: Path, csv_name: str, directory_name: str) -> NoReturn:
    overrides = ["dataset=csv", f"dataset.root={root / csv_name}", f"dataset.image_directory={root / directory_name}"]
    command = shlex.join(["cmo-bench", *overrides])
    raise UserError(f"The labels of {root} appear to be in {csv_name}, not in directory names. Run:\n{command}")


def _match_base_names(pattern: re.Pattern[str], names: list[str]) -> list[str]:
    return [
        name for name in names if pattern.fullmatch(re.sub(r"[\W\d_]", "", SPLIT_NAME_PATTERN.sub("", name).lower()))
    ]


def _rank_training_first(name: str) -> tuple[bool, bool, bool]:
    name = name.lower()
    return "train" not in name, "test" in name or "submission" in name, not re.search("label|image", name)
