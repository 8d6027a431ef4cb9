"""Find runs and group them into table rows. A group's runs have the same recipe, data and source code."""

import collections
import csv
import dataclasses
import json
import os
import statistics
from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cmo_bench.errors import UserError
from cmo_bench.reporting.table_metrics import Metric
from cmo_bench.runs import RunDirectory, RunMetadata


class MetricStatistics(NamedTuple):
    mean: float
    std: float | None  # the sample standard deviation; None for a single sample
    sample_count: int

    @classmethod
    def from_values(cls, values: Sequence[float]) -> "MetricStatistics":
        return cls(statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else None, len(values))


class FinishedRun(NamedTuple):
    directory: RunDirectory
    seed: int
    result: dict[str, Any]


class LearningCurve(NamedTuple):
    epochs: list[int]  # counted from 1
    values: list[float]


@dataclass
class RunGroup:
    """The seeds of one recipe on one dataset."""

    metadata: RunMetadata  # of any one of its runs
    source_digest: str | None = None  # set if another group differs from this one only in its source code
    pooled_digests: set[str] = field(default_factory=set)  # conflicting digests that --reuse accepted
    diverged_runs: list[tuple[RunDirectory, int]] = field(default_factory=list)  # with the seed
    finished_runs: list[FinishedRun] = field(default_factory=list)  # excludes diverged runs
    incomplete_runs: list[tuple[RunDirectory, int]] = field(default_factory=list)  # without a result
    source: "RunGroup | None" = None  # the group of the recipe's source run, if that is among the reported runs
    pooled_key: str | None = None  # the setting of --pool
    members: "dict[str, RunGroup]" = field(default_factory=dict)  # the merged groups, by their value of `pooled_key`

    @property
    def results(self) -> list[dict[str, Any]]:
        return [run.result for run in self.finished_runs]

    @property
    def directory_name(self) -> str:
        return f"{self.metadata.method}-{self.metadata.hash}"

    @property
    def seeds(self) -> set[int]:
        return {run.seed for run in self.finished_runs} | {
            seed for _, seed in self.diverged_runs + self.incomplete_runs
        }

    @property
    def run_paths(self) -> set[Path]:
        return {run.directory.path for run in self.finished_runs}

    def select_runs(self, paths: Set[Path]) -> "RunGroup":
        return dataclasses.replace(
            self,
            finished_runs=[run for run in self.finished_runs if run.directory.path in paths],
            members={value: member.select_runs(paths) for value, member in self.members.items()},
        )

    def select_seeds(self, seeds: Set[int]) -> "RunGroup":
        return dataclasses.replace(
            self,
            finished_runs=[run for run in self.finished_runs if run.seed in seeds],
            diverged_runs=[(run, seed) for run, seed in self.diverged_runs if seed in seeds],
            incomplete_runs=[(run, seed) for run, seed in self.incomplete_runs if seed in seeds],
        )

    def compute_statistics(self, split: str, metric: Metric) -> MetricStatistics | None:
        """Return the statistics of `metric` over the seeds, or None if it is undefined on `split`.

        The seeds of one pooled value are not independent, so with several values each one's mean is a sample.
        """
        if len(member_means := self.compute_member_means(split, metric)) > 1:
            return MetricStatistics.from_values(list(member_means.values()))
        values = [metric.get_value(result, split) for result in self.results if result[split]]
        defined_values = [value for value in values if value is not None]
        return MetricStatistics.from_values(defined_values) if values and defined_values == values else None

    def compute_member_means(self, split: str, metric: Metric) -> dict[str, float]:
        summaries = {value: member.compute_statistics(split, metric) for value, member in self.members.items()}
        return {value: summary.mean for value, summary in summaries.items() if summary}

    def compute_class_accuracies(self, split: str) -> NDArray[np.float64]:
        """Return each class's mean accuracy, or NaN for a class without images in `split`."""
        members = [member for member in self.members.values() if any(result[split] for result in member.results)]
        accuracies = [member.compute_class_accuracies(split) for member in members]
        return np.array(accuracies or [result[split]["per_class"] for result in self.results], float).mean(0)

    def has_learning_curve(self) -> bool:
        """A probe and a post-hoc correction have no epochs of their own."""
        recipe = self.metadata.recipe
        has_epochs = "trainer.epochs" in recipe and "correction" not in recipe
        return has_epochs and any(run.directory.metrics_file.is_file() for run in self.finished_runs)

    def read_learning_curve(self, column: str) -> LearningCurve:
        """Read `column` of metrics.csv. Each point is the mean over the seeds that have a value at that epoch."""
        values_by_epoch = collections.defaultdict(list)
        for run in self.finished_runs:
            if run.directory.metrics_file.is_file():
                for row in csv.DictReader(run.directory.metrics_file.read_text(encoding="utf-8").splitlines()):
                    if row.get(column):
                        values_by_epoch[int(row["epoch"]) + 1].append(float(row[column]))
        epochs = sorted(values_by_epoch)
        return LearningCurve(epochs, [float(np.mean(values_by_epoch[epoch])) for epoch in epochs])

    def collect_notes(self) -> list[str]:
        members = {f"{self.pooled_key}={value} " if value else "": member for value, member in self.members.items()}
        notes = []
        for prefix, member in (members or {"": self}).items():
            notes += [f"{prefix}seed {seed} diverged and is excluded" for _, seed in member.diverged_runs]
            notes += [f"{prefix}seed {seed} {run.get_status()}" for run, seed in member.incomplete_runs]
        caveats = (caveat for result in self.results for caveat in result.get("caveats", []))
        notes += [caveat.removesuffix(".") for caveat in dict.fromkeys(caveats)]
        if self.pooled_digests:
            notes.append(f"pools source digests {' and '.join(sorted(self.pooled_digests))}")
        if "imported" in self.metadata.recipe:
            notes.append("imported, so its epoch may have been chosen on the test set")
        if "-auto" in self.metadata.recipe.get("correction", ""):
            notes.append("τ was selected on the validation set")
        environments = [
            environment
            for result in self.results
            for environment in (result["environment"], *result["environment"].get("before_resuming", []))
        ]
        for key in ("precision", "world_size"):
            if len(values := sorted({str(environment.get(key)) for environment in environments})) > 1:
                notes.append(f"pools {key.replace('_', ' ')} {' and '.join(values)}")
        return notes


