"""Turn a kernel, its arguments and a LaunchConfig into a compilation or a launch."""

import math
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import triton
from torch import Tensor

from cmo_bench.kernels import resnet32_kernels as kernels
from cmo_bench.kernels.launch_configs import LaunchConfig, LaunchKey, get_launch_config

MIN_DOT_SIZE = 16


@cache
def supports_dependent_launch(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)


def fit_block_size(block_size: int, extent: int) -> int:
    return max(MIN_DOT_SIZE, min(block_size, triton.next_power_of_2(extent)))


@dataclass(frozen=True)
class KernelLaunch:
    kernel: Any
    arguments: tuple[Tensor | float | None, ...]  # those that precede batch_size
    target: Tensor  # gives batch_size, SIZE and CHANNELS
    source: Tensor | None = None  # gives SOURCE_SIZE and SOURCE_CHANNELS
    constants: Mapping[str, int] | None = None

    @property
    def key(self) -> LaunchKey:
        return LaunchKey(
            self.kernel.fn.__name__, 0 if self.source is None else self.source.shape[1], self.target.shape[1]
        )

    def resolve_config(self, config: LaunchConfig | None = None) -> tuple[tuple[int, ...], dict[str, int]]:
        """Return the grid and the keyword arguments for `config`, which defaults to the tuned one."""
        key = self.key
        config = config or get_launch_config(key)
        batch_size, channels, size, _ = self.target.shape
        source_size = size if self.source is None else self.source.shape[2]
        options = {"batch_size": batch_size, "SIZE": size, "CHANNELS": channels, "BLOCK_PIXELS": config.block_pixels}
        options |= {"num_warps": config.num_warps, "num_stages": config.num_stages, **(self.constants or {})}
        if self.kernel not in (kernels.norm_forward, kernels.norm_backward):
            options |= {"SOURCE_SIZE": source_size, "SOURCE_CHANNELS": key.source_channels}

        if self.kernel is kernels.weight_gradient:
            block_rows = fit_block_size(config.block_channels, 3 * channels)
            block_columns = fit_block_size(config.block_columns, 3 * key.source_channels)
            row_tiles = triton.cdiv(3 * channels, block_rows)
            column_tiles = triton.cdiv(3 * key.source_channels, block_columns)
            position_blocks = triton.cdiv(batch_size * source_size * size, config.block_pixels)
            split_count = max(1, min(position_blocks, config.program_count // (row_tiles * column_tiles)))
            options |= {"BLOCK_CHANNELS": block_rows, "BLOCK_COLUMNS": block_columns}
            return (row_tiles, column_tiles, split_count), options

        if self.kernel in (kernels.conv_forward, kernels.input_gradient):
            group_pixels = math.gcd(config.group_pixels, size) if source_size == size else 1
            column_count = 3 * (group_pixels + 2) * key.source_channels
            block_columns = fit_block_size(config.block_columns, column_count)
            unroll = triton.cdiv(column_count, block_columns) if config.num_stages == 1 else 1
            options |= {"BLOCK_COLUMNS": block_columns, "GROUP_PIXELS": group_pixels, "UNROLL": unroll}
        block_channels = fit_block_size(config.block_channels, channels)
        dependent_launch = supports_dependent_launch(self.target.device)
        options |= {
            "BLOCK_CHANNELS": block_channels,
            "DEPENDENT_LAUNCH": dependent_launch,
            "launch_pdl": dependent_launch,
        }
        return (
            triton.cdiv(batch_size * size * size, config.block_pixels),
            triton.cdiv(channels, block_channels),
        ), options

    def run(self, config: LaunchConfig | None = None) -> None:
        grid, options = self.resolve_config(config)
        self.kernel[grid](*self.arguments, **options)

    def compile(self, config: LaunchConfig | None = None) -> Any:
        grid, options = self.resolve_config(config)
        return self.kernel.run(*self.arguments, grid=grid, warmup=True, **options)


def compile_in_parallel(launches: Iterable[KernelLaunch]) -> None:
    with ThreadPoolExecutor() as executor, triton.AsyncCompileMode(executor):
        for launch in launches:
            launch.compile()
