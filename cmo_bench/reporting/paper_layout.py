"""Lay a results table out as papers do: methods as rows, and a setting's values or the metrics as columns."""

import collections
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from cmo_bench.reporting.columns import format_value, get_column_value
from cmo_bench.reporting.gains import Gain
from cmo_bench.reporting.method_rows import MethodRow, arrange_rows
from cmo_bench.reporting.published import PublishedScores
from cmo_bench.reporting.run_groups import MetricStatistics, RunGroup
from cmo_bench.reporting.table import ResultsTable
from cmo_bench.reporting.table_metrics import DEFAULT_METRICS, OVERALL, Metric

MISSING_TEXT = "–"
PUBLISHED_MARK = "†"


class Cell(NamedTuple):
    text: str
    detail: str = ""  # the standard deviation or the interval
    is_best: bool = False


class Row(NamedTuple):
    label: str
    cells: list[Cell]


class Heading(NamedTuple):
    text: str
    span: int = 1


@dataclass
class PaperTable:
    """Formatted but unescaped text. The last of `header_rows` has one heading for each cell of a row."""

    caption: str
    label_heading: str
    header_rows: list[list[Heading]]
    rows: list[Row]
    published_rows: list[Row] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class Unit(NamedTuple):
    suffix: str = ""
    divisor: float = 1
    decimals: int = 1

    def format_number(self, value: float, sign: str = "") -> str:
        return f"{value / self.divisor:{sign}.{self.decimals}f}"


def build_paper_tables(table: ResultsTable) -> list[PaperTable]:
    """Return the table of scores and, if any row has a baseline, the table of gains."""
    layout = PaperLayout(table)
    return [layout.build_score_table(), *filter(None, [layout.build_gain_table()])]


