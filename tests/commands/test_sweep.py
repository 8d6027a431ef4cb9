import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from support import (
    DIGITS_ARGV,
    FILES_ARGV,
    PROJECT_DIRECTORY,
    TINY_ARGV,
    assert_same_weights,
    create_imagenet_tree,
    create_inaturalist_tree,
    get_error_message,
    invoke_cli,
    read_csv,
    run_cli,
    start_cli_process,
    train_with_cli,
    wait_for_path,
)

from cmo_bench.engine.trainer import Trainer

SHORT_ARGV = ("dataset=digitslt", "trainer.epochs=1", "trainer.batch_size=256", *TINY_ARGV)
TABLE_CASES = {  # by table number: extra overrides and the expected row count
    1: (SHORT_ARGV, 33),
    2: (SHORT_ARGV, 6),
    3: (SHORT_ARGV, 16),
    4: (SHORT_ARGV, 16),
    5: (("dataset.root=imagenet", *FILES_ARGV), 12),
    6: (("dataset.root=inat", *FILES_ARGV), 12),
    7: (("dataset.root=inat", *FILES_ARGV[:3], "loss=ce", "reweight=none", "augmentation=cmo", "optimizer.lr=1e-6"), 3),
    8: (SHORT_ARGV, 4),
    9: (SHORT_ARGV, 6),
    10: (SHORT_ARGV, 8),
    11: (SHORT_ARGV, 8),
}


def run_table_script(table_number, *argv):
    (script,) = PROJECT_DIRECTORY.glob(f"scripts/table*{table_number:0>2}*.py")

    def main(argv):
        with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as exit_info:  # noqa: PT012
            patch.setattr(sys, "argv", [str(script), *argv])
            runpy.run_path(str(script), run_name="__main__")
        return exit_info.value.code

    result = invoke_cli(*argv, main=main)
    assert result.exit_status == 0, result.stderr
    return result


def test_sweep_table_excludes_unrelated_runs():
    train_with_cli(*DIGITS_ARGV, "loss=focal")
    result = run_cli(
        *DIGITS_ARGV, "sampler.r=0.5,1", "-m", "dataset.imbalance_factor=20,10", "seed=0,1", "--format=csv"
    )
    rows = [(row["sampler.r"], row["dataset.imbalance_factor"], row["n"]) for row in read_csv(result.stdout)]
    assert rows == [(r, factor, "2") for r in ("0.5", "1") for factor in ("20", "10")]


@pytest.mark.parametrize("invalid_override", ["sampler.r=1,-1", "dataset.imbalance_factor=10,1000", "loss.gamma=2,-1"])
def test_sweep_validates_all_jobs_before_training(invalid_override):
    assert invalid_override.partition("=")[0] in get_error_message("-m", *DIGITS_ARGV, "loss=focal", invalid_override)
    assert not Path("runs").exists()


def test_child_processes_isolate_failures_and_divide_workers(monkeypatch):
    monkeypatch.setattr("joblib.cpu_count", lambda: 6)
    result = invoke_cli("-m", *DIGITS_ARGV, "optimizer.lr=0.05,1e30", "--jobs", "2", "--format", "csv")
    assert result.exit_status == 1
    assert [(row["n"], "NaN" in row["notes"]) for row in read_csv(result.stdout)] == [("1", False), ("0", True)]
    configs = [yaml.safe_load(path.read_text()) for path in Path().glob("runs/*/*/seed0/config.yaml")]
    assert [config["trainer"]["workers"] for config in configs] == [3, 3]


@pytest.fixture
def shared_cpu_device(monkeypatch):
    """Interleave jobs on the CPU, as on a GPU."""
    monkeypatch.setattr("cmo_bench.launchers.local._can_share_gpu", lambda *_: True)


@pytest.mark.usefixtures("shared_cpu_device")
def test_interleaved_jobs_isolate_weights_logs_and_failures():
    result = invoke_cli("-m", *DIGITS_ARGV, "optimizer.lr=1e30,0.05", "seed=0,1", "--jobs", "3")
    assert result.exit_status == 1
    assert result.stderr.index("[job 3] Training") < result.stderr.index("[job 1] error: The loss became NaN")
    assert not result.stderr.splitlines()[-1].startswith("[job")
    for seed in (0, 1):
        sequential_run = train_with_cli(*DIGITS_ARGV, "optimizer.lr=0.05", f"seed={seed}", "out=sequential")
        directory = Path("runs", *sequential_run.parts[-3:])
        assert_same_weights(directory, sequential_run)
        assert len((directory / "train.log").read_text().splitlines()) == len(
            (sequential_run / "train.log").read_text().splitlines()
        )


