"""evaluate, import, predict, export, cam and preview."""

import dataclasses
import json
import logging
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import yaml
from PIL import Image
from support import (
    DIGITS_ARGV,
    FILES_ARGV,
    CodeExecutionPayload,
    assert_same_scores,
    compose_config,
    create_image_directory,
    create_imagenet_tree,
    get_error_message,
    invoke_cli,
    load_weights,
    read_csv,
    read_result,
    run_cli,
    train_with_cli,
)
from torchvision import models, transforms

from cmo_bench.datasets.dataset import InMemorySplit
from cmo_bench.inference.evaluation_data import EvaluationData
from cmo_bench.jobs import read_dataset

DATASET = read_dataset(compose_config("dataset=digitslt").dataset)
DIRECTORY_OVERRIDES = ("dataset=folder", "dataset.root=photos", *FILES_ARGV)


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("images")
    for index, pixels in enumerate(DATASET.test.pixels):
        Image.fromarray(pixels[0]).save(directory / f"{index:03}.png")
    return directory


def run_evaluate(*argv):
    return json.loads(run_cli("evaluate", *argv, "--json").stdout)


def read_predicted_labels(run_directory):
    return [row["prediction"] for row in read_csv((run_directory / "predictions.csv").read_text())]


def build_official_checkpoint(run_directory, prefix=""):
    run_weights = load_weights(run_directory)
    weights = {
        key.removeprefix("backbone.shared.").removeprefix("backbone.branches.0."): value
        for key, value in run_weights.items()
        if "backbone" in key
    }
    if "head.bias" in run_weights:
        weights |= {"linear.weight": run_weights["head.weight"][0], "linear.bias": run_weights["head.bias"][0, 0]}
    else:
        weights["linear.weight"] = run_weights["head.weight"][0].T
    return {
        "epoch": 6,
        "best_acc1": np.float64(50),
        "state_dict": {prefix + key: value for key, value in weights.items()},
    }


def test_moved_run_reproduces_metrics(digits_run):
    moved_run = shutil.copytree(digits_run, Path("elsewhere/my run"))
    actual, expected = run_evaluate(moved_run), read_result(digits_run)
    assert set(actual) >= set(expected)
    assert_same_scores(actual["test"], expected["test"])
    text = run_cli("evaluate", moved_run).stdout
    assert text.split("worst classes")[1].splitlines()[2].split()[0] == str(np.argmin(expected["test"]["per_class"]))
    assert "taken for" in text


@pytest.mark.parametrize("option", ["--logit-adjust", "--tau-norm"])
def test_auto_tau_ignores_test_labels(digits_run, monkeypatch, option):
    result = run_evaluate(digits_run, option, "auto")
    assert result["validation"]["macro"] >= run_evaluate(digits_run, option, "1")["validation"]["macro"]
    shuffled_split = InMemorySplit(np.random.default_rng(0).permutation(DATASET.test.labels), DATASET.test.pixels)
    monkeypatch.setattr(EvaluationData, "dataset", dataclasses.replace(DATASET, test=shuffled_split))
    shuffled_result = run_evaluate(digits_run, option, "auto")
    assert shuffled_result["corrections"] == result["corrections"]
    assert shuffled_result["test"]["macro"] < 20


def test_evaluate_rejects_inapplicable_corrections():
    assert "cosine head" in get_error_message(
        "evaluate", train_with_cli(*DIGITS_ARGV, "loss=ldam"), "--trust", "--tau-norm", "1"
    )
    create_image_directory("photos/train", {"a": 3, "b": 3})
    create_image_directory("photos/test", {"a": 1, "b": 1}, first_seed=10)
    assert "needs a validation set" in get_error_message(
        "evaluate", train_with_cli(*DIRECTORY_OVERRIDES), "--trust", "--logit-adjust", "auto"
    )
    create_image_directory("photos/val", {"a": 1}, first_seed=20)
    assert "lacks 1 of 2 classes" in get_error_message(
        "evaluate", train_with_cli(*DIRECTORY_OVERRIDES), "--trust", "--logit-adjust", "auto"
    )


