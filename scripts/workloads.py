"""The benchmark workloads. Each runs in a separate process, because the runtime changes process-wide settings."""

import dataclasses
import itertools
import multiprocessing
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from baseline import BaselineLoaders, BaselineTrainer
from torch import nn

from cmo_bench import build
from cmo_bench.config.compose import ConfigComposer
from cmo_bench.config.overrides import expand_overrides
from cmo_bench.config.schema import Config
from cmo_bench.datasets.dataset import Dataset
from cmo_bench.engine.batches import iter_epoch_batches
from cmo_bench.engine.trainer import Trainer
from cmo_bench.jobs import read_dataset
from cmo_bench.methods import ViewSpec
from cmo_bench.transforms.files import FileTransform

PhaseDurations = dict[str, float]
Trial = Callable[[], PhaseDurations]
Workload = Callable[[Config, Dataset], Trial]

MIXING_EPOCH = 50  # inside the mixing window of every full-length recipe
CPU_SUBSET_SIZE = 512  # a multiple of every CIFAR recipe's batch size

# The state of one workload process.
_state: dict[str, Any] = {}
_exit_stack = ExitStack()


class StubBackbone(nn.Module):
    """A backbone with negligible cost, for timing the rest of an epoch."""

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return images[:, :, 0, 0]


def time_calls(**phases: Callable[[], object]) -> PhaseDurations:
    """Return the seconds of each phase. Each must end with a device-to-host copy, which synchronizes the GPU."""
    seconds = {}
    for name, phase in phases.items():
        start_time = time.perf_counter()
        phase()
        seconds[name] = time.perf_counter() - start_time
    return seconds


def _build_trainer(config: Config, dataset: Dataset) -> Trainer:
    runtime = build.build_runtime(config, dataset)
    if runtime.device.type == "cuda" and config.trainer.kernels not in ("auto", runtime.kernels):
        raise RuntimeError(f"trainer.kernels={config.trainer.kernels} does not apply to this GPU or image size.")
    _exit_stack.enter_context(runtime.activate())
    return build.build_trainer(config, dataset, runtime)


def _make_epoch_trial(trainer: Trainer) -> Trial:
    epochs = itertools.count(MIXING_EPOCH)
    return lambda: time_calls(train=lambda: trainer.train_epoch(next(epochs)), test=trainer.predict_evaluation_splits)


def build_trainer_trial(config: Config, dataset: Dataset) -> Trial:
    return _make_epoch_trial(_build_trainer(config, dataset))


def build_subset_trial(config: Config, dataset: Dataset) -> Trial:
    """Return the seconds per 1,000 training images. A CPU trains on `CPU_SUBSET_SIZE` images, from every class."""
    labels = dataset.train.labels
    if build.build_runtime(config, dataset).device.type == "cpu":
        priorities = np.random.default_rng(0).random(len(labels))
        priorities[np.unique(labels, return_index=True)[1]] = -1
        is_selected = priorities.argsort().argsort() < CPU_SUBSET_SIZE
        dataset = dataclasses.replace(dataset, train=dataset.train.select_subset(is_selected))
    trainer, epochs = _build_trainer(config, dataset), itertools.count(MIXING_EPOCH)
    scale = 1000 / trainer.planner.images_per_epoch
    return lambda: {"train": scale * time_calls(train=lambda: trainer.train_epoch(next(epochs)))["train"]}


def build_step_trial(config: Config, dataset: Dataset) -> Trial:
    """Like `build_trainer_trial`, with the mean duration of a step on one preloaded batch as the phase `step`."""
    trainer = _build_trainer(config, dataset)
    run_epoch_trial, step_count = _make_epoch_trial(trainer), trainer.planner.steps_per_epoch
    batch = next(iter_epoch_batches(trainer.planner.plan_epoch(MIXING_EPOCH), trainer.sources, trainer.runtime))
    learning_rates = torch.zeros(len(trainer.group_lrs), device=trainer.runtime.device)

    def run_steps() -> None:
        losses = [trainer.executor(batch, learning_rates)["loss"] for _ in range(step_count)]
        losses[-1].item()

    return lambda: run_epoch_trial() | {"step": time_calls(steps=run_steps)["steps"] / step_count}


