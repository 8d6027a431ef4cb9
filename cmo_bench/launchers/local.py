"""Run jobs on this machine: sequentially, in one process each, or interleaved on a shared GPU.

torch is imported inside the functions, so that a launcher can be created before the jobs are validated.
"""

import dataclasses
import functools
import logging
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cmo_bench.datasets.dataset import InMemorySplit
from cmo_bench.errors import TERMINATED_EXIT_STATUS
from cmo_bench.jobs import Job, ReadDataset, read_dataset
from cmo_bench.launchers.base import (
    JobStatus,
    register_jobs,
    require_output_directory,
    try_train_job,
    wait_until_unlocked,
)
from cmo_bench.logging_setup import log_line_prefix
from cmo_bench.signals import interrupt_on_sigterm
from cmo_bench.training import enter_training_scope

if TYPE_CHECKING:
    from cmo_bench.engine.runtime import Runtime

log = logging.getLogger(__name__)

Runtimes = Mapping[Path, "Runtime"]  # by run directory


@dataclass(frozen=True)
class LocalLauncher:
    """Runs up to `max_concurrent_jobs` jobs at a time. A job that another process has locked is deferred."""

    max_concurrent_jobs: int = 1

    def run_jobs(self, jobs: Sequence[Job], read_dataset: ReadDataset) -> None:
        from cmo_bench import build

        runtimes = {job.run.path: build.build_runtime(job.config, read_dataset(job.config.dataset)) for job in jobs}
        register_jobs(jobs)
        launch_jobs = self._select_launch_function(jobs, read_dataset, runtimes)
        while jobs:
            locked_jobs = launch_jobs(jobs)
            for job in locked_jobs:
                wait_until_unlocked(job)
            jobs = [job for job in locked_jobs if not job.run.is_finished]

    def _select_launch_function(
        self, jobs: Sequence[Job], read_dataset: ReadDataset, runtimes: Runtimes
    ) -> Callable[[Sequence[Job]], list[Job]]:
        """Return a function that attempts each given job once, and returns those that were locked."""
        limit = self.max_concurrent_jobs
        if limit == 1:
            return functools.partial(_run_jobs_sequentially, read_dataset, runtimes)
        if _can_share_gpu(jobs, read_dataset, runtimes):
            log.info(f"Up to {limit} jobs share {runtimes[jobs[0].run.path].device}, in one process.")
            return functools.partial(_run_jobs_interleaved, read_dataset, runtimes, limit)
        log.info(f"Up to {limit} jobs run at once, each in a separate process.")
        return functools.partial(_run_jobs_in_processes, limit)


def _run_jobs_sequentially(read_dataset: ReadDataset, runtimes: Runtimes, jobs: Sequence[Job]) -> list[Job]:
    locked_jobs = []
    for job_number, job in enumerate(jobs, start=1):
        log.info(f"\nJob {job_number} of {len(jobs)}")
        if try_train_job(job, read_dataset, runtimes[job.run.path]) is JobStatus.LOCKED:
            locked_jobs.append(job)
        require_output_directory(job)
    return locked_jobs


def _can_share_gpu(jobs: Sequence[Job], read_dataset: ReadDataset, runtimes: Runtimes) -> bool:
    """Whether one process can feed all `jobs`: they use one GPU and CUDA graphs, and decode no files."""
    return len({runtime.device for runtime in runtimes.values()}) == 1 and all(
        runtimes[job.run.path].use_cuda_graph
        and _count_selectable_gpus(job) <= 1
        and isinstance(read_dataset(job.config.dataset).train, InMemorySplit)
        for job in jobs
    )


def _count_selectable_gpus(job: Job) -> int:
    """Return the number of GPUs that the launcher may assign to `job`: 0 if `trainer.device` names one device."""
    import torch

    return torch.cuda.device_count() if job.config.trainer.device in ("auto", "cuda") else 0