def test_evaluate_handles_moved_changed_and_new_images():
    create_image_directory("photos", {"a": 10, "b": 5})
    run_directory = train_with_cli(*DIRECTORY_OVERRIDES)
    shutil.copytree("photos", "moved")
    assert_same_scores(
        run_evaluate(run_directory, "--trust", "dataset.root=moved")["test"], read_result(run_directory)["test"]
    )
    create_image_directory("new", {"b": 2}, first_seed=40)
    external_result = run_evaluate(run_directory, "--trust", "--root", "new")
    assert (external_result["test"]["per_class"][0], external_result["class_counts"]) == (
        None,
        read_result(run_directory)["class_counts"],
    )
    create_image_directory("photos/a", {"more": 1}, first_seed=50)
    assert "has changed" in get_error_message("evaluate", run_directory, "--trust")
    assert "training images" in get_error_message("evaluate", run_directory, "--trust", "--root", "photos")


@pytest.mark.parametrize(
    "command", ["evaluate", "predict x.png", "export --output x.pt2", "cam --images x.png --output y.png"]
)
def test_inference_command_rejects_missing_run(command):
    Path("x.png").touch()
    command_name, *options = command.split()
    assert "nowhere is not a run" in get_error_message(command_name, "nowhere", *options)


def test_loading_untrusted_run_or_checkpoint_executes_no_code(digits_run, monkeypatch):
    run_directory = shutil.copytree(digits_run, Path("untrusted"))
    torch.save({"model": CodeExecutionPayload("ran")}, run_directory / "checkpoint.pt")
    assert "could run code" in get_error_message("evaluate", run_directory)
    assert "could run code" in get_error_message("import", run_directory / "checkpoint.pt", "dataset=digitslt")
    Path("untrusted_model.py").write_text("import os\nos.mkdir('ran')\n")
    monkeypatch.syspath_prepend(".")
    config = yaml.safe_load((run_directory / "config.yaml").read_text())
    for target in ("untrusted_model.Net", "cmo_bench.storage.os.mkdir"):
        config["model"]["_target_"] = target
        (run_directory / "config.yaml").write_text(yaml.safe_dump(config))
        assert "--trust" in get_error_message("evaluate", run_directory)
        assert "--trust" in get_error_message("experiment=crt", f"source={run_directory}")
    (run_directory / "config.yaml").write_text("!!python/object/apply:os.mkdir [ran]")
    assert "Cannot read" in get_error_message("evaluate", run_directory)
    assert not Path("ran").exists()


@pytest.mark.parametrize(("loss", "prefix"), [("ce", ""), ("ldam", "module.")])
def test_import_reproduces_cifar_checkpoint_predictions(loss, prefix):
    argv = ("dataset=digitslt", f"loss={loss}", "trainer.epochs=2", "trainer.device=cpu")
    source = train_with_cli(*argv)
    torch.save(build_official_checkpoint(source, prefix), "ckpt.pth.tar")
    imported_run = train_with_cli("import", "ckpt.pth.tar", *argv)
    assert imported_run != source
    assert read_predicted_labels(imported_run) == read_predicted_labels(source)
    assert "from epoch 6" in run_cli("import", "ckpt.pth.tar", *argv, "out=again").stderr
    assert run_evaluate(imported_run)["test"]["macro"] == read_result(source)["test"]["macro"]


def test_import_reproduces_imagenet_checkpoint_probabilities():
    root, network = create_imagenet_tree(Path("data/imagenet")), models.resnet18(num_classes=3).eval()
    torch.save({"state_dict": torch.nn.DataParallel(network).cpu().state_dict()}, "ckpt.pth.tar")
    run_directory = train_with_cli(
        "import", "ckpt.pth.tar", "dataset=imagenetlt", "model=resnet18", "trainer.device=cpu"
    )
    normalize = transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    preprocess = transforms.Compose(
        [transforms.Resize(256), transforms.CenterCrop(224), transforms.ToTensor(), normalize]
    )
    for row in read_csv((run_directory / "predictions.csv").read_text()):
        expected = network(preprocess(Image.open(root / row["image"]))[None]).softmax(1).max()
        assert float(row["probability"]) == pytest.approx(expected.item(), abs=1e-3)


