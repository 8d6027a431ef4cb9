"""Long-tailed image classification with CMO.

`train_run` trains a run and `load_run` loads one. For a custom training loop, see `cmo_bench.api`.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cmo_bench.inference.trained_model import load_run
    from cmo_bench.training import train_run

__version__ = "0.4.0"
__all__ = ["load_run", "train_run"]

# Imported on first access, so that importing the package imports neither Hydra nor torch.
_MODULES_BY_EXPORT = {"load_run": "cmo_bench.inference.trained_model", "train_run": "cmo_bench.training"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES_BY_EXPORT:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES_BY_EXPORT[name]), name)


def __dir__() -> list[str]:
    return sorted([*globals(), *__all__])
