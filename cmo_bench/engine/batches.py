"""From an epoch's plan to this rank's batches, on the device."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cmo_bench.engine.epoch_plan import EpochPlan, ViewPlan
from cmo_bench.engine.runtime import Runtime
from cmo_bench.methods.batch import Batch, View
from cmo_bench.sources.base import ImageSource, Indices


@functools.cache
def compute_rank_shard(batch_size: int, rank: int, world_size: int) -> tuple[Indices, NDArray[np.float32]]:
    """Return a rank's rows of a global batch, with weights that turn DDP's mean over ranks into a sum.

    BatchNorm can fail on a single image, so that is duplicated at half weight. A rank without rows must still join
    the backward pass, and does so at zero weight.
    """
    rows = np.arange(rank, batch_size, world_size)
    if len(rows) < 2:
        return np.full(2, rank % batch_size), np.full(2, len(rows) * world_size / 2, np.float32)
    return rows, np.full(len(rows), world_size, np.float32)


def iter_epoch_batches(plan: EpochPlan, sources: Sequence[ImageSource], runtime: Runtime) -> Iterator[Batch]:
    """Yield each step's batch from one source per view. All but the images is copied before the first step."""
    batch_sizes = [batch_slice.stop - batch_slice.start for batch_slice in plan.batch_slices]
    shards = {size: compute_rank_shard(size, runtime.rank, runtime.world_size) for size in batch_sizes}
    device_shards = {size: [_to_device(array, runtime.device) for array in shard] for size, shard in shards.items()}
    row_groups = [
        np.add.outer([step.start for step in steps], shards[size][0])
        for size, steps in itertools.groupby(plan.batch_slices, key=lambda step: step.stop - step.start)
    ]
    view_iterators = [
        _iter_views(view, source, batch_sizes[0], row_groups, runtime.device)
        for view, source in zip(plan.views, sources, strict=True)
    ]
    for size, progress, *views in zip(
        batch_sizes, _to_device(plan.progress, runtime.device), *view_iterators, strict=True
    ):
        yield Batch(tuple(views), progress, *device_shards[size])


def _iter_views(
    plan: ViewPlan, source: ImageSource, batch_size: int, row_groups: list[Indices], device: torch.device
) -> Iterator[View]:
    """Each of `row_groups` [steps, b] has this rank's rows of the plan, for consecutive steps of one batch size."""
    params, fractions = (_to_device(array.astype(np.float32), device) for array in plan.mix_params)
    step_inputs = [inputs for rows in row_groups for inputs in plan.input_indices.take(rows, axis=1).swapaxes(0, 1)]
    return map(
        View,
        source.iter_training_batches(plan.image_indices, step_inputs, np.random.default_rng(plan.crop_seed)),
        params.split(batch_size),
        _to_device(plan.labels, device).split(batch_size, dim=1),
        fractions.split(batch_size, dim=1),
    )


def _to_device(array: NDArray[Any], device: torch.device) -> Tensor:
    return torch.from_numpy(array.astype(np.float32) if array.dtype == np.float64 else array).to(device)
