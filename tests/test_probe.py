"""The default method for a user's images, and the fine-tuning recipes that start from it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from support import (
    assert_same_scores,
    assert_same_weights,
    create_scene,
    get_error_message,
    load_weights,
    read_csv,
    read_result,
    run_cli,
    train_with_cli,
)

from cmo_bench import load_run
from cmo_bench.config.compose import ConfigComposer
from cmo_bench.inference.label_suspects import find_label_suspects
from cmo_bench.jobs import read_dataset
from cmo_bench.models.adapters import compute_adapter_width
from cmo_bench.sources.files import FileImageSource

DATA_ARGV = ("dataset=folder", "dataset.root=photos", "transform.size=32", "trainer.workers=0", "trainer.device=cpu")
CNN_ARGV = (*DATA_ARGV, "model.name=test_resnet", "model.weights=test_resnet.pth")
VIT_ARGV = (*DATA_ARGV, "model.name=test_vit", "model.weights=test_vit.pth")
CLASS_COLORS = {"blue": (0, 0, 255), "green": (0, 255, 0), "red": (255, 0, 0)}


def save_tinted_scenes(directory, color, image_count, first_seed):
    Path(directory).mkdir(parents=True, exist_ok=True)
    for seed in range(first_seed, first_seed + image_count):
        Image.blend(create_scene(seed), Image.new("RGB", (64, 48), color), 0.3).save(f"{directory}/{seed}.png")


@pytest.fixture(autouse=True)
def create_images_and_weights():
    for class_index, (name, color) in enumerate(CLASS_COLORS.items()):
        for split_index, (split, count) in enumerate({"train": (30, 12, 5)[class_index], "val": 4, "test": 8}.items()):
            save_tinted_scenes(f"photos/{split}/{name}", color, count, 1000 * split_index + 100 * class_index)
    torch.manual_seed(0)
    for name in ("test_resnet", "test_vit"):
        torch.save(timm.create_model(name).state_dict(), f"{name}.pth")


@pytest.fixture
def decoded_counts(monkeypatch):
    """The number of images in each pass that decodes unaugmented images."""
    counts, iter_batches = [], FileImageSource.iter_evaluation_batches

    def count_images(source, split, batches):
        counts.append(sum(map(len, batches)))
        return iter_batches(source, split, batches)

    monkeypatch.setattr(FileImageSource, "iter_evaluation_batches", count_images)
    return counts


def test_probe_learns_tail_class_and_serves_inference():
    run_directory = train_with_cli(*CNN_ARGV)
    result = read_result(run_directory)
    assert run_directory.parent.name.startswith("probe-")
    assert min(result["test"]["per_class"]) >= 75
    assert result["temperature"] != 1
    assert_same_scores(json.loads(run_cli("evaluate", run_directory, "--json").stdout)["test"], result["test"])
    stored_rows = read_csv((run_directory / "predictions.csv").read_text())
    predictions = load_run(run_directory).predict_images("photos/test")
    assert [prediction.label for prediction in predictions] == [row["prediction"] for row in stored_rows]
    expected_probabilities = [float(row["probability"]) for row in stored_rows]
    assert [prediction.probability for prediction in predictions] == pytest.approx(expected_probabilities, abs=1e-3)
    assert (
        float(read_csv(run_cli("report", "runs", "--format", "csv").stdout)[0]["macro_mean"]) == result["test"]["macro"]
    )


def test_features_are_extracted_once_per_image_and_backbone(decoded_counts):
    train_with_cli(*CNN_ARGV)
    assert sum(decoded_counts) == 47 + 12 + 24
    decoded_counts.clear()
    run_directories = {train_with_cli(*CNN_ARGV, override) for override in ("seed=1", "method.regularization=1")}
    assert (len(run_directories), decoded_counts) == (2, [])
    save_tinted_scenes("photos/train/red", CLASS_COLORS["red"], 2, 9000)
    train_with_cli(*CNN_ARGV)
    assert decoded_counts == [2]
    torch.save(timm.create_model("test_resnet").state_dict(), "test_resnet.pth")
    train_with_cli(*CNN_ARGV)
    train_with_cli(*CNN_ARGV, "transform.resize_mode=pad")
    assert sum(decoded_counts) == 2 + 2 * (49 + 12 + 24)


def test_test_labels_do_not_affect_the_model():
    expected_run = train_with_cli(*CNN_ARGV)
    for source, destination in (("red", "other"), ("blue", "red"), ("other", "blue")):
        Path("photos/test", source).rename(Path("photos/test", destination))
    actual_run = train_with_cli(*CNN_ARGV)
    assert_same_weights(actual_run, expected_run)
    assert read_result(actual_run)["temperature"] == read_result(expected_run)["temperature"]
    assert read_result(actual_run)["test"]["macro"] < 50


def test_swapped_labels_are_the_first_suspects():
    for name in ("0.png", "1.png"):
        shutil.move(f"photos/train/blue/{name}", "photos/train/green")
    model = load_run(train_with_cli(*CNN_ARGV))
    dataset = read_dataset(model.config.dataset)
    suspects = find_label_suspects(model, dataset, 4)
    predicted_labels = {dataset.train.get_image_names()[suspect.index]: suspect.predicted_label for suspect in suspects}
    assert (predicted_labels["train/green/0.png"], predicted_labels["train/green/1.png"]) == (0, 0)


@pytest.mark.parametrize(
    "argv", [(*CNN_ARGV, "method=supervised"), (*VIT_ARGV, "method=supervised"), (*VIT_ARGV, "experiment=lift")]
)
def test_fine_tuning_starts_from_the_calibrated_probe(argv):
    probe_argv = [argument for argument in argv if not argument.startswith(("method", "experiment"))]
    probe_run = train_with_cli(*probe_argv, "model.scale=25")
    optimizer = ConfigComposer()(dict(argument.split("=") for argument in (*argv[:2], argv[-1]))).optimizer.kind
    run_directory = train_with_cli(
        *argv, "model.scale=25", f"optimizer={optimizer}", "optimizer.lr=1e-9", "trainer.epochs=1"
    )
    expected = load_weights(probe_run)["head.weight"] / read_result(probe_run)["temperature"]
    torch.testing.assert_close(load_weights(run_directory)["head.weight"], expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(("overrides", "is_frozen"), [((), True), (("method.freeze_batch_norm=false",), False)])
def test_fine_tuning_keeps_batch_norm_statistics(overrides, is_frozen):
    weights = load_weights(train_with_cli(*CNN_ARGV, "trainer.epochs=2", *overrides))
    pretrained_weights = torch.load("test_resnet.pth")
    for key, is_unchanged in (("bn1.running_mean", is_frozen), ("bn1.weight", False)):
        assert torch.equal(weights[f"backbone.network.{key}"], pretrained_weights[key]) == is_unchanged


def test_lift_trains_only_adapters_and_head():
    run_directory = train_with_cli(*VIT_ARGV, "experiment=lift", "augmentation=cmo", "trainer.epochs=3")
    weights, pretrained_weights = load_weights(run_directory), torch.load("test_vit.pth")
    frozen_keys = [key for key in weights if ".block." in key]
    assert frozen_keys
    for key in frozen_keys:
        assert torch.equal(
            weights[key], pretrained_weights[key.removeprefix("backbone.network.").replace(".block.", ".")]
        )
    assert weights["backbone.network.blocks.0.adapter.up.weight"].abs().sum() > 0
    assert_same_scores(
        json.loads(run_cli("evaluate", run_directory, "--json").stdout)["test"], read_result(run_directory)["test"]
    )
    assert "needs a plain ViT" in get_error_message(*CNN_ARGV, "experiment=lift")


def test_adapter_width_follows_published_values():
    assert [compute_adapter_width(count, 12) for count in (10, 100, 365, 1000, 8142)] == [1, 4, 8, 32, 256]


def test_source_run_continues_on_more_classes():
    source_run = train_with_cli(*CNN_ARGV, "method=supervised", "trainer.epochs=1")
    for split_index, split in enumerate(("train", "test")):
        save_tinted_scenes(f"photos/{split}/black", (0, 0, 0), 6, 5000 + 100 * split_index)
    argv = (f"source={source_run}", "trainer.workers=0", "trainer.device=cpu")
    result = read_result(train_with_cli(*argv))
    assert result["class_names"] == ["black", *CLASS_COLORS]
    assert np.mean(result["test"]["per_class"]) > 60
    continued_run = train_with_cli(*argv, "optimizer=sgd", "optimizer.lr=1e-9", "trainer.epochs=1")
    torch.testing.assert_close(
        load_weights(continued_run)["head.weight"][:, 1:], load_weights(source_run)["head.weight"]
    )


def test_probe_rejects_cosine_head():
    assert "model.head=normalized" in get_error_message(*CNN_ARGV, "model.head=cosine")


def test_report_counts_scored_classes():
    assert "classes scored" not in run_cli("report", train_with_cli(*CNN_ARGV)).stdout
    shutil.rmtree("photos/test/red")
    assert "only 2 of 3 classes scored" in run_cli("report", train_with_cli(*CNN_ARGV)).stdout
