"""Train one run. torch is imported only once a job needs training, so invalid overrides fail quickly."""

import contextlib
import functools
import logging
import os
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cmo_bench.call_arguments import format_command_line, normalize_overrides, resolve_config_directory
from cmo_bench.config.components import add_import_path
from cmo_bench.config.compose import ConfigComposer
from cmo_bench.config.overrides import Overrides
from cmo_bench.datasets.dataset import Dataset
from cmo_bench.errors import UserError, format_error_summary
from cmo_bench.jobs import Job, JobOptions, ReadDataset, build_shot_groups, prepare_jobs, read_dataset
from cmo_bench.logging_setup import log_to_console, log_to_file
from cmo_bench.ranks import is_distributed_launch, is_main_rank
from cmo_bench.reporting.summary import DIVERGENCE_MESSAGE
from cmo_bench.runs import RunDirectory

if TYPE_CHECKING:
    from cmo_bench.engine.runtime import Runtime

log = logging.getLogger(__name__)

# torch reports these failures as plain RuntimeError, so only the message identifies them.
GRAPH_CAPTURE_ERROR_PATTERN = re.compile("CUDA.*captur")
WORKER_EXIT_ERROR_PATTERN = re.compile("DataLoader worker.*(killed|exited)|shared memory")

_training_lock = threading.RLock()


def train_run(
    overrides: Mapping[str, Any],
    *,
    config_directory: str | os.PathLike[str] | None = None,
    trust: bool = False,
    reuse: bool = False,
) -> RunDirectory:
    """Train a run, resume it if it is unfinished, or return it if it is finished.

    Progress goes to standard error. Calls from several threads run one at a time.

    Args:
        overrides: The command line's keys with Python values, such as `{"loss": "bsce", "trainer.epochs": 3}`.
        config_directory: A directory of custom components, as `--config-dir`.
        trust: Allow the `source` run to import custom classes, as `--trust`.
        reuse: Accept a stored run that other source code trained, as `--reuse`.

    Returns:
        The run directory, which is accepted wherever a path is.

    Raises:
        UserError: If an override or the dataset is invalid, or if the run diverged. A diverged run has a result.json.
    """
    overrides, directory = normalize_overrides(overrides), resolve_config_directory(config_directory)
    options = JobOptions(allow_reuse=reuse, command_line=format_command_line(overrides, directory, trust, reuse))
    run = train_from_overrides(overrides, ConfigComposer(directory, trust), options)
    if is_main_rank() and run.has_diverged():
        raise UserError(f"{DIVERGENCE_MESSAGE}\nThe result is in {run}.")
    return run


def train_from_overrides(overrides: Overrides, composer: ConfigComposer, options: JobOptions) -> RunDirectory:
    """Prepare and complete one job. Unlike `train_run`, return a diverged run without raising."""
    with enter_training_scope(composer.config_directory):
        read_cached_dataset = functools.cache(read_dataset)
        (job,) = prepare_jobs([overrides], composer, read_cached_dataset, options)
        complete_job(job, read_cached_dataset)
    return job.run


@contextlib.contextmanager
def enter_training_scope(config_directory: Path | None) -> Iterator[None]:
    """Set up logging and the import path. Other threads wait, since they share those and the global generators."""
    with _training_lock, log_to_console(), add_import_path(config_directory):
        yield


def complete_job(job: Job, read_dataset: ReadDataset) -> None:
    """Validate and train `job` in this process, unless its run is finished."""
    # Ranks on other nodes may not see the run directory, so under torchrun `train_job` asks rank 0.
    if job.run.is_finished and not is_distributed_launch():
        log.info("This run has already finished.")
        return

    from cmo_bench import build

    dataset = read_dataset(job.config.dataset)
    runtime = build.build_runtime(job.config, dataset)
    validate_jobs([job], read_dataset)
    train_job(job, dataset, runtime)


