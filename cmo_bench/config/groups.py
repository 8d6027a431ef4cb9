"""The config groups, and the built-in options that configs/ has for each."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

GROUPS = (
    "dataset",
    "method",
    "loss",
    "reweight",
    "sampler",
    "augmentation",
    "transform",
    "model",
    "optimizer",
    "schedule",
    "experiment",
)

# In a wheel, configs/ is inside the package. In a checkout, it is a sibling directory.
_PACKAGE = Path(__file__).parents[1]
BUILTIN_CONFIG_DIRECTORY = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def list_group_options(group: str, directory: Path = BUILTIN_CONFIG_DIRECTORY) -> list[str]:
    return sorted(file.stem for file in (directory / group).glob("[!_.]*.yaml"))


@functools.cache
def load_builtin_options(group: str) -> dict[str, dict[str, Any]]:
    """Return the `group` section of each built-in option's YAML, uncomposed."""
    files = {
        name: yaml.safe_load((BUILTIN_CONFIG_DIRECTORY / group / f"{name}.yaml").read_bytes())
        for name in list_group_options(group)
    }
    return {name: content.get(group, content) if content else {} for name, content in files.items()}


def is_builtin(group: str, section: Mapping[str, Any]) -> bool:
    """Whether the `_target_` of `section` is that of a built-in option of `group`."""
    return any(section["_target_"] == option.get("_target_") for option in load_builtin_options(group).values())
