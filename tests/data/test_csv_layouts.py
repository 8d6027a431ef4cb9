"""CSV files and directory layouts that occur in public datasets."""

import shlex
from pathlib import Path

import pytest
from support import FILES_ARGV, compose_config, create_image_directory, get_error_message, run_cli, save_scene

from cmo_bench.datasets.csv_manifest import read_csv_manifests
from cmo_bench.datasets.csv_rows import CsvColumns
from cmo_bench.jobs import read_dataset

CSV_OVERRIDES = ("dataset=csv", "dataset.root=labels.csv")


def read_custom_dataset(*overrides):
    return read_dataset(compose_config(*overrides).dataset)


def write_labels(header, *last_cells, labels="aabb"):
    create_image_directory("photos", {"all": 4})
    rows = zip(labels, last_cells or [""] * 4, strict=True)
    lines = [f"photos/all/{index}.jpg,{label},{cell}" for index, (label, cell) in enumerate(rows)]
    Path("labels.csv").write_text("\n".join([header, *lines]))


@pytest.mark.parametrize(
    ("column", "train_cell", "test_cell"),
    [
        ("is_valid", "False", "True"),
        ("is_test", "0", "1"),
        ("is_training_image", "1", "0"),
        ("subset", "training", "testing"),
        ("fold", "train", "Validation"),
        ("group", "train", "test"),
        ("is_val", "N", "Y"),
        ("is_test", "F", "T"),
        ("is_valid", "", "x"),
        ("holdout", "False", "True"),
        ("is_holdout", "0", "1"),
        ("set", "train", "dev"),
        ("subset", "train", "eval"),
        ("phase", "train", "holdout"),
        ("usage", "Training", "PublicTest"),
    ],
)
def test_split_column_is_named_and_then_used(column, train_cell, test_cell):
    write_labels(f"path,label,{column}", train_cell, test_cell, train_cell, train_cell)
    assert f"dataset.split_column={column}" in get_error_message(*CSV_OVERRIDES, *FILES_ARGV)
    assert read_custom_dataset(*CSV_OVERRIDES, f"dataset.split_column={column}").test.get_image_names() == [
        "photos/all/1.jpg"
    ]
    assert not read_custom_dataset(*CSV_OVERRIDES, "dataset.split_column=none").has_predefined_splits


@pytest.mark.parametrize(
    ("column", "cells"),
    [
        ("train_test", "1,0,1,1"),
        ("partition", "0,1,2,0"),
        ("set", "train,other,train,train"),
        ("subset", "train,val,eval,train"),
        ("is_test", "0,1,,0"),
    ],
)
def test_ambiguous_split_column_is_named_and_rejected(column, cells):
    write_labels(f"path,label,{column}", *cells.split(","))
    assert f"dataset.split_column={column}" in get_error_message(*CSV_OVERRIDES, *FILES_ARGV)
    assert f"column '{column}' must contain" in get_error_message(
        *CSV_OVERRIDES, *FILES_ARGV, f"dataset.split_column={column}"
    )


@pytest.mark.parametrize(
    ("column", "cells"),
    [
        ("mode", "train,bus,train,bus"),
        ("status", "valid,expired,valid,valid"),
        ("environment", "dev,prod,dev,dev"),
        ("is_blurred", "Y,N,N,Y"),
        ("phase", "1,2,1,2"),
    ],
)
def test_feature_column_is_not_detected_as_split(column, cells):
    write_labels(f"path,label,{column}", *cells.split(","))
    assert not read_custom_dataset(*CSV_OVERRIDES).has_predefined_splits


def test_stored_run_without_group_column_setting_ignores_group_columns():
    write_labels("path,label,group,group", "1,2", "1,2", "3,4", "3,4")
    assert "several group columns" in get_error_message(*CSV_OVERRIDES, *FILES_ARGV)
    manifests = read_csv_manifests(Path("labels.csv"), Path(), CsvColumns(None, None, None, None), [])
    assert manifests["train"].classes == ["a", "a", "b", "b"]
    assert not any(manifests["train"].groups)


@pytest.mark.parametrize("path_format", ["{number}", "{number}.png", "part{part}/{number}.png"])
def test_csv_labels_for_sharded_directories_give_working_command(path_format):
    rows = ["image_id,label"]
    for number in range(8):
        save_scene(Path(f"data/part{number // 4}/{number}.png"), number)
        rows.append(f"{path_format.format(number=number, part=number // 4)},{number % 2}")
    Path("data/train.csv").write_text("\n".join(rows))
    command = get_error_message("dataset=folder", "dataset.root=data", *FILES_ARGV).splitlines()[-1]
    dataset = read_custom_dataset(*shlex.split(command)[1:])
    dataset.require_files()
    assert dataset.class_names == ["0", "1"]
    assert len(dataset.train.labels) + len(dataset.test.labels) == 8


