"""Submit jobs through one of Hydra's launcher plugins, such as submitit for Slurm."""

import atexit
import functools
import importlib.util
import logging
import os
import pickle
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from omegaconf import DictConfig

from cmo_bench.config.overrides import quote_override_value
from cmo_bench.errors import UserError, format_error_summary
from cmo_bench.jobs import Job, ReadDataset, read_dataset
from cmo_bench.launchers.base import (
    JobStatus,
    register_jobs,
    require_output_directory,
    try_train_job,
    wait_until_unlocked,
)
from cmo_bench.storage import write_file
from cmo_bench.training import enter_training_scope

log = logging.getLogger(__name__)

DEFAULT_MAX_NUM_TIMEOUT = 20  # Hydra's default of 0 never requeues a Slurm job that times out


@dataclass(frozen=True)
class HydraPluginLauncher:
    """Runs a Hydra sweep over the job indices. `hydra_overrides` holds `hydra/launcher=NAME` and its options."""

    hydra_overrides: Sequence[str]

    def run_jobs(self, jobs: Sequence[Job], read_dataset: ReadDataset) -> None:
        output_directory = Path(jobs[0].config.out).expanduser().absolute()
        log_directory = output_directory / ".launcher" / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
        try:
            with hydra.initialize(config_path=None, job_name="cmo_bench", version_base="1.3"):
                self._submit_jobs(jobs, log_directory)
        except HydraException as error:
            has_submitit = importlib.util.find_spec("submitit") is not None
            hint = "" if has_submitit else " The submitit launchers need pip install '.[slurm]'."
            raise UserError(f"{format_error_summary(error).rstrip('.')}.{hint}") from None
        require_output_directory(jobs[0])

    def _submit_jobs(self, jobs: Sequence[Job], log_directory: Path) -> None:
        launcher_config = hydra.compose(overrides=list(self.hydra_overrides), return_hydra_config=True).hydra.launcher
        _require_single_task(launcher_config)
        default_overrides = [
            f"hydra.sweep.dir={quote_override_value(log_directory.as_posix())}",
            "hydra.output_subdir=null",
            "hydra/job_logging=none",
        ]
        if "max_num_timeout" in launcher_config:
            default_overrides.append(f"hydra.launcher.max_num_timeout={DEFAULT_MAX_NUM_TIMEOUT}")
        overrides = [*default_overrides, *self.hydra_overrides, f"+job=range(0,{len(jobs)})"]

        register_jobs(jobs)
        for index, job in enumerate(jobs):  # not in the task function, which Hydra copies into every submission
            write_file(log_directory / f"job{index}.pickle", pickle.dumps(job))
        log.info(f"Launching {len(jobs)} jobs. The launcher's logs are in {log_directory}.")
        task_function = functools.partial(_run_submitted_job, log_directory, Path.cwd())
        hydra_instance = GlobalHydra.instance().hydra
        assert hydra_instance is not None
        try:
            hydra_instance.multirun(None, task_function, overrides, with_log_configuration=False)
        except HydraException:
            raise
        except Exception as error:  # a canceled or lost job, which the results table lists
            log.error(f"error: the launcher reports: {format_error_summary(error)}")


def _require_single_task(launcher_config: DictConfig) -> None:
    for key in ("tasks_per_node", "nodes"):
        if (value := launcher_config.get(key) or 1) > 1:
            raise UserError(
                f"hydra.launcher.{key}={value} starts several tasks per job, which cannot train one run together.\n"
                "Set it to 1. For one run on several GPUs, use torchrun --nproc-per-node N -m cmo_bench."
            )


def _run_submitted_job(log_directory: Path, working_directory: Path, task_config: DictConfig) -> None:
    os.chdir(working_directory)
    job = pickle.loads((log_directory / f"job{task_config.job}.pickle").read_bytes())
    with enter_training_scope(job.config_directory):
        while (status := try_train_job(job, read_dataset)) is JobStatus.LOCKED:
            wait_until_unlocked(job)
    if (status is JobStatus.FAILED or job.run.has_diverged()) and "SUBMITIT_FOLDER" in os.environ:
        _fail_submitit_job()


def _fail_submitit_job() -> None:
    """Exit with status 1, but only after submitit has stored a result.

    Hydra swallows an exception, and an earlier exit would stop the launcher from waiting for the other jobs.
    """
    logger = logging.getLogger("submitit")
    logger.setLevel(logging.WARNING)  # suppresses "Job completed successfully"
    logger.error("Job failed")
    atexit.register(os._exit, JobStatus.FAILED)
