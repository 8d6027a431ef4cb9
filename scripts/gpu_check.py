"""Run the GPU benchmarks and the CUDA tests, most valuable first, and write each result to a Markdown report at once.

--device cpu --small performs a dry run without a GPU.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from pathlib import Path

import benchmark
import torch
from timing import TABLE_HEADER, format_row

PROJECT_ROOT = Path(__file__).parents[1]
DEFAULT_SECTIONS = ("kernels", "cold_run", "tests", "pretrained", "resnet50", "whole_runs")


def run_cuda_tests(is_dry_run: bool) -> Iterator[str]:
    """Yield pytest's output lines as they arrive. Raises `CalledProcessError` at the end if a test failed."""
    command = [sys.executable, "-m", "pytest", "-q", "-m", "cuda", "-n", "auto", "--maxprocesses", "6", "--tb=short"]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "CMO_BENCH_CPU_DRY_RUN": "1" if is_dry_run else ""}
    with subprocess.Popen(
        command, cwd=PROJECT_ROOT, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as process:
        assert process.stdout
        yield from (f"    {line.rstrip()}" for line in process.stdout)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, "pytest")


def iter_report_lines(options: argparse.Namespace, failed_sections: list[str]) -> Iterator[str]:
    """A section that raises is appended to `failed_sections`, and does not stop the next ones."""
    is_dry_run = options.device == "cpu"
    with tempfile.TemporaryDirectory() as temporary_directory:
        suite = benchmark.Benchmark(options, Path(temporary_directory))
        yield f"# {'CPU dry run' if is_dry_run else 'GPU check'}\n\n{suite.describe_environment()}"
        for section in options.only:
            start_time = time.perf_counter()
            yield f"\n## {section}\n"
            try:
                if section == "tests":
                    yield from run_cuda_tests(is_dry_run)
                else:
                    yield TABLE_HEADER
                    yield from map(format_row, benchmark.SECTIONS[section](suite))
            except Exception:
                failed_sections.append(section)
                yield f"\n```\n{traceback.format_exc()}```"
            yield f"\nSection time: {time.perf_counter() - start_time:.0f} s."
    yield f"\nFailed sections: {', '.join(failed_sections) or 'none'}. The speed targets are in docs/performance.md."


def main() -> int:
    parser = benchmark.build_parser(__doc__)
    parser.add_argument("--output", type=Path, default=Path("gpu-check.md"))
    parser.add_argument(
        "--only",
        nargs="+",
        choices=["tests", *benchmark.SECTIONS],
        default=DEFAULT_SECTIONS,
        help=f"default: {' '.join(DEFAULT_SECTIONS)}",
    )
    parser.set_defaults(device="cuda", trials=2)
    options = parser.parse_args()
    if options.device != "cpu" and not torch.cuda.is_available():
        parser.error("torch.cuda.is_available() is False. For a dry run on a CPU, add --device cpu --small.")

    failed_sections: list[str] = []
    with options.output.open("w", encoding="utf-8") as file:
        for line in iter_report_lines(options, failed_sections):
            for stream in (file, sys.stdout):
                print(line, file=stream, flush=True)
    print(f"Wrote {options.output}")
    return int(bool(failed_sections))


if __name__ == "__main__":
    sys.exit(main())
