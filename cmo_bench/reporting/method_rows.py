"""Arrange run groups as the rows of a table or the series of a figure, each with a distinct display name.

A row is a method with its overrides. Values that a recipe implies, which may depend on the dataset or the imbalance
factor, do not split a row. Any other difference does, and appears in the row's name.
"""

import collections
import itertools
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from cmo_bench.errors import UserError
from cmo_bench.reporting.columns import (
    IMPLEMENTATION_KEY_SUFFIXES,
    format_value,
    get_column_value,
    get_row_settings,
    get_setting,
)
from cmo_bench.reporting.display_names import (
    METHOD_NAME_EXPERIMENTS,
    METHOD_NAME_KEYS,
    Labels,
    format_method_name,
    select_inherited_keys,
)
from cmo_bench.reporting.run_groups import RunGroup

DATASET_KEYS = ("dataset", "dataset.imbalance_factor")
INHERITED_GROUPS = ("dataset", "model", "transform")  # from a source run
OPTION_KEY_SUFFIXES = (*IMPLEMENTATION_KEY_SUFFIXES, "model.name")  # keys that identify a group's option
ENVIRONMENT_KEYS = ("data", "trainer.precision", "source_digest")  # these describe our runs, not a publication's

Overrides = dict[str, str]  # formatted values by key


@dataclass
class MethodRow:
    overrides: Overrides
    group_indices: dict[str, int]  # by column value
    first_group: RunGroup
    label: str = ""
    published_label: str = ""


class Arrangement(NamedTuple):
    rows: list[MethodRow]
    shared_settings: list[str]  # the overrides that every row has, formatted


def arrange_rows(
    groups: Sequence[RunGroup], labels: Labels, column_key: str | None = None, hidden_keys: Collection[str] = ()
) -> Arrangement:
    """Put the groups that differ only in `column_key` and `hidden_keys` in one row, in order of appearance."""
    hidden_keys = {*hidden_keys, *filter(None, [column_key]), *(group.pooled_key or "" for group in groups)}
    column_values = [format_value(get_column_value(group, column_key)) if column_key else "" for group in groups]
    group_overrides = [_collect_overrides(group, hidden_keys) for group in groups]
    if "data" not in hidden_keys:
        for index in _find_groups_with_ambiguous_data(groups):
            group_overrides[index]["data"] = groups[index].metadata.data[:6]
    names = [format_method_name(group, Labels(), hidden_keys) for group in groups]

    def partition_groups() -> list[list[int]]:
        return _partition_indices(zip(names, (frozenset(items.items()) for items in group_overrides), strict=True))

    for indices in partition_groups():  # groups in one cell differ in a source run, or in a default that has changed
        for key in _find_separating_keys([groups[i] for i in indices], [column_values[i] for i in indices]):
            for index in indices:
                group_overrides[index][key] = format_value(get_setting(groups[index], key))
    rows = [
        MethodRow(group_overrides[indices[0]], {column_values[index]: index for index in indices}, groups[indices[0]])
        for indices in partition_groups()
    ]
    return Arrangement(rows, _assign_labels(rows, groups, labels, hidden_keys))


def _partition_indices(keys: Iterable[Any]) -> list[list[int]]:
    indices_by_key = collections.defaultdict(list)
    for index, key in enumerate(keys):
        indices_by_key[key].append(index)
    return list(indices_by_key.values())


