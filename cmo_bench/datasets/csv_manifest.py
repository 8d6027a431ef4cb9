"""Images listed in a CSV file, with their labels and, optionally, splits and groups."""

import collections
import functools
import os
import posixpath
import re
import unicodedata
from pathlib import Path

from cmo_bench.datasets.csv_rows import CsvColumns, iter_csv_records
from cmo_bench.datasets.manifest import Manifest
from cmo_bench.errors import MissingDataError, UserError, format_truncated_list
from cmo_bench.image_files import is_image_name, list_visible_entries, walk_files

# What spreadsheets, pandas and SQL write for a missing value. "NA" and "None" can be class names.
MISSING_VALUE_PATTERN = re.compile(r"#(N/A|REF!|VALUE!|NAME\?|DIV/0!|NULL!|NUM!)|<NA>|N/A|n/a|nan|NaN|NULL|\\N")


def read_csv_manifests(
    file: Path, image_directory: Path, columns: CsvColumns, notes: list[str], validate_labels: bool = True
) -> dict[str, Manifest]:
    """Return the images by split, with paths relative to `image_directory`. Skipped rows are added to `notes`."""
    if not file.is_file():
        raise MissingDataError(f"{file} is not a file. Set dataset.root to a CSV with the columns path and label.")
    entries = collections.defaultdict(list)
    base_directory, unlabeled_count = image_directory.absolute().as_posix(), 0
    index_images = functools.cache(_index_images)
    path_lines: dict[str, int] = {}
    label_lines: dict[str, int] = {}
    for line, record in iter_csv_records(file, columns):
        split, label = record.get("split", "train"), unicodedata.normalize("NFC", record["label"])
        if split == "test" and not label:
            unlabeled_count += 1
            continue
        if empty_roles := [role for role in ("path", "label") if not record[role]]:
            raise UserError(f"{file}, line {line}: the {empty_roles[0]} is empty.")
        path = posixpath.normpath(record["path"].replace("\\", "/"))
        directory, name = posixpath.split(path)
        if not (directory and is_image_name(name)) and not os.path.isfile(posixpath.join(base_directory, path)):  # noqa: PTH113
            matches = index_images(posixpath.join(base_directory, directory)).get(name, [name])
            if len(matches) > 1:
                raise UserError(
                    f"{file}, line {line}: {path} matches {format_truncated_list(matches)}. "
                    "Write the path with its suffix, or set dataset.image_directory."
                )
            path = posixpath.join(directory, matches[0])
        if (
            first_line := path_lines.setdefault(posixpath.normpath(posixpath.join(base_directory, path)), line)
        ) != line:
            raise UserError(f"{file}, line {line}: {path} is already on line {first_line}. List each image once.")
        label_lines.setdefault(label, line)
        entries[split].append((path, label, _normalize_name(record.get("group", ""))))
    if not entries:
        raise UserError(f"{file} lists no labeled images.")
    if unlabeled_count and "test" in entries:
        raise UserError(f"{file}: the label is empty in {unlabeled_count:,} test rows. Label all of them, or none.")
    if unlabeled_count:
        notes.append(f"The {unlabeled_count:,} test rows of {file} have no labels, so they are excluded.")
    if validate_labels:
        _validate_labels(file, label_lines)
    # Sorted, so that sorting a spreadsheet does not change the dataset.
    return {split: Manifest(*map(list, zip(*sorted(rows), strict=True))) for split, rows in entries.items()}


def _index_images(directory: str) -> dict[str, list[str]]:
    """Map file names and stems to relative paths: of the images in `directory` or, if it has none, below it."""
    if not Path(directory).is_dir():
        return {}
    paths = [entry.path for entry in list_visible_entries(directory) if is_image_name(entry.name)]
    image_index = collections.defaultdict(list)
    for path in paths or filter(is_image_name, walk_files(directory)):
        name = posixpath.basename(path)
        for key in (name, name.rpartition(".")[0]):
            image_index[key].append(path[len(directory) :].lstrip("/"))
    return image_index


def _validate_labels(file: Path, label_lines: dict[str, int]) -> None:
    spellings: dict[str, str] = {}
    for label, line in label_lines.items():
        location = f"{file}, line {line}"
        if MISSING_VALUE_PATTERN.fullmatch(label):
            raise UserError(f"{location}: the label {label!r} marks a missing value. Label or remove the row.")
        if (other_label := spellings.setdefault(_normalize_name(label), label)) != label:
            raise UserError(
                f"{location}: are {label!r} and {other_label!r} one class? Use one spelling, or clearly distinct names."
            )
        if _is_multi_label(label, label_lines):
            raise UserError(
                f"{location}: {label[:80]!r} contains several labels; multi-label classification is not supported.\n"
                "Keep one label per image or, if this is one class, join its words with underscores."
            )


def _is_multi_label(label: str, labels: dict[str, int]) -> bool:
    if re.fullmatch(r"[\[({].*,.*[\])}]", label):
        return True
    known_segment_flags = [segment.strip() in labels for segment in re.split(r"[;|]", label)]
    known_word_flags = [word.strip() in labels for word in (label.split(",") if "," in label else label.split())]
    return (len(known_segment_flags) > 1 and any(known_segment_flags)) or (
        len(known_word_flags) > 1 and all(known_word_flags)
    )


def _normalize_name(name: str) -> str:
    """Return a key that ignores case, whitespace, invisible characters and integer formatting (1 and 1.0)."""
    name = " ".join(unicodedata.normalize("NFKC", name).casefold().split())
    name = "".join(filter(str.isprintable, re.sub(r"\x1b\[[\d;]*m", "", name))).removesuffix(".")
    is_integer = re.fullmatch(r"\d{1,15}(\.0*)?|\d(\.\d+)?e\+\d\d?", name)
    return f"{float(name):.0f}" if is_integer else name
