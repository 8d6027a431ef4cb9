"""Run a sequence of jobs through a launcher."""

import functools
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from cmo_bench.call_arguments import normalize_overrides, resolve_config_directory
from cmo_bench.config.compose import ConfigComposer
from cmo_bench.config.overrides import Overrides
from cmo_bench.errors import MissingDataError, UserError
from cmo_bench.jobs import Job, JobOptions, make_job, prepare_jobs, read_dataset, resolve_source_dataset
from cmo_bench.launchers.base import Launcher
from cmo_bench.ranks import is_distributed_launch
from cmo_bench.runs import RunDirectory
from cmo_bench.training import enter_training_scope, validate_jobs

log = logging.getLogger(__name__)

MAX_CACHED_DATASETS = 4


class SweepEntry(NamedTuple):
    overrides: Overrides
    job: Job | None  # None if the dataset is missing, since the run's hash depends on it


def run_sweep(
    job_overrides: Sequence[Mapping[str, Any]],
    launcher: Launcher,
    *,
    config_directory: str | os.PathLike[str] | None = None,
    trust: bool = False,
    reuse: bool = False,
    command_line: Sequence[str] = (),
) -> list[RunDirectory]:
    """Validate every job, then launch those whose run is unfinished.

    Args:
        job_overrides: One mapping per job, as `train_run` takes.
        launcher: A `LocalLauncher` or a `HydraPluginLauncher`.
        config_directory, trust, reuse: As for `train_run`.
        command_line: The command to record in each run.json.

    Returns:
        The distinct runs, in order. A failed or diverged job raises nothing: check `RunDirectory.get_status`.
    """
    if is_distributed_launch():
        raise UserError("A sweep cannot run under torchrun. Start each run separately, or use --jobs N.")
    composer = ConfigComposer(resolve_config_directory(config_directory), trust)
    read_cached_dataset = functools.lru_cache(MAX_CACHED_DATASETS)(read_dataset)
    options = JobOptions(allow_reuse=reuse, command_line=command_line)
    with enter_training_scope(composer.config_directory):
        jobs = prepare_jobs(list(map(normalize_overrides, job_overrides)), composer, read_cached_dataset, options)
        pending_jobs = [job for job in jobs if not job.run.is_finished]
        log.info(f"{len(jobs)} runs, of which {len(jobs) - len(pending_jobs)} already finished.")
        if pending_jobs:
            validate_jobs(pending_jobs, read_cached_dataset)
            try:
                launcher.run_jobs(pending_jobs, read_cached_dataset)
            except KeyboardInterrupt:
                raise KeyboardInterrupt("Repeat the same command to resume the unfinished runs.") from None
    return [job.run for job in jobs]


def list_sweep_jobs(job_overrides: Sequence[Overrides], config_directory: Path | None, trust: bool) -> list[SweepEntry]:
    """Return one entry per distinct run, without training or downloading."""
    composer = ConfigComposer(config_directory, trust)
    read_cached_dataset = functools.lru_cache(MAX_CACHED_DATASETS)(functools.partial(read_dataset, download=False))
    entries: dict[object, SweepEntry] = {}
    with enter_training_scope(config_directory):
        configs = [composer.compose(overrides) for overrides in job_overrides]
        for note in dict.fromkeys(note for composed in configs for note in composed.notes):
            log.info(note)
        for overrides, (config, _, _) in zip(job_overrides, configs, strict=True):
            try:
                config = resolve_source_dataset(config, read_cached_dataset, trust)
                job = make_job(config, read_cached_dataset(config.dataset), composer)
                entries.setdefault(job.run.path, SweepEntry(overrides, job))
            except MissingDataError:
                entries.setdefault(repr(config), SweepEntry(overrides, None))
    return list(entries.values())
