"""The process group of a run under torchrun, and its collectives. With one rank, each is a no-op."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import distributed

from cmo_bench.errors import UserError

T = TypeVar("T")

# Set by srun, Open MPI and MPICH. SLURM_NTASKS is not one: a batch script that runs a single task has it too.
TASK_COUNT_VARIABLES = ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")


@dataclass(frozen=True)
class ProcessGroup:
    rank: int = 0
    world_size: int = 1

    @property
    def is_main_rank(self) -> bool:
        """Only rank 0 accesses the run directory, so nodes need not share a file system."""
        return self.rank == 0

    def all_gather_object(self, value: T) -> list[T]:
        """Return every rank's `value`, in rank order."""
        if self.world_size == 1:
            return [value]
        values: list[Any] = [None] * self.world_size
        distributed.all_gather_object(values, value)
        return values

    def broadcast_object(self, value: T) -> T:
        """Return rank 0's `value`."""
        values = [value]
        if self.world_size > 1:
            distributed.broadcast_object_list(values, src=0)
        return values[0]

    @contextlib.contextmanager
    def connect_ranks(self, device: torch.device) -> Iterator[None]:
        if self.world_size == 1:
            _validate_single_task()
        if self.world_size == 1 or distributed.is_initialized():  # the calling program may own the group
            yield
            return
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
        yield
        # Not after an error: the other ranks may be waiting in a collective, and torchrun stops them.
        distributed.destroy_process_group()


def _validate_single_task() -> None:
    """Tasks that torchrun did not start do not form a process group, so one would train alone."""
    if "SLURM_PTY_PORT" in os.environ:  # an interactive shell, which is a single task
        return
    for variable in TASK_COUNT_VARIABLES:
        if (task_count := os.environ.get(variable, "1")) != "1":
            raise UserError(
                f"This command was started as {task_count} tasks ({variable}), which cannot train one run together.\n"
                "Start one task, or use one task per node that runs torchrun --nproc-per-node N -m cmo_bench."
            )
