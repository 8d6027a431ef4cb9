"""The tile shape and scheduling of each kernel launch. scripts/tune_kernels.py writes launch_configs.csv."""

import csv
from pathlib import Path
from typing import NamedTuple

TUNED_CONFIGS_PATH = Path(__file__).with_suffix(".csv")
# The limit per block of compute capability 8.6 and 8.9, the lowest among the supported GPUs.
MAX_SHARED_MEMORY_BYTES = 99 * 1024


class LaunchKey(NamedTuple):
    kernel_name: str
    source_channels: int  # 0 for a launch without a GEMM
    channels: int


class LaunchConfig(NamedTuple):
    block_pixels: int
    block_channels: int = 64
    block_columns: int = 64
    num_warps: int = 4
    num_stages: int = 3  # 1 unrolls a convolution's loop instead of pipelining it
    group_pixels: int = 1  # adjacent pixels per GEMM row of a convolution with stride 1
    program_count: int = 256  # weight_gradient splits its reduction to launch about this many programs


def read_launch_configs(path: Path) -> dict[LaunchKey, LaunchConfig]:
    _, *rows = csv.reader(path.read_text().splitlines())
    return {
        LaunchKey(kernel_name, int(source_channels), int(channels)): LaunchConfig(*map(int, config))
        for kernel_name, source_channels, channels, *config in rows
    }


def write_launch_configs(path: Path, configs: dict[LaunchKey, LaunchConfig]) -> None:
    rows = [LaunchKey._fields + LaunchConfig._fields, *(key + config for key, config in sorted(configs.items()))]
    path.write_text("".join(",".join(map(str, row)) + "\n" for row in rows))


TUNED_CONFIGS = read_launch_configs(TUNED_CONFIGS_PATH)


def get_launch_config(key: LaunchKey) -> LaunchConfig:
    """Return the tuned configuration or, for an untuned shape, one with at most 4096 elements per tile."""
    if key in TUNED_CONFIGS:
        return TUNED_CONFIGS[key]
    if key.kernel_name == "weight_gradient" or key.channels > 32:
        return LaunchConfig(block_pixels=64)
    return LaunchConfig(block_pixels=256 if key.source_channels == 0 and key.channels <= 16 else 128)
