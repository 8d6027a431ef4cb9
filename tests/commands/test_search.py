import dataclasses
import json
import math
import re
import shlex
import shutil
import statistics
from pathlib import Path

import pytest
from support import (
    DIGITS_ARGV,
    FILES_ARGV,
    compose_config,
    create_image_directory,
    get_error_message,
    interrupt_after_first_epoch,
    invoke_cli,
    read_result,
    run_cli,
)

from cmo_bench.config.search_space import parse_search_space
from cmo_bench.engine.trainer import Trainer
from cmo_bench.jobs import read_dataset
from cmo_bench.search.sampler import SettingsSampler

SEARCH_ARGV = ("search", *DIGITS_ARGV, "trainer.batch_size=128", "trainer.epochs=1")
LR_OVERRIDE = "optimizer.lr=tag(log,interval(0.01,1))"


def list_trial_lines(result):
    return re.findall(r"^Trial \d+ of \d+: (.*)", result.stderr, re.MULTILINE)


def list_finished_runs():
    return sorted(path.parent for path in Path("runs").rglob("result.json"))


def sample_settings(overrides, trial_count, compute_score=lambda settings: 0):
    sampler, history = SettingsSampler(parse_search_space(overrides).dimensions), []
    while len(history) < trial_count and (settings := sampler.suggest_settings()):
        sampler.report_score(settings, compute_score(settings))
        history.append(settings)
    return history


def test_interrupted_and_extended_search_equals_uninterrupted_search(monkeypatch):
    argv = (*SEARCH_ARGV, LR_OVERRIDE)
    expected = run_cli(*argv, "--trials", 10, "out=reference")
    train_epoch, trained_epochs = Trainer.train_epoch, []

    def interrupt_third_trial(trainer, epoch, on_step):
        trained_epochs.append(epoch)
        if len(trained_epochs) == 3:
            raise KeyboardInterrupt
        return train_epoch(trainer, epoch, on_step)

    monkeypatch.setattr(Trainer, "train_epoch", interrupt_third_trial)
    assert invoke_cli(*argv, "--trials", 9).exit_status == 130
    assert list_trial_lines(run_cli(*argv, "--trials", 9)) == list_trial_lines(expected)[:9]
    assert list_trial_lines(run_cli(*argv, "--trials", 10)) == list_trial_lines(expected)
    assert len(trained_epochs) == 11


def test_search_ranks_by_mean_validation_score_and_prints_command_of_finished_runs():
    argv = (*SEARCH_ARGV, LR_OVERRIDE, "schedule.milestones=[0.5,0.9]", "seed=0,1", "out=runs/a b", "--trials", 2)
    run_cli(*argv)
    runs = list_finished_runs()
    assert [run.name for run in runs] == ["seed0", "seed1"] * 2
    # The first recipe has the best single seed and the best test score, but the lower validation mean.
    for run, macro, test_macro in zip(runs, (90, 10, 60, 70), (98.76, 98.76, 12.34, 12.34), strict=True):
        scores = read_result(run)
        scores["validation"]["macro"], scores["test"]["macro"] = macro, test_macro
        (run / "result.json").write_text(json.dumps(scores))
    result = run_cli(*argv)
    assert re.findall(r"(\S+ ± \S+).*", result.stdout)[:2] == ["65.00 ± 7.07", "50.00 ± 56.57"]
    assert not re.search(r"98\.76|12\.34|Training", result.stdout + result.stderr)
    _, *best_argv = shlex.split(result.stdout.splitlines()[-1])
    assert f"optimizer.lr={json.loads((runs[2] / 'run.json').read_text())['recipe']['optimizer.lr']}" in best_argv
    assert "2 runs, of which 2 already finished" in run_cli(*best_argv).stderr


def test_search_survives_invalid_and_diverged_trials_without_retraining():
    argv = (*SEARCH_ARGV, "trainer.epochs=2", "optimizer.lr=-1,0.05,1e30", "--trials", 5)
    result = run_cli(*argv)
    outcomes = sorted(line.split()[1] for line in list_trial_lines(result))
    assert outcomes == ["diverged", "invalid:", "validation"]
    assert "optimizer.lr=0.05" in result.stdout.splitlines()[-1]
    assert not re.search(r"\btest\b", result.stdout + result.stderr)
    repeated_result = run_cli(*argv)
    assert repeated_result.stdout == result.stdout
    assert "Training" not in repeated_result.stderr


def test_search_retries_failed_run(monkeypatch):
    argv, train_epoch = (*SEARCH_ARGV, "optimizer.lr=0.01,0.05", "--trials", 2), Trainer.train_epoch

    def fail_at_low_lr(trainer, epoch, on_step):
        if trainer.base_lr < 0.02:
            raise OSError("No space left on device")
        return train_epoch(trainer, epoch, on_step)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "train_epoch", fail_at_low_lr)
        result = invoke_cli(*argv)
    assert result.exit_status == 1
    assert "1 failed" in result.stdout
    assert "Trials: 2 finished." in run_cli(*argv).stdout


