"""Process-wide CPU settings."""

import platform
import subprocess
import sys

import pytest

# Prints the page faults of each allocation, whose size is that of one activation of ProCo's CIFAR step.
ALLOCATION_SCRIPT = """
import resource, torch
from cmo_bench.engine.cpu import retain_freed_memory

with retain_freed_memory():
    for _ in range(24):
        initial_count = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        torch.ones(48 << 20, dtype=torch.uint8)
        print(resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - initial_count)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the settings are glibc's")
def test_large_tensors_reuse_freed_memory():
    """Runs in a new process, whose heap no other test has shaped. The first allocations may grow it."""
    output = subprocess.check_output([sys.executable, "-c", ALLOCATION_SCRIPT], text=True)
    assert min(map(int, output.split())) < 4