def test_import_reports_checkpoint_mismatch(digits_run):
    checkpoint = build_official_checkpoint(digits_run)
    torch.save(checkpoint, "ckpt.pth.tar")
    argv = ("import", "ckpt.pth.tar", "dataset=digitslt")
    assert "it has a linear head" in get_error_message(*argv, "loss=ldam")
    assert "Set model=" in get_error_message(*argv, "model=resnet18")
    checkpoint["state_dict"] |= {"linear.weight": torch.zeros(100, 64), "linear.bias": torch.zeros(100)}
    torch.save(checkpoint, "ckpt.pth.tar")
    assert "it has 100 classes, and the dataset 10" in get_error_message(*argv)
    assert "no checkpoint at" in get_error_message("import", "typo.pth.tar")
    assert not Path("runs").exists()


def test_predict_matches_stored_predictions(digits_run, image_directory):
    assert [
        row["label"] for row in read_csv(run_cli("predict", digits_run, image_directory).stdout)
    ] == read_predicted_labels(digits_run)
    rows = read_csv(run_cli("predict", digits_run, image_directory / "000.png", "--top", "20").stdout)
    assert len(rows) == 10
    assert sum(float(row["probability"]) for row in rows) == pytest.approx(1, abs=1e-4)


def test_predict_reports_corrupt_image_and_continues():
    create_image_directory("photos", {"=1+1": 3, "@x": 3})
    run_directory = train_with_cli(*DIRECTORY_OVERRIDES)
    Path("photos/@x/broken.jpg").write_text("not a photo")
    command_result = invoke_cli("predict", run_directory, "photos", "--trust", "--output", "labels.csv")
    assert command_result.exit_status == 1
    assert "broken.jpg" in command_result.stderr
    rows = read_csv(Path("labels.csv").read_text())
    assert len(rows) == 6
    assert {row["label"] for row in rows} <= {"'=1+1", "'@x"}


@pytest.mark.parametrize("output", ["model.onnx", "model.pt2"])
def test_exported_model_matches_predict(digits_run, image_directory, output):
    onnx_log_level = logging.getLogger("torch.onnx").level
    run_cli("export", digits_run, "--output", output, "--logit-adjust", "1")
    assert logging.getLogger("torch.onnx").level == onnx_log_level
    expected = [
        row["label"] for row in read_csv(run_cli("predict", digits_run, image_directory, "--logit-adjust", "1").stdout)
    ]
    assert expected != read_predicted_labels(digits_run)
    assert [path.name for path in Path().iterdir()] == [output]
    if output.endswith("onnx"):
        session = onnxruntime.InferenceSession(output)
        metadata = session.get_modelmeta().custom_metadata_map
        assert session.get_inputs()[0].shape == ["batch", 3, 16, 16]

        def run_model(batch):
            return session.run(None, {"images": batch.numpy()})[0]
    else:
        metadata = {"class_names": ""}
        run_model = torch.export.load(output, extra_files=metadata).module()
    class_names = json.loads(metadata["class_names"])
    for batch_size in (1, 37):
        batches = (torch.from_numpy(DATASET.test.pixels) / 255).split(batch_size)
        assert [class_names[label] for batch in batches for label in run_model(batch).argmax(1)] == expected


def test_export_writes_nothing_if_logits_differ(monkeypatch):
    monkeypatch.setattr(
        "cmo_bench.inference.export._write_pt2",
        lambda *_: lambda images: torch.full((len(images), 10), 9.0),
    )
    assert "differ from the run's" in get_error_message(
        "export", train_with_cli(*DIGITS_ARGV, "loss=ride"), "--trust", "--output", "model.pt2"
    )
    assert not Path("model.pt2").exists()


def test_cam_has_one_column_per_run_and_one_row_per_class(digits_run, image_directory, monkeypatch):
    runs = [digits_run, *(train_with_cli(*DIGITS_ARGV, f"augmentation={name}") for name in ("mixup", "cutout"))]
    argv = (
        "cam",
        *runs,
        "--trust",
        "--images",
        image_directory / "000.png",
        image_directory / "040.png",
        "--output",
        "cam.png",
    )
    run_cli(*argv)
    assert Image.open("cam.png").width == pytest.approx(900, abs=40)
    drawn_tiles = []
    monkeypatch.setattr("cmo_bench.reporting.image_grid.draw_image_grid", lambda tiles, *_: drawn_tiles.extend(tiles))
    run_cli(*argv, "--mix")
    assert [tile.caption for tile in drawn_tiles[:3]] == ["input: paste", "input: blend", "input: cutout"]
    assert [tile.caption[0] for tile in drawn_tiles[3:]] == list("000111")
    assert "has no class cat" in get_error_message(*argv, "--classes", "cat")