def test_search_resumes_checkpoint_and_requires_reuse_for_other_source_code(monkeypatch):
    argv = (*SEARCH_ARGV, "trainer.epochs=2", LR_OVERRIDE, "--trials", 1)
    interrupt_after_first_epoch(monkeypatch, *argv)
    assert "Resuming at epoch 1" in run_cli(*argv).stderr
    metadata_file = list_finished_runs()[0] / "run.json"
    metadata_file.write_text(json.dumps(json.loads(metadata_file.read_text()) | {"source_digest": "0"}))
    assert "Add --reuse" in get_error_message(*argv)
    assert run_cli(*argv, "--reuse").stdout.endswith(" --reuse\n")


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        (["seed=0,1"], "No override has values to search"),
        ([LR_OVERRIDE, "seed=int(interval(0,9))"], "seed cannot be searched"),
        (["dataset.split_seed=0,1"], "dataset.split_seed cannot be searched"),
        (["dataset=digitslt,cifar10lt"], "dataset cannot be searched"),
        (["trainer.eval_every=1,2"], "select the same run"),
        (["optimizer.lr=interval(1,0.1)"], "ascending order"),
        (["optimizer.lr=tag(log,interval(0,1))"], "lower bound above 0"),
        (["optimizer.lr=tag(lg,interval(0.1,1))"], "unknown tag lg"),
        (["optimizer.lr=tag(log,choice(0.1,1))"], "needs an interval"),
        (["optimizer.lrr=0.1,1"], "Did you mean optimizer.lr?"),
        (["method.temperature=interval(0.05,0.5)", "loss=ce,bsce"], "no effect with method=supervised"),
    ],
)
def test_invalid_search_space_is_rejected_before_training(overrides, expected_message):
    assert expected_message in get_error_message(*SEARCH_ARGV, *overrides, "--trials", 2)
    assert not Path("runs").exists()


def test_sweep_rejects_interval():
    assert "only cmo-bench search" in get_error_message("-m", LR_OVERRIDE)


def test_search_rejects_option_that_changes_split():
    config_directory = Path(shutil.copytree(DIGITS_ARGV[DIGITS_ARGV.index("--config-dir") + 1], "custom"))
    (config_directory / "experiment").mkdir()
    (config_directory / "experiment/resplit.yaml").write_text("# @package _global_\ndataset:\n  split_seed: 1\n")
    argv = (*SEARCH_ARGV, "--config-dir", config_directory, "experiment=null,resplit", "--trials", 1)
    assert "experiment cannot be searched" in get_error_message(*argv)
    assert not Path("runs").exists()


def test_search_accepts_key_that_only_one_option_uses():
    run_cli(*SEARCH_ARGV, "loss=ce,bsce,focal", "loss.gamma=interval(1,3)", "--trials", 1)
    (run_directory,) = list_finished_runs()
    assert "focal" not in run_directory.parent.name  # so loss.gamma was unused in the first trial


def test_search_names_step_profile_as_cause_of_missing_validation_split(monkeypatch):
    dataset = read_dataset(compose_config("dataset=digitslt").dataset)
    monkeypatch.setattr("cmo_bench.search.trials.read_dataset", lambda _: dataclasses.replace(dataset, validation=None))
    message = get_error_message("search", "dataset.imbalance_profile=step", LR_OVERRIDE, "--trials", 2)
    assert "cifar100lt has no validation split with dataset.imbalance_profile=step" in message


def test_search_requires_validation_split():
    create_image_directory("photos", {"cat": 6, "dog": 4})
    argv = ("search", "dataset=folder", "dataset.root=photos", "method=supervised", *FILES_ARGV, LR_OVERRIDE)
    assert "no validation split" in get_error_message(*argv, "--trials", 2)
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("expression", "expected_values"),
    [
        ("range(0.1,0.4,0.1)", ["0.1", "0.2", "0.3"]),
        ("range(0.7,1.1,0.1)", ["0.7", "0.8", "0.9", "1.0"]),
        ("range(1,7,2)", ["1", "3", "5"]),
        ("tag(log,range(1,4))", ["1", "2", "3"]),
        ("int(interval(1,3))", ["1", "2", "3"]),
        ("choice(b,a)", ["a", "b"]),
        ("[1,2],a,null", ["None", "[1, 2]", "a"]),
    ],
)
def test_sampler_exhausts_finite_space_without_duplicates(expression, expected_values):
    assert sorted(str(settings["key"]) for settings in sample_settings([f"key={expression}"], 9)) == expected_values


def test_sampler_converges_with_rounded_values():
    def compute_score(settings):
        return 100 - abs(math.log10(settings["lr"]) + 4)

    history = sample_settings(["lr=tag(log,interval(1e-6,1))", "beta=interval(0.999,0.9999)"], 40, compute_score)
    assert all(settings["lr"] == float(f"{settings['lr']:.3g}") for settings in history)
    assert all(0.999 <= settings["beta"] == round(settings["beta"], 6) <= 0.9999 for settings in history)
    # Log-uniform sampling has a median error of 1.5 decades.
    assert statistics.median(map(compute_score, history[20:])) > 99.25
