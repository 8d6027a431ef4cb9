"""Runs without a test split or without epochs, in the summary, `report` and the inference commands."""

import json
from pathlib import Path

import pytest
import timm
import torch
from support import (
    FILES_ARGV,
    TINY_ARGV,
    create_image_directory,
    get_error_message,
    load_weights,
    read_csv,
    read_result,
    run_cli,
    train_with_cli,
)

from cmo_bench import load_run

DATASET_OVERRIDES = ("dataset=folder", "dataset.root=photos")
PROBE_ARGV = (*DATASET_OVERRIDES, "method=probe", "transform.size=16", "trainer.workers=0", *TINY_ARGV)


@pytest.fixture(autouse=True)
def photos(temporary_working_directory):
    create_image_directory("photos", {"a": 12, "b": 8})


def test_run_without_test_split_is_scored_only_with_root():
    argv = (*DATASET_OVERRIDES, *FILES_ARGV, "dataset.holdout=0")
    run_directory = train_with_cli(*argv)
    assert read_result(run_directory)["test"] is None
    assert "has no test set" in run_cli(*argv).stdout
    assert "--root" in get_error_message("evaluate", run_directory, "--trust")
    create_image_directory("new", {"a": 2, "b": 1}, first_seed=40)
    assert "from 3 images" in run_cli("evaluate", run_directory, "--trust", "--root", "new").stdout


def test_report_combines_probe_supervised_and_untested_runs():
    probe_run = train_with_cli(*PROBE_ARGV)
    run_cli("report", "runs", "--plots", "probe_plots")
    assert {path.stem for path in Path("probe_plots").iterdir()} == {"accuracy_by_class_size"}
    train_with_cli(*PROBE_ARGV, "dataset.holdout=0")
    train_with_cli(*DATASET_OVERRIDES, *FILES_ARGV)
    for output_format in ("text", "markdown", "latex", "csv"):
        assert "has no test set" in run_cli("report", "runs", "--format", output_format).stdout
    output = run_cli("report", "runs", "--format", "json", "--baseline", "method=probe", "--plots", "plots").stdout
    probe_rows = [row for row in json.loads(output)["rows"] if row["settings"]["method"] == "probe"]
    assert {row["macro"] and row["macro"]["mean"] for row in probe_rows} == {
        None,
        read_result(probe_run)["test"]["macro"],
    }
    assert Path("plots/learning_curves.png").is_file()


def test_report_of_probe_and_fine_tuning_omits_preset_values():
    torch.save(timm.create_model("test_convnext").state_dict(), "test_convnext.pth")
    argv = (*DATASET_OVERRIDES, "model.name=test_convnext.pth", "transform.size=32", "trainer.workers=0")
    run_cli("-m", *argv, "trainer.device=cpu", "method=probe,supervised", "trainer.epochs=1")
    rows = json.loads(run_cli("report", "runs", "--format", "json").stdout)["rows"]
    assert [row["settings"] for row in rows] == [
        {"method": "supervised", "trainer.epochs": 1},
        {"method": "probe", "trainer.epochs": None},
    ]


def test_probe_supports_cam_mix_and_tau_norm():
    run_directory = train_with_cli(*PROBE_ARGV, "model.head=normalized")
    run_cli(
        "cam", run_directory, "--trust", "--images", "photos/a/0.jpg", "photos/b/0.jpg", "--mix", "--output", "cam.png"
    )
    assert Path("cam.png").is_file()
    model, class_vectors = load_run(run_directory, trust=True), load_weights(run_directory)["head.weight"][0]
    similarities = torch.cosine_similarity(model.extract_features("photos")[:, None], class_vectors, dim=2)
    expected = (model.config.model["scale"] * similarities / model.temperature).softmax(1).amax(1)
    rows = read_csv(run_cli("predict", run_directory, "photos", "--trust", "--tau-norm", "1").stdout)
    assert [float(row["probability"]) for row in rows] == pytest.approx(expected.tolist(), abs=1e-3)
