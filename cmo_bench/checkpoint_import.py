"""Convert a checkpoint of the official CMO code into a finished run."""

import logging
import time
from contextlib import closing
from pathlib import Path

from cmo_bench import build
from cmo_bench.config.compose import ConfigComposer
from cmo_bench.config.diagnostics import collect_config_warnings
from cmo_bench.config.overrides import Overrides
from cmo_bench.config.schema import Config
from cmo_bench.datasets.dataset import Dataset
from cmo_bench.engine.checkpoints import load_checkpoint, save_checkpoint
from cmo_bench.engine.evaluation import predict_dataset
from cmo_bench.engine.results import write_run_results
from cmo_bench.engine.runtime import Runtime, resolve_runtime
from cmo_bench.errors import UserError
from cmo_bench.jobs import Job, JobOptions, build_shot_groups, check_reusable, make_job, read_dataset
from cmo_bench.models.classifier import Classifier, move_to_device
from cmo_bench.models.official_checkpoint import load_official_weights
from cmo_bench.runs import FORMAT_VERSION, RunDirectory

log = logging.getLogger(__name__)


def import_checkpoint(
    checkpoint_path: Path, overrides: Overrides, composer: ConfigComposer, options: JobOptions
) -> RunDirectory:
    """Evaluate the checkpoint and store it as the run for `overrides`, unless that run is already finished."""
    config = composer({"method": "supervised", "optimizer": "sgd"} | overrides)  # as the official code trains
    if config.source:
        raise UserError(f"import takes its weights from the checkpoint. Remove source={config.source}.")
    dataset = read_dataset(config.dataset)
    job = make_job(config, dataset, composer, imported=checkpoint_path, options=options)
    check_reusable([job])
    for warning in collect_config_warnings(overrides, config, dataset.has_predefined_splits):
        log.info(warning)
    if not job.run.is_finished:
        runtime = resolve_runtime(config.trainer.device)
        with runtime.activate():
            _write_imported_run(checkpoint_path, job, dataset, runtime)
    return job.run


def _write_imported_run(checkpoint_path: Path, job: Job, dataset: Dataset, runtime: Runtime) -> None:
    config, start_time = job.config, time.perf_counter()
    model = _load_official_model(checkpoint_path, config, len(dataset.class_names))
    with closing(build.build_source(config, dataset, runtime.device)) as source:
        inference_model = move_to_device(model, runtime.device).copy_for_inference()
        predictions = predict_dataset(inference_model, source, dataset, config.transform.size, runtime)
    with job.run.acquire_lock():
        job.write_metadata()
        save_checkpoint(job.run.checkpoint_file, {"format": FORMAT_VERSION, "model": model.state_dict()})
        shot_groups, seconds = build_shot_groups(config, dataset), time.perf_counter() - start_time
        write_run_results(job.run, predictions, dataset, shot_groups, model, seconds, runtime.get_environment_info())


def _load_official_model(checkpoint_path: Path, config: Config, class_count: int) -> Classifier:
    model = build.build_model(config, class_count, download=False)
    checkpoint = load_checkpoint(checkpoint_path, allow_numpy_scalars=True)  # best_acc1 may be a NumPy scalar
    try:
        load_official_weights(model, checkpoint)
    except UserError as error:
        raise UserError(f"{checkpoint_path} does not fit these settings: {error}") from None
    epoch_count = config.trainer.epochs
    if (epoch := checkpoint.get("epoch", epoch_count)) != epoch_count:
        log.info(f"The checkpoint is from epoch {epoch}, and is stored as a run with trainer.epochs={epoch_count}.")
    return model
