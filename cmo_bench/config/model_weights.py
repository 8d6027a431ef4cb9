"""Resolve a model's pretrained weights into settings: their version or digest, architecture and preprocessing."""

import contextlib
from collections.abc import Set
from pathlib import Path
from typing import Any

from cmo_bench import pretrained
from cmo_bench.config.groups import load_builtin_options
from cmo_bench.config.schema import BENCHMARK_DATASETS
from cmo_bench.config.yaml_files import load_yaml
from cmo_bench.errors import UserError
from cmo_bench.validation import validate_value

ARCHITECTURE_KEYS = ("name", "model_args", "pretrained_cfg")


def get_model_library(model: dict[str, Any]) -> str | None:
    """Return the library that provides the backbone's weights: timm, torchvision or None."""
    libraries = {
        load_builtin_options("model")["timm"]["_target_"]: "timm",
        load_builtin_options("model")["resnet50"]["_target_"]: "torchvision",
    }
    return libraries.get(str(model.get("_target_")))


def resolve_weights(values: dict[str, Any], explicit_keys: Set[str]) -> None:
    """Complete the model and transform sections of `values`. Settings in `explicit_keys` keep their values."""
    model = values["model"]
    if (library := get_model_library(model)) is None:
        return
    model.pop("weights_digest", None)  # always computed, also where a copied config gives one
    name = validate_value(model.get("name"), str, "model.name") if library == "timm" else ""
    weights = validate_value(model.get("weights"), str | None, "model.weights")
    is_named_by_weights = pretrained.is_weights_reference(name)
    if is_named_by_weights and weights:
        raise UserError(f"model.name={name} already gives the weights. Remove model.weights, or name an architecture.")
    reference = name if is_named_by_weights else weights
    if reference and "model.pretrained" not in explicit_keys:
        model["pretrained"] = True
    if reference and pretrained.is_weights_reference(reference):
        model["weights"] = pretrained.make_reference_absolute(reference)
        if model.get("pretrained") or is_named_by_weights:
            model.update(_read_weights_metadata(values, is_named_by_weights))
    elif library == "torchvision" and weights in (None, "IMAGENET1K_V1", "IMAGENET1K_V2"):
        model["weights"] = weights or pretrained.get_pinned_version(model.get("architecture", ""))
    elif weights:
        versions = "IMAGENET1K_V1, IMAGENET1K_V2 or " if library == "torchvision" else ""
        suffixes = ", ".join(pretrained.WEIGHTS_SUFFIXES)
        raise UserError(f"model.weights must be {versions}a weights file ({suffixes}), not {weights!r}.")
    defaults = get_transform_defaults(values)
    values["transform"] |= {key: defaults[key] for key in defaults if f"transform.{key}" not in explicit_keys}


def _read_weights_metadata(values: dict[str, Any], needs_architecture: bool) -> dict[str, Any]:
    reference = values["model"]["weights"]
    try:
        architecture = pretrained.read_architecture(reference) if needs_architecture else {}
        return architecture | {"weights_digest": pretrained.compute_weights_digest(reference)}
    except pretrained.WeightsUnavailableError:
        # A run that started from these weights resumes from its checkpoint, and its config identifies them.
        keys = ("weights_digest", *(ARCHITECTURE_KEYS if needs_architecture else ()))
        directory = Path(str(values["out"])).expanduser() / values["dataset"]["kind"]
        for path in sorted(directory.glob("*/seed*/config.yaml"), key=lambda path: -path.stat().st_mtime):
            with contextlib.suppress(UserError, KeyError, TypeError):
                model = load_yaml(path)["model"]
                if model["weights"] == reference and model["weights_digest"]:
                    return {key: model[key] for key in keys if key in model}
        raise


def get_transform_defaults(values: dict[str, Any]) -> dict[str, Any]:
    """Return the transform settings that a pretrained timm backbone implies. A benchmark keeps its own."""
    model = values["model"]
    is_pretrained_timm = get_model_library(model) == "timm" and model.get("pretrained")
    if not is_pretrained_timm or values["dataset"]["kind"] in BENCHMARK_DATASETS:
        return {}
    config = (pretrained.get_registered_preprocessing(model["name"]) or {}) | (model.get("pretrained_cfg") or {})
    if not config.get("input_size"):
        return {}
    image_size = max(config["input_size"][1:])
    return {
        # DINOv2 lists 518, the size of a short final phase, but was pretrained and linearly probed at 224.
        "size": 224 if "dinov2" in model["name"] and image_size == 518 else image_size,
        "crop_fraction": min(config.get("crop_pct") or 0.875, 1.0),
        "interpolation": config.get("interpolation") or "bicubic",
    }
