"""Run a search in batches of trials. The run directories are its only state."""

import contextlib
import itertools
import logging
import shlex
from collections.abc import Iterator, Sequence

from cmo_bench.call_arguments import format_overrides
from cmo_bench.config.compose import ConfigComposer
from cmo_bench.config.search_space import SearchSpace
from cmo_bench.errors import UserError
from cmo_bench.jobs import JobOptions, ReadDataset
from cmo_bench.launchers.base import Launcher
from cmo_bench.launchers.local import LocalLauncher
from cmo_bench.metrics import format_percent
from cmo_bench.ranks import is_distributed_launch
from cmo_bench.search.sampler import RANDOM_TRIAL_COUNT, SettingsSampler
from cmo_bench.search.trials import Trial, TrialPlanner
from cmo_bench.training import enter_training_scope

log = logging.getLogger(__name__)

# If none of this many trials has trained, the cause is probably a fixed override or the environment.
MAX_UNTRAINED_TRIALS = 20


def run_search(
    space: SearchSpace,
    launcher: Launcher,
    composer: ConfigComposer,
    options: JobOptions,
    *,
    trial_count: int,
    trials_per_batch: int,
) -> list[Trial]:
    """Return up to `trial_count` trials, after training those of their runs that are unfinished.

    Scores are reported in trial order after each batch, so the trials depend neither on the launcher nor on the order
    in which jobs end, and a larger `trial_count` only appends trials.
    """
    if is_distributed_launch():
        raise UserError("A search cannot run under torchrun. Use --jobs N.")
    sampler = SettingsSampler(space.dimensions)
    planner = TrialPlanner(space, composer, options, is_local=isinstance(launcher, LocalLauncher))
    trials: list[Trial] = []
    suggestions = itertools.islice(enumerate(iter(sampler.suggest_settings, None), start=1), trial_count)
    batch_size = max(RANDOM_TRIAL_COUNT, trials_per_batch)  # random trials depend on no score
    with enter_training_scope(composer.config_directory), _deduplicate_job_notes():
        while batch := [planner.plan_trial(*suggestion) for suggestion in itertools.islice(suggestions, batch_size)]:
            _train_batch(batch, launcher, planner.read_dataset)
            for trial in batch:
                score = trial.compute_score()
                sampler.report_score(trial.settings, score)
                outcome = trial.get_status() if score is None else f"validation {format_percent(score)}"
                settings = shlex.join(format_overrides(trial.settings))
                log.info(f"Trial {trial.number} of {trial_count}: {settings}  {outcome}")
            trials += batch
            batch_size = trials_per_batch
            has_finished_run = any(job.run.is_finished for trial in trials for job in trial.jobs)
            if len(trials) >= MAX_UNTRAINED_TRIALS and not has_finished_run:
                return trials
    if len(trials) < trial_count:
        log.info(f"The sampler found no untried settings after {len(trials)} trials.")
    return trials


def _train_batch(batch: Sequence[Trial], launcher: Launcher, read_dataset: ReadDataset) -> None:
    # Trials that differ only in an unused key have the same runs.
    pending_jobs = {job.run.path: job for trial in batch for job in trial.list_pending_jobs()}
    if pending_jobs:
        log.info(f"\nTrials {batch[0].number} to {batch[-1].number}, runs to train: {len(pending_jobs)}")
        try:
            launcher.run_jobs(list(pending_jobs.values()), read_dataset)
        except KeyboardInterrupt:
            raise KeyboardInterrupt("Repeat the same command to resume the search.") from None


@contextlib.contextmanager
def _deduplicate_job_notes() -> Iterator[None]:
    """Log each note of `prepare_jobs` once per search, instead of once per trial."""
    logged_messages = set()

    def accept_new_record(record: logging.LogRecord) -> bool:
        is_new = record.getMessage() not in logged_messages
        logged_messages.add(record.getMessage())
        return is_new

    jobs_logger = logging.getLogger("cmo_bench.jobs")
    jobs_logger.addFilter(accept_new_record)
    try:
        yield
    finally:
        jobs_logger.removeFilter(accept_new_record)