def validate_jobs(jobs: Sequence[Job], read_dataset: ReadDataset) -> None:
    """Build every job's components on the CPU, to raise `UserError` before the first job starts."""
    from cmo_bench import build

    model_cache: dict[Any, Any] = {}
    for job in jobs:
        # A checkpoint replaces the initial weights, and under torchrun only rank 0 knows whether one exists.
        load_weights = not (job.run.checkpoint_file.exists() or is_distributed_launch())
        class_counts = read_dataset(job.config.dataset).class_counts
        build.validate_components(job.config, class_counts, load_weights=load_weights, model_cache=model_cache)


def train_job(job: Job, dataset: Dataset, runtime: "Runtime") -> None:
    """Train `job`, resuming from checkpoint.pt if it exists, and write result.json.

    Raises `RunBusyError` if another process holds the run's lock.
    """
    from cmo_bench import build
    from cmo_bench.engine.loop import run_training_loop

    config, run = job.config, job.run
    with runtime.activate(), runtime.connect_ranks(runtime.device), contextlib.ExitStack() as stack:
        if set(runtime.all_gather_object(dataset.fingerprint)) != {job.metadata.data}:
            raise UserError("The data changed after this job was planned, or differs between machines.")
        if runtime.is_main_rank:
            stack.enter_context(run.acquire_lock())
        if runtime.broadcast_object(run.is_finished):
            return
        if runtime.is_main_rank:
            stack.enter_context(log_to_file(run.log_file))
            stack.enter_context(_record_failure(run))
            job.write_metadata()
        log.info(f"Training {run} on {_format_runtime(runtime)}")
        with _translate_training_errors(runtime.is_concurrent):
            is_resuming = runtime.broadcast_object(run.checkpoint_file.exists())
            trainer = build.build_trainer(config, dataset, runtime, is_resuming=is_resuming)
            stack.enter_context(contextlib.closing(trainer))
            run_training_loop(trainer, run, build_shot_groups(config, dataset), config.trainer.eval_every)


def _format_runtime(runtime: "Runtime") -> str:
    return (
        f"{runtime.device.type} ({runtime.get_environment_info()['device_name']}), {runtime.precision}, "
        + ("Triton kernels" if runtime.kernels == "triton" else "compiled" if runtime.compile else "eager")
        + (", CUDA graph" if runtime.use_cuda_graph else "")
        + (f", {runtime.world_size} ranks" if runtime.world_size > 1 else "")
    )


@contextlib.contextmanager
def _translate_training_errors(is_concurrent: bool) -> Iterator[None]:
    """Convert the common failures of training to errors that name a remedy."""
    import torch
    from torch._dynamo.exc import TorchDynamoException

    try:
        yield
    except torch.OutOfMemoryError:
        hint = "Lower --jobs." if is_concurrent else "Use more GPUs, or a lower trainer.batch_size."
        raise UserError(f"The GPU ran out of memory. {hint}") from None
    except TorchDynamoException as error:
        raise UserError(f"torch.compile failed: {format_error_summary(error)}\nAdd trainer.compile=false.") from error
    except RuntimeError as error:
        if GRAPH_CAPTURE_ERROR_PATTERN.search(str(error)):
            raise UserError(
                f"CUDA graph capture failed: {format_error_summary(error)}\nAdd trainer.compile=false."
            ) from error
        if WORKER_EXIT_ERROR_PATTERN.search(str(error)):
            raise UserError(
                "A decoding worker died, as happens when memory or /dev/shm runs out. "
                "Lower trainer.workers, or raise Docker's --shm-size."
            ) from error
        raise
    except KeyboardInterrupt:
        raise KeyboardInterrupt("Repeat the same command to resume from the last finished epoch.") from None


@contextlib.contextmanager
def _record_failure(run: RunDirectory) -> Iterator[None]:
    """Write the summary of an exception to failure.txt, and its traceback to train.log."""
    run.failure_file.unlink(missing_ok=True)
    try:
        yield
    except Exception as error:
        log.debug("The run failed.", exc_info=True)
        run.record_failure(format_error_summary(error))
        raise
