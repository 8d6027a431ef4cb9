"""Select a table's setting columns: the keys that differ between rows and are not implied by another key."""

from collections.abc import Sequence
from typing import Any

from cmo_bench.reporting.run_groups import RunGroup
from cmo_bench.runs import HASH_OMITTED_DEFAULTS

# Shown whenever they differ, in this order. Other settings are shown if a user overrode them.
PRIMARY_COLUMNS = (
    "dataset",
    "dataset.imbalance_factor",
    "experiment",
    "method",
    "model",
    "loss",
    "reweight",
    "augmentation",
    "optimizer",
    "trainer.epochs",
    "correction",
)
VALUE_ONLY_LABEL_KEYS = ("dataset", "method", "loss", "augmentation", "model", "model.name", "optimizer")
# The option's name identifies a custom component, so these are shown only if nothing else distinguishes two rows.
IMPLEMENTATION_KEY_SUFFIXES = ("._target_", ".code")
RESNET32_WIDTH = 16
# A recipe omits these groups when they have their default option.
OMITTED_DEFAULTS = {"method": "supervised", "optimizer": "sgd", "correction": "none"}


def get_row_settings(row: RunGroup) -> dict[str, Any]:
    settings = {
        **OMITTED_DEFAULTS,
        **row.metadata.recipe,
        "experiment": row.metadata.experiment or "none",
        "data": row.metadata.data,
    }
    if "trainer.epochs" not in settings:  # a probe has no optimizer
        del settings["optimizer"]
    if "dataset.imbalance_factor" in settings:
        settings.setdefault("dataset.imbalance_profile", HASH_OMITTED_DEFAULTS["dataset.imbalance_profile"])
    return settings | ({"source_digest": row.source_digest} if row.source_digest else {})


def get_setting(row: RunGroup, key: str) -> Any:
    """Return the value of `key`, including a default that the recipe omits, or None if it does not apply."""
    if key in row.metadata.recipe:
        return row.metadata.recipe[key]
    if key == "model.width" and row.metadata.recipe["model"] == "resnet32":
        return RESNET32_WIDTH
    is_row_setting = key in ("optimizer", "dataset.imbalance_profile")  # these do not apply to every run
    return get_row_settings(row).get(key, None if is_row_setting else HASH_OMITTED_DEFAULTS.get(key))


def get_column_value(row: RunGroup, key: str) -> Any:
    """Return the value that heads the column of `row` for `--columns KEY`. Each timm network has its own column."""
    value = get_setting(row, key)
    return get_setting(row, "model.name") if (key, value) == ("model", "timm") else value


def matches_value(value: Any, text: str) -> bool:
    try:
        return float(value) == float(text)
    except (TypeError, ValueError):
        return format_value(value) == text


def find_differing_keys(rows: Sequence[RunGroup]) -> list[str]:
    row_settings = [get_row_settings(row) for row in rows]
    overridden_keys = {
        key for row in rows for key in row.metadata.departures if not key.endswith(IMPLEMENTATION_KEY_SUFFIXES)
    }
    keys = dict.fromkeys([*PRIMARY_COLUMNS, *(key for settings in row_settings for key in settings)])

    def has_multiple_values(key: str) -> bool:
        # A setting that some rows lack differs only if the others disagree or a user set it.
        values = {
            format_value(settings.get(key)) for settings in row_settings if key in settings or key in overridden_keys
        }
        return len(values) > 1

    differing_keys = [key for key in keys if has_multiple_values(key)]
    column_keys = [key for key in differing_keys if key in PRIMARY_COLUMNS or key in overridden_keys]

    def count_distinct_rows(columns: list[str]) -> int:
        return len({tuple(format_value(settings.get(key)) for key in columns) for settings in row_settings})

    for key in differing_keys:  # distinguish recipes that differ only by a default that has since changed
        if key != "data" and count_distinct_rows([*column_keys, key]) > count_distinct_rows(column_keys):
            column_keys.append(key)
    dataset_keys = [key for key in column_keys if key.startswith("dataset")]
    if count_distinct_rows([*dataset_keys, "data"]) > count_distinct_rows(
        dataset_keys
    ):  # equal dataset settings, different fingerprints
        column_keys.append("data")
    return column_keys


def format_row_labels(rows: Sequence[RunGroup]) -> list[str]:
    """Return a short, distinct legend label for each row."""
    columns = find_differing_keys(rows)
    return [format_row_label(row, columns) or row.metadata.method for row in rows]


def format_row_label(row: RunGroup, columns: Sequence[str]) -> str:
    values = {key: format_value(get_row_settings(row).get(key)) for key in columns}
    parts = [
        value if key in VALUE_ONLY_LABEL_KEYS and value != "none" else f"{key.rpartition('.')[2]}={value}"
        for key, value in values.items()
        if value and (value != "none" or key == "augmentation")
    ]
    return ", ".join(parts).lstrip("_")  # matplotlib hides a label that starts with an underscore


def format_value(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(format_value, value))}]"
    if isinstance(value, dict):
        items = (f"{name}:{format_value(item)}" for name, item in value.items() if item is not None)
        return f"{{{','.join(items)}}}"
    if isinstance(value, bool):
        return str(value).lower()
    return "" if value is None else str(value)
