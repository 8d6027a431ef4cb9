"""Read a pretrained state dict without running code from the file."""

from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from cmo_bench.errors import UserError


def load_weights_file(path: str) -> dict[str, Tensor]:
    """Return the file's state dict, unwrapped from a training checkpoint and from DistributedDataParallel."""
    content: Any
    try:
        if Path(path).suffix.lower() == ".safetensors":
            content = safetensors.torch.load_file(path)
        else:
            content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception:  # the unpickler raises many types on a corrupt file
        raise UserError(
            f"Cannot load {path}: it is damaged, or holds Python objects besides tensors. Save only the state_dict."
        ) from None
    for key in ("state_dict", "model_state_dict", "model"):
        if isinstance(content, dict) and isinstance(content.get(key), dict):
            content = content[key]
    if not (isinstance(content, dict) and content and all(isinstance(value, Tensor) for value in content.values())):
        raise UserError(f"{path} holds no state dict. Save the model's state_dict().")
    return {str(key).removeprefix("module.").removeprefix("_orig_mod."): value for key, value in content.items()}


def make_mismatch_error(path: str, architecture: str, error: Exception) -> UserError:
    reason = str(error).strip().splitlines()[-1].strip()[:200]
    return UserError(f"The weights in {path} do not fit {architecture}: {reason}\nChoose the model that they are for.")
