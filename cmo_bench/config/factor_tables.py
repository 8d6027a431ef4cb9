"""Recipe values that depend on the imbalance factor, written as `{by_imbalance_factor: {100: 0.4, 10: 0.2}}`."""

import math
from typing import Any

from cmo_bench.errors import UserError
from cmo_bench.validation import Positive, validate_value

TABLE_KEY = "by_imbalance_factor"


def resolve_factor_tables(value: Any, imbalance_factor: Any, path: tuple[str, ...] = ()) -> Any:
    """Replace each table within `value` by its entry for the factor that is nearest on a logarithmic scale.

    `path` holds the keys that lead to `value`, for error messages.
    """
    if isinstance(value, list):
        return [resolve_factor_tables(item, imbalance_factor, path) for item in value]
    if not isinstance(value, dict):
        return value
    if TABLE_KEY not in value:
        return {key: resolve_factor_tables(item, imbalance_factor, (*path, str(key))) for key, item in value.items()}
    table = value[TABLE_KEY]
    if not (isinstance(table, dict) and table and all(type(key) in (int, float) and key > 0 for key in table)):
        raise UserError(f"{TABLE_KEY} must map factors to values, such as {{100: 0.4, 10: 0.2}}, not {table!r}.")
    if imbalance_factor is None:
        raise UserError(
            f"{'.'.join(path)} is a {TABLE_KEY} table, but this dataset has no dataset.imbalance_factor. "
            "Set a single value."
        )
    factor = validate_value(imbalance_factor, Positive, "dataset.imbalance_factor")
    return table[min(table, key=lambda table_factor: abs(math.log(table_factor / factor)))]
