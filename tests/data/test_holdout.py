import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import (
    FILES_ARGV,
    compose_config,
    create_image_directory,
    create_scene,
    read_csv,
    read_result,
    run_cli,
    train_with_cli,
)

from cmo_bench.datasets.holdout import merge_groups, sample_holdout
from cmo_bench.jobs import read_dataset

DIRECTORY_OVERRIDES = ("dataset=folder", "dataset.root=photos")
CSV_OVERRIDES = ("dataset=csv", "dataset.root=labels.csv")


def read_split_names(*overrides):
    dataset = read_dataset(compose_config(*overrides).dataset)
    return set(dataset.train.get_image_names()), set(dataset.test.get_image_names())


def save_burst(directory, scene_number):
    """Save five frames of one scene, each shifted by a pixel."""
    Path(directory).mkdir(parents=True, exist_ok=True)
    scene = create_scene(scene_number, (140, 110))
    for frame in range(5):
        scene.crop((frame, frame, frame + 128, frame + 96)).save(f"{directory}/{scene_number}_{frame}.jpg")


@given(
    st.lists(st.tuples(st.integers(0, 4), st.integers(0, 12)), min_size=1), st.floats(0.01, 0.99), st.integers(0, 99)
)
def test_holdout_keeps_groups_together_and_trains_every_class(images, fraction, seed):
    labels, groups = np.array(images).T
    digests = [str(index) for index in range(len(labels))]
    mask, single_group_labels = sample_holdout(labels, [f"group {group}" for group in groups], digests, fraction, seed)
    assert set(labels[~mask]) == set(labels)
    leaking_labels = set(labels[mask & np.isin(groups, groups[~mask])])
    assert leaking_labels == set(single_group_labels)


@given(st.lists(st.integers(1, 30), min_size=2, max_size=6), st.floats(0.01, 0.99), st.integers(0, 99))
def test_class_with_two_images_is_in_both_splits(class_counts, fraction, seed):
    labels = np.repeat(range(len(class_counts)), class_counts)
    keys = [str(index) for index in range(len(labels))]
    test_counts = np.bincount(labels, sample_holdout(labels, keys, keys, fraction, seed).mask)
    assert ((np.minimum(1, np.array(class_counts) - 1) <= test_counts) & (test_counts < class_counts)).all()


@pytest.mark.parametrize("fraction", [0.1, 0.5])
def test_holdout_size_matches_fraction(fraction):
    keys = [str(index) for index in range(10_000)]
    assert sample_holdout(np.arange(10_000) % 5, keys, keys, fraction, 0).mask.mean() == pytest.approx(
        fraction, abs=0.02
    )


@pytest.mark.parametrize("group_sizes", [[25] * 4, [75] + [1] * 25, [70, 30]])
def test_large_named_groups_do_not_dominate_holdout(group_sizes):
    group_names = np.repeat([f"site {index}" for index in range(len(group_sizes))], group_sizes).tolist()
    digests = [str(index) for index in range(100)]
    keys = merge_groups(digests, np.arange(100), group_names)
    for seed in range(100):
        assert 0 < sample_holdout(np.arange(100) % 2, keys, digests, 0.2, seed).mask.sum() <= 41


def test_added_named_groups_do_not_move_other_groups():
    group_names, digests = [f"patient {index // 4}" for index in range(300)], [str(index) for index in range(300)]
    labels, keys = np.arange(300) % 3, merge_groups(digests, np.arange(300), group_names)
    for seed in range(20):
        expected = sample_holdout(labels[:240], keys[:240], digests[:240], 0.2, seed).mask
        assert (sample_holdout(labels, keys, digests, 0.2, seed).mask[:240] == expected).all()


def test_added_images_do_not_move_other_images():
    create_image_directory("photos", {"a": 40, "b": 30})
    train_names, test_names = read_split_names(*DIRECTORY_OVERRIDES)
    for number, name in enumerate("ab", start=100):
        create_scene(number).save(f"photos/{name}/00 added.jpg")
    new_train_names, new_test_names = read_split_names(*DIRECTORY_OVERRIDES)
    assert train_names <= new_train_names
    assert test_names <= new_test_names
    assert read_split_names(*DIRECTORY_OVERRIDES, "dataset.split_seed=1")[1] != new_test_names


def test_bursts_stay_in_one_split():
    for scene_number in range(16):
        save_burst(f"photos/{'ab'[scene_number % 2]}", scene_number)
    train_scenes, test_scenes = (
        {name.partition("_")[0] for name in names} for names in read_split_names(*DIRECTORY_OVERRIDES)
    )
    assert len(test_scenes) >= 2
    assert not train_scenes & test_scenes


def test_single_group_class_is_split_per_image_and_marked():
    create_image_directory("photos", {"common": 8})
    save_burst("photos/rare", 50)
    run_directory = train_with_cli(*DIRECTORY_OVERRIDES, *FILES_ARGV)
    assert read_result(run_directory)["test"]["per_class"][1] is not None
    (caveat,) = read_result(run_directory)["caveats"]
    assert "score of rare may be too high" in caveat
    assert json.loads(run_cli("evaluate", run_directory, "--trust", "--json").stdout)["caveats"] == [caveat]


@pytest.mark.parametrize(("column", "overrides"), [("Group", ()), ("patient", ("dataset.group_column=patient",))])
def test_group_column_keeps_groups_in_one_split(column, overrides):
    create_image_directory("photos", {"a": 20, "b": 20})
    rows = [f"photos/{name}/{index}.jpg,{name},p{index // 4}\n" for name in "ab" for index in range(20)]
    Path("labels.csv").write_text(f"path,label,{column}\n" + "".join(rows))
    train_groups, test_groups = (
        {int(Path(n).stem) // 4 for n in names} for names in read_split_names(*CSV_OVERRIDES, *overrides)
    )
    assert test_groups
    assert not train_groups & test_groups


def test_near_duplicates_across_predefined_split_are_marked():
    create_image_directory("photos/test", {"a": 2, "b": 2})
    save_burst("photos/train/a", 20)
    save_burst("photos/train/b", 21)
    shutil.move("photos/train/b/21_0.jpg", "photos/test/b")
    run_directory = train_with_cli(*DIRECTORY_OVERRIDES, *FILES_ARGV)
    assert len(read_csv((run_directory / "predictions.csv").read_text())) == 5
    assert read_result(run_directory)["caveats"] == [
        "1 of 5 test images have a near-duplicate or their group in train: test/b/21_0.jpg."
    ]