def _run_jobs_interleaved(
    read_dataset: ReadDataset, runtimes: Runtimes, max_concurrent_jobs: int, jobs: Sequence[Job]
) -> list[Job]:
    from cmo_bench.launchers.interleaved import run_interleaved_tasks, yield_to_scheduler

    locked_jobs = []

    def run_job(job: Job, job_number: int) -> None:
        log_line_prefix.set(f"[job {job_number}] ")
        runtime = dataclasses.replace(runtimes[job.run.path], yield_control=yield_to_scheduler)
        if try_train_job(job, read_dataset, runtime, is_concurrent=True) is JobStatus.LOCKED:
            locked_jobs.append(job)
        require_output_directory(job)

    tasks = [functools.partial(run_job, job, job_number) for job_number, job in enumerate(jobs, start=1)]
    # The jobs' scopes overlap without nesting, so the first to end would undo the settings that the others need.
    enclosing_runtime = max(runtimes.values(), key=lambda runtime: runtime.compile)
    with enclosing_runtime.activate():
        run_interleaved_tasks(tasks, max_concurrent_jobs, enclosing_runtime.device)
    return locked_jobs


def _run_jobs_in_processes(max_concurrent_jobs: int, jobs: Sequence[Job]) -> list[Job]:
    # A fork server imports torch once for all jobs and, unlike this process, has never initialized CUDA.
    context: Any = multiprocessing.get_context("spawn" if sys.platform == "win32" else "forkserver")
    context.set_forkserver_preload([__name__, "cmo_bench.build", "cmo_bench.engine.loop", "torch._dynamo"])
    process_count = min(max_concurrent_jobs, len(jobs))
    queued_jobs, free_indices = list(enumerate(jobs, start=1)), list(range(process_count))
    running_jobs: dict[Any, tuple[multiprocessing.process.BaseProcess, int, Job]] = {}  # by process sentinel
    locked_jobs = []
    try:
        while queued_jobs or running_jobs:
            while queued_jobs and free_indices:
                (job_number, job), process_index = queued_jobs.pop(0), free_indices.pop(0)
                child_job = _assign_resources(job, process_index, process_count)
                process = context.Process(target=_run_child_process, args=(child_job, job_number, process_count))
                process.start()
                running_jobs[process.sentinel] = process, process_index, job
            for sentinel in wait(list(running_jobs)):
                process, process_index, job = running_jobs.pop(sentinel)
                process.join()
                free_indices.append(process_index)
                require_output_directory(job)
                if process.exitcode == JobStatus.LOCKED:
                    locked_jobs.append(job)
                elif process.exitcode and not job.run.is_finished:  # killed, for example by the OOM killer
                    job.run.record_failure(f"its process ended with status {process.exitcode}")
    finally:
        for process, _, _ in running_jobs.values():
            process.terminate()
        for process, _, _ in running_jobs.values():
            process.join()
    return locked_jobs


def _assign_resources(job: Job, process_index: int, process_count: int) -> Job:
    """Resolve `trainer.device` to a GPU in round-robin order, and `trainer.workers` to a fraction of the cores."""
    from cmo_bench.engine.cpu import count_cores
    from cmo_bench.engine.runtime import MAX_DEFAULT_WORKER_COUNT

    trainer = job.config.trainer
    if gpu_count := _count_selectable_gpus(job):
        trainer = dataclasses.replace(trainer, device=f"cuda:{process_index % gpu_count}")
    if trainer.workers == "auto":
        trainer = dataclasses.replace(trainer, workers=min(MAX_DEFAULT_WORKER_COUNT, count_cores() // process_count))
    return dataclasses.replace(job, config=dataclasses.replace(job.config, trainer=trainer))


def _run_child_process(job: Job, job_number: int, process_count: int) -> None:
    import torch

    from cmo_bench.engine.cpu import get_thread_limit

    # On Ctrl-C the parent sends SIGTERM, and a second interruption would abort the save.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    torch.set_num_threads(max(get_thread_limit() // process_count, 1))
    log_line_prefix.set(f"[job {job_number}] ")
    try:
        with interrupt_on_sigterm(), enter_training_scope(job.config_directory):
            status = try_train_job(job, read_dataset, is_concurrent=True)
    except KeyboardInterrupt:
        sys.exit(TERMINATED_EXIT_STATUS)
    if status is JobStatus.LOCKED:
        sys.exit(status)


def _exit_with_parent() -> None:
    """Block until the sweep's process ends, even by SIGKILL, and then end this one."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(JobStatus.FAILED)