def _collect_overrides(group: RunGroup, hidden_keys: Collection[str]) -> Overrides:
    """Return the settings of `group` that neither its method's name nor its recipe implies."""
    metadata = group.metadata
    keys = ["dataset", *(["experiment"] if (metadata.experiment or "none") not in METHOD_NAME_EXPERIMENTS else [])]
    keys += [*metadata.departures, *(["source_digest"] if group.source_digest else [])]
    overrides = {
        key: format_value(get_setting(group, key))
        for key in keys
        if key not in hidden_keys
        and key not in METHOD_NAME_KEYS
        and not (_get_parent_key(key) in hidden_keys and key.endswith(OPTION_KEY_SUFFIXES))
    }
    if "source" in overrides and group.source:  # the source's name depends on the column
        del overrides["source"]
        inherited_keys = select_inherited_keys(group, hidden_keys)
        if metadata.recipe.get("trainer.tune", "all") == "all":
            overrides["source"] = format_method_name(group.source, Labels(), inherited_keys)
        source_overrides = _collect_overrides(group.source, inherited_keys)
        for key in [key for key in overrides if key.startswith(INHERITED_GROUPS)]:
            if (
                overrides[key] == format_value(get_setting(group.source, key))
                and source_overrides.pop(key, None) is None
            ):
                del overrides[key]  # the source's method implies it, as LDAM implies a cosine head
        overrides |= {f"source.{key}": value for key, value in source_overrides.items()}
    elif "source" in overrides:
        overrides["source"] = re.sub(r"-if[\d.]+(?=-)|-[0-9a-f]{10}$", "", overrides["source"])
    return overrides


def _get_parent_key(key: str) -> str:
    return key.rpartition(".")[0]


def _find_groups_with_ambiguous_data(groups: Sequence[RunGroup]) -> list[int]:
    """Return the indices of the groups that have another group's dataset settings, but not its fingerprint."""
    dataset_settings = (
        frozenset(
            (key, format_value(value)) for key, value in group.metadata.recipe.items() if key.startswith("dataset")
        )
        for group in groups
    )
    return [
        index
        for indices in _partition_indices(dataset_settings)
        if len({groups[index].metadata.data for index in indices}) > 1
        for index in indices
    ]


def _find_separating_keys(groups: Sequence[RunGroup], column_values: Sequence[str]) -> list[str]:
    """Return settings that distinguish the `groups` that have equal `column_values`."""
    signatures: list[tuple[str, ...]] = [(value,) for value in column_values]
    if len(set(signatures)) == len(groups):
        return []
    separating_keys = []
    for key in dict.fromkeys(key for group in groups for key in get_row_settings(group)):
        extended_signatures = [
            (*signature, format_value(get_setting(group, key)))
            for signature, group in zip(signatures, groups, strict=True)
        ]
        if len(set(extended_signatures)) > len(set(signatures)):
            signatures = extended_signatures
            separating_keys.append(key)
    return separating_keys


def _select_qualifiers(rows: Sequence[MethodRow], names: Sequence[str], groups: Sequence[RunGroup]) -> list[Overrides]:
    """Return the settings to print after each row's name: enough to tell the rows apart, and few others."""
    keys = dict.fromkeys(key for row in rows for key in row.overrides)
    varying_keys = [key for key in keys if len({row.overrides.get(key) for row in rows}) > 1]
    varying_keys.sort(key=lambda key: (not key.startswith("dataset"), key != "experiment"))
    qualifiers = _collect_varying_overrides(rows, varying_keys)
    for indices in _partition_indices(names):
        # These two are printed even at their default value: "r=1" next to "r=2".
        explicit_keys = {"dataset.imbalance_factor", _find_ablated_key([qualifiers[index] for index in indices])}
        for index, key in itertools.product(indices, varying_keys):
            if key in explicit_keys and (value := _get_recipe_value(rows[index], groups, key)) is not None:
                qualifiers[index].setdefault(key, value or "default")

    for indices in _partition_indices(zip(names, (frozenset(items.items()) for items in qualifiers), strict=True)):
        for key in varying_keys:  # these rows differ only in settings that were omitted above
            if len({rows[index].overrides.get(key) for index in indices}) > 1:
                for index in indices:
                    qualifiers[index][key] = rows[index].overrides.get(key) or "default"
    return [{key: items[key] for key in varying_keys if key in items} for items in qualifiers]


