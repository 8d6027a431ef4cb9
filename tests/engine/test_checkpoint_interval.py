"""The rate limit on checkpoints, with a fake clock that advances at the start of each epoch."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support import DIGITS_ARGV, assert_same_weights, invoke_cli, read_csv, train_with_cli
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from cmo_bench.engine import checkpoint_writer, loop
from cmo_bench.engine.trainer import Trainer
from cmo_bench.errors import UserError

ARGV = (*DIGITS_ARGV, "trainer.epochs=10", "trainer.eval_every=4", "model.norm=true", "model.dropout=0.2")


@pytest.fixture
def harness(monkeypatch):
    """Records each checkpoint's epoch count, and raises `error` once, after the first step of `failing_epoch`."""
    harness = SimpleNamespace(time=0.0, epoch_seconds=0.5, saved_epoch_counts=[], failing_epoch=None, error=None)
    train_epoch, save_checkpoint = Trainer.train_epoch, loop.save_checkpoint

    def raise_error():
        harness.failing_epoch = None
        raise harness.error

    def train_timed_epoch(trainer, epoch, on_step):
        harness.time += harness.epoch_seconds
        return train_epoch(trainer, epoch, raise_error if epoch == harness.failing_epoch else on_step)

    def save_recorded_checkpoint(path, state):
        harness.saved_epoch_counts.append(len(state["history"]))
        save_checkpoint(path, state)

    monkeypatch.setattr(checkpoint_writer, "time", SimpleNamespace(monotonic=lambda: harness.time))
    monkeypatch.setattr(Trainer, "train_epoch", train_timed_epoch)
    monkeypatch.setattr(loop, "save_checkpoint", save_recorded_checkpoint)
    return harness


def read_metrics(run_directory):
    return [row | {"seconds": None} for row in read_csv((run_directory / "metrics.csv").read_text())]


@pytest.mark.parametrize(("epoch_seconds", "expected"), [(0.0, [1, 10]), (0.5, [1, 5, 9, 10]), (2.0, [*range(1, 11)])])
def test_checkpoints_are_two_seconds_apart_and_metrics_are_complete(harness, epoch_seconds, expected):
    harness.epoch_seconds = epoch_seconds
    run_directory = train_with_cli(*ARGV)
    assert harness.saved_epoch_counts == expected
    assert [int(row["epoch"]) for row in read_metrics(run_directory)] == list(range(10))
    events = EventAccumulator(str(run_directory / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("train/loss")] == list(range(10))


@pytest.mark.parametrize(
    ("error", "overrides"),
    [(KeyboardInterrupt(), ("loss=ride",)), (UserError("A step failed."), ("optimizer=adamw",))],
    ids=["interruption", "error"],
)
def test_stopped_run_saves_last_finished_epoch_and_resumes_exactly(harness, error, overrides):
    harness.failing_epoch, harness.error = 4, error
    assert invoke_cli(*ARGV, *overrides).exit_status != 0
    assert harness.saved_epoch_counts == [1, 4]
    (checkpoint_path,) = Path("runs").rglob("checkpoint.pt")
    assert len(read_metrics(checkpoint_path.parent)) == 4

    resumed_run = train_with_cli(*ARGV, *overrides)
    assert harness.saved_epoch_counts == [1, 4, 5, 9, 10]
    expected_run = train_with_cli(*ARGV, *overrides, "out=expected")
    assert_same_weights(resumed_run, expected_run)
    assert read_metrics(resumed_run) == read_metrics(expected_run)


def test_flush_error_is_logged_and_does_not_replace_original_error(harness, monkeypatch):
    def raise_flush_error(_):
        raise RuntimeError("CUDA error: device-side assert triggered")

    warnings = []
    monkeypatch.setattr(checkpoint_writer.CheckpointWriter, "flush", raise_flush_error)
    monkeypatch.setattr(checkpoint_writer.log, "warning", warnings.append)
    harness.failing_epoch, harness.error = 2, UserError("A step failed.")
    result = invoke_cli(*ARGV)
    assert result.exit_status != 0
    assert "A step failed." in result.stderr
    (warning,) = warnings
    assert "device-side assert" in warning


def test_pending_state_is_a_snapshot_although_dtypes_and_shapes_change(harness):
    saved_states = []
    writer = checkpoint_writer.CheckpointWriter(saved_states.append)
    writer.submit_state({})
    writer.submit_state({"history": [torch.zeros(2, dtype=torch.int64), torch.zeros(1)]})
    state = {"history": [torch.full((2,), 0.5), torch.ones(3)], "extra": (torch.ones(()), 7)}
    writer.submit_state(state)
    state["history"].pop().zero_()
    writer.flush()
    writer.flush()
    expected = {"history": [torch.full((2,), 0.5), torch.ones(3)], "extra": (torch.ones(()), 7)}
    torch.testing.assert_close(saved_states, [{}, expected])