@pytest.mark.parametrize("class_names", [("mask", "no_mask"), ("painting", "photo")])
@pytest.mark.parametrize("label_format", [None, "{name}", "{index}"])
def test_class_directories_are_accepted_with_consistent_csv(class_names, label_format):
    create_image_directory("photos", dict.fromkeys(class_names, 2))
    if label_format:
        rows = (f"{name}/0.jpg,{label_format.format(name=name, index=index)}" for index, name in enumerate(class_names))
        Path("photos/labels.csv").write_text("\n".join(["path,label", *rows]))
    assert read_custom_dataset("dataset=folder", "dataset.root=photos").class_names == list(class_names)


def test_kaggle_layout_error_shows_working_command():
    for number in range(6):
        save_scene(Path(f"data/{'train' if number < 4 else 'test'}_images/{number:03}.png"), number)
    Path("data/train.csv").write_text("image_id,label\n000,cat\n001,cat\n002,dog\n003,dog\n")
    Path("data/sample_submission.csv").write_text("image_id,label\n004,cat\n005,cat\n")
    command = get_error_message("dataset=folder", "dataset.root=data", *FILES_ARGV).splitlines()[-1]
    assert "2 classes: cat, dog" in run_cli(*shlex.split(command)[1:], *FILES_ARGV).stderr
    save_scene(Path("data/train_images/002.jpg"), 9)
    assert "002 matches 002.jpg, 002.png" in get_error_message(*shlex.split(command)[1:], *FILES_ARGV)


@pytest.mark.parametrize(
    "directories",
    [("train_images", "test_images"), ("train", "test"), ("cat", "dog", "test"), ("images_train", "masks")],
)
def test_split_directories_are_rejected_as_classes(directories):
    create_image_directory("photos", dict.fromkeys(directories, 2))
    assert directories[-1] in get_error_message("dataset=folder", "dataset.root=photos", *FILES_ARGV)


def test_columns_are_chosen_by_name():
    write_labels("photo,notes,species", "x", "x", "y", "y")
    assert "dataset.label_column" in get_error_message(*CSV_OVERRIDES, *FILES_ARGV)
    columns = ("dataset.path_column=photo", "dataset.label_column=Species")
    assert read_custom_dataset(*CSV_OVERRIDES, *columns).class_names == ["x", "y"]
    assert "dataset.group_column=site is not a column" in get_error_message(
        *CSV_OVERRIDES, *FILES_ARGV, *columns, "dataset.group_column=site"
    )


@pytest.mark.parametrize("splits", [("",), ("train", "test")])
def test_hugging_face_metadata_gives_labels(splits):
    for first, split in enumerate(splits):
        directory = create_image_directory(Path("photos", split), {"images": 4}, first_seed=10 * first)
        rows = "".join(f"images/{index}.jpg,{label}\n" for index, label in enumerate("xxyy"))
        (directory / "metadata.csv").write_text("file_name,label\n" + rows)
    dataset = read_custom_dataset("dataset=folder", "dataset.root=photos")
    assert (dataset.class_names, dataset.has_predefined_splits) == (["x", "y"], len(splits) == 2)


@pytest.mark.parametrize("test_directory", ["test", "test/unknown"])
def test_unlabeled_test_directory_is_excluded(test_directory):
    create_image_directory("photos", {"train/a": 3, "train/b": 3, test_directory: 2})
    dataset = read_custom_dataset("dataset=folder", "dataset.root=photos")
    assert all(name.startswith("train/") for name in dataset.test.get_image_names())
    assert "has no class directories" in dataset.notes[0]


@pytest.mark.parametrize(
    ("label", "message"),
    [
        ("a b", "several labels"),
        ("a|c", "several labels"),
        ('"a, b"', "several labels"),
        ("\"['a', 'c']\"", "several labels"),
        ("b.", "one class?"),
        ("ｂ\u200b", "one class?"),
        ("#N/A", "missing value"),
        ("x" * 100_000, "exceeds 4,096 characters"),
    ],
    ids=lambda value: value[:20],
)
def test_invalid_label_raises_error_with_line(label, message):
    write_labels("path,label", labels=["a", "a", "b", label])
    error = get_error_message(*CSV_OVERRIDES, *FILES_ARGV)
    assert "line 5" in error
    assert message in error
    assert len(error) < 400
