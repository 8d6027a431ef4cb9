import errno
import hashlib
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from support import (
    CUSTOM_DIRECTORY,
    DIGITS_ARGV,
    FILES_ARGV,
    assert_same_weights,
    create_image_directory,
    get_error_message,
    invoke_cli,
    load_weights,
    read_csv,
    read_result,
    run_cli,
    start_cli_process,
    train_with_cli,
    wait_for_path,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from cmo_bench.config.groups import list_group_options
from cmo_bench.engine.trainer import Trainer
from cmo_bench.runs import RunDirectory

RESUMABLE_ARGV = (*DIGITS_ARGV, "trainer.epochs=30", "model.norm=true", "model.dropout=0.2", "reweight=drw")


def load_tensorboard_events(directory):
    return EventAccumulator(str(directory / "tensorboard")).Reload()


def test_training_writes_run_files_and_reaches_accuracy(digits_run):
    result = read_result(digits_run)
    assert result["test"]["macro"] > 60
    assert result["class_counts"] == [120, 86, 61, 44, 31, 22, 16, 11, 8, 6]
    assert set(result["test"]) == {"macro", "top1", "top5", "many", "medium", "few", "ece", "per_class"}
    predictions = read_csv((digits_run / "predictions.csv").read_text())
    assert sum(row["label"] == row["prediction"] for row in predictions) / 4 == pytest.approx(result["test"]["top1"])
    metrics = read_csv((digits_run / "metrics.csv").read_text())
    assert [bool(row["test_macro"]) for row in metrics] == ([False] * 5 + [True]) * 2
    assert float(metrics[-1]["test_few"]) == result["test"]["few"]
    tags = load_tensorboard_events(digits_run).Tags()
    assert {"train/loss", "train/lr", "test/macro", "test/many", "test/medium", "test/few"} <= set(tags["scalars"])
    assert tags["images"] == ["train/mixed_images"]
    assert "epoch 5" in (digits_run / "train.log").read_text()


def test_finished_run_is_not_modified():
    first_result = run_cli(*DIGITS_ARGV)
    modification_times = {path: path.stat().st_mtime_ns for path in Path().rglob("*")}
    assert run_cli(*DIGITS_ARGV).stdout == first_result.stdout
    assert {path: path.stat().st_mtime_ns for path in Path().rglob("*")} == modification_times
    assert "\r" not in first_result.stderr, "progress bars require a terminal"


def get_weights_digest(run_directory):
    weights = load_weights(run_directory).values()
    assert all(tensor.isfinite().all() for tensor in weights)
    return hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in weights)).digest()


def test_each_loss_and_augmentation_trains_distinct_weights():
    """An option that is ignored gives the weights of another option."""
    # A loss sees an augmentation only through its targets: one label, two labels, or Remix's relabeled fractions.
    losses, augmentations = list_group_options("loss"), ["none", "cmo", "remix"]
    other_augmentations = sorted(set(list_group_options("augmentation")) - set(augmentations))
    run_cli("-m", *DIGITS_ARGV, "loss=glob(*)", f"augmentation={','.join(augmentations)}")
    run_cli("-m", *DIGITS_ARGV, "loss=ride", f"augmentation={','.join(other_augmentations)}")
    digests = {get_weights_digest(run_directory) for run_directory in Path().glob("runs/*/*/seed0")}
    assert len(digests) == len(losses) * len(augmentations) + len(other_augmentations)


@pytest.mark.parametrize(
    "override",
    ["experiment=quick", "experiment=long", "experiment=fast", "experiment=best", "trainer.precision=float16"],
)
def test_experiments_and_precisions_exceed_chance_accuracy(override):
    argv = (*DIGITS_ARGV, "trainer.epochs=6", "trainer.batch_size=32", "model.norm=true", "dataset.imbalance_factor=1")
    assert read_result(train_with_cli(*argv, override))["test"]["macro"] > 30  # chance is 10


def test_balanced_softmax_with_reweighting_logs_warning():
    assert "corrects the imbalance twice" in run_cli(*DIGITS_ARGV, "loss=bsce", "reweight=drw").stderr
    unweighted, reweighted = (
        load_weights(train_with_cli(*DIGITS_ARGV, "loss=bsce", f"reweight={name}")) for name in ("none", "drw")
    )
    assert not torch.equal(unweighted["head.weight"], reweighted["head.weight"])


