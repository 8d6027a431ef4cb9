"""A trial is one value per searched key, with one job per seed. It reads only validation scores."""

import contextlib
import dataclasses
import functools
import itertools
import statistics
from dataclasses import dataclass, field

from cmo_bench.config.compose import ConfigComposer
from cmo_bench.config.diagnostics import format_controlling_settings
from cmo_bench.config.groups import GROUPS
from cmo_bench.config.identity import get_effective_settings
from cmo_bench.config.overrides import Overrides
from cmo_bench.config.schema import DatasetConfig
from cmo_bench.config.search_space import Choice, SearchSpace
from cmo_bench.errors import NAN_LOSS_MESSAGE, MissingDataError, UserError
from cmo_bench.jobs import Job, JobOptions, check_reusable, prepare_jobs, read_dataset
from cmo_bench.sweep import MAX_CACHED_DATASETS
from cmo_bench.training import validate_jobs

# The trainer raises on a NaN loss, so the run has a failure.txt instead of a result.json.
NAN_STATUS_PREFIX = f"failed: {NAN_LOSS_MESSAGE}"


def _get_job_status(job: Job) -> str:
    """Return the run's status. A NaN loss is "diverged", since the same source code would only reproduce it."""
    status = job.run.get_status()
    if status.startswith(NAN_STATUS_PREFIX) and (
        job.allow_reuse or job.run.read_metadata().source_digest == job.metadata.source_digest
    ):
        return "diverged"
    return status


@dataclass(frozen=True)
class Trial:
    number: int  # counted from 1
    settings: Overrides
    jobs: list[Job] = field(default_factory=list)
    error: UserError | None = None  # why the settings are invalid, in which case `jobs` is empty

    def get_status(self) -> str:
        """Return "finished" if every seed has a score, or else the reason why the trial has none."""
        if self.error:
            return f"invalid: {self.error}"
        return next((status for status in map(_get_job_status, self.jobs) if status != "finished"), "finished")

    def list_pending_jobs(self) -> list[Job]:
        return [job for job in self.jobs if _get_job_status(job) not in ("finished", "diverged")]

    def read_validation_scores(self, metric: str) -> list[float]:
        """Return `metric` for each seed of a finished trial. The list is empty for a shot group without classes."""
        scores = (job.run.read_result()["validation"][metric] for job in self.jobs)
        return [score for score in scores if score is not None]

    def compute_score(self) -> float | None:
        """Return the mean macro accuracy, or None unless every seed has one: omitting a seed would bias the mean."""
        return statistics.fmean(self.read_validation_scores("macro")) if self.get_status() == "finished" else None


class TrialPlanner:
    """Converts settings to validated jobs, and ensures that all trials are scored on the same validation split."""

    def __init__(self, space: SearchSpace, composer: ConfigComposer, options: JobOptions, is_local: bool) -> None:
        self.read_dataset = functools.lru_cache(MAX_CACHED_DATASETS)(read_dataset)
        self._space, self._composer, self._options = space, composer, options
        self._is_local = is_local  # whether the jobs train on this machine's devices
        self._first_trial: Trial | None = None  # the first valid one

    def plan_trial(self, number: int, settings: Overrides) -> Trial:
        """Invalid `settings` set `Trial.error`. An error that applies to the entire search raises `UserError`."""
        trial = self._prepare_trial(number, settings)
        if trial.error:
            return trial
        if self._first_trial is None:
            self._first_trial = trial
            self._check_group_options(settings)
            self._check_unused_keys(trial)
        self._check_data(trial)
        check_reusable(trial.jobs)
        try:
            self._validate_pending_jobs(trial.list_pending_jobs())
        except UserError as error:
            return Trial(number, settings, error=error)
        return trial

    def _prepare_trial(self, number: int, settings: Overrides) -> Trial:
        # A source code conflict must stop the search, so `plan_trial` checks for it outside this handler.
        options = dataclasses.replace(self._options, allow_reuse=True)
        try:
            jobs = prepare_jobs(self._space.list_job_overrides(settings), self._composer, self.read_dataset, options)
        except MissingDataError:
            raise
        except UserError as error:
            return Trial(number, settings, error=error)
        jobs = [dataclasses.replace(job, allow_reuse=self._options.allow_reuse) for job in jobs]
        return Trial(number, settings, jobs)

    def _validate_pending_jobs(self, jobs: list[Job]) -> None:
        if not jobs:  # replaying finished runs does not import torch
            return
        from cmo_bench import build

        validate_jobs(jobs, self.read_dataset)
        if self._is_local:
            build.build_runtime(jobs[0].config, self.read_dataset(jobs[0].config.dataset))

    def _check_group_options(self, settings: Overrides) -> None:
        """Check before training each option that can select other data, through its YAML or its source run."""
        for key, dimension in self._space.dimensions.items():
            if key in (*GROUPS, "source") and isinstance(dimension, Choice):
                for option in dimension.options:
                    self._check_data(self._prepare_trial(0, settings | {key: option}))

    def _check_unused_keys(self, trial: Trial) -> None:
        """Refuse a searched key that has no effect, whichever options the other searched keys select."""
        trial_settings = get_effective_settings(trial.jobs[0].config)
        unused_keys = trial.settings.keys() - trial_settings.keys()
        candidates = (
            dimension.list_representative_values(trial.settings[key])
            for key, dimension in self._space.dimensions.items()
        )
        for values in itertools.product(*candidates):
            if not unused_keys:
                return
            overrides = self._space.list_job_overrides(dict(zip(self._space.dimensions, values, strict=True)))[0]
            with contextlib.suppress(UserError):  # an invalid combination uses no key
                unused_keys -= get_effective_settings(self._composer.compose(overrides).config).keys()
        if unused_keys:
            key = min(unused_keys)
            raise UserError(
                f"{key} cannot be searched: it has no effect with {format_controlling_settings([key], trial_settings)}."
                " Select an option that uses it, or remove it."
            )

    def _check_data(self, trial: Trial) -> None:
        first_trial = self._first_trial
        assert first_trial
        for job, first_job in zip(trial.jobs, first_trial.jobs, strict=False):
            if job.metadata.data != first_job.metadata.data:
                keys = [key for key, value in trial.settings.items() if value != first_trial.settings[key]]
                raise UserError(
                    f"{' and '.join(keys)} cannot be searched: the values select different data or splits. "
                    "Set one value, or override the dataset settings that differ."
                )
            if "validation" not in self.read_dataset(job.config.dataset).evaluation_splits:
                raise UserError(_describe_missing_validation_split(job.config.dataset))


def _describe_missing_validation_split(dataset: DatasetConfig) -> str:
    cause, remedy = "these settings", "Custom data needs all three splits: train, val and test."
    if dataset.imbalance_profile == "step":
        cause = "dataset.imbalance_profile=step"
        remedy = "That profile trains on every image of half the classes. Use dataset.imbalance_profile=exponential."
    return (
        f"dataset={dataset.kind} has no validation split with {cause}, and search never scores the test split.\n"
        f"{remedy}"
    )
