import hashlib
import json
import shutil
from pathlib import Path

import pytest
from support import (
    FILES_ARGV,
    assert_same_scores,
    assert_same_weights,
    compose_config,
    create_image_directory,
    get_error_message,
    invoke_cli,
    read_result,
    run_cli,
    save_scene,
    train_with_cli,
)

from cmo_bench.jobs import read_dataset

DIRECTORY_OVERRIDES = ("dataset=folder", "dataset.root=photos", *FILES_ARGV)
CLEAN_CSV = "path,label,split\nphotos/a/0.jpg,a,train\nphotos/a/1.jpg,a,test\nphotos/b c/0.jpg,b c,train\n"


def read_custom_dataset(root="photos", kind="folder"):
    return read_dataset(compose_config(f"dataset={kind}", f"dataset.root={root}").dataset)


def test_unsplit_directory_logs_holdout():
    create_image_directory("photos", {"cat": 40, "dog": 3, "owl": 1})
    command_result = run_cli(*DIRECTORY_OVERRIDES, "trainer.batch_size=128")
    assert "3 classes: cat, dog, owl" in command_result.stderr
    result = read_result(train_with_cli(*DIRECTORY_OVERRIDES, "trainer.batch_size=128"))
    assert f"{44 - sum(result['class_counts'])} of 44 images are held out" in command_result.stderr
    assert (result["class_counts"][2], result["validation"], result["test"]["per_class"][2]) == (1, None, None)


def test_last_batch_of_size_one_trains():
    create_image_directory("photos/train", {"a": 3, "b": 2})
    create_image_directory("photos/test", {"a": 1}, first_seed=10)
    run_directory = train_with_cli(
        *DIRECTORY_OVERRIDES, "model=resnet18", "model.pretrained=false", "trainer.batch_size=4"
    )
    assert sum(read_result(run_directory)["class_counts"]) == 5


def test_holdout_keeps_duplicates_in_one_split():
    create_image_directory("photos", {"a": 5, "b": 3})
    for original in list(Path("photos/b").iterdir()):
        for copy in range(5):
            shutil.copy(original, original.with_name(f"{original.stem} copy {copy}.jpg"))
    dataset = read_custom_dataset()
    train_set, test_set = (
        {Path("photos", name).read_bytes() for name in split.get_image_names()}
        for split in (dataset.train, dataset.test)
    )
    assert len(test_set) >= 2
    assert not train_set & test_set


def test_system_files_are_ignored():
    create_image_directory("photos", {"a": 3, "b": 3})
    expected = read_custom_dataset().fingerprint
    for name in (
        ".DS_Store",
        "a/._0.jpg",
        "a/Thumbs.db",
        "a/.ipynb_checkpoints/0.jpg",
        "__MACOSX/a/0.jpg",
        "a/notes.txt",
    ):
        Path("photos", name).parent.mkdir(parents=True, exist_ok=True)
        Path("photos", name).write_text("not an image")
    Path("photos/a/loop").symlink_to(Path("photos/a").absolute())
    assert read_custom_dataset().fingerprint == expected
    assert "a/notes.txt" in read_custom_dataset().notes[0]


def test_validation_split_replaces_missing_test_split():
    create_image_directory("photos/train", {"a": 3, "b": 2, "c": 2})
    create_image_directory("photos/Val", {"a": 1, "c": 1}, first_seed=20)
    assert (read_custom_dataset().test.labels.tolist(), read_custom_dataset().validation) == ([0, 2], None)
    create_image_directory("photos/test", {"b": 1}, first_seed=30)
    assert (read_custom_dataset().test.labels.tolist(), read_custom_dataset().validation.labels.tolist()) == (
        [1],
        [0, 2],
    )
    assert "dataset.split_seed has no effect" in run_cli(*DIRECTORY_OVERRIDES, "dataset.split_seed=3").stderr
    create_image_directory("photos/test", {"zebra": 1})
    assert "classes that training lacks: zebra" in get_error_message(*DIRECTORY_OVERRIDES)


def test_class_named_train_is_accepted():
    create_image_directory("photos", {"bus": 2, "train": 2})
    assert read_custom_dataset().class_names == ["bus", "train"]


@pytest.mark.parametrize(
    "directories",
    [
        "training_set/cat training_set/dog test_set/cat test_set/dog",
        "car bus train/steam train/diesel",
        "cat/train cat/test dog/train dog/test",
    ],
)
def test_ambiguous_layout_raises_error(directories):
    create_image_directory("photos", dict.fromkeys(directories.split(), 2))
    assert "Arrange it as" in get_error_message(*DIRECTORY_OVERRIDES)