class PaperLayout:
    def __init__(self, table: ResultsTable) -> None:
        self.table, self.labels, self.key = table, table.labels, table.column_key
        self.rows, self.shared_settings = arrange_rows(table.rows, self.labels, self.key)
        self.column_values = self._list_column_values()
        metrics = table.metrics or ((OVERALL,) if self.key else DEFAULT_METRICS)
        self.statistics = {
            metric: [group.compute_statistics(table.split, metric) for group in table.rows] for metric in metrics
        }
        self.metrics = [metric for metric in metrics if any(self.statistics[metric])] or [metrics[0]]
        self.units = {metric: _select_unit(metric, self.statistics[metric]) for metric in self.metrics}
        self.columns = [(value, metric) for value in self.column_values for metric in self._list_metrics(value)]

    def build_score_table(self) -> PaperTable:
        best_indices = {column: self._find_best_indices(*column) for column in self.columns}

        def build_cell(index: int | None, value: str, metric: Metric) -> Cell:
            if index is None or not (statistics := self.statistics[metric][index]):
                return Cell(MISSING_TEXT)
            unit, has_spread = self.units[metric], statistics.std is not None and metric.key != "parameters"
            detail = f"± {unit.format_number(statistics.std or 0)}" if has_spread else ""
            return Cell(unit.format_number(statistics.mean), detail, index in best_indices[value, metric])

        rows = [
            Row(row.label, [build_cell(row.group_indices.get(value), value, metric) for value, metric in self.columns])
            for row in self.rows
        ]
        published_rows, citations = self._build_published_rows()
        notes = list(self._iter_notes())
        if any(best_indices[column] and len(self._collect_scores(*column)) > 1 for column in self.columns):
            notes.insert(0, "Rows on different data are ranked separately.")
        if published_rows:
            notes.insert(0, f"{PUBLISHED_MARK} Published top-1, at the best epoch ({'; '.join(citations)}).")
        header_rows = self._build_header_rows(has_metric_row=len(self.metrics) > 1)
        label_heading = "Recipe" if self.key == "method" else "Method"
        return PaperTable(self._format_caption(), label_heading, header_rows, rows, published_rows, notes)

    def build_gain_table(self) -> PaperTable | None:
        """Return one row per method and baseline. With `--columns`, each metric has a row of its own."""
        positions = {index: (row, value) for row in self.rows for value, index in row.group_indices.items()}
        comparisons: dict[str, dict[str, int]] = {}
        for index, (row, value) in positions.items():
            if (baseline_index := self.table.get_baseline_index(index)) is not None:
                baseline_row, baseline_value = positions[baseline_index]
                label = f"{row.label} vs. {baseline_row.label}"
                if baseline_value != value:
                    label += f" at {self._format_column_value(baseline_value)}"
                comparisons.setdefault(label, {})[value] = index

        def build_cell(index: int | None, metric: Metric) -> Cell:
            return _format_gain(None if index is None else self.table.compute_gain(index, metric), self.units[metric])

        rows = []
        for label, indices in comparisons.items():
            if self.key and len(self.metrics) > 1:
                rows += [
                    Row(
                        f"{label}: {self._format_metric(metric)}",
                        [build_cell(indices.get(value), metric) for value in self.column_values],
                    )
                    for metric in self.metrics
                ]
            else:
                rows.append(Row(label, [build_cell(indices.get(value), metric) for value, metric in self.columns]))
        rows = [row for row in rows if any(cell.text != MISSING_TEXT for cell in row.cells)]
        if not rows:
            return None
        pooled_key = self.table.rows[0].pooled_key
        method = f"paired t over {pooled_key}" if self._has_pooled_values() else "Welch's t over seeds"
        if not self._has_pooled_values() and any("correction" in group.metadata.recipe for group in self.table.rows):
            method += ", or paired t for a correction of the same runs"
        has_intervals = any(cell.detail for row in rows for cell in row.cells)
        caption = f"Difference from the baseline in {self._format_quantities()}"
        caption += (
            f", with 95% intervals ({method})." if has_intervals else ". An interval needs two samples on each side."
        )
        return PaperTable(caption, "Comparison", self._build_header_rows(has_metric_row=False), rows)

    def _list_column_values(self) -> list[str]:
        if not self.key:
            return [""]
        settings = [get_column_value(group, self.key) for group in self.table.rows]
        if all(type(value) in (int, float) for value in settings):
            settings.sort(reverse=self.key == "dataset.imbalance_factor")  # papers start with the hardest
        return list(dict.fromkeys(map(format_value, settings)))

    def _list_metrics(self, value: str) -> list[Metric]:
        """Return the metrics that are defined in a column. A mild imbalance has no few-shot class."""
        indices = [row.group_indices[value] for row in self.rows if value in row.group_indices]
        defined_metrics = [metric for metric in self.metrics if any(self.statistics[metric][i] for i in indices)]
        return defined_metrics or self.metrics[:1]

    def _format_column_value(self, value: str) -> str:
        return self.labels.format_option(self.key or "", value) or "Not set"

    def _format_metric(self, metric: Metric) -> str:
        return self.labels.get_label(metric.title) + self.units[metric].suffix + " ↓" * metric.is_lower_better

    def _build_header_rows(self, has_metric_row: bool) -> list[list[Heading]]:
        metric_row = [Heading(self._format_metric(metric)) for _, metric in self.columns]
        if not self.key:
            return [metric_row]
        spans = collections.Counter([value for value, _ in self.columns] if has_metric_row else self.column_values)
        return [
            [Heading(self.labels.format_key(self.key), spans.total())],
            [Heading(self._format_column_value(value), span) for value, span in spans.items()],
            *([metric_row] if has_metric_row else []),
        ]

    def _collect_scores(self, value: str, metric: Metric) -> dict[str, dict[int, float]]:
        """Return a column's scores at the printed precision, by data fingerprint and group index."""
        scores_by_fingerprint = collections.defaultdict[str, dict[int, float]](dict)
        for row in self.rows:
            index = row.group_indices.get(value)
            if index is not None and (statistics := self.statistics[metric][index]):
                score = float(self.units[metric].format_number(statistics.mean))
                scores_by_fingerprint[self.table.rows[index].metadata.data][index] = score
        return scores_by_fingerprint

    def _find_best_indices(self, value: str, metric: Metric) -> set[int]:
        """Return the groups that are best among two or more with the same data."""
        best_indices = set()
        for scores in self._collect_scores(value, metric).values():
            best_score = (min if metric.is_lower_better else max)(scores.values())
            best_indices |= {index for index, score in scores.items() if score == best_score and len(scores) > 1}
        return best_indices

    def _build_published_rows(self) -> tuple[list[Row], list[str]]:
        # Rows that differ only in their precision or data share one publication.
        scores_by_label = collections.defaultdict[str, dict[str, PublishedScores]](dict)
        for row in self.rows:
            for value, index in row.group_indices.items():
                if published := self.table.find_published_scores(index):
                    scores_by_label[row.published_label][value] = published
        rows, citations = [], []
        for label, scores in scores_by_label.items():
            cells = []
            for value, metric in self.columns:
                published = scores.get(value)
                # The benchmarks' test sets are balanced, so top-1 equals macro accuracy.
                accuracy = published and published.accuracies.get("macro" if metric.key == "top1" else metric.key)
                cells.append(Cell(f"{accuracy:.1f}" if accuracy else MISSING_TEXT))
                citations += [published.citation] if published and accuracy else []
            if any(cell.text != MISSING_TEXT for cell in cells):
                rows.append(Row(label + PUBLISHED_MARK, cells))
        return rows, list(dict.fromkeys(citations))

    def _has_pooled_values(self) -> bool:
        return any(len(group.members) > 1 for group in self.table.rows)

    def _format_quantities(self) -> str:
        def describe_metric(metric: Metric) -> str:
            if self.key and len(self.metrics) == 1 and metric in DEFAULT_METRICS[1:]:  # no heading names the metric
                return f"{metric.key}-shot {metric.description}"
            return metric.description + self.units[metric].suffix

        descriptions = {describe_metric(metric): metric.is_per_split for metric in self.metrics}
        first_score = next(filter(descriptions.get, descriptions), None)  # the time and the size have no split
        *first_descriptions, last_description = (
            f"{self.table.split} {text}" if text == first_score else text for text in descriptions
        )
        return " and ".join(filter(None, [", ".join(first_descriptions), last_description]))

    def _get_usual_sample(self) -> str:
        samples = collections.Counter(_describe_sample(group) for group in self.table.rows if group.finished_runs)
        return max(samples, key=samples.__getitem__, default="")

    def _format_caption(self) -> str:
        # These are not overrides, but a reader needs them. They are omitted if the rows or columns differ in them.
        context = [
            self.labels.format_setting(key, values.pop())
            for key in ("dataset", "dataset.imbalance_factor", "model")
            if len(values := {format_value(get_column_value(group, key)) for group in self.table.rows}) == 1
            and "" not in values
        ]
        quantities = self._format_quantities()
        caption = f"{quantities[0].upper()}{quantities[1:]} at the last epoch"
        if settings := dict.fromkeys([*context, *self.shared_settings]):
            caption += f": {', '.join(settings)}"
        sample = self._get_usual_sample()
        if len({_describe_sample(group) for group in self.table.rows if group.finished_runs}) > 1:
            return f"{caption}. Mean ± sd; {sample} unless noted."
        return f"{caption}." + (" One seed." if sample == "1 seed" else f" Mean ± sd over {sample}." if sample else "")

    def _iter_notes(self) -> Iterator[str]:
        """Yield each distinct note once, after the names of the rows that it applies to."""
        usual_sample = self._get_usual_sample()
        rows_by_note: dict[str, list[str]] = {}
        for row in self.rows:
            for note, values in self._collect_row_notes(row, usual_sample).items():
                columns = ", ".join(map(self._format_column_value, values))
                is_whole_row = len(values) == len(row.group_indices)
                rows_by_note.setdefault(note, []).append(row.label if is_whole_row else f"{row.label} at {columns}")
        for note, names in rows_by_note.items():
            is_whole_table = len(names) > 1 and names == [row.label for row in self.rows]
            yield f"{'All rows' if is_whole_table else '; '.join(names)}: {note.removesuffix('.')}."
        yield from self._iter_length_notes()
        if any(metric.key == "seconds" for metric in self.metrics):
            results = (result for group in self.table.rows for result in group.results)
            if len(devices := sorted({str(result["environment"].get("device_name")) for result in results})) > 1:
                yield f"The times are from different devices: {', '.join(devices)}."

    def _iter_length_notes(self) -> Iterator[str]:
        """Yield the epoch counts that recipes imply and no label shows, if they differ within a ranking."""
        labels_by_ranking = collections.defaultdict[tuple[str, str], dict[int, list[str]]](dict)
        for row in self.rows:
            for value, index in row.group_indices.items():
                recipe, data = self.table.rows[index].metadata.recipe, self.table.rows[index].metadata.data
                if "trainer.epochs" in recipe and "source" not in recipe and "trainer.epochs" not in row.overrides:
                    labels_by_ranking[value, data].setdefault(recipe["trainer.epochs"], []).append(row.label)
        values_by_note = collections.defaultdict[str, list[str]](list)
        for (value, _), labels_by_count in labels_by_ranking.items():
            if len(labels_by_count) > 1:
                note = "; ".join(f"{count} for {', '.join(labels)}" for count, labels in labels_by_count.items())
                values_by_note[note].append(value)
        for note, values in values_by_note.items():
            columns = ", ".join(map(self._format_column_value, values))
            yield f"Epochs: {note}." if set(values) == set(self.column_values) else f"Epochs at {columns}: {note}."

    def _collect_row_notes(self, row: MethodRow, usual_sample: str) -> dict[str, list[str]]:
        """Return the column values that each note of `row` applies to."""
        values_by_note = collections.defaultdict(list)
        for value, index in row.group_indices.items():
            group, notes = self.table.rows[index], self.table.collect_notes(index)
            if group.finished_runs and (sample := _describe_sample(group)) != usual_sample:
                notes.insert(0, sample)
            if "source" in group.metadata.recipe and any(metric.key == "seconds" for metric in self.metrics):
                notes.append("the time excludes the source run")
            for note in notes:
                values_by_note[note].append(value)
        return values_by_note