def find_runs(paths: Iterable[Path]) -> Iterator[RunDirectory]:
    """Yield the runs under `paths` in sorted order, following symbolic links but not cycles."""
    for path in paths:
        if not path.is_dir():
            raise UserError(f"{path} is not a directory.")
        visited_paths = set()
        for directory, subdirectories, file_names in os.walk(path, followlinks=True):
            if is_run := "run.json" in file_names:
                yield RunDirectory(Path(directory))
            real_path = os.path.realpath(directory)
            subdirectories[:] = [] if is_run or real_path in visited_paths else sorted(subdirectories)
            visited_paths.add(real_path)


def group_runs(runs: Iterable[RunDirectory], errors: list[str], pool_digests: bool = False) -> list[RunGroup]:
    """Return the groups in the order of their first run. Unreadable and duplicate runs are described in `errors`."""
    loaded_runs = []
    for run in runs:
        try:
            loaded_runs.append((run, run.read_metadata(), run.read_result() if run.is_finished else None))
        except UserError as error:
            errors.append(str(error))

    groups: dict[tuple[str, str | None], RunGroup] = {}
    entries = []
    digests = _find_conflicting_digests([metadata for _, metadata, _ in loaded_runs])
    for (run, metadata, result), digest in zip(loaded_runs, digests, strict=True):
        group_digest = None if pool_digests else digest
        group = groups.setdefault((_get_group_key(metadata), group_digest), RunGroup(metadata, group_digest))
        if pool_digests and digest:
            group.pooled_digests.add(digest)
        entries.append((run, metadata, result, group))

    counted_runs: dict[tuple[str, int, str | None], RunDirectory] = {}
    # Finished runs come first, so that they take precedence over unfinished copies.
    for run, metadata, result, group in sorted(entries, key=lambda entry: (entry[2] is None, entry[1].seed)):
        counted_run = counted_runs.setdefault((metadata.hash, metadata.seed, group.source_digest), run)
        if counted_run is not run:
            if result and counted_run.path.resolve() != run.path.resolve():
                errors.append(f"{run.path} is the same run as {counted_run.path}, which is the one counted.")
        elif result and result.get("diverged"):
            group.diverged_runs.append((run, metadata.seed))
        elif result:
            group.finished_runs.append(FinishedRun(run, metadata.seed, result))
        else:
            group.incomplete_runs.append((run, metadata.seed))
    groups_by_directory = {f"{metadata.method}-{metadata.hash}": group for _, metadata, _, group in entries}
    for group in groups.values():
        group.source = groups_by_directory.get(group.metadata.recipe.get("source", ""))
    return [row for group in groups.values() for row in (group, *_build_corrected_groups(group, errors))]


def _build_corrected_groups(group: RunGroup, errors: list[str]) -> list[RunGroup]:
    """Return a group for each post-hoc correction that `evaluate --save` stored in the runs of `group`."""
    runs_by_correction = collections.defaultdict(list)
    for run in group.finished_runs:
        for name in run.directory.list_corrections():
            try:
                runs_by_correction[name].append(run._replace(result=run.directory.read_corrected_result(name)))
            except UserError as error:
                errors.append(str(error))
    metadata = group.metadata
    return [
        dataclasses.replace(
            group,
            metadata=dataclasses.replace(
                metadata, recipe=metadata.recipe | {"correction": name}, departures=[*metadata.departures, "correction"]
            ),
            finished_runs=runs,
            diverged_runs=[],
            incomplete_runs=[],
        )
        for name, runs in sorted(runs_by_correction.items())
        if runs
    ]


def _find_conflicting_digests(run_metadata: Sequence[RunMetadata]) -> list[str | None]:
    """Return each run's source digest if a run with equal recipe, data and version has another, or else None."""
    keys = [(_get_group_key(metadata), metadata.version) for metadata in run_metadata]
    digests = collections.defaultdict(set)
    for key, metadata in zip(keys, run_metadata, strict=True):
        if metadata.source_digest:
            digests[key].add(metadata.source_digest)
    return [
        metadata.source_digest if len(digests[key]) > 1 else None
        for key, metadata in zip(keys, run_metadata, strict=True)
    ]


def _get_group_key(metadata: RunMetadata) -> str:
    return json.dumps([metadata.recipe, metadata.data], sort_keys=True)