def test_image_directory_is_rejected_as_cifar_root():
    create_image_directory("photos", {"a": 1, "b": 1})
    assert "add dataset=folder" in get_error_message("plan", "dataset.root=photos")


def test_cross_split_duplicates_are_removed():
    for first, split in enumerate(("train", "val", "test")):
        create_image_directory(f"photos/{split}", {"a": 2, "b": 2}, first_seed=10 * first)
    expected = train_with_cli(*DIRECTORY_OVERRIDES)
    for original, copy in (("test/a", "train/a"), ("val/b", "train/b"), ("test/b", "val/b")):
        shutil.copy(f"photos/{original}/0.jpg", f"photos/{copy}/copy.jpg")
    assert train_with_cli(*DIRECTORY_OVERRIDES) == expected
    plan = run_cli("plan", *DIRECTORY_OVERRIDES).stdout
    assert "Left out of validation, since test has the same images: val/b/copy.jpg." in plan
    assert "train/a/copy.jpg, train/b/copy.jpg." in plan
    assert "train/a/copy.jpg, train/b/copy.jpg." in run_cli("check", *DIRECTORY_OVERRIDES).stderr
    command_result = run_cli("evaluate", expected, "--trust")
    assert "overall" in command_result.stdout
    assert "too high" not in command_result.stderr


def test_external_test_set_excludes_training_images():
    create_image_directory("photos/train", {"a": 2, "b": 2})
    create_image_directory("photos/test", {"a": 1, "b": 1}, first_seed=10)
    run_directory = train_with_cli(*DIRECTORY_OVERRIDES)

    def get_class_accuracies(root):
        return json.loads(run_cli("evaluate", run_directory, "--trust", "--json", "--root", root).stdout)["test"][
            "per_class"
        ]

    create_image_directory("new", {"a": 1}, first_seed=20)
    shutil.copytree("photos/train/b", "new/b")
    assert get_class_accuracies("new")[1] is None
    argv = ("evaluate", run_directory, "--trust", "--root", "photos/train")
    assert run_cli(*argv).stdout.splitlines()[1].startswith("training:")
    output = json.loads(run_cli(*argv, "--json").stdout)
    assert output["trained_on_test"]
    assert "training accuracy" in output["notes"][-1]

    shutil.copytree("photos/train/b", "photos/test/b/more")
    assert "has changed since the run" in get_error_message("evaluate", run_directory, "--trust")
    Path("photos/test/b/0.jpg").unlink()
    assert get_class_accuracies("photos")[1] is None
    Path("photos").rename("moved")
    assert get_class_accuracies("moved")[1] is None
    assert get_class_accuracies("new")[1] is None


def test_training_image_moved_to_test_is_excluded():
    create_image_directory("photos/train", {"a": 2, "b": 2})
    create_image_directory("photos/test", {"a": 1}, first_seed=10)
    create_image_directory("photos/val", {"a": 1, "b": 1}, first_seed=20)
    run_directory = train_with_cli(*DIRECTORY_OVERRIDES)
    assert (run_directory / "trained_on.txt").read_text().split() == [
        hashlib.sha256(path.read_bytes()).hexdigest() for path in sorted(Path("photos/train").glob("*/*"))
    ]
    Path("photos/test/b").mkdir()
    Path("photos/train/b/0.jpg").rename("photos/test/b/other name.jpg")
    command_result = run_cli("evaluate", run_directory, "--trust", "--json", "--root", "photos")
    assert json.loads(command_result.stdout)["test"]["per_class"][1] is None
    assert "training has the same images: test/b/other name.jpg" in command_result.stderr
    assert "give τ as a number" in get_error_message(
        "evaluate", run_directory, "--trust", "--root", "photos/test", "--tau-norm", "auto"
    )


def test_run_without_digests_excludes_training_images_of_unchanged_dataset():
    create_image_directory("photos/train", {"a": 2, "b": 2})
    create_image_directory("photos/test", {"a": 1, "b": 1}, first_seed=10)
    run_directory = train_with_cli(*DIRECTORY_OVERRIDES)
    (run_directory / "trained_on.txt").unlink()
    shutil.copytree("photos/train/b", create_image_directory("new", {"a": 1}, first_seed=20) / "b")
    assert (
        "training has the same images: b/0.jpg, b/1.jpg"
        in run_cli("evaluate", run_directory, "--trust", "--root", "new").stderr
    )
    Path("photos/train/b/0.jpg").unlink()
    assert "Make sure that none was trained on" in run_cli("evaluate", run_directory, "--trust", "--root", "new").stderr