def test_preview_shows_label_fractions(monkeypatch):
    create_image_directory("photos", {r"$\frac$": 10, "b": 4})
    run_cli("preview", *DIRECTORY_OVERRIDES, "trainer.epochs=20", "--output", "mixed.png", "--count", "4")
    assert np.array(Image.open("mixed.png")).std() > 20
    drawn_tiles = []
    monkeypatch.setattr("cmo_bench.reporting.image_grid.draw_image_grid", lambda tiles, *_: drawn_tiles.extend(tiles))
    run_cli("preview", "dataset=digitslt", "--output", "mixed.png")
    tile_percentages = [[int(line.split(": ")[1][:-1]) for line in tile.caption.splitlines()] for tile in drawn_tiles]
    assert all(abs(sum(percentages) - 100) <= 1 for percentages in tile_percentages)
    assert any(len(percentages) == 2 for percentages in tile_percentages)


def test_auto_tau_uses_original_validation_set_for_external_test_images():
    for split_index, split in enumerate(("photos/train", "photos/val", "photos/test", "new")):
        create_image_directory(split, {"a": 3, "b": 2}, first_seed=5 * split_index)
    argv = (train_with_cli(*DIRECTORY_OVERRIDES), "--trust", "--logit-adjust", "auto")
    assert run_evaluate(*argv, "--root", "new")["corrections"] == run_evaluate(*argv)["corrections"]


def test_auto_tau_excludes_test_images():
    for split_index, split in enumerate(("photos/train", "photos/val", "photos/test", "new")):
        create_image_directory(split, {"a": 3, "b": 2}, first_seed=5 * split_index)
    argv = (train_with_cli(*DIRECTORY_OVERRIDES), "--trust", "--logit-adjust", "auto", "--root")
    assert "which are being scored" in get_error_message("evaluate", *argv, "photos/val")
    shutil.copytree("photos/val/b", "new/b/copies")
    assert "lacks 1 of 2 classes" in get_error_message("evaluate", *argv, "new")
    Path("new/b/copies/1.jpg").unlink()
    assert "that are also test images: val/b/0.jpg." in run_cli("evaluate", *argv, "new").stderr
    assert "best on the validation set" in run_cli("predict", argv[0], "new", *argv[1:], "photos/val").stderr


def test_auto_tau_skips_tau_norm_that_lowers_accuracy(digits_run):
    run_directory = shutil.copytree(digits_run, Path("biased"))
    checkpoint = torch.load(run_directory / "checkpoint.pt")
    weights = checkpoint["model"]
    # Offset one feature and cancel the offset in the head's bias, so that dropping the bias ruins the accuracy.
    weights["backbone.branches.0.layer3.4.bn2.bias"][0] += 1000
    weights["head.bias"][0, 0] -= 1000 * weights["head.weight"][0, :, 0]
    torch.save(checkpoint, run_directory / "checkpoint.pt")
    result = run_evaluate(run_directory, "--tau-norm", "auto")
    assert result["corrections"]["tau_norm"] is None
    assert result["validation"]["macro"] > run_evaluate(run_directory, "--tau-norm", "0")["validation"]["macro"]


def test_preview_samples_multiple_epochs(monkeypatch):
    create_image_directory("photos", {"a": 5, "b": 3})
    drawn_tiles = []
    monkeypatch.setattr("cmo_bench.reporting.image_grid.draw_image_grid", lambda tiles, *_: drawn_tiles.extend(tiles))
    run_cli("preview", *DIRECTORY_OVERRIDES, "trainer.epochs=20", "--output", "mixed.png")
    assert len(drawn_tiles) == 18


def test_run_without_mixed_steps_logs_warning():
    create_image_directory("photos", {"a": 5, "b": 3})
    assert "No step will be mixed" in run_cli(*DIRECTORY_OVERRIDES).stderr
    assert "No step will be mixed" in run_cli("preview", *DIRECTORY_OVERRIDES, "--output", "mixed.png").stderr
    for override in ("augmentation=none", "trainer.epochs=20"):
        assert "No step" not in run_cli("preview", *DIRECTORY_OVERRIDES, override, "--output", f"{override}.png").stderr
