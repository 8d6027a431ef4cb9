"""Convert the arguments of `train_run` and `run_sweep` to the values that the command line would give."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cmo_bench.config.overrides import COLUMN_KEYS, PATH_KEYS, Overrides, quote_override_value, to_builtin_value
from cmo_bench.errors import UserError

# Hydra parses any other unquoted text as a number, a keyword or a sweep, or rejects it.
UNQUOTED_STRING_PATTERN = re.compile(r"(?!(true|false|null|inf|nan)$)[a-z_/][\w./-]*", re.ASCII | re.IGNORECASE)


def normalize_overrides(overrides: Mapping[str, Any]) -> Overrides:
    """Convert path-like values to strings, tuples to lists, and NumPy values to built-in types."""
    if not isinstance(overrides, Mapping) or not all(isinstance(key, str) for key in overrides):
        raise UserError(f"overrides must map keys to values, such as {{'trainer.epochs': 3}}, got {overrides!r}.")
    for key, value in overrides.items():
        if isinstance(value, Mapping) and "." not in key:
            raise UserError(f"{key} cannot be a mapping. Use dotted keys, such as {{'trainer.epochs': 3}}.")
    return {key.lstrip("+"): to_builtin_value(value) for key, value in overrides.items()}


def resolve_config_directory(path: str | os.PathLike[str] | None) -> Path | None:
    if path is None:
        return None
    directory = Path(path).expanduser().resolve()
    if not directory.is_dir():
        raise UserError(f"config_directory={os.fspath(path)} is not a directory.")
    return directory


def format_overrides(overrides: Overrides) -> list[str]:
    """Return the `key=value` arguments that parse back to `overrides`."""
    return [
        f"{key}={value if key in PATH_KEYS + COLUMN_KEYS and isinstance(value, str) else _format_value(value)}"
        for key, value in overrides.items()
    ]


def _format_value(value: Any) -> str:
    if isinstance(value, str):
        return value if UNQUOTED_STRING_PATTERN.fullmatch(value) else quote_override_value(value)
    if isinstance(value, list):
        return f"[{','.join(map(_format_value, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{name}:{_format_value(item)}" for name, item in value.items()) + "}"
    return "null" if value is None else str(value).lower()


def format_command_line(overrides: Overrides, config_directory: Path | None, trust: bool, reuse: bool) -> list[str]:
    """Return the command that is equivalent to `train_run` with these arguments."""
    return [
        "cmo-bench",
        *format_overrides(overrides),
        *(["--config-dir", str(config_directory)] if config_directory else []),
        *(["--trust"] if trust else []),
        *(["--reuse"] if reuse else []),
    ]
