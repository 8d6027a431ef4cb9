import json
import shutil
from pathlib import Path

import pytest
from support import CUSTOM_DIRECTORY, DIGITS_ARGV, assert_same_weights, get_error_message, run_cli, train_with_cli


def read_command_line(run_directory):
    return json.loads((run_directory / "run.json").read_text())["command_line"]


def test_repeat_matches_direct_training_after_config_directory_is_deleted():
    config_directory = shutil.copytree(CUSTOM_DIRECTORY, Path("custom"))
    (config_directory / "tiny_net.py").rename(config_directory / "stored_net.py")
    argv = (
        *DIGITS_ARGV,
        "--config-dir",
        "custom",
        "model._target_=stored_net.TinyNet",
        "loss=bsce",
        "optimizer.lr=0.03",
    )
    run_directory = train_with_cli(*argv)
    expected_run = train_with_cli(*argv, "seed=5", "out=expected")
    shutil.rmtree(config_directory)

    assert "--trust" in get_error_message("repeat", run_directory, "seed=5")
    repeated_run = train_with_cli("repeat", run_directory, "seed=5", "--trust")
    assert repeated_run == run_directory.with_name("seed5")
    assert_same_weights(repeated_run, expected_run)
    assert (repeated_run / "code/stored_net.py").read_text() == (CUSTOM_DIRECTORY / "tiny_net.py").read_text()
    assert read_command_line(run_directory) == ["cmo-bench", *map(str, argv)]
    assert read_command_line(repeated_run) == ["cmo-bench", "repeat", str(run_directory), "seed=5", "--trust"]


def test_repeat_trains_listed_seeds_and_defaults_to_next_unused_seed():
    run_directory = train_with_cli(*DIGITS_ARGV)
    run_cli("repeat", run_directory, "seed=1,3", "--trust")
    assert train_with_cli("repeat", run_directory, "--trust").name == "seed2"
    finished_seeds = sorted(path.parent.name for path in run_directory.parent.glob("*/result.json"))
    assert finished_seeds == ["seed0", "seed1", "seed2", "seed3"]


def test_repeat_writes_next_to_moved_run_unless_out_is_set():
    run_directory = train_with_cli(*DIGITS_ARGV)
    relative_path = Path(*run_directory.parts[-3:]).with_name("seed1")
    shutil.copytree(run_directory, "download/my_run")
    Path("runs").rename("moved")
    for argv, expected_directory in [
        (("moved" / relative_path.with_name("seed0"),), "moved"),
        (("download/my_run",), "download"),
        (("download/my_run", "out=other", "trainer.eval_every=1"), "other"),
    ]:
        assert train_with_cli("repeat", *argv, "--trust") == Path.cwd() / expected_directory / relative_path


@pytest.mark.parametrize(
    ("override", "expected_message"),
    [
        ("optimizer.lr=0.5", "optimizer.lr"),
        ("trainer.workers=0,1", "can sweep only seed"),
        ("seed=1,-1", "seed must be"),
    ],
)
def test_repeat_rejects_invalid_override_before_training(override, expected_message):
    run_directory = train_with_cli(*DIGITS_ARGV)
    assert expected_message in get_error_message("repeat", run_directory, override, "--trust")
    assert list(run_directory.parent.iterdir()) == [run_directory]
