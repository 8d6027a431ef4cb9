"""Stored runs must load in every later release. Release 0.3.0 or earlier wrote tests/stored."""

import hashlib
import json
import shutil
import subprocess
from pathlib import Path

import pytest
from support import (
    CLI_COMMAND,
    PROJECT_DIRECTORY,
    assert_same_scores,
    assert_same_weights,
    compose_config,
    read_csv,
    read_result,
    run_cli,
    train_with_cli,
)

from cmo_bench import build

STORED = PROJECT_DIRECTORY / "tests" / "stored"
STATE_DICT_KEYS = json.loads((STORED / "state_dict_keys.json").read_text())
RESNET32_OVERRIDES = ("dataset=digitslt", "loss=bsce", "trainer.epochs=6", "trainer.device=cpu")


def evaluate_run(run_directory, *options):
    return json.loads(run_cli("evaluate", run_directory, "--json", "--device", "cpu", *options).stdout)


def copy_to_output_directory(name):
    """Copy a stored run to where its training command looks for it."""
    metadata = json.loads((STORED / name / "run.json").read_text())
    run_directory = Path("runs", metadata["recipe"]["dataset"], f"{metadata['method']}-{metadata['hash']}", "seed0")
    return shutil.copytree(STORED / name, run_directory).absolute()


@pytest.mark.parametrize("name", ["format1", "format1_resnet32", "format1_image_directory"])
def test_report_shows_stored_score(name):
    (row,) = read_csv(run_cli("report", STORED / name, "--format", "csv").stdout)
    assert float(row["macro_mean"]) == read_result(STORED / name)["test"]["macro"]


def test_custom_model_run_reproduces_metrics():
    run_directory = STORED / "format1"
    # In a new process, where the model's module is importable only from the run's code/ directory.
    argv = ("evaluate", run_directory, "--json", "--device", "cpu", "--trust")
    assert_same_scores(
        json.loads(subprocess.check_output([*CLI_COMMAND, *argv]))["test"], read_result(run_directory)["test"]
    )


def test_builtin_model_run_reproduces_metrics_and_is_reused():
    run_directory = copy_to_output_directory("format1_resnet32")
    assert_same_scores(evaluate_run(run_directory)["test"], read_result(run_directory)["test"])
    assert "already finished" in run_cli(*RESNET32_OVERRIDES).stderr


def test_unfinished_run_resumes_to_stored_weights():
    run_directory = copy_to_output_directory("format1_resnet32_unfinished")
    assert "Resuming at epoch 5" in run_cli(*RESNET32_OVERRIDES).stderr
    assert_same_weights(run_directory, STORED / "format1_resnet32", tolerance=2e-3)  # CPUs round differently


def test_image_directory_run_keeps_split_and_preprocessing():
    run_directory = STORED / "format1_image_directory"
    stored_result = read_result(run_directory)
    assert_same_scores(evaluate_run(run_directory, "--root", STORED / "images")["test"], stored_result["test"])

    second_stage = train_with_cli(
        "experiment=lws", f"source={run_directory}", f"dataset.root={STORED / 'images'}", "optimizer.lr=1e-9"
    )
    assert_same_scores(read_result(second_stage)["test"], stored_result["test"])
    assert_same_scores(evaluate_run(second_stage)["test"], stored_result["test"])
    actual, expected = (read_csv((path / "predictions.csv").read_text()) for path in (second_stage, run_directory))
    assert [row["image"] for row in actual] == [row["image"] for row in expected]


@pytest.mark.parametrize("overrides", STATE_DICT_KEYS)
def test_builtin_backbone_keeps_target_and_state_dict_keys(overrides):
    config = compose_config(*overrides.split())
    model = build.build_model(config, 10, download=False)
    shapes = [(key, tuple(value.shape)) for key, value in model.state_dict().items()]
    parameter_order = [key for key, _ in model.named_parameters()]  # indexes the optimizer's state
    assert STATE_DICT_KEYS[overrides] == {
        "target": config.model["_target_"],
        "key_count": len(shapes),
        "sha256": hashlib.sha256(repr(shapes + parameter_order).encode()).hexdigest(),
    }
