"""`cmo_bench.train_run`."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support import CUSTOM_DIRECTORY, assert_same_weights, read_result, train_with_cli

from cmo_bench import load_run, train_run
from cmo_bench.errors import UserError

BASE_OVERRIDES = {"dataset": "digitslt", "model": "tiny", "trainer.epochs": 2, "trainer.device": "cpu"}

HOST_PROGRAM = """
import logging, os, random, signal, sys, warnings

import cmo_bench, cmo_bench.api
assert "hydra" not in sys.modules

# These libraries set environment variables and warning filters when they are imported.
import hydra, numpy, sklearn.datasets, torch, torch._dynamo, torch.utils.tensorboard, torchvision

def get_process_state():
    loggers = [logging.getLogger(name) for name in ("", "cmo_bench")]
    return {
        "loggers": [(logger.handlers[:], logger.level, logger.propagate) for logger in loggers],
        "raiseExceptions": logging.raiseExceptions,
        "sys.path": sys.path[:],
        "environment": dict(os.environ),
        "signal handlers": [signal.getsignal(number) for number in signal.valid_signals()],
        "working directory": os.getcwd(),
        "warning filters": warnings.filters[:],
        "generators": (random.getstate(), numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
        "hydra": hydra.core.global_hydra.GlobalHydra.instance().hydra,
    }

@hydra.main(version_base="1.3")
def main(_):
    expected = get_process_state()
    print(cmo_bench.train_run(OVERRIDES, config_directory=CONFIG_DIRECTORY))
    for key, actual in get_process_state().items():
        assert actual == expected[key], (key, actual, expected[key])

main()
"""


def train_tiny_model(overrides):
    return train_run(BASE_OVERRIDES | overrides, config_directory=CUSTOM_DIRECTORY)


def test_train_run_preserves_process_state_of_hydra_program():
    constants = f"OVERRIDES, CONFIG_DIRECTORY = {BASE_OVERRIDES!r}, {str(CUSTOM_DIRECTORY)!r}\n"
    Path("host.py").write_text(constants + HOST_PROGRAM)
    process = subprocess.run([sys.executable, "host.py"], text=True, capture_output=True, timeout=300)
    assert process.returncode == 0, process.stderr
    (run_directory,) = map(Path, process.stdout.splitlines())
    assert process.stderr.count("epoch 1  loss") == 1
    assert "epoch 0  loss" in (run_directory / "train.log").read_text()


def test_recorded_command_line_reproduces_run():
    run = train_tiny_model(
        {
            "schedule.milestones": (0.5, 0.75),
            "optimizer.lr": np.float32(0.25),
            "optimizer.weight_decay": 1e-5,
            "transform.flip": False,
            "experiment": None,
            "seed": np.int64(3),
            "out": Path("Ann's runs, é"),
        }
    )
    program, *argv = json.loads((run / "run.json").read_text())["command_line"]
    assert program == "cmo-bench"
    run.path.rename("from_python")
    assert train_with_cli(*argv) == Path(run).absolute()
    assert_same_weights(run, Path("from_python"))


def test_returned_run_is_accepted_as_path():
    run = train_tiny_model({})
    assert str(run) == str(Path(run)) == str((run / "result.json").parent)
    assert list(load_run(run, trust=True).class_names) == read_result(run)["class_names"]
    second_stage = train_run({"experiment": "lws", "source": run}, config_directory=CUSTOM_DIRECTORY, trust=True)
    assert f"source: {Path(run).absolute()}" in (second_stage / "config.yaml").read_text()


def test_threads_match_sequential_calls():
    job_overrides = [{"seed": seed, "model.dropout": 0.2} for seed in (0, 1)]
    with ThreadPoolExecutor(2) as executor:
        runs = list(executor.map(train_tiny_model, job_overrides))
    for run, overrides in zip(runs, job_overrides, strict=True):
        assert_same_weights(run, train_tiny_model(overrides | {"out": "sequential"}))


def test_diverged_run_raises_after_writing_result():
    with pytest.raises(UserError, match="diverged"):
        train_tiny_model({"trainer.epochs": 3, "optimizer.lr": 10})
    (run_directory,) = Path().glob("runs/*/*/seed0")
    assert read_result(run_directory)["diverged"] is True


@pytest.mark.parametrize(
    ("overrides", "config_directory", "expected_message"),
    [
        (["dataset=digitslt"], None, "must map keys to values"),
        ({"trainer": {"epochs": 3}}, None, "dotted keys"),
        ({"dataset": "digitslt", "trainer.epoch": 3}, None, "Did you mean trainer.epochs"),
        ({"dataset": "digitslt"}, "missing", "missing is not a directory"),
    ],
)
def test_invalid_argument_raises_user_error(overrides, config_directory, expected_message):
    with pytest.raises(UserError, match=expected_message):
        train_run(overrides, config_directory=config_directory)
