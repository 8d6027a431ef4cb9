"""Match each row to a baseline row, and compute its gain over that baseline."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from cmo_bench.errors import UserError
from cmo_bench.reporting.columns import get_row_settings, matches_value
from cmo_bench.reporting.run_groups import MetricStatistics, RunGroup
from cmo_bench.reporting.table_metrics import Metric


class Gain(NamedTuple):
    points: float
    interval: tuple[float, float] | None  # the 95% confidence interval; needs two samples on each side


class NoBaselineError(UserError):
    """No row matches the requested baseline."""


def compute_gain(candidate: RunGroup, baseline: RunGroup, split: str, metric: Metric) -> Gain | None:
    """Return the difference of the means, or None if either is undefined.

    Groups pooled over several values of a setting are compared in pairs, at the values that both have.
    So are two scorings of the same runs, such as a post-hoc correction and its uncorrected row.
    """
    if shared_paths := candidate.run_paths & baseline.run_paths:
        candidate, baseline = candidate.select_runs(shared_paths), baseline.select_runs(shared_paths)
    candidate_statistics, baseline_statistics = (row.compute_statistics(split, metric) for row in (candidate, baseline))
    if not (candidate_statistics and baseline_statistics):
        return None
    candidate_means, baseline_means = (row.compute_member_means(split, metric) for row in (candidate, baseline))
    if len(candidate_means | baseline_means) <= 1:
        if not shared_paths:
            return _compute_welch_gain(candidate_statistics, baseline_statistics)
        candidate_means, baseline_means = (_get_run_values(row, split, metric) for row in (candidate, baseline))
    differences = [mean - baseline_means[value] for value, mean in candidate_means.items() if value in baseline_means]
    if not differences:
        return Gain(candidate_statistics.mean - baseline_statistics.mean, None)
    mean, std, pair_count = MetricStatistics.from_values(differences)
    return Gain(mean, None if std is None else _compute_interval(mean, std**2 / pair_count, pair_count - 1))


def _get_run_values(group: RunGroup, split: str, metric: Metric) -> dict[str, float]:
    values = {str(run.directory): metric.get_value(run.result, split) for run in group.finished_runs}
    return {path: value for path, value in values.items() if value is not None}


def _compute_welch_gain(candidate: MetricStatistics, baseline: MetricStatistics) -> Gain:
    points = candidate.mean - baseline.mean
    if candidate.std is None or baseline.std is None:
        return Gain(points, None)
    candidate_variance = candidate.std**2 / candidate.sample_count
    baseline_variance = baseline.std**2 / baseline.sample_count
    variance = candidate_variance + baseline_variance  # of the difference of the means
    if variance == 0:
        return Gain(points, (points, points))
    degrees_of_freedom = variance**2 / (
        candidate_variance**2 / (candidate.sample_count - 1) + baseline_variance**2 / (baseline.sample_count - 1)
    )
    return Gain(points, _compute_interval(points, variance, degrees_of_freedom))


def _compute_interval(mean: float, variance: float, degrees_of_freedom: float) -> tuple[float, float]:
    from scipy.special import stdtrit

    half_width = float(stdtrit(degrees_of_freedom, 0.975)) * math.sqrt(variance)
    return mean - half_width, mean + half_width


def find_baselines(rows: Sequence[RunGroup], columns: Sequence[str], baseline: str) -> list[int | None]:
    """Return the index of each row's baseline: its own if it matches `baseline`, None if there is no unique one.

    `baseline` is a method directory's name, or key=value pairs. A row's baseline has the row's dataset
    fingerprint, unless a pair has a dataset key. Of several, it is the one that differs in the fewest `columns`.
    """
    requested_settings = dict(pair.partition("=")[::2] for pair in re.split(r"[,\s]+", baseline.strip()))
    row_settings = [get_row_settings(row) for row in rows]
    if "=" in baseline:
        matching_indices = [
            index
            for index, settings in enumerate(row_settings)
            if all(matches_value(settings.get(key), text) for key, text in requested_settings.items())
        ]
    else:
        directory_name = baseline.rstrip("/").rpartition("/")[2]
        matching_indices = [
            index for index, row in enumerate(rows) if directory_name in (row.metadata.method, row.directory_name)
        ]
    if "correction" not in requested_settings:  # a corrected row matches whatever its uncorrected row matches
        matching_indices = [index for index in matching_indices if row_settings[index]["correction"] == "none"]
    if not matching_indices:
        raise NoBaselineError(f"No row matches --baseline {baseline}. Pass settings such as augmentation=none.")
    compared_keys = [key for key in columns if key not in requested_settings]
    allow_other_data = any(key.startswith("dataset") for key in requested_settings)

    def count_differences(first: dict[str, Any], second: dict[str, Any]) -> int:
        return sum(first[key] != second[key] for key in compared_keys if key in first and key in second)

    def find_nearest_baseline(settings: dict[str, Any]) -> int | None:
        distances = {
            index: count_differences(row_settings[index], settings)
            for index in matching_indices
            if allow_other_data or row_settings[index]["data"] == settings["data"]
        }
        min_distance = min(distances.values(), default=0)
        nearest_indices = [index for index, distance in distances.items() if distance == min_distance]
        return nearest_indices[0] if len(nearest_indices) == 1 else None

    return [
        index if index in matching_indices else find_nearest_baseline(settings)
        for index, settings in enumerate(row_settings)
    ]