@pytest.mark.usefixtures("shared_cpu_device")
def test_interrupted_interleaved_jobs_resume(monkeypatch):
    argv, train_epoch = ("-m", *DIGITS_ARGV, "seed=0,1", "--jobs", "2"), Trainer.train_epoch

    def raise_interrupt(trainer, epoch, on_step):
        if (trainer.planner.seed, epoch) == (1, 1):
            raise KeyboardInterrupt
        return train_epoch(trainer, epoch, on_step)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "train_epoch", raise_interrupt)
        assert invoke_cli(*argv).exit_status == 130
    assert run_cli(*argv).stderr.count("Resuming at epoch 1") == 2


def test_requeued_submitit_job_resumes():
    argv = (*DIGITS_ARGV, "trainer.epochs=40")
    launcher = ("hydra/launcher=submitit_local", "hydra.launcher.timeout_min=10")
    with start_cli_process("-m", *argv, *launcher, "out=my runs") as process:
        directory = wait_for_path("my runs/*/*/*/metrics.csv", process).parent
        (log_file,) = Path().glob("my runs/.launcher/**/*_log.out")
        controller_pid = log_file.name.partition("_")[0]
        subprocess.run(["pkill", "-USR2", "-P", controller_pid], check=True)  # Slurm's preemption signal
        message = process.stderr.read()
    assert process.returncode == 0, message
    assert "Resuming at epoch" in (directory / "train.log").read_text()
    assert_same_weights(directory, train_with_cli(*argv))


@pytest.mark.parametrize("table_number", TABLE_CASES)
def test_table_scripts_produce_expected_rows(table_number):
    create_imagenet_tree(Path("imagenet"))
    create_inaturalist_tree(Path("inat"))
    argv, expected = TABLE_CASES[table_number]
    rows = read_csv(run_table_script(table_number, *argv, "seed=0", "--format", "csv").stdout)
    assert len(rows) == expected
    assert all(row["n"] == "1" and row["macro_mean"] and not row["published_top1"] for row in rows)
    assert any(row["gain"] for row in rows) or table_number == 7
    if table_number == 5:  # the second stages keep their own recipes, and are compared with their source
        assert [(row["trainer.epochs"], row["over_row"]) for row in rows[-2:]] == [("10", "1"), ("5", "1")]


def test_later_table_trains_both_mislas_stages_and_prints_paper_layout():
    output = run_table_script("later", *SHORT_ARGV, "dataset.imbalance_factor=20", "seed=0").stdout
    header, _, *rows = [re.split(r"  +", line) for line in output.split("\n\n")[1].splitlines()]
    assert header == ["Imbalance factor", "20"]
    assert [label.partition(" (")[0] for label, _ in rows] == [
        *("CE", "Balanced Softmax + CMO", "VS", "LDAM-DRW + SAM"),
        *("BCL", "ProCo", "GLMC", "MiSLAS stage 1", "MiSLAS"),
    ]


def test_sweep_prints_html_report():
    page = run_cli("-m", *SHORT_ARGV, "augmentation=none,cmo", "--baseline=augmentation=none", "--format=html").stdout
    assert page.startswith("<!DOCTYPE html>")
    assert re.findall(r'<th scope="row">(.*)</th>', page) == ["CE", "CE + CMO", "CE + CMO vs. CE"]
    assert re.findall(r'(?:src|href)="([^,"]*)', page) == ["data:image/svg+xml;base64"] * 3


def test_table_scripts_reuse_runs_and_list_job_status():
    run_table_script(8, *SHORT_ARGV, "seed=0")
    statuses = [
        line.rpartition("# ")[2] for line in run_table_script(9, *SHORT_ARGV, "seed=0", "--list").stdout.splitlines()
    ]
    assert statuses == ["not started", "not started", "finished"] * 2
    assert run_table_script(9, *SHORT_ARGV, "seed=0").stderr.count("Training ") == 4


def test_list_option_requires_no_dataset():
    assert len(run_table_script(1, "--list").stdout.splitlines()) == 99
    assert not list(Path().iterdir())
