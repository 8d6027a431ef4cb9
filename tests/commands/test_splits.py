"""Which split's scores a command prints."""

import json
from pathlib import Path

import pytest
from support import FILES_ARGV, create_image_directory, create_inaturalist_tree, read_result, run_cli

BASE_ARGV = ("dataset=folder", "dataset.root=photos", *FILES_ARGV)


@pytest.fixture
def split_directories():
    for index, split in enumerate(("train", "val", "test")):
        create_image_directory(f"photos/{split}", {"a": 4, "b": 3}, first_seed=20 * index)


@pytest.mark.usefixtures("split_directories")
def test_sweep_text_table_and_progress_show_validation_split():
    sweep_argv = ("-m", *BASE_ARGV, "optimizer.lr=0.01,0.08")
    result = run_cli(*sweep_argv)
    assert result.stderr.count("validation: overall") == 2
    assert "test:" not in result.stderr
    assert "on the validation set" in result.stdout
    assert "on the test set" in run_cli(*sweep_argv, "--split", "test").stdout
    assert "on the test set" in run_cli("report", "runs").stdout
    assert json.loads(run_cli(*sweep_argv, "--format", "json").stdout)["split"] == "test"


@pytest.mark.usefixtures("split_directories")
def test_split_validation_hides_test_scores_of_single_run():
    result = run_cli(*BASE_ARGV, "--split", "validation")
    run_directory = Path(result.stdout.splitlines()[-1].removeprefix("run: "))
    assert f"validation: overall {read_result(run_directory)['validation']['macro']:.2f}" in result.stdout
    assert "test:" not in result.stdout + result.stderr
    assert "test:" in run_cli(*BASE_ARGV).stdout


@pytest.mark.parametrize("options", [(), ("-m",)])
def test_split_validation_hides_test_scores_without_validation_data(options):
    argv = ("dataset=inat2018", f"dataset.root={create_inaturalist_tree(Path('inat'))}", *FILES_ARGV, *options)
    result = run_cli(*argv, "--split", "validation")
    (run_directory,) = Path().glob("runs/*/*/seed0")
    score = f"{read_result(run_directory)['test']['macro']:.2f}"
    assert "no validation set" in result.stdout
    assert score not in result.stdout + result.stderr
    assert score in run_cli(*argv).stdout
