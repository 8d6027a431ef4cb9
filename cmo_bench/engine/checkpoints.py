"""Checkpoints hold tensors and plain values only, so opening one runs no code."""

import io
import pickle
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cmo_bench.errors import UserError
from cmo_bench.storage import write_file


def save_checkpoint(path: Path, state: dict[str, Any]) -> None:
    # Through memory, because torch.save reports a full disk as an obscure RuntimeError.
    buffer = io.BytesIO()
    torch.save(state, buffer)
    write_file(path, buffer.getbuffer())


def load_checkpoint(path: Path, *, allow_numpy_scalars: bool = False) -> Any:
    """Load to the CPU. Other programs' checkpoints need `allow_numpy_scalars` if they store an accuracy as one."""
    if not path.is_file():
        raise UserError(f"There is no checkpoint at {path}.")
    scalar = np.float64().__reduce__()[0]
    numpy_globals: list[Any] = [scalar, (scalar, "numpy.core.multiarray.scalar"), np.dtype]
    numpy_globals += [np.dtypes.Float32DType, np.dtypes.Float64DType]
    try:
        with torch.serialization.safe_globals(numpy_globals if allow_numpy_scalars else []):
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise UserError(
            f"{path} is not a checkpoint, or holds more than tensors and so could run code. Is it the right file?"
        ) from None
    except (RuntimeError, EOFError, OSError, ValueError, LookupError):
        raise UserError(f"{path} is damaged or is not a PyTorch checkpoint.") from None
