import dataclasses
import hashlib
import io
import pickle
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torchvision
from support import (
    OFFICIAL_VALUES,
    TINY_ARGV,
    CodeExecutionPayload,
    build_cifar_files,
    compose_config,
    get_error_message,
    read_result,
    serve_files,
    train_with_cli,
)

from cmo_bench.datasets import cifar
from cmo_bench.datasets.longtail import compute_class_counts
from cmo_bench.jobs import build_shot_groups, read_dataset

SMALL_CIFAR_OVERRIDES = ("dataset.imbalance_factor=5", "trainer.epochs=1", *TINY_ARGV)


def write_cifar_files(directory, files):
    directory.mkdir(parents=True)
    for name, content in files.items():
        (directory / name).write_bytes(content)


@pytest.fixture(scope="module")
def full_size_dataset_root(tmp_path_factory):
    root = tmp_path_factory.mktemp("cifar")
    write_cifar_files(root / "cifar-100-python", build_cifar_files(100, 500))
    return root


@pytest.fixture
def small_archive(monkeypatch):
    """Return the archive's bytes, and a function that sets the archive's base URL."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as tar:
        for name, content in build_cifar_files(4, 10).items():
            member = tarfile.TarInfo(f"cifar-100-python/{name}")
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))

    def patch_archive(base_url):
        changes = {"url": f"{base_url}c.tar.gz", "md5": hashlib.md5(buffer.getvalue()).hexdigest()}
        archive = dataclasses.replace(cifar.ARCHIVES["cifar100lt"], class_count=4, images_per_class=10, **changes)
        monkeypatch.setitem(cifar.ARCHIVES, "cifar100lt", archive)

    patch_archive("http://127.0.0.1:1/")
    return buffer.getvalue(), patch_archive


@pytest.mark.parametrize("factor", OFFICIAL_VALUES["cifar100lt"])
def test_class_counts_match_reference(full_size_dataset_root, factor):
    config, expected = (
        compose_config(f"dataset.root={full_size_dataset_root}", f"dataset.imbalance_factor={factor}"),
        OFFICIAL_VALUES["cifar100lt"][factor],
    )
    dataset = read_dataset(config.dataset)
    counts = dataset.class_counts.tolist()
    assert (sum(counts), counts[:4], counts[-4:]) == (
        expected["images"],
        expected["first_counts"],
        expected["last_counts"],
    )
    assert [mask.sum() for mask in build_shot_groups(config, dataset).compute_masks().values()] == expected[
        "many_medium_few_classes"
    ]


def test_subset_indices_match_reference(full_size_dataset_root):
    dataset = read_dataset(compose_config(f"dataset.root={full_size_dataset_root}/cifar-100-python").dataset)
    rng, train_indices, validation_indices = np.random.RandomState(0), [], []
    for label, size in enumerate(dataset.class_counts):
        indices = np.where(np.arange(50_000) * 7 % 100 == label)[0]
        rng.shuffle(indices)
        train_indices += indices[:size].tolist()
        validation_indices += indices[max(size, 400) :].tolist()
    for split, expected in ((dataset.train, train_indices), (dataset.validation, validation_indices)):
        assert (split.pixels[:, 0, 0, :2] @ [256, 1]).tolist() == expected


@pytest.mark.parametrize(
    ("factor", "image_count", "group_sizes"), [(100, 25_250, [50, 0, 50]), (10, 27_500, [50, 50, 0])]
)
def test_step_profile_matches_reference(full_size_dataset_root, factor, image_count, group_sizes):
    overrides = ("dataset.imbalance_profile=step", f"dataset.imbalance_factor={factor}")
    config = compose_config(f"dataset.root={full_size_dataset_root}", *overrides)
    dataset = read_dataset(config.dataset)
    assert dataset.class_counts.tolist() == [500] * 50 + [500 // factor] * 50
    assert len(dataset.train.labels) == image_count
    assert [mask.sum() for mask in build_shot_groups(config, dataset).compute_masks().values()] == group_sizes
    assert dataset.validation is None


def test_cifar10_lt_has_12406_images():
    assert sum(compute_class_counts(5000, 10, 100)) == 12_406


@pytest.mark.parametrize(("kind", "class_name"), [("cifar100lt", "CIFAR100"), ("cifar10lt", "CIFAR10")])
def test_archive_metadata_matches_torchvision(kind, class_name):
    actual, expected = cifar.ARCHIVES[kind], getattr(torchvision.datasets, class_name)
    assert (actual.url, actual.md5, actual.directory, actual.names_key) == (
        expected.url,
        expected.tgz_md5,
        expected.base_folder,
        expected.meta["key"],
    )
    assert list(actual.files) == [name for name, _ in expected.train_list + expected.test_list] + [
        expected.meta["filename"]
    ]


@pytest.mark.parametrize("fault", ["truncated", "corrupt", "no server"])
def test_failed_download_is_removed_and_retried(small_archive, fault):
    content, patch_archive = small_archive
    with serve_files({"c.tar.gz": content[::-1] if fault == "corrupt" else content}, fault == "truncated") as base_url:
        patch_archive(base_url)
        if fault != "no server":
            message = get_error_message(*SMALL_CIFAR_OVERRIDES)
    if fault == "no server":
        message = get_error_message(*SMALL_CIFAR_OVERRIDES)
    assert f"get {base_url}c.tar.gz and put it at {Path('data/c.tar.gz').absolute()}" in message
    assert not [path for path in Path("data").iterdir() if path.suffix != ".lock"]
    with serve_files({"c.tar.gz": content}) as base_url:
        patch_archive(base_url)
        assert read_result(train_with_cli(*SMALL_CIFAR_OVERRIDES))["class_counts"] == [10, 5, 3, 2]


def test_pixel_change_changes_run_hash(small_archive):
    files = build_cifar_files(4, 10)
    write_cifar_files(Path("a/cifar-100-python"), files)
    write_cifar_files(Path("b/cifar-100-python"), files)
    changed_batch = pickle.loads(files["test"])
    changed_batch["data"][0, 100] = 1
    write_cifar_files(Path("c/cifar-100-python"), files | {"test": pickle.dumps(changed_batch, protocol=4)})
    original_run, moved_run, changed_run = (
        train_with_cli(*SMALL_CIFAR_OVERRIDES, f"dataset.root={root}") for root in "abc"
    )
    assert original_run == moved_run != changed_run


def test_pickle_cannot_execute_code(small_archive):
    write_cifar_files(
        Path("data/cifar-100-python"), build_cifar_files(4, 10) | {"meta": pickle.dumps(CodeExecutionPayload("ran"))}
    )
    assert "mkdir" in get_error_message(*SMALL_CIFAR_OVERRIDES)
    assert not Path("ran").exists()


def test_truncated_file_raises_error(small_archive):
    files = build_cifar_files(4, 10)
    write_cifar_files(Path("data/cifar-100-python"), files | {"train": files["train"][:5000]})
    assert "cifar-100-python is damaged" in get_error_message(*SMALL_CIFAR_OVERRIDES)
