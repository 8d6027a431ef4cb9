"""Checkpoints at a limited rate, since writing one can take longer than a short epoch."""

import collections
import contextlib
import copy
import logging
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from cmo_bench.errors import format_error_summary

log = logging.getLogger(__name__)

MIN_SAVE_INTERVAL_SECONDS = 2.0

State = dict[str, Any]


class CheckpointWriter:
    """Passes an epoch's state to `save` if the last save is old enough, and otherwise holds a copy for `flush`."""

    def __init__(self, save: Callable[[State], None]) -> None:
        self.save, self.last_save_time = save, -math.inf
        self.pending_state: State | None = None
        self.buffers: list[Tensor] = []

    def submit_state(self, state: State, force: bool = False) -> None:
        self.pending_state = None
        if force or time.monotonic() - self.last_save_time >= MIN_SAVE_INTERVAL_SECONDS:
            self.save(_map_tensors(Tensor.detach, state))
            self.last_save_time = time.monotonic()
        else:
            self.pending_state = self._copy_state(state)

    def flush(self) -> None:
        """Save the last submitted state, if that has not happened. Training may have continued since."""
        if self.pending_state:
            self.submit_state(self.pending_state, force=True)

    @contextlib.contextmanager
    def flush_on_error(self) -> Iterator[None]:
        """Flush if the block raises. A flush error, as after a CUDA error, is logged and the original propagates."""
        try:
            yield
        except BaseException:
            try:
                self.flush()
            except Exception as error:
                log.warning(f"Cannot save the last finished epoch's checkpoint: {format_error_summary(error)}")
            raise

    @torch.no_grad()
    def _copy_state(self, state: State) -> State:
        """Copy into reused buffers on the device, without waiting for it."""
        buffers = iter(self.buffers)
        self.buffers = []
        pairs_by_dtype = collections.defaultdict(list)  # a list of one dtype is copied by a single kernel

        def assign_buffer(tensor: Tensor) -> Tensor:
            buffer, dtype = next(buffers, None), tensor.dtype
            if buffer is None or buffer.dtype != dtype or not buffer.is_same_size(tensor):
                buffer = torch.empty_like(tensor)
            self.buffers.append(buffer)
            pairs_by_dtype[dtype].append((buffer, tensor))
            return buffer

        state_copy = _map_tensors(assign_buffer, state)
        for dtype_pairs in pairs_by_dtype.values():
            destinations, sources = zip(*dtype_pairs, strict=True)
            torch._foreach_copy_(destinations, sources)
        return state_copy


def _map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Copy nested containers, replacing each tensor. Several times faster than torch's `tree_map`."""
    if type(value) is dict:
        return {key: _map_tensors(function, item) for key, item in value.items()}
    if isinstance(value, Tensor):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)(_map_tensors(function, item) for item in value)
    return copy.deepcopy(value)