def test_fully_duplicated_split_is_dropped():
    create_image_directory("photos/train", {"a": 2, "b": 2})
    shutil.copytree(create_image_directory("photos/test", {"a": 1, "b": 1}, first_seed=10), "photos/val")
    assert read_custom_dataset().validation is None
    shutil.copytree("photos/train/b", "photos/test/b/more")
    assert "also in test or val: b." in get_error_message(*DIRECTORY_OVERRIDES)


def test_stored_run_with_duplicates_reproduces_metrics(monkeypatch):
    create_image_directory("photos/train", {"a": 2, "b": 2})
    create_image_directory("photos/test", {"b": 2}, first_seed=3)
    with monkeypatch.context() as patch:
        patch.setattr("cmo_bench.jobs.remove_cross_split_duplicates", lambda dataset: dataset)
        run_directory = train_with_cli(*DIRECTORY_OVERRIDES)
    (run_directory / "trained_on.txt").unlink()
    assert read_result(run_directory)["class_counts"] == [2, 2]
    assert_same_scores(
        json.loads(run_cli("evaluate", run_directory, "--trust", "--json").stdout)["test"],
        read_result(run_directory)["test"],
    )
    assert "may be too high" in run_cli("evaluate", run_directory, "--trust").stderr
    assert read_result(train_with_cli(*DIRECTORY_OVERRIDES))["class_counts"] == [2, 1]


def test_auto_tau_rejects_validation_equal_to_test(monkeypatch):
    create_image_directory("photos/train", {"a": 2, "b": 2})
    shutil.copytree(create_image_directory("photos/test", {"a": 1, "b": 1}, first_seed=10), "photos/val")
    with monkeypatch.context() as patch:
        patch.setattr("cmo_bench.jobs.remove_cross_split_duplicates", lambda dataset: dataset)
        run_directory = train_with_cli(*DIRECTORY_OVERRIDES)
    (run_directory / "trained_on.txt").unlink()
    assert "may be too high" in json.loads(run_cli("evaluate", run_directory, "--trust", "--json").stdout)["notes"][-1]
    assert "which are being scored" in get_error_message("evaluate", run_directory, "--trust", "--logit-adjust", "auto")


@pytest.mark.parametrize("is_swapped", [False, True])
def test_training_image_with_test_image_name_and_size_is_excluded(is_swapped):
    for number, name in enumerate(("train/a/0", "train/a/1", "train/b/0", "test/a/0", "test/b/0")):
        save_scene(Path(f"photos/{name}.bmp"), number)
    run_directory = train_with_cli(*DIRECTORY_OVERRIDES)
    shutil.copy("photos/train/a/0.bmp", "photos/test/a/0.bmp")
    if is_swapped:
        save_scene(Path("photos/train/a/0.bmp"), 3)
    assert "has changed since the run" in get_error_message("evaluate", run_directory, "--trust")
    output = json.loads(run_cli("evaluate", run_directory, "--trust", "--json", "--root", "photos").stdout)
    assert output["test"]["per_class"][0] is None
    assert output["notes"] == ["Left out of test, since training has the same images: test/a/0.bmp."]


def test_fingerprint_includes_relative_directory():
    for first, version in enumerate(("raw", "clean")):
        paths = [save_scene(Path(version, f"{index}.bmp"), 9 * first + index) for index in range(4)]
        Path(f"{version}.csv").write_text("path,label\n" + "".join(f"{path},{i % 2}\n" for i, path in enumerate(paths)))
    assert read_custom_dataset("raw.csv", "csv").fingerprint != read_custom_dataset("clean.csv", "csv").fingerprint


def test_run_hash_depends_on_images_not_root():
    create_image_directory("photos", {"a": 3, "b": 3})
    original_run = train_with_cli(*DIRECTORY_OVERRIDES)
    shutil.copytree("photos", "mes photos, 2=é")
    assert train_with_cli(*DIRECTORY_OVERRIDES, "dataset.root=mes photos, 2=é") == original_run
    save_scene(Path("photos/b/new.JPG"), 77)
    assert train_with_cli(*DIRECTORY_OVERRIDES) != original_run