def _describe_sample(group: RunGroup) -> str:
    """Describe the independent samples of a mean, as in "3 seeds"."""
    members = {value: member for value, member in group.members.items() if member.finished_runs}
    counts = sorted({len(member.finished_runs) for member in members.values()} or {len(group.finished_runs)})
    seeds = "1 seed" if counts == [1] else f"{' or '.join(map(str, counts))} seeds"
    if not any(members):  # not pooled, or without the pooled setting
        return seeds
    return f"{group.pooled_key}={','.join(members)}, with {seeds}" + " each" * (len(members) > 1)


def _select_unit(metric: Metric, statistics: Sequence[MetricStatistics | None]) -> Unit:
    largest_mean = max((item.mean for item in statistics if item), default=0)
    if metric.key == "parameters":  # one decimal would print ResNet-32 as 0.5
        return Unit(" (M)", 1e6, decimals=2)
    if metric.key == "seconds":
        return Unit(" (s)") if largest_mean < 600 else Unit(" (min)", 60) if largest_mean < 36e3 else Unit(" (h)", 3600)
    return Unit()


def _format_gain(gain: Gain | None, unit: Unit) -> Cell:
    if gain is None:
        return Cell(MISSING_TEXT)
    bounds = ", ".join(unit.format_number(bound, "+") for bound in gain.interval or ())
    return Cell(unit.format_number(gain.points, "+"), f"[{bounds}]" if bounds else "")
