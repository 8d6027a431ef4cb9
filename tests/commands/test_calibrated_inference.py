"""The stored temperature in every inference command, and `predict --min-probability`."""

import json
import shutil
from pathlib import Path

import onnxruntime
import pytest
import torch
from support import create_image_directory, get_error_message, read_csv, read_result, run_cli

from cmo_bench import load_run
from cmo_bench.errors import UserError

TEMPERATURE = 2.5


def copy_with_temperature(run_directory, temperature):
    copy = shutil.copytree(run_directory, Path("calibrated"))
    (copy / "result.json").write_text(json.dumps(read_result(copy) | {"temperature": temperature}))
    return copy


@pytest.fixture
def images():
    return create_image_directory("images", {"a": 6})


def test_predict_applies_temperature_after_corrections(digits_run, images):
    run_directory, logits = copy_with_temperature(digits_run, TEMPERATURE), load_run(digits_run).compute_logits(images)
    torch.testing.assert_close(load_run(run_directory).compute_logits(images), logits / TEMPERATURE)
    log_counts = torch.tensor(read_result(digits_run)["class_counts"]).log()
    expected = ((logits - log_counts) / TEMPERATURE).softmax(1).amax(1)
    rows = read_csv(run_cli("predict", run_directory, images, "--logit-adjust", "1").stdout)
    assert [float(row["probability"]) for row in rows] == pytest.approx(expected.tolist(), abs=1e-5)


def test_evaluate_applies_temperature_to_calibration_error_only(digits_run):
    result = json.loads(run_cli("evaluate", copy_with_temperature(digits_run, 1e6), "--json").stdout)
    assert (result["temperature"], result["test"]["macro"]) == (1e6, read_result(digits_run)["test"]["macro"])
    assert result["test"]["ece"] == pytest.approx(result["test"]["top1"] - 10, abs=0.01)  # every probability is 1/10


def test_exported_model_includes_temperature(digits_run):
    run_cli("export", copy_with_temperature(digits_run, TEMPERATURE), "--output", "model.pt2")
    metadata, batch = {"temperature": ""}, torch.rand(3, 3, 16, 16)
    actual = torch.export.load("model.pt2", extra_files=metadata).module()(batch)
    expected = load_run(digits_run, device="cpu").classifier(batch) / TEMPERATURE
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)
    assert json.loads(metadata["temperature"]) == TEMPERATURE


def test_onnx_model_includes_temperature(digits_run):
    run_cli("export", copy_with_temperature(digits_run, TEMPERATURE), "--output", "model.onnx")
    session, batch = onnxruntime.InferenceSession("model.onnx"), torch.rand(3, 3, 16, 16)
    (actual,) = session.run(None, {"images": batch.numpy()})
    expected = load_run(digits_run, device="cpu").classifier(batch) / TEMPERATURE
    torch.testing.assert_close(torch.from_numpy(actual), expected, rtol=1e-3, atol=1e-3)
    assert json.loads(session.get_modelmeta().custom_metadata_map["temperature"]) == TEMPERATURE


def test_cam_captions_use_temperature(digits_run, images, monkeypatch):
    tiles = []
    monkeypatch.setattr("cmo_bench.reporting.image_grid.draw_image_grid", lambda drawn, *_: tiles.extend(drawn))
    run_cli("cam", copy_with_temperature(digits_run, 1e6), "--images", images / "a/0.jpg", "--output", "cam.png")
    assert tiles[1].caption.endswith(": 10%")


def test_invalid_temperature_is_rejected(digits_run):
    assert "temperature=0 is not" in get_error_message("evaluate", copy_with_temperature(digits_run, 0))


def test_min_probability_clears_labels_below_threshold(digits_run, images):
    argv = ("predict", digits_run, images, "--top", "3")
    rows = read_csv(run_cli(*argv).stdout)
    threshold = sum(sorted(float(row["probability"]) for row in rows)[8:10]) / 2
    expected = [row | {"label": ""} if float(row["probability"]) < threshold else row for row in rows]
    assert read_csv(run_cli(*argv, "--min-probability", threshold).stdout) == expected
    model = load_run(digits_run)
    labels = [label for image in model.predict_images(images, 3, min_probability=threshold) for label in image.labels]
    assert labels == [row["label"] or None for row in expected]
    assert labels.count(None) == 9
    for text in ("80", "80%", "nan"):
        assert "from 0 to 1" in get_error_message(*argv, "--min-probability", text)
    with pytest.raises(UserError, match="from 0 to 1"):
        model.predict_images(images, min_probability=80)
