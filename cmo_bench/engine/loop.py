"""The training loop: resume, train, evaluate, save checkpoints, and write the result."""

import contextlib
import logging
import time
from typing import Any

from tqdm import tqdm

from cmo_bench.engine.checkpoint_writer import CheckpointWriter
from cmo_bench.engine.checkpoints import load_checkpoint, save_checkpoint
from cmo_bench.engine.divergence import detect_divergence
from cmo_bench.engine.metrics_writer import EpochMetrics, MetricsWriter
from cmo_bench.engine.preview import iter_mixed_samples
from cmo_bench.engine.results import write_run_results
from cmo_bench.engine.trainer import Trainer
from cmo_bench.methods.base import CLASSIFICATION_TERM
from cmo_bench.metrics import SUMMARY_METRICS, Predictions, ShotGroups, compute_metrics, format_summary_metrics
from cmo_bench.runs import FORMAT_VERSION, RunDirectory

log = logging.getLogger(__name__)

PREVIEW_IMAGE_COUNT = 32


def run_training_loop(trainer: Trainer, run: RunDirectory, groups: ShotGroups, eval_every: int) -> None:
    """Train from the last checkpoint, if any. The result is the last epoch's: nothing is chosen on the test set."""
    runtime, planner = trainer.runtime, trainer.planner
    history, stored_environments = _resume_from_checkpoint(trainer, run)
    environment_info = runtime.get_environment_info()

    def list_environments() -> list[dict[str, Any]]:
        """The run's distinct environments, this one last."""
        current = environment_info | {"kernels": trainer.get_used_kernels()}
        return [*(other for other in stored_environments if other != current), current]

    start_time, initialization_seconds = time.perf_counter(), 0.0
    if not history:
        trainer.validate_evaluation_images()
        trainer.initialize_model()
        initialization_seconds = time.perf_counter() - start_time
    with contextlib.ExitStack() as stack:
        if runtime.is_main_rank:
            samples = iter_mixed_samples(planner, trainer.sources[0], PREVIEW_IMAGE_COUNT)
            writer = MetricsWriter(run, history, [sample.image for sample in samples])
            stack.callback(writer.close)
        progress_bar = stack.enter_context(_create_progress_bar(trainer, len(history)))

        def save_state(state: dict[str, Any]) -> None:
            saved_history = history[: state.pop("epoch_count")]
            if len(saved_history) == planner.epochs:
                state["optimizer"] = {}  # half the file, and no longer needed
            header = {"format": FORMAT_VERSION, "history": saved_history, "environments": list_environments()}
            save_checkpoint(run.checkpoint_file, header | state)
            writer.write_history(saved_history)

        checkpoint_writer = CheckpointWriter(save_state)
        stack.enter_context(checkpoint_writer.flush_on_error())

        def save_progress() -> None:
            if runtime.is_main_rank:
                state = trainer.state_dict() | {"epoch_count": len(history)}
                checkpoint_writer.submit_state(state, force=len(history) == planner.epochs)

        predictions: dict[str, Predictions] = {}
        for epoch in range(len(history), planner.epochs):
            start_time = time.perf_counter()
            progress_bar.set_description(f"epoch {epoch}", refresh=False)
            metrics: EpochMetrics = {"epoch": epoch, **trainer.train_epoch(epoch, progress_bar.update)}
            progress_bar.set_postfix_str(f"loss {metrics['loss']:.3f}")
            message = f"epoch {epoch}  loss {metrics['loss']:.3f}  lr {metrics['lr']:.3g}"
            if epoch + 1 == planner.epochs:
                trainer.calibrate_model()
            if (epoch + 1) % eval_every == 0 or epoch + 1 == planner.epochs:
                predictions = trainer.predict_evaluation_splits()
                scores = {
                    split: compute_metrics(split_predictions, trainer.dataset.splits[split].labels, groups)
                    for split, split_predictions in predictions.items()
                }
                metrics |= {f"{split}_{key}": scores[split][key] for split in predictions for key in SUMMARY_METRICS}
                # No test score is shown, since a user who watches a run might choose settings by it.
                if "validation" in scores:
                    message += f"  validation: {format_summary_metrics(scores['validation'])}"
                log.info(message)
            else:
                log.debug(message)
            history.append(metrics | {"seconds": time.perf_counter() - start_time + initialization_seconds})
            initialization_seconds = 0.0
            save_progress()
        if not planner.epochs:
            save_progress()
        if not predictions:  # the run has no epochs, or was stopped between its last checkpoint and its result
            predictions = trainer.predict_evaluation_splits()

    if runtime.is_main_rank:
        *earlier_environments, environment = list_environments()
        if earlier_environments:
            environment = environment | {"before_resuming": earlier_environments}
        seconds = sum(metrics["seconds"] for metrics in history) or time.perf_counter() - start_time
        losses = [metrics[CLASSIFICATION_TERM if CLASSIFICATION_TERM in metrics else "loss"] for metrics in history]
        has_diverged = bool(losses) and detect_divergence(trainer, losses)
        write_run_results(
            run,
            predictions,
            trainer.dataset,
            groups,
            trainer.model,
            seconds,
            environment,
            has_diverged,
            trainer.temperature,
        )


def _resume_from_checkpoint(trainer: Trainer, run: RunDirectory) -> tuple[list[EpochMetrics], list[dict[str, Any]]]:
    """Restore the checkpoint, if any. Returns the epochs' metrics and the environments that trained them."""
    runtime = trainer.runtime
    has_checkpoint = runtime.is_main_rank and run.checkpoint_file.exists()
    state = runtime.broadcast_object(load_checkpoint(run.checkpoint_file) if has_checkpoint else None)
    if state is None:
        return [], []
    trainer.load_state_dict(state)
    log.info(f"Resuming at epoch {len(state['history'])}")
    return state["history"], state["environments"]


def _create_progress_bar(trainer: Trainer, finished_epoch_count: int) -> "tqdm[Any]":
    step_count = trainer.planner.steps_per_epoch
    return tqdm(
        total=trainer.planner.epochs * step_count,
        initial=finished_epoch_count * step_count,
        unit="step",
        smoothing=0.02,
        leave=False,
        dynamic_ncols=True,
        disable=trainer.runtime.disable_progress,
    )
