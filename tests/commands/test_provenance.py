"""Runs that other source code trained are neither reused nor pooled."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import (
    CLI_COMMAND,
    CUSTOM_DIRECTORY,
    DIGITS_ARGV,
    PROJECT_DIRECTORY,
    assert_same_weights,
    get_error_message,
    run_cli,
    train_with_cli,
)

from cmo_bench.config.components import add_import_path
from cmo_bench.config.compose import ConfigComposer
from cmo_bench.errors import UserError
from cmo_bench.jobs import make_seed_job, read_dataset
from cmo_bench.runs import RunDirectory

ARGUMENTS = (*DIGITS_ARGV, "--config-dir", "custom", "model=packaged", "loss=scaled")
CUSTOM_FILES = {
    "loss/scaled.yaml": "defaults:\n  - _base\n",
    "loss/_base.yaml": "_target_: scaled_loss.ScaledLoss\n",
    "by_loss/digitslt_scaled.yaml": "# @package _global_\noptimizer:\n  lr: 0.02\n",
    "model/packaged.yaml": "_target_: networks.tiny.TinyNet\n",
    "networks/__init__.py": "",
    "networks/tiny.py": "from . import layers\n" + (CUSTOM_DIRECTORY / "tiny_net.py").read_text(),
    "networks/layers.py": "WIDTH = 8\n",
    "loss_constants.py": "FACTOR = 1.0\n",
    "loss_utils.py": "from loss_constants import FACTOR\n",
    "scaled_loss.py": """\
from cmo_bench.losses import CrossEntropy

class ScaledLoss(CrossEntropy):
    def per_image(self, logits, labels):
        import loss_utils

        return loss_utils.FACTOR * super().per_image(logits, labels)
""",
}


def unload_custom_modules():
    for name in list(sys.modules):
        if name.partition(".")[0] in ("networks", "scaled_loss", "loss_utils", "loss_constants"):
            del sys.modules[name]


@pytest.fixture(autouse=True)
def create_config_directory(temporary_working_directory, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name, content in (CUSTOM_FILES | {"unrelated.py": "", "loss/unrelated.yaml": ""}).items():
        Path("custom", name).parent.mkdir(parents=True, exist_ok=True)
        Path("custom", name).write_text(content)
    yield
    unload_custom_modules()


def edit_module(path):
    Path(path).write_text(Path(path).read_text() + "\nEDITED = True\n")


def read_metadata(run_directory):
    return json.loads((run_directory / "run.json").read_text())


def read_report_rows():
    return json.loads(run_cli("report", "runs", "--format", "json").stdout)["rows"]


def test_edited_imported_module_requires_reuse():
    first_run = train_with_cli(*ARGUMENTS)
    edit_module("custom/unrelated.py")
    assert train_with_cli(*ARGUMENTS) == first_run
    edit_module("custom/loss_constants.py")
    assert "--reuse" in get_error_message(*ARGUMENTS)
    assert "--reuse" in get_error_message("-m", *ARGUMENTS, "seed=1,0")
    assert list(first_run.parent.iterdir()) == [first_run]
    assert "needs --reuse" in run_cli(*ARGUMENTS, "--list").stdout
    assert train_with_cli(*ARGUMENTS, "--reuse") == first_run

    table = run_cli("-m", *ARGUMENTS, "seed=0,1", "--reuse", "--format", "json").stdout
    digests = [read_metadata(first_run.with_name(f"seed{seed}"))["source_digest"] for seed in (0, 1)]
    assert [(row["n"], row["notes"]) for row in json.loads(table)["rows"]] == [
        (2, [f"pools source digests {' and '.join(sorted(digests))}"])
    ]
    assert {row["settings"]["source_digest"]: row["seeds"] for row in read_report_rows()} == {
        digests[0]: [0],
        digests[1]: [1],
    }


def test_resume_with_reuse_records_both_digests():
    run_directory = train_with_cli(*ARGUMENTS)
    old_digest = read_metadata(run_directory)["source_digest"]
    (run_directory / "result.json").unlink()
    edit_module("custom/loss_utils.py")
    assert "--reuse" in get_error_message(*ARGUMENTS)
    train_with_cli(*ARGUMENTS, "--reuse")
    new_digest = read_metadata(train_with_cli(*ARGUMENTS, "out=other"))["source_digest"]
    assert read_metadata(run_directory)["source_digest"] == f"{old_digest}+{new_digest}"


@pytest.mark.parametrize("fields", [{"version": "0.0.1"}, {"source_digest": None}])
def test_run_with_other_version_or_no_digest_is_reused_and_pooled(fields):
    run_directory = train_with_cli(*ARGUMENTS)
    (run_directory / "run.json").write_text(json.dumps(read_metadata(run_directory) | fields))
    edit_module("custom/loss_constants.py")
    assert run_cli("-m", *ARGUMENTS, "seed=0,1").stderr.count("Training ") == 1
    assert [row["seeds"] for row in read_report_rows()] == [[0, 1]]


def test_code_directory_reproduces_run():
    first_run = train_with_cli(*ARGUMENTS)
    code = first_run / "code"
    assert {file.relative_to(code).as_posix() for file in code.rglob("*.*")} == set(CUSTOM_FILES)
    edit_module("custom/networks/layers.py")
    assert "networks/layers.py" in get_error_message("evaluate", first_run, "--trust", "--config-dir", "custom")
    shutil.rmtree("custom")
    unload_custom_modules()
    run_cli("evaluate", first_run, "--trust", "--config-dir", code)
    second_run = train_with_cli(*(code if argument == "custom" else argument for argument in ARGUMENTS), "out=other")
    assert read_metadata(second_run) | {"command_line": None} == read_metadata(first_run) | {"command_line": None}
    assert_same_weights(first_run, second_run)


def test_seed_job_matches_training_with_that_seed():
    run = RunDirectory(train_with_cli(*ARGUMENTS))
    expected_run = train_with_cli(*ARGUMENTS, "seed=1")
    composer = ConfigComposer(run.code_directory, trust=True)
    with add_import_path(run.code_directory):
        job = make_seed_job(run, 1, composer, read_dataset)
        assert (job.run.path, job.metadata.recipe) == (expected_run.resolve(), read_metadata(expected_run)["recipe"])
        with pytest.raises(UserError, match="--trust"):
            make_seed_job(run, 1, ConfigComposer(run.code_directory), read_dataset)
        with pytest.raises(UserError, match=r"keeps its optimizer\.lr"):
            make_seed_job(run, 1, composer, read_dataset, overrides={"optimizer.lr": 1})
        run.config_file.write_text(run.config_file.read_text().replace("lr: 0.02", "lr: 0.03"))
        with pytest.raises(UserError, match=r"differ in optimizer\.lr"):
            make_seed_job(run, 1, composer, read_dataset)


def test_package_edit_requires_reuse_except_in_interface_modules():
    train_with_cli(*DIGITS_ARGV)
    for name in ("cmo_bench", "configs"):
        shutil.copytree(PROJECT_DIRECTORY / name, Path("checkout", name))

    def run_checkout():
        environment = os.environ | {"PYTHONPATH": "checkout"}
        return subprocess.run([*CLI_COMMAND, *map(str, DIGITS_ARGV)], env=environment, text=True, capture_output=True)

    edit_module("checkout/cmo_bench/reporting/plots.py")
    assert "already finished" in run_checkout().stderr
    edit_module("checkout/cmo_bench/mixing/paste.py")
    completed_process = run_checkout()
    assert (completed_process.returncode, completed_process.stdout) == (1, "")
    assert "--reuse" in completed_process.stderr
