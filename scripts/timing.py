"""Time the cmo-bench command, and format measurements as rows of the benchmark table."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

COMMAND = (sys.executable, "-m", "cmo_bench")
TABLE_HEADER = "| Work | cmo_bench | Baseline | Ratio |\n|---|---|---|---|"


class TableRow(NamedTuple):
    workload: str
    candidate: str
    baseline: str = ""
    ratio: str = ""


def format_row(row: TableRow) -> str:
    return f"| {' | '.join(row)} |"


def format_median_range(values: Sequence[float], unit: str = " s") -> str:
    """Format `values` as `median (minimum–maximum)`."""
    median = f"{statistics.median(values):.3g}{unit}"
    return f"{median} ({min(values):.3g}–{max(values):.3g})" if len(values) > 1 else median


def format_comparison(
    workload: str, candidate_durations: Sequence[float], baseline_durations: Sequence[float], unit: str = " s"
) -> TableRow:
    """Format the durations of paired trials, and the speedup of the candidate in each."""
    ratios = [baseline / candidate for candidate, baseline in zip(candidate_durations, baseline_durations, strict=True)]
    return TableRow(
        workload,
        format_median_range(candidate_durations, unit),
        format_median_range(baseline_durations, unit),
        format_median_range(ratios, "x"),
    )


def time_command(*argv: object, expected_status: int = 0, environment: Mapping[str, str] | None = None) -> float:
    """Run cmo-bench with `argv` in a new process, and return the elapsed seconds."""
    start_time = time.perf_counter()
    process = subprocess.run(
        [*COMMAND, *map(str, argv)], capture_output=True, text=True, env={**os.environ, **(environment or {})}
    )
    if process.returncode != expected_status:
        raise RuntimeError(process.stderr)
    return time.perf_counter() - start_time


def measure_peak_memory(*argv: object) -> str:
    """Run cmo-bench with `argv`, and return the formatted peak resident size of its largest process."""
    # A child inherits its parent's peak, so launch the command from a small intermediate process.
    launcher_code = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    max_rss = subprocess.check_output(
        [sys.executable, "-c", launcher_code, *COMMAND, *map(str, argv)], stderr=subprocess.DEVNULL
    )
    return f"{int(max_rss) / (2**20 if sys.platform == 'darwin' else 2**10):.0f} MB"