def build_stub_backbone_trial(config: Config, dataset: Dataset) -> Trial:
    model = {"kind": "none", "_target_": "workloads.StubBackbone", "head": "linear", "scale": 1.0, "experts": 1}
    return build_trainer_trial(dataclasses.replace(config, model=model), dataset)


def build_baseline_trial(config: Config, dataset: Dataset, is_optimized: bool = False) -> Trial:
    runtime = build.build_runtime(config, dataset)
    trainer = BaselineTrainer(config, dataset, runtime.device, runtime.dtype if is_optimized else None)
    return lambda: time_calls(train=trainer.train_epoch, test=trainer.predict_test_split)


def build_optimized_baseline_trial(config: Config, dataset: Dataset) -> Trial:
    return build_baseline_trial(config, dataset, is_optimized=True)


def build_pipeline_trial(config: Config, dataset: Dataset) -> Trial:
    """Load an epoch's batches on one core, including the flip and jitter that would run on a GPU."""
    torch.set_num_threads(1)
    runtime, planner = build.build_runtime(config, dataset), build.build_planner(config, dataset.train.labels)
    _exit_stack.enter_context(runtime.activate())
    sources = [build.build_source(config, dataset, runtime.device, ViewSpec())]
    # Select epochs with exactly half their steps mixed, to remove that source of variance.
    epochs = (
        epoch for epoch in itertools.cycle(range(planner.epochs)) if planner.sample_mixed_steps(epoch)[1].mean() == 0.5
    )
    return lambda: time_calls(train=lambda: all(iter_epoch_batches(planner.plan_epoch(next(epochs)), sources, runtime)))


def build_decoding_trial(config: Config, dataset: Dataset) -> Trial:
    """Like `build_pipeline_trial`, without the transforms that would run on a GPU."""
    FileTransform.apply_device_transforms = lambda self, images, flips, jitter_factors: images.permute(0, 2, 3, 1)  # type: ignore[method-assign]
    return build_pipeline_trial(config, dataset)


def build_baseline_pipeline_trial(config: Config, dataset: Dataset) -> Trial:
    torch.set_num_threads(1)
    loaders = BaselineLoaders(config, dataset, worker_count=0)
    return lambda: time_calls(train=lambda: all(loaders.iter_batches()))


@dataclasses.dataclass
class Measurement:
    startup_seconds: float  # construction and one pass, including compilation and CUDA graph capture
    trials: list[PhaseDurations] = dataclasses.field(default_factory=list)

    def get_durations(self, *phases: str) -> list[float]:
        return [sum(trial[phase] for phase in phases or trial) for trial in self.trials]


def compare_workloads(cases: Mapping[str, tuple[Workload, Sequence[str]]], trial_count: int) -> dict[str, Measurement]:
    """Measure each (workload, overrides) case. Trials are interleaved, so that drift affects all cases equally."""
    with ExitStack() as stack:
        spawn_context = multiprocessing.get_context("spawn")
        executors = {name: stack.enter_context(ProcessPoolExecutor(1, spawn_context)) for name in cases}
        measurements = {
            name: Measurement(executors[name].submit(_set_up_workload, *case).result()) for name, case in cases.items()
        }
        for _, name in itertools.product(range(trial_count), cases):
            measurements[name].trials.append(executors[name].submit(_run_trial).result())
        for executor in executors.values():
            executor.submit(_tear_down_workload).result()
    return measurements


def _set_up_workload(workload: Workload, overrides: Sequence[str]) -> float:
    multiprocessing.set_start_method(None, force=True)  # restore the platform's default for DataLoader workers
    start_time = time.perf_counter()
    config = ConfigComposer()(expand_overrides(overrides)[0])
    _state["trial"] = workload(config, dataclasses.replace(read_dataset(config.dataset), validation=None))
    _state["trial"]()
    seconds = time.perf_counter() - start_time
    if torch.cuda.is_initialized():  # the second pass captures the CUDA graphs, and the third is the reference
        seconds += sum(_run_trial().values()) - sum(_run_trial().values())
    return seconds


def _run_trial() -> PhaseDurations:
    return _state["trial"]()


def _tear_down_workload() -> None:
    _state.clear()
    _exit_stack.close()
