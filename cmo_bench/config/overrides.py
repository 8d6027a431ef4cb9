"""Parse `key=value` overrides with Hydra's grammar, and expand a sweep into one mapping per job."""

import contextlib
import itertools
import math
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, IntervalSweep, Quote, QuotedString, Sweep
from hydra.errors import HydraException

from cmo_bench.config.groups import GROUPS, list_group_options
from cmo_bench.config.yaml_files import MAX_DEPTH
from cmo_bench.errors import UserError
from cmo_bench.pretrained import is_weights_reference

Overrides = dict[str, Any]

PATH_KEYS = ("dataset.root", "dataset.image_directory", "model.weights", "out", "source")
COLUMN_KEYS = ("dataset.path_column", "dataset.label_column", "dataset.split_column", "dataset.group_column")
MAX_JOBS = 10_000


class ParsedOverride(NamedTuple):
    key: str
    options: list[Any]  # empty for an interval
    sweep: Sweep | None = None  # Hydra's choice, range or interval, with its tags


def expand_overrides(overrides: Sequence[str], multirun: bool = False) -> list[Overrides]:
    """Return every combination of the swept values. The last occurrence of a key takes precedence."""
    values = {key: options for key, options, _ in (parse_override(override, multirun) for override in overrides)}
    for key, options in values.items():
        if not options:
            raise UserError(f"{key} is an interval, which only cmo-bench search accepts. List values, or use range().")
        if len(options) > 1 and not multirun:
            raise UserError(f"{key} has several values. Train with -m to sweep them, or write a list as [a,b].")
    if (job_count := math.prod(map(len, values.values()))) > MAX_JOBS:
        raise UserError(f"This sweep has {job_count:,} jobs, and the limit is {MAX_JOBS:,}.")
    return [dict(zip(values, combination, strict=True)) for combination in itertools.product(*values.values())]


def to_builtin_value(value: Any) -> Any:
    """Convert paths, tuples, and NumPy or OmegaConf values to the types that YAML has."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return {key: to_builtin_value(item) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [to_builtin_value(item) for item in value]
    return value


def parse_override(override: str, multirun: bool) -> ParsedOverride:
    key, separator, text = override.partition("=")
    # Hydra's `+` would silently accept a misspelled key, so it is ignored.
    key = key.lstrip("+")
    if not separator or not key or not text:
        raise UserError(f"{override!r} is not a setting. Write key=value, with no spaces around the =.")
    if key in PATH_KEYS + COLUMN_KEYS or (key == "model.name" and is_weights_reference(text)):
        return ParsedOverride(key, _parse_paths(text, allow_sweep=multirun and key != "out"))
    _check_limits(key, text)
    try:
        parsed_override = OverridesParser.create().parse_override(f"key={text}")
        value = parsed_override.value()
        if not parsed_override.is_sweep_override():
            return ParsedOverride(key, [value])
        if isinstance(value, IntervalSweep):
            return ParsedOverride(key, [], value)
        if isinstance(value, Glob):
            options: list[Any] = value.filter(list_group_options(key) if key in GROUPS else [])
        else:
            options = list(itertools.islice(parsed_override.sweep_iterator(), MAX_JOBS + 1))
    except (HydraException, ArithmeticError, ValueError):
        raise UserError(f"Cannot read the value in {override!r}. Quote text that has special characters.") from None
    if not options:
        raise UserError(f"{override!r} sweeps over nothing.")
    options = [option.text if isinstance(option, QuotedString) else option for option in options]
    return ParsedOverride(key, options, value if isinstance(value, Sweep) else None)


def _check_limits(key: str, text: str) -> None:
    """Run before Hydra's parser, which recurses on brackets and materializes a range to shuffle or sort it."""
    depths = itertools.accumulate((character in "([{") - (character in ")]}") for character in text)
    if max(depths) > MAX_DEPTH:
        raise UserError(f"The value of {key} exceeds the limit of {MAX_DEPTH} levels of nesting.")
    for start in (match.start() for match in re.finditer(r"\brange\s*\(", text)):
        call = re.match(r"range\s*\((?:[^()]|\([^()]*\))*\)", text[start:])
        value_count = 0
        with contextlib.suppress(
            HydraException, ArithmeticError, ValueError
        ):  # reported when the whole value is parsed
            sweep = OverridesParser.create().parse_override(f"key={call[0] if call else ''}").sweep_iterator()
            value_count = sum(1 for _ in itertools.islice(sweep, MAX_JOBS + 1))
        if value_count > MAX_JOBS:
            raise UserError(f"{key}={text} has too many values for a sweep: the limit is {MAX_JOBS:,}.")


def quote_override_value(text: str) -> str:
    """Quote `text` as one value in Hydra's grammar."""
    return QuotedString(text, Quote.single).with_quotes()


def _parse_paths(text: str, allow_sweep: bool) -> list[Any]:
    """Parse paths and column names literally, since Hydra's grammar rejects spaces, `=` and non-ASCII letters."""
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" and text[0] not in text[1:-1]:
        return [text[1:-1]]
    if allow_sweep and not Path(text).expanduser().exists():
        return [path.strip("'\"") for path in text.split(",")]
    return [None if text == "null" else text]
