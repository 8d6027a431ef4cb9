"""Detect and parse a CSV column that assigns each row to a split."""

import re
from collections.abc import Collection

from cmo_bench.datasets.manifest import SPLIT_NAMES

# Unlike SPLIT_NAMES, these are unambiguous only if no other value in the column names the same split.
SPLIT_ALIASES = {
    **dict.fromkeys(("dev", "development", "eval", "evaluation", "publictest"), "validation"),
    **dict.fromkeys(("holdout", "heldout", "privatetest"), "test"),
}
SPLITS_BY_NAME = SPLIT_NAMES | SPLIT_ALIASES
BOOLEANS = {
    **dict.fromkeys(("true", "t", "yes", "y", "x", "1"), True),
    **dict.fromkeys(("false", "f", "no", "n", "0"), False),
}
MAX_SPLIT_COUNT = 3

_SPLIT = "|".join(SPLITS_BY_NAME)
SPLIT_VALUE_PATTERN = re.compile(rf"({_SPLIT})(?:set|split|data)?")
FLAG_HEADER_PATTERN = re.compile(rf"(?:is|in|for)?({_SPLIT})(?:set|split|data|image|img|flag)?")
# A header that denotes the split whatever the column's values are, and one that does so if a value is a split name.
SPLIT_HEADER_PATTERN = re.compile(rf"(?:data|dataset)?(?:split|partition)|({_SPLIT})((or|vs)?({_SPLIT}))+(split)?")
CANDIDATE_HEADER_PATTERN = re.compile(r"(?:data|sub)?set|split|phase|stage|usage|fold|group")


def is_split_column(header: str, cells: Collection[str]) -> bool:
    """Return whether the column named `header`, with the distinct values `cells`, appears to define a split."""
    header, values = _normalize_header(header), set(map(_normalize_cell, cells))
    if flag_splits := _parse_flags(header, values):
        return set(flag_splits.values()) != {"train"}
    if len(values) < 2:
        return False
    if SPLIT_HEADER_PATTERN.fullmatch(header) and len(values - {""}) <= MAX_SPLIT_COUNT:
        return True
    if CANDIDATE_HEADER_PATTERN.fullmatch(header) and values & SPLIT_NAMES.keys():
        return True
    # A feature column can contain one split name, such as train among vehicles or valid among statuses.
    names = values & SPLITS_BY_NAME.keys()
    splits = {SPLITS_BY_NAME[name] for name in names}
    return 2 * len(names) > len(values - {""}) and bool(splits - {"train"})


def parse_split_column(header: str, cells: Collection[str]) -> dict[str, str]:
    """Map each of the distinct `cells` to train, validation or test. Unknown and ambiguous cells are omitted."""
    values = set(map(_normalize_cell, cells))
    splits = _parse_flags(_normalize_header(header), values) or _parse_names(values)
    return {cell: split for cell in cells if (split := splits.get(_normalize_cell(cell)))}


def _parse_names(values: set[str]) -> dict[str, str]:
    splits = {value: SPLITS_BY_NAME[value] for value in values & SPLITS_BY_NAME.keys()}
    return {
        name: split for name, split in splits.items() if name in SPLIT_NAMES or [*splits.values()].count(split) == 1
    }


def _parse_flags(header: str, values: set[str]) -> dict[str, str]:
    """Parse a Boolean column that is named after a split, such as is_valid. Return {} for any other column."""
    match = FLAG_HEADER_PATTERN.fullmatch(header)
    flags = {value: BOOLEANS[value] for value in values & BOOLEANS.keys()}
    if not match or not flags:
        return {}
    if "" in values and all(flags.values()):  # next to explicit false values, an empty cell is a missing value
        flags[""] = False
    true_split = SPLITS_BY_NAME[match[1]]
    false_split = "test" if true_split == "train" else "train"
    return {value: true_split if flag else false_split for value, flag in flags.items()}


def _normalize_header(header: str) -> str:
    return re.sub(r"[\W_]", "", header.lower())


def _normalize_cell(cell: str) -> str:
    value = cell.lower().removesuffix(".0")
    match = SPLIT_VALUE_PATTERN.fullmatch(re.sub(r"[-_ ]", "", value))
    return match[1] if match else value
