"""ImageNet-LT, Places-LT and iNaturalist 2018, on small trees in their real layouts."""

import dataclasses
import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import (
    FILES_ARGV,
    compose_config,
    create_imagenet_tree,
    create_inaturalist_tree,
    get_error_message,
    read_result,
    save_scene,
    serve_files,
    train_with_cli,
)

from cmo_bench.datasets import imagenet, places
from cmo_bench.datasets.manifest import read_manifest
from cmo_bench.jobs import read_dataset
from cmo_bench.metrics import ShotGroups


def create_places_tree(root, test_directory):
    manifest_lines = {"train": [], "val": [], "test": []}
    image_counts = {"a/airfield": 2, "b/basketball_court/indoor": 5, "b/basketball_court/outdoor": 3}
    for label, (category, image_count) in enumerate(image_counts.items()):
        name = category[2:].replace("/", "-")
        is_256 = test_directory == "val_256"
        directories = (f"data_256/{category}", "val_256") if is_256 else (f"train/{name}", f"val/{name}")
        entries = [("train" if i else "val", f"{directories[0]}/{i:08}.jpg") for i in range(image_count + 1)]
        entries.append(("test", f"{directories[1]}/Places365_val_{label:08}.jpg"))
        for index, (split, path) in enumerate(entries):
            save_scene(root / path, 10 * label + index)
            manifest_lines[split].append(f"{path} {label}\n")
    for split, lines in manifest_lines.items():
        (root / f"Places_LT_{split}.txt").write_text("".join(lines))
    return root


def read_benchmark_dataset(kind, root):
    return read_dataset(compose_config(f"dataset={kind}", f"dataset.root={root}").dataset)


@pytest.mark.parametrize(
    ("kind", "create_tree"), [("imagenetlt", create_imagenet_tree), ("inat2018", create_inaturalist_tree)]
)
def test_resnet50_trains_and_evaluates(kind, create_tree):
    overrides = (
        "trainer.epochs=1",
        "trainer.batch_size=6",
        "transform.size=64",
        "optimizer.lr=0.001",
        "trainer.device=cpu",
    )
    result = read_result(train_with_cli(f"dataset={kind}", f"dataset.root={create_tree(Path('root'))}", *overrides))
    assert result["parameters"] == 25_557_032 - 997 * 2049
    assert len(result["test"]["per_class"]) == 3
    assert (result["validation"] is None) == (kind == "inat2018")


def test_flat_and_nested_val_have_equal_fingerprints():
    flat, nested = (
        read_benchmark_dataset("imagenetlt", create_imagenet_tree(Path(name), is_flat=name == "flat"))
        for name in ("flat", "sorted")
    )
    assert flat.fingerprint == nested.fingerprint
    assert flat.class_names == ["n01440764", "n01443537", "n01484850"]


def test_inaturalist_formats_have_equal_fingerprints():
    from_json = read_benchmark_dataset("inat2018", create_inaturalist_tree(Path("json")))
    root = create_inaturalist_tree(Path("lists"), "lists")
    (root / "categories.json").write_text(json.dumps([{"id": i, "name": f"Parus {i}"} for i in (2, 0, 1)]))
    assert from_json.fingerprint == read_benchmark_dataset("inat2018", root).fingerprint
    assert from_json.class_counts.tolist() == [5, 3, 2]
    assert read_benchmark_dataset("inat2018", root).class_names == ["Parus 0", "Parus 1", "Parus 2"]


@pytest.mark.parametrize(("kind", "is_few_shot"), [("imagenetlt", False), ("inat2018", True)])
def test_few_shot_threshold_depends_on_dataset(kind, is_few_shot):
    dataset = compose_config(f"dataset={kind}").dataset
    assert ShotGroups(np.array([20]), dataset.many_above, dataset.few_below).compute_masks()["few"][0] == is_few_shot


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(
        st.tuples(st.from_regex(r"[a-zé]([a-z /]{0,8}[a-z])?\.jpg", fullmatch=True), st.integers(0, 9000)), min_size=1
    ),
    st.sampled_from(["\n", "\r\n", "\n\n", " \n"]),
    st.sampled_from([" ", "\t", "  "]),
    st.sampled_from(["utf-8", "utf-8-sig"]),
)
def test_manifest_accepts_whitespace_and_bom_variants(entries, newline, separator, encoding):
    Path("list.txt").write_bytes(newline.join(f"{path}{separator}{label}" for path, label in entries).encode(encoding))
    manifest = read_manifest(Path("list.txt"))
    assert list(zip(manifest.paths, manifest.classes, strict=True)) == [(path, str(label)) for path, label in entries]


