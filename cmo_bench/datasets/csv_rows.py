"""Parse a CSV file, detecting its delimiter, its header row and its path, label, split and group columns."""

import csv
import io
import itertools
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from cmo_bench.datasets.manifest import read_text
from cmo_bench.datasets.split_column import is_split_column, parse_split_column
from cmo_bench.errors import UserError, format_truncated_list

DELIMITERS = ",;\t|"
MAX_HEADER_ROW = 20  # allows title rows above the header
MAX_CELL_LENGTH = 4096
# For a column set to `auto`. An earlier tier takes precedence, and two matches within a tier are ambiguous.
COLUMN_NAME_TIERS = {
    "path": [
        "path",
        "file_name filename file_path filepath file image_path image_name image img",
        "image_id id_code",
        "id",
    ],
    "label": ["label", "labels class class_name category target"],
    "split": ["split"],
    "group": ["group"],
}


class CsvColumns(NamedTuple):
    """Each field is a column name, `auto` to detect the column, or `none` to ignore it.

    Runs stored by release 0.3.0 have None: the column named after the field, and no group column.
    """

    path: str | None = "auto"
    label: str | None = "auto"
    split: str | None = "auto"
    group: str | None = "auto"


class MissingColumnError(UserError):
    """The CSV has no header row with the required columns."""


def iter_csv_records(file: Path, columns: CsvColumns) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield each row's line number and its cells by role. The split cell is train, validation or test."""
    text = read_text(file)
    delimiter, header_line, header = _find_header(file, text, columns)
    indices = _resolve_columns(file, header, columns)
    rows = _read_data_rows(file, text, delimiter, header_line, header)
    distinct_cells = [{cells[index] for cells in rows.values()} for index in range(len(header))]
    if columns.split == "auto" and "split" not in indices:
        for index, name in enumerate(header):
            if index not in (indices["path"], indices["label"]) and is_split_column(name, distinct_cells[index]):
                raise UserError(
                    f"{file}: the column {name!r} looks like the split. "
                    f"Add dataset.split_column={shlex.quote(name)} to use it, or dataset.split_column=none."
                )
    if columns.group == "auto" and "group" in indices and is_split_column("group", distinct_cells[indices["group"]]):
        del indices["group"]
    split_index = indices.get("split")
    splits = {} if split_index is None else parse_split_column(header[split_index], distinct_cells[split_index])
    for line, cells in rows.items():
        record = {role: cells[index] for role, index in indices.items()}
        if long_roles := [role for role, cell in record.items() if len(cell) > MAX_CELL_LENGTH]:
            raise UserError(f"{file}, line {line}: the {long_roles[0]} exceeds {MAX_CELL_LENGTH:,} characters.")
        if split_index is not None:
            if record["split"] not in splits:
                raise UserError(
                    f"{file}, line {line}: the column {header[split_index]!r} must contain train, val or test, "
                    f"not {record['split'][:80]!r}."
                )
            record["split"] = splits[record["split"]]
        yield line, record


def _read_data_rows(file: Path, text: str, delimiter: str, header_line: int, header: list[str]) -> dict[int, list[str]]:
    """Return the nonempty rows after `header_line` by line number, each padded to the length of `header`."""
    rows, line = {}, 0
    try:
        for line, cells in _iter_rows(text, delimiter, strict=True):
            if line <= header_line or not any(cells) or [cell.lower() for cell in cells] == header:
                continue
            if any(cells[len(header) :]):
                raise UserError(
                    f"{file}, line {line}: more cells than columns. Quote cells that contain {delimiter!r}."
                )
            rows[line] = cells + [""] * (len(header) - len(cells))
    except csv.Error as error:
        raise UserError(f"{file}, line {line + 1}: a quote is misplaced or a cell too long: {error}.") from None
    return rows


def _match_columns(header: list[str], role: str, setting: str | None) -> list[int]:
    if setting == "none" or (setting is None and role == "group"):
        return []
    tiers = [tier.split() for tier in COLUMN_NAME_TIERS[role]] if setting == "auto" else [[(setting or role).lower()]]
    matches = ([index for index, name in enumerate(header) if name in tier] for tier in tiers)
    return next(filter(None, matches), [])


def _resolve_columns(file: Path, header: list[str], columns: CsvColumns) -> dict[str, int]:
    indices = {}
    for role, setting in columns._asdict().items():
        matches = _match_columns(header, role, setting)
        if len(matches) > 1:
            names = format_truncated_list([header[index] for index in matches])
            raise UserError(f"{file} has several {role} columns: {names}. Choose one with dataset.{role}_column.")
        if matches:
            indices[role] = matches[0]
        elif setting not in ("auto", "none", None):
            raise UserError(
                f"dataset.{role}_column={setting} is not a column of {file}: {format_truncated_list(header, 10)}."
            )
    return indices


def _find_header(file: Path, text: str, columns: CsvColumns) -> tuple[str, int, list[str]]:
    for delimiter in DELIMITERS:
        for line, cells in itertools.islice(_iter_rows(text[:20_000], delimiter), MAX_HEADER_ROW):
            header = [cell.lower() for cell in cells]
            if _match_columns(header, "path", columns.path) and _match_columns(header, "label", columns.label):
                return delimiter, line, header
    path, label = (
        role if name in ("auto", None) else name for role, name in (("path", columns.path), ("label", columns.label))
    )
    first_line = text.strip().partition("\n")[0][:80]
    raise MissingColumnError(
        f"{file} needs a header with the columns {path} and {label}. It starts with {first_line!r}.\n"
        "Name other columns with dataset.path_column and dataset.label_column."
    )


def _iter_rows(text: str, delimiter: str, strict: bool = False) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict)
    for cells in reader:
        yield reader.line_num, [cell.strip() for cell in cells]
