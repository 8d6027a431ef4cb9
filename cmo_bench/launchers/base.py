"""The launcher interface, and the steps that the launchers share."""

import dataclasses
import enum
import gc
import logging
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from cmo_bench.errors import RunBusyError, SoftLockError, UserError, format_error_summary
from cmo_bench.jobs import Job, ReadDataset
from cmo_bench.storage import LOCK_POLL_SECONDS
from cmo_bench.training import train_job

if TYPE_CHECKING:
    from cmo_bench.engine.runtime import Runtime

log = logging.getLogger(__name__)


class Launcher(Protocol):
    def run_jobs(self, jobs: Sequence[Job], read_dataset: ReadDataset) -> None:
        """Train `jobs`, and return when all have ended. A job that fails writes failure.txt and stops no other."""


class JobStatus(enum.IntEnum):
    """The result of one attempt. The values are exit statuses."""

    SUCCEEDED = 0
    FAILED = 1
    LOCKED = 75  # EX_TEMPFAIL: another process holds the run's lock


def register_jobs(jobs: Sequence[Job]) -> None:
    """Write the metadata of each new run, so that a report lists it before it starts."""
    for job in jobs:
        if not job.run.metadata_file.exists():
            job.write_metadata()


def try_train_job(
    job: Job, read_dataset: ReadDataset, runtime: "Runtime | None" = None, *, is_concurrent: bool = False
) -> JobStatus:
    """Train `job`, logging and recording any error. A child process omits `runtime`, to resolve it for its device."""
    from cmo_bench import build

    status = JobStatus.FAILED
    try:
        dataset = read_dataset(job.config.dataset)
        runtime = runtime or build.build_runtime(job.config, dataset)
        train_job(job, dataset, dataclasses.replace(runtime, is_concurrent=is_concurrent))
        status = JobStatus.SUCCEEDED
    except RunBusyError as error:
        log.info(f"{error} Deferring it.")
        status = JobStatus.LOCKED
    except SoftLockError as error:  # not recorded, since another process may own the run directory
        log.error(f"error: {error}")
    except Exception as error:
        log.error(f"error: {error}", exc_info=not isinstance(error, UserError | OSError))
        job.run.record_failure(format_error_summary(error))
    gc.collect()  # reference cycles hold the job's tensors, and the next job needs their memory
    return status


def wait_until_unlocked(job: Job) -> None:
    log.info(f"Waiting for the process that is training {job.run}.")
    while not job.run.is_finished:
        try:
            with job.run.acquire_lock():
                return
        except RunBusyError:
            time.sleep(LOCK_POLL_SECONDS)


def require_output_directory(job: Job) -> None:
    """Stop the sweep if `out` no longer exists, since the next job would recreate it and split the results."""
    if not Path(job.config.out).expanduser().is_dir():
        raise UserError(f"The sweep stopped: out={job.config.out} no longer exists. Repeat it with the new location.")