@pytest.mark.parametrize("use_files", [False, True])
def test_resume_after_sigkill_matches_uninterrupted_run(use_files):
    argv = RESUMABLE_ARGV
    if use_files:
        create_image_directory("photos", {"a": 20, "b": 6})
        argv = (
            *RESUMABLE_ARGV,
            "dataset=folder",
            "dataset.root=photos",
            *FILES_ARGV,
            "trainer.epochs=30",
            "trainer.workers=1",
        )
        argv = (*argv, "optimizer.muon_lr=0.01", "trainer.batch_size=8")
    uninterrupted_run = train_with_cli(*argv, "out=uninterrupted")
    with start_cli_process(*argv) as process:
        directory = wait_for_path("runs/*/*/*/metrics.csv", process).parent
        process.send_signal(signal.SIGSTOP)
        assert "already being trained" in get_error_message(*argv)
        process.kill()
        process.wait()
        assert not (directory / "result.json").exists()
        assert "Resuming at epoch" in run_cli(*argv).stderr
    assert_same_weights(directory, uninterrupted_run)
    loss_histories = [
        [(row["epoch"], row["loss"]) for row in read_csv((run_directory / "metrics.csv").read_text())]
        for run_directory in (directory, uninterrupted_run)
    ]
    assert loss_histories[0] == loss_histories[1]
    assert [event.step for event in load_tensorboard_events(directory).Scalars("train/loss")] == list(range(30))


def test_sigint_prints_resume_hint():
    with start_cli_process(*RESUMABLE_ARGV, "trainer.epochs=300") as process:
        wait_for_path("runs/*/*/*/metrics.csv", process)
        os.killpg(process.pid, signal.SIGINT)
        message = process.stderr.read()
    assert process.returncode == 130
    assert "Repeat the same command" in message
    assert "Traceback" not in message


SIGNALING_METHOD = """
import multiprocessing, os, time
from cmo_bench.engine import checkpoint_writer
from cmo_bench.methods.supervised import Supervised

class SignalingMethod(Supervised):
    def start_epoch(self, epoch):
        if epoch == 3 and "TEST_SIGNAL" in os.environ:
            command_process = multiprocessing.parent_process() or multiprocessing.current_process()
            os.kill(command_process.pid, int(os.environ["TEST_SIGNAL"]))
            time.sleep(60)

if "TEST_SIGNAL" in os.environ:
    checkpoint_writer.MIN_SAVE_INTERVAL_SECONDS = 3600
"""


@pytest.mark.parametrize(
    ("signal_number", "options"),
    [(signal.SIGTERM, ()), (signal.SIGTERM, ("-m", "--jobs", "2")), (signal.SIGINT, ("-m", "--jobs", "2"))],
    ids=["SIGTERM", "SIGTERM with --jobs", "SIGINT with --jobs"],
)
def test_signal_saves_last_finished_epoch(monkeypatch, signal_number, options):
    shutil.copytree(CUSTOM_DIRECTORY, "custom")
    Path("custom/signaling_method.py").write_text(SIGNALING_METHOD)
    argv = (*DIGITS_ARGV, "--config-dir", "custom", "trainer.epochs=5")
    argv = (*argv, "method._target_=signaling_method.SignalingMethod")
    with monkeypatch.context() as patch:
        patch.setenv("TEST_SIGNAL", str(signal_number.value))
        with start_cli_process(*options, *argv) as process:
            message = process.stderr.read()
    assert process.returncode == 128 + signal_number, message
    assert "Repeat the same command" in message
    assert "Traceback" not in message
    assert "Resuming at epoch 3" in run_cli(*argv).stderr


def test_resume_rebuilds_missing_result():
    directory = train_with_cli(*DIGITS_ARGV)
    expected = read_result(directory)
    (directory / "result.json").unlink()
    assert read_result(train_with_cli(*DIGITS_ARGV)) == expected