def move_split_files_to_dict(root, split_files):
    """Delete the split files from `root`. Return their content by URL path, and `split_files` with their checksums."""
    contents, files = {}, {}
    for split, (name, _) in split_files.files.items():
        files[split] = name, subprocess.check_output(["git", "hash-object", root / name], text=True).strip()
        contents[f"{split_files.directory}/{name}"] = (root / name).read_bytes()
        (root / name).unlink()
    return contents, dataclasses.replace(split_files, files=files)


def test_missing_split_files_are_downloaded_and_verified(monkeypatch):
    root = create_imagenet_tree(Path("root"))
    expected = read_benchmark_dataset("imagenetlt", root).fingerprint
    contents, split_files = move_split_files_to_dict(root, imagenet.SPLIT_FILES)
    with serve_files(contents | {"ImageNet_LT/ImageNet_LT_val.txt": b"train/x.JPEG 0"}) as url:
        monkeypatch.setattr(imagenet, "SPLIT_FILES", dataclasses.replace(split_files, base_url=url))
        assert "checksum is wrong" in get_error_message("dataset=imagenetlt", "dataset.root=root", *FILES_ARGV)
    with serve_files(contents) as url:
        monkeypatch.setattr(imagenet, "SPLIT_FILES", dataclasses.replace(split_files, base_url=url))
        assert read_benchmark_dataset("imagenetlt", root).fingerprint == expected


def test_places_layouts_download_their_own_split_files_and_give_equal_datasets(monkeypatch):
    roots = {name: create_places_tree(Path(name), name) for name in ("val", "val_256")}
    monkeypatch.setattr(os, "access", lambda path, _: path not in {root.absolute() for root in roots.values()})
    datasets = []
    for name, root in roots.items():
        contents, split_files = move_split_files_to_dict(root, places.SPLIT_FILES_BY_TEST_DIRECTORY[name])
        with serve_files(contents) as url:
            loopback_files = dataclasses.replace(split_files, base_url=url)
            monkeypatch.setitem(places.SPLIT_FILES_BY_TEST_DIRECTORY, name, loopback_files)
            datasets.append(read_benchmark_dataset("placeslt", root))
        assert not list(root.glob("*.txt"))  # the root is read-only, so the files are in the cache
    assert datasets[0].fingerprint == datasets[1].fingerprint
    for dataset in datasets:
        assert dataset.class_names == ["airfield", "basketball_court-indoor", "basketball_court-outdoor"]
        assert dataset.class_counts.tolist() == [2, 5, 3]


def test_places_trains_and_evaluates():
    root = create_places_tree(Path("root"), "val_256")
    result = read_result(train_with_cli("dataset=placeslt", f"dataset.root={root}", *FILES_ARGV))
    assert result["image_counts"] == {"test": 3, "validation": 3}


def test_places_recipe_matches_lade():
    config = compose_config("dataset=placeslt")
    model, optimizer, schedule = config.model, config.optimizer, config.schedule
    assert (model["architecture"], model["pretrained"], model["weights"]) == ("resnet152", True, "IMAGENET1K_V1")
    assert (config.trainer.epochs, config.trainer.batch_size) == (30, 128)
    assert (optimizer.lr, optimizer.weight_decay, schedule.warmup, schedule.gamma) == (0.1, 5e-4, 0, 0.1)
    assert [(group.pattern, group.lr_scale) for group in optimizer.parameter_groups] == [("model.backbone.*", 0.01)]
    assert [30 * milestone for milestone in schedule.milestones] == pytest.approx([10, 20], abs=1e-4)
    assert config.transform == compose_config("dataset=imagenetlt").transform
    assert compose_config("dataset=imagenetlt", "model=resnet152").model["weights"] == "IMAGENET1K_V2"
    assert not compose_config("dataset=placeslt", "experiment=lift").optimizer.parameter_groups


def test_missing_dataset_error_names_required_files():
    assert "image-net.org" in get_error_message("dataset=imagenetlt")
    assert "val_256/" in get_error_message("dataset=placeslt")
    assert "train2018.json" in get_error_message("dataset=inat2018")
    (create_imagenet_tree(Path("data/imagenet")) / "train/n01443537/n01443537_2.JPEG").unlink()
    assert "n01443537_2.JPEG" in get_error_message("dataset=imagenetlt")
