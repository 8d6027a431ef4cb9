"""Custom dataset readers, for arrays and for image files."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml
from support import (
    CUSTOM_DIRECTORY,
    PROJECT_DIRECTORY,
    create_image_directory,
    get_error_message,
    read_result,
    run_cli,
    train_with_cli,
)

from cmo_bench.datasets.readers import make_array_dataset
from cmo_bench.errors import UserError

FILE_READER_SOURCE = """\
from cmo_bench.datasets.readers import DatasetReader, make_file_dataset

class Photos(DatasetReader):
    def __init__(self, root):
        self.root = root

    def read_dataset(self, *, download):
        def list_split(pattern):
            paths = sorted(self.root.glob(pattern))
            return paths, [int(path.parent.name == "dog") for path in paths]

        train, test = list_split("*/[1-9].jpg"), list_split("*/0.jpg")
        return make_file_dataset(self.root, train=train, test=test, class_names=["cat", "dog"])
"""
IMAGES = np.arange(4 * 8 * 8 * 3).reshape(4, 8, 8, 3).astype(np.uint8)
LABELS = [0, 0, 1, 1]


def test_example_trains_and_evaluates_only_with_trust():
    options = ("--config-dir", PROJECT_DIRECTORY / "examples/own_dataset")
    overrides = ("dataset=gratings", "trainer.epochs=8", "trainer.device=cpu")
    run_directory = train_with_cli(*options, *overrides)
    result = read_result(run_directory)
    assert result["class_counts"] == [200, 74, 27, 10]
    assert result["test"]["top1"] > 60  # chance is 25
    assert "transform.min_crop_area" not in json.loads((run_directory / "run.json").read_text())["recipe"]
    assert "--trust" in get_error_message("evaluate", run_directory, *options)
    assert "--trust" in get_error_message(*options, "experiment=crt", f"source={run_directory}")
    output = run_cli("evaluate", run_directory, "--trust", "--config-dir", run_directory / "code").stdout
    assert f"top-1 {result['test']['top1']:.2f}" in output
    create_image_directory("photos", {"cat": 1})
    assert "frequency_" in run_cli("predict", run_directory, "photos").stdout  # needs no reader, so no trust


def test_file_reader_trains_from_minimal_yaml():
    create_image_directory("photos", {"cat": 6, "dog": 4})
    shutil.copytree(CUSTOM_DIRECTORY, "custom")
    Path("custom/dataset").mkdir(exist_ok=True)
    Path("custom/dataset/photos.yaml").write_text("_target_: photo_reader.Photos")
    Path("custom/photo_reader.py").write_text(FILE_READER_SOURCE)
    argv = ("--config-dir", "custom", "dataset=photos", "model=tiny", "transform.size=16", "trainer.epochs=1")
    assert "dataset.root needs a value" in get_error_message(*argv)
    argv += ("dataset.root=photos", "trainer.workers=0", "trainer.device=cpu")
    run_directory = train_with_cli(*argv)
    assert read_result(run_directory)["class_counts"] == [5, 3]
    transform = yaml.safe_load((run_directory / "config.yaml").read_text())["transform"]
    assert (transform["pad"], transform["min_crop_area"]) == (None, 0.35)
    create_image_directory("photos", {"cat": 2}, first_seed=100)
    assert train_with_cli(*argv) != run_directory


def test_array_layouts_are_converted_and_duplicates_reported():
    channels_first = IMAGES.transpose(0, 3, 1, 2)
    dataset = make_array_dataset(
        train=(IMAGES, LABELS), test=(channels_first[:2], [0, 1]), validation=(IMAGES[..., 0], LABELS)
    )
    np.testing.assert_array_equal(dataset.train.pixels, channels_first)
    np.testing.assert_array_equal(dataset.validation.pixels[:, 2], IMAGES[..., 0])
    assert dataset.caveats == ["2 of 2 test images are also in train."]


@pytest.mark.parametrize(
    ("train", "message"),
    [
        ((IMAGES / 255, LABELS), "must have dtype uint8, from 0 to 255, got float64"),
        ((IMAGES.reshape(4, -1), LABELS), r"must have shape .* got \[4, 192\]"),
        (([IMAGES[0], IMAGES[1, :4]], [0, 1]), "differ in shape"),
        ((IMAGES, LABELS[:3]), r"labels must have shape \[4\]"),
        ((IMAGES, list("aabb")), "must be integer class indices"),
        ((IMAGES, [1, 1, 2, 2]), "must be from 0 to 1, got 1 to 2"),
        ((IMAGES, [0, 0, 0, 0]), "no training image: dog"),
    ],
)
def test_invalid_arrays_raise(train, message):
    with pytest.raises(UserError, match=message):
        make_array_dataset(train=train, test=(IMAGES, LABELS), class_names=["cat", "dog"])
