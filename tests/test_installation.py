"""The package as users install it. Its dependencies come from the environment that runs the tests."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import PROJECT_DIRECTORY, read_csv, read_result


def test_installed_package_runs_sweep_in_empty_directory():
    source_directory, site_directory, working_directory = (
        Path(name).absolute() for name in ("source", "site", "empty")
    )
    for directory in ("cmo_bench", "configs"):
        shutil.copytree(
            PROJECT_DIRECTORY / directory, source_directory / directory, ignore=shutil.ignore_patterns("__pycache__")
        )
    for file in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(PROJECT_DIRECTORY / file, source_directory)
    for argv in (
        ["init", "-q"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-qm", "all"],
    ):
        subprocess.run(["git", *argv], cwd=source_directory, check=True)
    # pip builds the wheel from the clone, so this covers a wheel installation too.
    pip_command = [sys.executable, "-m", "pip", "-q", "install", "--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run([*pip_command, "--target", site_directory, f"git+{source_directory.as_uri()}"], check=True)
    shutil.rmtree(source_directory)
    working_directory.mkdir()

    def get_command_output(*argv):
        return subprocess.check_output(
            argv, cwd=working_directory, env=os.environ | {"PYTHONPATH": str(site_directory)}, text=True
        )

    assert str(site_directory) in get_command_output(
        sys.executable,
        "-c",
        "from cmo_bench.config.groups import BUILTIN_CONFIG_DIRECTORY; print(BUILTIN_CONFIG_DIRECTORY)",
    )
    argv = ("-m", "dataset=digitslt", "trainer.epochs=1", "trainer.device=cpu", "augmentation=none,cmo")
    rows = read_csv(get_command_output(site_directory / "bin" / "cmo-bench", *argv, "--format=csv"))
    expected = sorted(read_result(path)["test"]["macro"] for path in working_directory.glob("runs/*/*/seed0"))
    assert len(expected) == 2
    assert sorted(float(row["macro_mean"]) for row in rows) == pytest.approx(expected, abs=0.01)
