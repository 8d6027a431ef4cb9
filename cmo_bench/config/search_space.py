"""Parse the overrides of a search into fixed settings, seeds and searched dimensions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hydra.core.override_parser.types import IntervalSweep, RangeSweep

from cmo_bench.config.identity import HASH_EXCLUDED_KEYS
from cmo_bench.config.overrides import Overrides, ParsedOverride, parse_override
from cmo_bench.errors import UserError

SIGNIFICANT_DIGITS = 3


@dataclass(frozen=True)
class Interval:
    """The numbers from `low` to `high`, inclusive. Integer bounds select integers."""

    low: float
    high: float
    is_logarithmic: bool

    def decode_sample(self, sample: float) -> float:
        """Round `sample` relative to the interval's width or, on a log scale, to `sample` if that is smaller."""
        scale = min(self.high - self.low, sample if self.is_logarithmic else math.inf)
        rounded = round(sample, SIGNIFICANT_DIGITS - 1 - math.floor(math.log10(scale)))
        return min(max(rounded, self.low), self.high)

    def list_representative_values(self, sample: float) -> list[float]:
        """Return `sample`, unless it is 0, which can disable other settings."""
        return [sample or self.high]


@dataclass(frozen=True)
class Choice:
    options: list[Any]
    is_ordered: bool  # whether adjacent options are similar, as in a range

    def decode_sample(self, sample: float) -> Any:
        return self.options[int(sample)]

    def list_representative_values(self, sample: Any) -> list[Any]:
        """Return the values that can enable different settings: every option, or of a range `sample` and the last."""
        return [sample, self.options[-1]] if self.is_ordered else self.options


Dimension = Interval | Choice


@dataclass(frozen=True)
class SearchSpace:
    fixed_overrides: Overrides
    dimensions: dict[str, Dimension]
    seeds: list[Any]  # empty without a seed override

    def list_job_overrides(self, settings: Overrides) -> list[Overrides]:
        """Return the overrides of each seed of the trial with these values of the dimensions."""
        overrides = self.fixed_overrides | settings
        return [overrides | {"seed": seed} for seed in self.seeds] or [overrides]


def parse_search_space(overrides: Sequence[str]) -> SearchSpace:
    """The last occurrence of a key takes precedence. The order of keys and of options does not affect the trials."""
    parsed_overrides = {parsed.key: parsed for parsed in (parse_override(item, multirun=True) for item in overrides)}
    seed_override = parsed_overrides.pop("seed", None)
    if seed_override and not seed_override.options:
        raise UserError("seed cannot be searched. List the seeds that each trial averages, such as seed=0,1.")
    fixed_overrides = {key: parsed.options[0] for key, parsed in parsed_overrides.items() if len(parsed.options) == 1}
    searched_keys = sorted(parsed_overrides.keys() - fixed_overrides.keys())
    if not searched_keys:
        raise UserError(
            "No override has values to search. Add one, such as 'optimizer.lr=tag(log,interval(0.01,1))' or "
            "loss=ce,bsce."
        )
    for key in searched_keys:
        if key.partition(".")[0] == "dataset":
            raise UserError(f"{key} cannot be searched: all trials must share one dataset and split. Set one value.")
        if key in HASH_EXCLUDED_KEYS - {"experiment", "source"}:
            raise UserError(f"{key} cannot be searched: all its values select the same run. Set one value.")
    dimensions = {key: _build_dimension(parsed_overrides[key]) for key in searched_keys}
    return SearchSpace(fixed_overrides, dimensions, seed_override.options if seed_override else [])


def _build_dimension(parsed: ParsedOverride) -> Dimension:
    key, options, sweep = parsed
    tags = sweep.tags if sweep else set()
    if unknown_tags := sorted(tags - {"log"}):
        raise UserError(f"{key} has the unknown tag {unknown_tags[0]}. The only tag is log.")
    if isinstance(sweep, IntervalSweep):
        assert sweep.start is not None
        assert sweep.end is not None
        return _build_interval(key, sweep.start, sweep.end, "log" in tags)
    if "log" in tags:
        if isinstance(sweep, RangeSweep) and isinstance(options[0], int) and abs(sweep.step) == 1:
            return _build_interval(key, min(options), max(options), is_logarithmic=True)
        raise UserError(f"tag(log, ...) in {key} needs an interval, or a range of integers with step 1.")
    if isinstance(sweep, RangeSweep):
        # Hydra accumulates rounding errors, so a range of floats can yield 0.30000000000000004, or its exclusive stop.
        return Choice(sorted({round(option, 12) for option in options} - {sweep.stop}), is_ordered=True)
    return Choice(sorted(options, key=repr), is_ordered=False)


def _build_interval(key: str, low: float, high: float, is_logarithmic: bool) -> Interval:
    if not (low < high and math.isfinite(high - low)):
        raise UserError(f"The interval of {key} needs finite bounds in ascending order, got {low:g} and {high:g}.")
    if is_logarithmic and low <= 0:
        raise UserError(f"tag(log, ...) in {key} needs a lower bound above 0, got {low:g}.")
    return Interval(low, high, is_logarithmic)
