"""Train further seeds of a stored run, from its directory alone."""

import functools
import itertools
import logging
from collections.abc import Sequence

from cmo_bench.config.compose import ConfigComposer
from cmo_bench.config.overrides import Overrides
from cmo_bench.config.presets import describe_method
from cmo_bench.jobs import Job, JobOptions, make_seed_job, read_dataset
from cmo_bench.runs import RunDirectory
from cmo_bench.training import complete_job, enter_training_scope

log = logging.getLogger(__name__)


def repeat_run(
    run: RunDirectory, seeds: Sequence[int], overrides: Overrides, *, trust: bool, options: JobOptions
) -> list[RunDirectory]:
    """Train each of `seeds` with the config and the hash of `run`, and return their directories.

    Args:
        run: The stored run.
        seeds: If empty, the first seed above that of `run` that has no directory in `out`.
        overrides: Values for keys outside the hash. `out` defaults to the output directory that contains `run`.
        trust: Import custom components from the run's code/ directory.
        options: The options of the new jobs.
    """
    # Without trust, code/ stays off sys.path, where its files would shadow installed modules.
    config_directory = run.code_directory.resolve() if trust and run.code_directory.is_dir() else None
    composer = ConfigComposer(config_directory, trust)
    read_cached_dataset = functools.cache(read_dataset)
    # For a run that was moved out of <out>/<dataset>/<method>/, which leaves no `out` to derive from its path.
    metadata, path = run.read_metadata(), run.path.resolve()
    if path.parts[-3:-1] != (metadata.recipe["dataset"], f"{metadata.method}-{metadata.hash}"):
        overrides = {"out": str(path.parent)} | overrides

    def make_job_for_seed(seed: int) -> Job:
        return make_seed_job(run, seed, composer, read_cached_dataset, options, overrides)

    with enter_training_scope(config_directory):
        seeds = seeds or [_find_unused_seed(make_job_for_seed(metadata.seed + 1))]
        jobs = [make_job_for_seed(seed) for seed in dict.fromkeys(seeds)]
        log.info(describe_method(jobs[0].config))
        try:
            for job in jobs:
                complete_job(job, read_cached_dataset)
        except KeyboardInterrupt:
            raise KeyboardInterrupt(f"To resume, repeat the command with seed={','.join(map(str, seeds))}.") from None
    return [job.run for job in jobs]


def _find_unused_seed(first_job: Job) -> int:
    """Return the first seed, from that of `first_job`, whose run directory does not exist."""
    method_directory = first_job.run.path.parent
    seeds = itertools.count(first_job.config.seed)
    return next(seed for seed in seeds if not (method_directory / f"seed{seed}").exists())