def test_full_disk_preserves_previous_checkpoint(monkeypatch):
    write_bytes = Path.write_bytes

    def raise_disk_full(path, content):
        if "checkpoint" in path.name and path.with_name("checkpoint.pt").exists():
            write_bytes(path, content[:100])
            raise OSError(errno.ENOSPC, "No space left on device")
        return write_bytes(path, content)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", raise_disk_full)
        assert "No space left on device" in get_error_message(*DIGITS_ARGV)
    assert "Resuming at epoch 1" in run_cli(*DIGITS_ARGV).stderr
    assert_same_weights(train_with_cli(*DIGITS_ARGV), train_with_cli(*DIGITS_ARGV, "out=uninterrupted"))


def test_nan_loss_stops_run_and_preserves_finite_checkpoint():
    argv = (*DIGITS_ARGV, "trainer.epochs=4", "schedule.milestones=[0.5]", "schedule.gamma=1e30")
    assert "NaN in epoch 2" in get_error_message(*argv)
    (directory,) = Path().glob("runs/*/*/seed0")
    assert all(weights.isfinite().all() for weights in load_weights(directory).values())
    assert not (directory / "result.json").exists()


def test_corrupt_checkpoint_raises_error():
    directory = train_with_cli(*DIGITS_ARGV)
    (directory / "result.json").unlink()
    (directory / "checkpoint.pt").write_bytes((directory / "checkpoint.pt").read_bytes()[:500])
    assert "checkpoint.pt is damaged" in get_error_message(*DIGITS_ARGV)


@pytest.mark.parametrize(
    ("experiment", "expected_keys"), [("crt", {"head.weight", "head.bias"}), ("lws", {"class_scales"})]
)
def test_second_stage_updates_only_trainable_parameters(digits_run, experiment, expected_keys):
    directory = train_with_cli(
        f"experiment={experiment}", f"source={digits_run}", "trainer.batch_size=64", "trainer.epochs=3"
    )
    before, after = load_weights(digits_run), load_weights(directory)
    assert {key for key in after if key not in before or not torch.equal(before[key], after[key])} == expected_keys
    assert read_result(directory)["test"]["few"] > read_result(digits_run)["test"]["few"]
    assert f"overall {read_result(directory)['test']['macro']:.2f}" in run_cli("evaluate", directory).stdout


def test_second_stage_inherits_source_transform():
    source = train_with_cli(*DIGITS_ARGV, "transform.pad=3")
    assert "pad: 3" in run_cli("experiment=crt", f"source={source}", "--trust", "--cfg", "job").stdout


def test_second_stage_rejects_different_dataset(digits_run):
    assert "trained on other data" in get_error_message(
        "experiment=crt", f"source={digits_run}", "dataset.imbalance_factor=5"
    )


def test_custom_code_change_changes_run_hash():
    config_directory = shutil.copytree(CUSTOM_DIRECTORY, Path("custom").absolute())
    (config_directory / "tiny_net.py").rename(config_directory / "edited_net.py")
    argv = (*DIGITS_ARGV, "--config-dir", config_directory, "model._target_=edited_net.TinyNet")
    first_run = train_with_cli(*argv)
    (config_directory / "edited_net.py").write_text(
        (config_directory / "edited_net.py").read_text() + "\nCHANGED = True\n"
    )
    assert train_with_cli(*argv) != first_run
    assert "has changed since the run" in get_error_message(
        "evaluate", first_run, "--trust", "--config-dir", config_directory
    )
    assert (first_run / "code/edited_net.py").read_text() == (CUSTOM_DIRECTORY / "tiny_net.py").read_text()
    assert "Did you mean model.dropout?" in get_error_message(*argv, "+model.dropuot=0.1")


def test_sweep_rerun_retries_only_failed_job(monkeypatch):
    argv, train_epoch = ("-m", *DIGITS_ARGV, "seed=0,1,2"), Trainer.train_epoch

    def raise_for_seed_one(trainer, *arguments):
        if trainer.planner.seed == 1:
            raise RuntimeError("injected failure")
        return train_epoch(trainer, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "train_epoch", raise_for_seed_one)
        result = invoke_cli(*argv)
    assert result.exit_status == 1
    assert "seed 1 failed: injected failure" in result.stdout
    assert [RunDirectory(directory).is_finished for directory in sorted(Path().glob("runs/*/*/seed*"))] == [
        True,
        False,
        True,
    ]
    rerun_result = run_cli(*argv)
    assert rerun_result.stderr.count("Training ") == 1
    assert "failed" not in rerun_result.stdout
