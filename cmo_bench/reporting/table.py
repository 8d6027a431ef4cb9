"""The results table, independent of its layout and output format."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from cmo_bench.reporting.columns import OMITTED_DEFAULTS, find_differing_keys, get_row_settings
from cmo_bench.reporting.display_names import Labels
from cmo_bench.reporting.gains import Gain, compute_gain, find_baselines
from cmo_bench.reporting.published import PublishedScores, find_published_scores
from cmo_bench.reporting.run_groups import RunGroup, group_runs
from cmo_bench.reporting.selection import filter_groups, pool_groups, validate_setting_key
from cmo_bench.reporting.table_metrics import DEFAULT_METRICS, OVERALL, Metric
from cmo_bench.runs import RunDirectory


@dataclass
class ResultsTable:
    """One row per run group. `errors` describes the runs that could not be included."""

    rows: list[RunGroup]
    columns: list[str]  # the settings that differ
    split: str
    errors: list[str]
    baselines: list[int | None] | None = None  # for each row, the index of its baseline row
    column_key: str | None = None  # the setting of --columns
    metrics: Sequence[Metric] = ()  # empty for the layout's default
    labels: Labels = field(default_factory=Labels)

    @classmethod
    def from_runs(
        cls,
        runs: Iterable[RunDirectory],
        split: str = "test",
        sort: bool = False,
        pool_digests: bool = False,
        conditions: Sequence[tuple[str, str]] = (),
        pooled_key: str | None = None,
    ) -> "ResultsTable":
        errors: list[str] = []
        if rows := group_runs(runs, errors, pool_digests):
            rows = filter_groups(rows, conditions)
            rows = pool_groups(rows, pooled_key) if pooled_key else rows
        columns = find_differing_keys(rows)
        if sort:
            rows.sort(key=lambda row: [_get_sort_key(get_row_settings(row).get(key)) for key in columns])
            rows.sort(key=lambda row: "source" in row.metadata.recipe)  # the first row is the figures' default baseline
        return cls(rows, columns, split, errors)

    def has_validation(self) -> bool:
        """Whether there are results, and all of them have validation scores."""
        results = [result for row in self.rows for result in row.results]
        return bool(results) and all(result["validation"] for result in results)

    def set_baseline(self, baseline: str) -> None:
        self.baselines = find_baselines(self.rows, self.columns, baseline)

    def set_column_key(self, key: str) -> None:
        validate_setting_key(self.rows, key, "--columns")
        self.column_key = key

    def get_baseline_index(self, index: int) -> int | None:
        """Return the index of the row that row `index` is compared with. A baseline has none."""
        return self.baselines[index] if self.baselines and self.baselines[index] != index else None

    def compute_gain(self, index: int, metric: Metric) -> Gain | None:
        if (baseline_index := self.get_baseline_index(index)) is None:
            return None
        return compute_gain(self.rows[index], self.rows[baseline_index], self.split, metric)

    def find_published_scores(self, index: int) -> PublishedScores | None:
        return find_published_scores(self.rows[index]) if self.split == "test" else None

    def collect_notes(self, index: int) -> list[str]:
        row = self.rows[index]
        notes = row.collect_notes()
        if row.finished_runs and not any(result[self.split] for result in row.results):
            notes.append(f"its data has no {self.split} set")
        elif row.finished_runs and self.split == "test":
            accuracies = next(result["test"]["per_class"] for result in row.results if result["test"])
            if None in accuracies:
                notes.append(f"only {len(accuracies) - accuracies.count(None)} of {len(accuracies)} classes scored")
        if self.baselines and self.baselines[index] is None:
            notes.append("no single baseline row has its data and is most like it")
        elif (baseline_index := self.get_baseline_index(index)) is not None:
            notes += self._iter_gain_notes(row, self.rows[baseline_index])
        return notes

    def _iter_gain_notes(self, row: RunGroup, baseline: RunGroup) -> Iterator[str]:
        values, baseline_values = (group.compute_member_means(self.split, OVERALL) for group in (row, baseline))
        if row.members and values.keys() != baseline_values.keys():
            if shared_values := ",".join(value for value in values if value in baseline_values):
                yield f"the gain is at {row.pooled_key}={shared_values} only"
            else:
                yield f"the baseline has no value of {row.pooled_key} in common"
        if shared_count := len(row.run_paths & baseline.run_paths):
            yield f"the gain is paired, over {shared_count} of the baseline's {len(baseline.run_paths)} runs"

    def build_entries(self) -> list[dict[str, Any]]:
        """Return the rows as JSON-compatible dictionaries, the input of the settings layout."""
        return [self._build_entry(index, row) for index, row in enumerate(self.rows)]

    def _build_entry(self, index: int, row: RunGroup) -> dict[str, Any]:
        metrics = self.metrics or DEFAULT_METRICS
        statistics = {metric.key: row.compute_statistics(self.split, metric) for metric in metrics}
        settings, published = get_row_settings(row), self.find_published_scores(index)
        baseline_index = self.get_baseline_index(index)

        def serialize_gain(metric: Metric) -> dict[str, Any] | None:
            gain = self.compute_gain(index, metric)
            return {"over_row": baseline_index + 1, **gain._asdict()} if gain and baseline_index is not None else None

        return {
            "row": index + 1,
            "method": row.metadata.method,
            "settings": {key: settings.get(key) for key in self.columns},
            "n": len(row.finished_runs),
            "seeds": [run.seed for run in row.finished_runs],
            "diverged_seeds": [seed for _, seed in row.diverged_runs],
            **({"pooled_values": list(row.compute_member_means(self.split, OVERALL))} if row.members else {}),
            **{key: summary and {"mean": summary.mean, "sd": summary.std} for key, summary in statistics.items()},
            "gain": serialize_gain(OVERALL),
            **({"gains": {metric.key: serialize_gain(metric) for metric in metrics}} if self.metrics else {}),
            "published": published and published.accuracies["macro"],
            "notes": self.collect_notes(index),
        }


def _get_sort_key(value: Any) -> tuple[int, float, str]:
    """Order the default options first, then numbers, then strings."""
    if value in (None, "ce", "exponential", *OMITTED_DEFAULTS.values()):
        return 0, 0, ""
    return (1, value, "") if isinstance(value, int | float) else (2, 0, str(value))
