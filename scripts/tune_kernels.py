"""Time candidate launch configurations of the ResNet-32 kernels on this GPU, and store the fastest of each.

python scripts/tune_kernels.py [--experts 3] [--timings timings.json]
"""

import argparse
import json
import multiprocessing
import os
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from itertools import compress, pairwise, product, repeat
from pathlib import Path

import torch
from triton import TritonError

from cmo_bench.kernels.launch_configs import (
    MAX_SHARED_MEMORY_BYTES,
    TUNED_CONFIGS,
    TUNED_CONFIGS_PATH,
    LaunchConfig,
    LaunchKey,
    write_launch_configs,
)
from cmo_bench.kernels.launches import KernelLaunch
from cmo_bench.kernels.layers import split_into_chains
from cmo_bench.kernels.passes import record_launches
from cmo_bench.models.resnet32 import ResNet32

BATCH_SHAPE = (128, 3, 32, 32)
PROGRAM_COUNTS = (66, 132, 264, 528)
LAUNCHES_PER_GRAPH = 20


@cache
def record_distinct_launches(experts: int) -> dict[LaunchKey, KernelLaunch]:
    """Return the last launch of each key. Its activations are uninitialized."""
    backbone = ResNet32(experts=experts).to("cuda", memory_format=torch.channels_last)  # type: ignore[call-overload]
    images = torch.empty(BATCH_SHAPE, dtype=torch.bfloat16, device="cuda", memory_format=torch.channels_last)
    return {launch.key: launch for launch in record_launches(*split_into_chains(backbone), images)}


def generate_candidates(key: LaunchKey) -> Iterator[LaunchConfig]:
    if key.source_channels == 0:
        for block_pixels, num_warps in product((32, 64, 128, 256, 512), (2, 4, 8)):
            if 8 <= block_pixels * key.channels // (32 * num_warps) <= 64:
                yield LaunchConfig(block_pixels, num_warps=num_warps)
    elif key.kernel_name == "weight_gradient":
        tiles = [(64, 64, 4), (64, 128, 4), (128, 128, 8)] if key.channels > 16 else [(64, 64, 4), (64, 64, 2)]
        for block_pixels, tile, num_stages in product((32, 64, 128), tiles, (3, 5)):
            yield LaunchConfig(block_pixels, *tile, num_stages)
    else:
        tiles = [(64, 64, 4), (128, 64, 4), (128, 64, 8)]
        tiles += [(256, 64, 4), (128, 64, 2)] if key.channels <= 32 else [(64, 32, 4), (128, 32, 4)]
        loops = [(16, 1), (16, 4), (32, 1), (32, 3), (64, 1), (64, 2), (64, 3), (64, 5), (128, 3)]
        for (block_pixels, block_channels, num_warps), (block_columns, num_stages) in product(tiles, loops):
            if key.source_channels <= block_columns <= 12 * key.source_channels:
                yield LaunchConfig(block_pixels, block_channels, block_columns, num_warps, num_stages)
        if key.source_channels == key.channels <= 32:
            for row_count, group_pixels, (block_columns, num_stages) in product((64, 128), (2, 4), loops[2:]):
                if group_pixels * key.channels <= 64:
                    yield LaunchConfig(row_count * group_pixels, 64, block_columns, 4, num_stages, group_pixels)


def compile_candidate(experts: int, key: LaunchKey, config: LaunchConfig) -> bool:
    """Fill Triton's disk cache, and return whether `config` fits the shared memory of every supported GPU."""
    launch = record_distinct_launches(experts)[key]
    try:
        return launch.compile(config).metadata.shared <= MAX_SHARED_MEMORY_BYTES
    except (RuntimeError, TritonError) as error:
        print(f"Skipping {key} with {config}: {error}")
        return False


def measure_microseconds(launch: KernelLaunch, config: LaunchConfig) -> float:
    """Return the time per launch in a CUDA graph, which excludes the host's launch overhead."""
    launch.run(config)
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    for _ in range(LAUNCHES_PER_GRAPH):
        launch.run(config)
    graph.capture_end()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(6)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return min(start.elapsed_time(end) for start, end in pairwise(events)) * 1000 / LAUNCHES_PER_GRAPH


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--experts", type=int, default=1, help="above 1, tune only the layers of the expert branches")
    parser.add_argument("--timings", type=Path, help="a JSON file for the time of every candidate")
    arguments = parser.parse_args()

    launches = record_distinct_launches(arguments.experts)
    skipped_keys = record_distinct_launches(1) if arguments.experts > 1 else {}
    candidates = [(key, config) for key in launches if key not in skipped_keys for config in generate_candidates(key)]
    with ProcessPoolExecutor(len(os.sched_getaffinity(0)), multiprocessing.get_context("spawn")) as executor:
        fits = list(executor.map(compile_candidate, repeat(arguments.experts), *zip(*candidates, strict=True)))

    timings: dict[LaunchKey, dict[LaunchConfig, float]] = {}
    with torch.cuda.stream(torch.cuda.Stream()):
        for launch in launches.values():
            for argument in launch.arguments:
                if isinstance(argument, torch.Tensor) and argument.dtype == torch.bfloat16:
                    argument.normal_()
        for key, config in compress(candidates, fits):
            for program_count in PROGRAM_COUNTS if key.kernel_name == "weight_gradient" else [config.program_count]:
                variant = config._replace(program_count=program_count)
                timings.setdefault(key, {})[variant] = measure_microseconds(launches[key], variant)

    fastest = {key: min(times, key=times.__getitem__) for key, times in timings.items()}
    write_launch_configs(TUNED_CONFIGS_PATH, TUNED_CONFIGS | fastest)
    print(torch.cuda.get_device_name())
    for key, config in sorted(fastest.items()):
        print(*key, tuple(config), f"{timings[key][config]:.1f} µs")
    if arguments.timings:
        rows = [[*key, *config, time] for key, times in timings.items() for config, time in times.items()]
        arguments.timings.write_text(json.dumps(rows))


if __name__ == "__main__":
    main()
