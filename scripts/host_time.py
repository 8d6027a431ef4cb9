"""Measure the host time of a CIFAR-100-LT run: what the Python process spends while a GPU does the arithmetic.

    python scripts/host_time.py dataset.root=data transform=strong [--profile]

The command runs on one CPU thread with the real labels, ResNet-32's state and all output files. The training step and
the model's forward pass are stubs. The transforms make a GPU's calls on 4 × 4 images, and each torch call in them
counts for at most one kernel launch. The figures are process CPU time, which leaves out the wait for the disk.
"""

import argparse
import cProfile
import dataclasses
import pstats
import tempfile
import time
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from cmo_bench import build, cli
from cmo_bench.engine.executors import StepExecutor
from cmo_bench.engine.trainer import Trainer
from cmo_bench.models.classifier import Classifier
from cmo_bench.sources.in_memory import CHUNK_SIZE, InMemoryImageSource

IMAGE_SIZE = 4
EPOCH_COUNT = 90  # a multiple of the epochs between evaluations, and of those between checkpoints
GPU_EPOCH_SECONDS = 0.23  # 85 steps of 2.7 ms, which is the time that the checkpoint interval sees
GPU_EVALUATION_BATCH_SIZE = 2048
KERNEL_LAUNCH_SECONDS = 10e-6
OVERRIDES = ("dataset=cifar100lt", "trainer.device=cpu", f"trainer.epochs={EPOCH_COUNT + 2}", "transform.pad=1")


class ArithmeticTimer(TorchFunctionMode):
    """Sums the time that torch calls take beyond `KERNEL_LAUNCH_SECONDS` each."""

    seconds = 0.0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.__name__ == "__get__":  # an attribute, such as `shape`
            return function(*args)
        start_time = time.process_time()
        result = function(*args, **kwargs or {})
        self.seconds += max(time.process_time() - start_time - KERNEL_LAUNCH_SECONDS, 0)
        return result


def record_epoch_start_times(overrides: Sequence[str], profiler: cProfile.Profile | None) -> list[tuple[float, float]]:
    """Run the command with stubs. Returns the process time, and the arithmetic in it, at the start of each epoch."""
    start_times: list[tuple[float, float]] = []
    train_epoch, terms, arithmetic_timer = Trainer.train_epoch, {"loss": torch.ones(())}, ArithmeticTimer()

    def train_timed_epoch(trainer: Trainer, epoch: int, on_step: Callable[[], object]) -> dict[str, float]:
        start_times.append((time.process_time(), arithmetic_timer.seconds))
        if profiler:
            (profiler.enable if 1 <= epoch <= EPOCH_COUNT else profiler.disable)()
        return train_epoch(trainer, epoch, on_step)

    def run_stub_step(*_: object) -> dict[str, torch.Tensor]:
        return terms

    def build_source(splits: dict[str, Any], augment: Any, *arguments: Any) -> InMemoryImageSource:
        def augment_with_timer(images: torch.Tensor, rng: np.random.Generator) -> torch.Tensor:
            with arithmetic_timer:
                return augment(images, rng)

        small_splits = {
            name: dataclasses.replace(split, pixels=split.pixels[..., :IMAGE_SIZE, :IMAGE_SIZE].copy())
            for name, split in splits.items()
        }
        source = InMemoryImageSource(small_splits, augment_with_timer, *arguments)
        source.image_size = IMAGE_SIZE
        return source

    clock = SimpleNamespace(monotonic=lambda: len(start_times) * GPU_EPOCH_SECONDS)
    with (
        tempfile.TemporaryDirectory() as output_directory,
        mock.patch.object(Trainer, "train_epoch", train_timed_epoch),
        mock.patch.object(StepExecutor, "__call__", run_stub_step),
        mock.patch.object(Classifier, "forward", lambda _, images: images[:, :, 0, 0]),
        mock.patch.object(build, "InMemoryImageSource", build_source),
        mock.patch("cmo_bench.engine.evaluation.get_evaluation_batch_size", return_value=GPU_EVALUATION_BATCH_SIZE),
        mock.patch("cmo_bench.transforms.in_memory.CPU_CHUNK_SIZE", CHUNK_SIZE),
        mock.patch("cmo_bench.engine.checkpoint_writer.time", clock),
    ):
        if exit_status := cli.main([*OVERRIDES, *overrides, f"out={output_directory}"]):
            raise SystemExit(exit_status)
    return start_times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--profile", action="store_true", help="list the slowest functions, at some overhead")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    profiler = cProfile.Profile() if arguments.profile else None
    start_times = record_epoch_start_times(arguments.overrides, profiler)
    total_seconds, arithmetic_seconds = np.subtract(start_times[-1], start_times[1])
    host_ms, total_ms = 1000 * np.array([total_seconds - arithmetic_seconds, total_seconds]) / EPOCH_COUNT
    print(f"host time per epoch: {host_ms:.1f} ms ({total_ms:.1f} ms with the transforms' arithmetic)")
    print(f"once per run, with imports and the first and last epoch: {time.process_time() - total_seconds:.2f} s")
    if profiler:
        pstats.Stats(profiler).strip_dirs().sort_stats("cumulative").print_stats(60)


if __name__ == "__main__":
    main()
