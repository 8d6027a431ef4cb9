"""The device, precision and execution options of a job."""

import contextlib
import os
import platform
import random
import shutil
import sysconfig
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from cmo_bench import __version__
from cmo_bench.engine.cpu import count_cores, flush_denormals, limit_thread_count, retain_freed_memory
from cmo_bench.engine.distributed import ProcessGroup
from cmo_bench.errors import UserError
from cmo_bench.ranks import get_rank, get_world_size
from cmo_bench.validation import check_device_name

MAX_DEFAULT_WORKER_COUNT = 16


@dataclass(frozen=True, kw_only=True)
class Runtime(ProcessGroup):
    device: torch.device
    precision: str = "float32"
    compile: bool = False
    use_cuda_graph: bool = False
    kernels: Literal["torch", "triton"] = "torch"  # for the backbone's training pass
    is_concurrent: bool = False  # other jobs share the terminal, so progress bars would overwrite one another
    yield_control: Callable[[], None] | None = None  # called between steps, if other jobs share this thread

    @property
    def disable_progress(self) -> bool | None:
        """tqdm's `disable` argument, where None disables the bar unless it is on a terminal."""
        return True if self.is_concurrent or not self.is_main_rank else None

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.precision)

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        """Apply the process-wide settings for this device, and restore them and the global generators afterwards."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(limit_thread_count())
            stack.enter_context(preserve_random_state(self.device))
            if self.device.type == "cuda":
                stack.enter_context(self._configure_cuda())
            else:
                stack.enter_context(retain_freed_memory())
                stack.enter_context(flush_denormals())
            if self.compile:
                from torch._dynamo import config

                # A sweep keeps every compiled variant, and past this limit torch would run the next ones eagerly.
                stack.enter_context(config.patch(recompile_limit=config.accumulated_recompile_limit))
            yield

    @contextlib.contextmanager
    def _configure_cuda(self) -> Iterator[None]:
        with torch.cuda.device(self.device), warnings.catch_warnings(), contextlib.ExitStack() as stack:
            warnings.filterwarnings("ignore", "TensorFloat32 tensor cores")  # the head is in float32 on purpose
            stack.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
            torch.backends.cudnn.benchmark = True
            if self.use_cuda_graph and torch.cuda.current_stream() == torch.cuda.default_stream():
                torch.cuda.synchronize()  # CUDA cannot capture on the default stream
                stack.enter_context(torch.cuda.stream(torch.cuda.Stream()))
                stack.callback(torch.cuda.synchronize)
            yield

    def get_environment_info(self) -> dict[str, Any]:
        is_cuda = self.device.type == "cuda"
        return {
            "python": platform.python_version(),
            "cmo_bench": __version__,
            **{package: metadata.version(package) for package in ("torch", "torchvision", "timm", "numpy", "pillow")},
            "device": self.device.type,
            "device_name": torch.cuda.get_device_name(self.device) if is_cuda else _get_cpu_name(),
            "threads": torch.get_num_threads(),
            "precision": self.precision,
            "compiled": self.compile,
            "replayed": self.use_cuda_graph,
            "kernels": self.kernels,
            "world_size": self.world_size,
        }


@contextlib.contextmanager
def preserve_random_state(device: torch.device) -> Iterator[None]:
    """Restore the global generators of torch, NumPy and Python, which initialization, dropout and timm use."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def seed_generators(seed: int, device: torch.device) -> None:
    """Unlike `torch.manual_seed`, leave the generators of other devices as they are."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
    elif device.type == "mps":
        torch.mps.manual_seed(seed)


def resolve_runtime(device: str = "auto", precision: str = "float32") -> Runtime:
    """Resolve each `auto`. Raises `UserError` if a named device is not available."""
    resolved_device = _resolve_device(device)
    if resolved_device.type == "mps" and precision not in ("auto", "float32"):
        raise UserError(f"The device mps supports only trainer.precision=float32, not {precision}.")
    if precision == "auto" and resolved_device.type != "cuda":
        precision = "float32"
    elif precision == "auto":
        precision = "bfloat16" if torch.cuda.get_device_capability(resolved_device) >= (8, 0) else "float16"
    return Runtime(device=resolved_device, precision=precision, rank=get_rank(), world_size=get_world_size())


def can_run_triton(device: torch.device) -> bool:
    from torch.utils._triton import has_triton

    return device.type == "cuda" and has_triton() and has_c_toolchain()


def has_c_toolchain() -> bool:
    """Whether Triton can build its kernel launchers, which needs a C compiler and Python.h."""
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    return any(map(shutil.which, compilers)) and Path(sysconfig.get_path("include"), "Python.h").is_file()


def get_default_worker_count() -> int:
    """The number of decoding processes for this rank: its share of the usable cores."""
    return min(MAX_DEFAULT_WORKER_COUNT, count_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def _resolve_device(name: str) -> torch.device:
    check_device_name(name)
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if name == "mps":
        if not torch.backends.mps.is_available():
            raise UserError("The device mps is not available in this torch. Use the device auto or cpu.")
        if get_world_size() > 1:
            raise UserError("Ranks cannot share the device mps. Start the command without torchrun.")
        return torch.device("mps")
    named_index, local_rank = name.partition(":")[2], os.environ.get("LOCAL_RANK")
    if named_index and local_rank and os.environ.get("LOCAL_WORLD_SIZE") != "1":
        raise UserError(f"Ranks cannot share {name}. Choose their GPUs with CUDA_VISIBLE_DEVICES.")
    gpu_count, index = torch.cuda.device_count(), int(named_index or local_rank or 0)
    if index >= gpu_count:
        hint = "Lower --nproc-per-node." if gpu_count and local_rank else "Use the device auto or cpu."
        raise UserError(f"The device cuda:{index} is needed, but torch sees {gpu_count} GPUs. {hint}")
    return torch.device("cuda", index)


def _get_cpu_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())
