"""Process-wide CPU state: thread count, allocator thresholds and denormal handling."""

import contextlib
import ctypes
import os
import platform
import sys
from collections.abc import Iterator

import torch

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4  # parameters of mallopt
MAX_DYNAMIC_MMAP_THRESHOLD = 32 << 20
DEFAULT_MMAP_MAX = 65536


def count_cores() -> int:
    """The number of cores that this process may use, given its CPU affinity and cgroup quota."""
    import joblib

    return int(joblib.cpu_count())


def get_thread_limit() -> int:
    """torch's thread count, capped at `count_cores` unless the user set it in the environment."""
    if "OMP_NUM_THREADS" in os.environ or "MKL_NUM_THREADS" in os.environ:
        return torch.get_num_threads()
    return min(torch.get_num_threads(), count_cores())


@contextlib.contextmanager
def limit_thread_count() -> Iterator[None]:
    thread_count = torch.get_num_threads()
    _set_thread_count(get_thread_limit())
    try:
        yield
    finally:
        _set_thread_count(thread_count)


@contextlib.contextmanager
def retain_freed_memory() -> Iterator[None]:
    """Stop glibc from returning each step's activations to the kernel, only to fault them in again."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_MAX, 0)  # large tensors come from the heap too
    libc.mallopt(M_TRIM_THRESHOLD, -1)  # and the heap never shrinks
    try:
        yield
    finally:
        # The settings cannot be read back. These are the values that glibc reaches by itself with large tensors.
        libc.mallopt(M_MMAP_MAX, DEFAULT_MMAP_MAX)
        libc.mallopt(M_MMAP_THRESHOLD, MAX_DYNAMIC_MMAP_THRESHOLD)
        libc.mallopt(M_TRIM_THRESHOLD, 2 * MAX_DYNAMIC_MMAP_THRESHOLD)


def _set_thread_count(thread_count: int) -> None:
    if thread_count != torch.get_num_threads():  # the call also disables MKL's dynamic threading
        torch.set_num_threads(thread_count)


@contextlib.contextmanager
def flush_denormals() -> Iterator[None]:
    """Treat denormal numbers as zero. They appear as the loss nears 0, and make arithmetic many times slower."""
    was_enabled = sys.float_info.min / 2 == 0
    _set_flush_denormal(True)
    try:
        yield
    finally:
        _set_flush_denormal(was_enabled)


def _set_flush_denormal(enabled: bool) -> None:
    """The flag is per thread, and GNU OpenMP does not propagate it to existing workers, so set it in each."""
    torch.set_flush_denormal(enabled)
    if run_parallel := getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None):
        callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: torch.set_flush_denormal(enabled))
        run_parallel(callback, None, torch.get_num_threads(), 0)
