"""A custom dataset's images are identified by content, and verified before and during training."""

import os
import shutil
from pathlib import Path

import pytest
from support import FILES_ARGV, assert_same_weights, get_error_message, run_cli, save_scene, train_with_cli

from cmo_bench.datasets import image_scan
from cmo_bench.engine.trainer import Trainer

OVERRIDES = ("dataset=folder", "dataset.root=photos", *FILES_ARGV, "trainer.epochs=3")
IMAGE_NAMES = ("train/a/0", "train/a/1", "train/b/0", "train/b/1", "test/a/0", "test/b/0")


@pytest.fixture(autouse=True)
def create_bitmaps(monkeypatch):
    """All the files have one size, and are cached although they are new."""
    monkeypatch.setattr(image_scan, "TIMESTAMP_RESOLUTION_NS", 0)
    for number, name in enumerate(IMAGE_NAMES):
        save_scene(Path(f"photos/{name}.bmp"), number)


def rewrite_image_keeping_mtime(name, number=99):
    path = Path(f"photos/{name}.bmp")
    stat = path.stat()
    os.utime(save_scene(path, number), ns=(stat.st_atime_ns, stat.st_mtime_ns))


@pytest.mark.parametrize("name", ["train/a/0", "test/b/0"])
def test_rewritten_file_changes_run_hash(name):
    original_run = train_with_cli(*OVERRIDES)
    rewrite_image_keeping_mtime(name)
    assert train_with_cli(*OVERRIDES) != original_run
    rewrite_image_keeping_mtime(name, IMAGE_NAMES.index(name))
    assert train_with_cli(*OVERRIDES) == original_run


def test_sweep_trains_roots_that_differ_only_in_content():
    shutil.copytree("photos", "swapped")
    for source, destination in (("a", "c"), ("b", "a"), ("c", "b")):
        Path("swapped/train", source).rename(Path("swapped/train", destination))
    run_cli("-m", *OVERRIDES, "dataset.root=photos,swapped")
    assert len(list(Path("runs").glob("*/*/*/result.json"))) == 2


def test_unchanged_files_are_not_read_again(monkeypatch):
    run_directory, read_paths = train_with_cli(*OVERRIDES), []
    scan_file = image_scan._scan_file
    monkeypatch.setattr(
        image_scan, "_scan_file", lambda path, *arguments: read_paths.append(path) or scan_file(path, *arguments)
    )
    Path("photos/test/a/0.bmp").touch()
    assert train_with_cli(*OVERRIDES) == run_directory
    assert read_paths == [str(Path("photos/test/a/0.bmp").absolute())]


@pytest.mark.parametrize("cache_content", [b"", b"PK\3\4 damaged"])
def test_damaged_cache_is_rebuilt(cache_content):
    run_directory, cache_files = train_with_cli(*OVERRIDES), list(Path(".cache").rglob("*.npz"))
    assert cache_files
    for file in cache_files:
        file.write_bytes(cache_content)
    assert train_with_cli(*OVERRIDES) == run_directory


@pytest.mark.parametrize(("name", "epoch"), [("train/a/0", 0), ("train/a/0", 2), ("test/a/0", 1)])
def test_file_replaced_during_run_gives_no_result_until_restored(name, epoch, monkeypatch):
    train_epoch = Trainer.train_epoch

    def train_epoch_and_replace_file(trainer, current_epoch, *arguments):
        metrics = train_epoch(trainer, current_epoch, *arguments)
        if current_epoch == epoch:
            rewrite_image_keeping_mtime(name)
        return metrics

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "train_epoch", train_epoch_and_replace_file)
        message = get_error_message(*OVERRIDES)
    assert f"{name}.bmp" in message
    assert "Restore the file and repeat the command to resume" in message
    assert not list(Path("runs").rglob("result.json"))

    rewrite_image_keeping_mtime(name, IMAGE_NAMES.index(name))
    assert "Resuming at epoch" in run_cli(*OVERRIDES).stderr
    assert_same_weights(train_with_cli(*OVERRIDES), train_with_cli(*OVERRIDES, "out=uninterrupted"))


def test_damaged_training_image_is_reported_before_epoch_0():
    path = Path("photos/train/b/1.bmp")
    path.write_bytes(path.read_bytes()[:-900])
    assert "train/b/1.bmp" in get_error_message(*OVERRIDES)
    assert not Path("runs").exists()
