"""dataset.holdout=0, and source=RUN on more images or classes."""

import hashlib
import shutil
from pathlib import Path

import pytest
import yaml
from support import (
    CUSTOM_DIRECTORY,
    FILES_ARGV,
    PROJECT_DIRECTORY,
    compose_config,
    create_image_directory,
    create_scene,
    get_error_message,
    read_csv,
    read_result,
    run_cli,
    train_with_cli,
)

from cmo_bench.jobs import read_dataset

TRUST_ARGV = ("--config-dir", CUSTOM_DIRECTORY, "--trust")
SOURCE_ARGV = (*TRUST_ARGV, "trainer.workers=0", "trainer.device=cpu")


def compute_digests(paths):
    return {hashlib.sha256(Path(path).read_bytes()).hexdigest() for path in paths}


def read_trained_digests(run):
    return set((run / "trained_on.txt").read_text().split())


def list_scored_images(run):
    return {row["image"] for row in read_csv((run / "predictions.csv").read_text())}


def train_on_all_photos():
    create_image_directory("photos", {"a": 4, "b": 4})
    return train_with_cli("dataset=folder", "dataset.root=photos", "dataset.holdout=0", *FILES_ARGV)


def test_holdout_zero_trains_on_every_image():
    run = train_on_all_photos()
    assert read_result(run)["test"] is None
    assert read_trained_digests(run) == compute_digests(Path("photos").rglob("*.jpg"))
    assert list_scored_images(run) == set()


def test_holdout_zero_merges_predefined_splits():
    for index, split in enumerate(("train", "val", "test")):
        create_image_directory(f"photos/{split}", {"a": 2, split: 1}, first_seed=10 * index)
    dataset = read_dataset(compose_config("dataset=folder", "dataset.root=photos", "dataset.holdout=0").dataset)
    assert dict(zip(dataset.class_names, dataset.class_counts, strict=True)) == {
        "a": 6,
        "test": 1,
        "train": 1,
        "val": 1,
    }
    assert dataset.evaluation_splits == {}


def test_continued_runs_score_no_inherited_image_and_reproduce_their_split():
    first_run = train_on_all_photos()
    create_image_directory("second", {"a": 3, "c": 3}, first_seed=20)
    second_run = train_with_cli(f"source={first_run}", "dataset.root=second", "trainer.epochs=1", *SOURCE_ARGV)

    create_image_directory("third/train", {"a": 3, "b": 3, "d": 3}, first_seed=40)
    create_image_directory("third/test", {"a": 1, "b": 1, "d": 1}, first_seed=60)
    shutil.copy("photos/a/0.jpg", "third/test/a/copy.jpg")
    create_scene(4).resize((96, 72)).save("third/test/b/resized.png")  # of photos/b/0.jpg
    result = run_cli(f"source={second_run}", "dataset.root=third", "dataset.holdout=0.2", *SOURCE_ARGV)
    run = Path(result.stdout.splitlines()[-1].removeprefix("run: "))
    assert "Moved 2 of 5 test images to training" in result.stderr
    assert run.parent.name.startswith("probe-tiny-")
    scored_images = {"test/a/0.jpg", "test/b/0.jpg", "test/d/0.jpg"}
    assert list_scored_images(run) == scored_images
    all_digests = compute_digests(path for root in ("photos", "second", "third") for path in Path(root).rglob("*.*"))
    assert read_trained_digests(run) == all_digests - compute_digests(Path("third", name) for name in scored_images)

    assert list_scored_images(train_with_cli("repeat", run, "--trust")) == scored_images
    assert list_scored_images(train_with_cli(f"source={run}", "experiment=lws", *SOURCE_ARGV)) == scored_images
    for path in (first_run, second_run, "photos", "second"):
        shutil.rmtree(path)
    assert f"{read_result(run)['test']['top1']:.2f}" in run_cli("evaluate", run, *TRUST_ARGV).stdout


def test_csv_continues_a_directory_run_and_keeps_trained_groups_out_of_test():
    source_run = train_on_all_photos()
    create_image_directory("new", {"a": 2, "b": 2}, first_seed=20)
    Path("labels.csv").write_text(
        "path,label,split,group\nphotos/a/0.jpg,a,train,x\nphotos/b/0.jpg,b,train,y\n"
        "new/a/0.jpg,a,test,x\nnew/a/1.jpg,a,test,z\nnew/b/0.jpg,b,test,z\n"
    )
    overrides = ("dataset.root=labels.csv", "dataset.holdout=0.2", "trainer.epochs=1")
    run = train_with_cli(f"source={source_run}", *overrides, *SOURCE_ARGV)
    assert list_scored_images(run) == {"new/a/1.jpg", "new/b/0.jpg"}
    assert read_result(run)["caveats"] == []


@pytest.mark.parametrize("experiment", ["crt", "lws"])
def test_second_stage_needs_the_data_of_its_source(experiment):
    source_run = train_on_all_photos()
    create_image_directory("photos", {"c": 3}, first_seed=20)
    assert "other data" in get_error_message(f"source={source_run}", f"experiment={experiment}", *SOURCE_ARGV)


def test_stored_run_continues_with_the_current_holdout():
    stored_directory = PROJECT_DIRECTORY / "tests" / "stored"
    source_run = stored_directory / "format1_image_directory"
    shutil.copytree(stored_directory / "images", "photos")
    create_image_directory("photos", {"new": 5})
    run = train_with_cli(f"source={source_run}", "dataset.root=photos", "trainer.epochs=1", *SOURCE_ARGV)
    assert yaml.safe_load((run / "config.yaml").read_text())["dataset"]["holdout_version"] == 2
    scored_digests = compute_digests(Path("photos", name) for name in list_scored_images(run))
    assert scored_digests
    assert scored_digests.isdisjoint(read_trained_digests(source_run))