def test_check_and_train_report_corrupt_files():
    create_image_directory("photos", {"a": 5, "b": 5})
    assert "All 10 images" in run_cli("check", *DIRECTORY_OVERRIDES).stdout
    truncated_path = Path("photos/a/2.jpg")
    truncated_path.write_bytes(truncated_path.read_bytes()[:-200])
    assert "a/2.jpg" in get_error_message(*DIRECTORY_OVERRIDES, "trainer.workers=2")
    Path("photos/b/1.jpg").write_bytes(b"")
    assert "b/1.jpg" in get_error_message(*DIRECTORY_OVERRIDES)
    command_result = invoke_cli("check", *DIRECTORY_OVERRIDES, "trainer.workers=2")
    assert command_result.exit_status == 1
    assert all(text in command_result.stdout for text in ("a/2.jpg", "b/1.jpg", "2 of 10 images"))


@pytest.mark.parametrize(
    "overrides", [("augmentation=cmo", "transform=strong"), ("augmentation=cutmix", "transform.jitter=0.4")]
)
def test_worker_count_does_not_change_weights(overrides):
    create_image_directory("photos", {"a": 12, "b": 4})
    overrides = (*DIRECTORY_OVERRIDES, *overrides, "trainer.epochs=3", "trainer.batch_size=5", "model.dropout=0.3")
    assert_same_weights(train_with_cli(*overrides), train_with_cli(*overrides, "trainer.workers=2", "out=other"))


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN_CSV.replace("\n", "\r\n"),
        CLEAN_CSV.replace(",", ";"),
        CLEAN_CSV.replace(",", "\t"),
        CLEAN_CSV.replace(",", " , "),
        CLEAN_CSV.replace("path,label,split", "Path,LABEL,Split").replace("train", "Train"),
        CLEAN_CSV.replace("\n", "\n,,\n\n"),
        "My photos, 2024\n\n" + CLEAN_CSV,
        CLEAN_CSV.replace("/", "\\"),
        'id,split,label,path\n1,train,"b c",./photos/b c/0.jpg\n2,test,a,photos/a/1.jpg\n3,train,a,photos/a/0.jpg',
    ],
)
def test_csv_variants_have_equal_fingerprints(text):
    create_image_directory("photos", {"a": 2, "b c": 1})
    Path("clean.csv").write_text(CLEAN_CSV)
    Path("saved.csv").write_bytes(text.encode())
    assert read_custom_dataset("saved.csv", "csv").fingerprint == read_custom_dataset("clean.csv", "csv").fingerprint
    assert read_custom_dataset("saved.csv", "csv").test.get_image_names() == ["photos/a/1.jpg"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN_CSV.replace("label", "kind").encode(), "needs a header with the columns path and label"),
        (CLEAN_CSV.replace("split", "set").encode(), "the column 'set' looks like the split"),
        (CLEAN_CSV.encode("utf-16"), "is not UTF-8"),
        ((CLEAN_CSV + "photos/a/0.jpg,a,test").encode(), "line 5: photos/a/0.jpg is already on line 2"),
        ((CLEAN_CSV + "x.jpg,A,train").encode(), "are 'A' and 'a' one class?"),
        ((CLEAN_CSV + "x.jpg,,train").encode(), "line 5: the label is empty"),
        ((CLEAN_CSV + "x.jpg,a,holdout").encode(), "not 'holdout'"),
        ((CLEAN_CSV + "x,y.jpg,a,train").encode(), "more cells than columns"),
        ((CLEAN_CSV + '"x.jpg,a,train').encode(), f"line {len(CLEAN_CSV.splitlines()) + 1}: a quote"),
        ((CLEAN_CSV + "gone.jpg,a,train").encode(), "gone.jpg"),
    ],
)
def test_ambiguous_csv_raises_error(content, message):
    create_image_directory("photos", {"a": 2, "b c": 1})
    Path("list.csv").write_bytes(content)
    assert message in get_error_message("dataset=csv", "dataset.root=list.csv", *FILES_ARGV)


def test_only_custom_datasets_default_to_pretrained():
    overrides = ("dataset=folder", "dataset.root=photos")
    assert compose_config(*overrides).model["name"] == "convnext_tiny.fb_in22k"
    assert compose_config(*overrides).model["pretrained"]
    assert compose_config(*overrides, "model=resnet50").model["pretrained"]
    assert not compose_config("dataset=imagenetlt").model["pretrained"]
