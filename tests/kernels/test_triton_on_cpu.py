"""Run the cases that change Triton's process-wide state, each file in its own process."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")


@pytest.mark.parametrize(("file_name", "interpret"), [("interpreter_cases.py", "1"), ("compilation_cases.py", "0")])
def test_cases_pass_in_a_subprocess(file_name, interpret, tmp_path):
    cases_path = Path(__file__).with_name(file_name)
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--noconftest", "-pno:cacheprovider", cases_path]
    environment = os.environ | {"TRITON_INTERPRET": interpret, "TRITON_CACHE_DIR": str(tmp_path)}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