def _collect_varying_overrides(rows: Sequence[MethodRow], varying_keys: Sequence[str]) -> list[Overrides]:
    """Return each row's overrides of `varying_keys`, without a class or code that its custom option already implies."""
    overrides: list[Overrides] = [{} for _ in rows]
    for key in varying_keys:
        for indices in _partition_indices(_get_implying_option(row, key) for row in rows):
            values = {index: rows[index].overrides.get(key) for index in indices}
            if not _get_implying_option(rows[indices[0]], key) or len(set(values.values())) > 1:
                for index, value in values.items():
                    overrides[index] |= {} if value is None else {key: value or "default"}
    return overrides


def _find_ablated_key(qualifiers: Sequence[Overrides]) -> str | None:
    """Return the key that the rows of one method ablate, or None unless there is exactly one."""
    keys = {key for items in qualifiers for key in items if key not in DATASET_KEYS}
    keys = {key for key in keys if "." in key} or keys
    return keys.pop() if len(keys) == 1 else None


def _get_recipe_value(row: MethodRow, groups: Sequence[RunGroup], key: str) -> str | None:
    """Return the formatted value of `key` if all columns of `row` share it and no custom option implies it."""
    if key not in row.first_group.metadata.recipe or _get_implying_option(row, key):
        return None
    values = {format_value(get_setting(groups[index], key)) for index in row.group_indices.values()}
    return values.pop() if len(values) == 1 else None


def _assign_labels(
    rows: Sequence[MethodRow], groups: Sequence[RunGroup], labels: Labels, hidden_keys: Collection[str]
) -> list[str]:
    """Set each row's label, and return the formatted overrides that the labels omit because all rows have them."""
    keys = dict.fromkeys(key for row in rows for key in row.overrides)
    shared_keys = [key for key in keys if len({row.overrides.get(key) for row in rows}) == 1]
    short_key_counts = collections.Counter(key.rpartition(".")[2] for key in keys if not key.startswith("source."))
    default_names = [format_method_name(row.first_group, Labels(), hidden_keys) for row in rows]
    qualifiers = _select_qualifiers(rows, default_names, groups)

    def format_settings(settings: Overrides, labels: Labels) -> list[str]:
        return [
            f"stage 1: {labels.format_setting(key.removeprefix('source.'), value)}"
            if key.startswith("source.")
            else labels.format_setting(key, value, short_key_counts[key.rpartition(".")[2]] > 1)
            for key, value in settings.items()
            if (key, value) != ("model", "timm") or "model.name" not in settings
        ]

    def format_label(name: str, settings: Overrides, labels: Labels) -> str:
        return f"{name} ({', '.join(format_settings(settings, labels))})" if settings else name

    default_labels: dict[str, str] = {}  # by the user's label
    for row, default_name, settings in zip(rows, default_names, qualifiers, strict=True):
        default_label = format_label(default_name, settings, Labels())
        name = labels.get_label(default_name, format_method_name(row.first_group, labels, hidden_keys))
        row.label = labels.get_label(default_label, format_label(name, settings, labels))
        recipe_settings = {key: value for key, value in settings.items() if key not in ENVIRONMENT_KEYS}
        row.published_label = labels.get_label(
            format_label(default_name, recipe_settings, Labels()), format_label(name, recipe_settings, labels)
        )
        if default_labels.setdefault(row.label, default_label) != default_label:
            raise UserError(f"--labels names both {default_labels[row.label]} and {default_label} {row.label!r}.")
    shared_settings = {key: rows[0].overrides[key] for key in shared_keys if not _get_implying_option(rows[0], key)}
    return format_settings(shared_settings, labels)


def _get_implying_option(row: MethodRow, key: str) -> str | None:
    """Return the custom option whose class or code `key` names, or None for any other key."""
    if key.endswith(IMPLEMENTATION_KEY_SUFFIXES):
        return format_value(get_setting(row.first_group, _get_parent_key(key))) or "none"
    return None
