"""The identity of a run: the recipe of settings that affect its result, and the hash of that recipe."""

import dataclasses
import hashlib
import importlib.util
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cmo_bench.config.components import get_custom_components
from cmo_bench.config.groups import is_builtin, load_builtin_options
from cmo_bench.config.schema import RESNET32_TARGET, UNTYPED_SECTIONS, Config, ParameterGroupConfig, is_stepwise_key
from cmo_bench.errors import UserError
from cmo_bench.pretrained import get_pinned_version
from cmo_bench.runs import HASH_OMITTED_DEFAULTS

Recipe = dict[str, Any]

# These affect a run's location and speed, or are hashed separately.
HASH_EXCLUDED_KEYS = {
    "seed",
    "out",
    "source",
    "experiment",
    "dataset.root",
    # The data fingerprint covers what these select.
    "dataset.path_column",
    "dataset.label_column",
    "dataset.split_column",
    "dataset.group_column",
    "dataset.image_directory",
    "trainer.device",
    "trainer.compile",
    "trainer.kernels",
    "trainer.workers",
    "trainer.eval_every",
}


def flatten_config(values: dict[str, Any]) -> dict[str, Any]:
    """Return `values` by dotted key, with each section's `kind` under the group's name."""
    flat_values: dict[str, Any] = {}
    for group, section in values.items():
        if isinstance(section, dict):
            flat_values |= {group if key == "kind" else f"{group}.{key}": value for key, value in section.items()}
        else:
            flat_values[group] = section
    return flat_values


def get_effective_settings(config: Config, has_predefined_splits: bool = False) -> dict[str, Any]:
    """Return the settings that affect this run, by dotted key."""
    unused_keys = set(_iter_unused_keys(config, has_predefined_splits))
    return {
        key: value
        for key, value in flatten_config(config.to_dict()).items()
        if value is not None and key not in unused_keys and not (config.is_probe and is_stepwise_key(key))
    }


def _iter_unused_keys(config: Config, has_predefined_splits: bool) -> Iterator[str]:
    """Yield the keys that other settings make unused. A key that a custom component might read is never yielded."""
    augmentation, schedule, transform, model = config.augmentation, config.schedule, config.transform, config.model
    has_custom_method = not is_builtin("method", config.method)
    uses_policy = transform.kind in ("strong", "autoaugment")
    has_custom_pixel_code = has_custom_method or augmentation.is_custom or transform.is_custom
    if has_predefined_splits and not config.dataset.is_custom:
        yield from ("dataset.split_seed", "dataset.holdout", "dataset.holdout_version")
    if config.dataset.holdout == 0 and not config.dataset.is_custom:
        yield "dataset.split_seed"
    if not augmentation.uses_sampler and not config.sampler.is_custom:
        yield from ("sampler", "sampler.r", "sampler.level", "sampler.images_per_visit")
    if config.sampler.images_per_visit:
        yield from ("sampler.r", "sampler.level")
    if augmentation.prob == 0 and not augmentation.is_custom:
        yield from ("augmentation.alpha", "augmentation.start", "augmentation.stop", "augmentation.patches")
    if config.reweight.beta is None:
        yield "reweight.start"
    if schedule.kind == "cosine":
        yield from ("schedule.milestones", "schedule.gamma")
    if not schedule.warmup:
        yield "schedule.warmup_stairs"
    if schedule.late_factor == 1:
        yield from ("schedule.late_start", "schedule.late_factor")
    if config.optimizer.kind == "sgd" and not config.optimizer.is_custom:
        yield "optimizer.betas"
    if config.optimizer.kind == "adamw" and not config.optimizer.is_custom:
        yield from ("optimizer.momentum", "optimizer.nesterov", "optimizer.muon_lr")
    if not config.optimizer.sam_radius:
        yield "optimizer.sam_later_radii"
    if model["head"] == "linear" and not has_custom_method:
        yield "model.scale"
    if is_builtin("model", model) and not model.get("pretrained"):
        yield from ("model.weights", "model.weights_digest", "model.pretrained_cfg")
    if model.get("pretrained") and not has_custom_pixel_code:  # the weights have their own normalization
        yield "transform.std"
        if augmentation.operation != "cutout" and not uses_policy:  # these two fill with the mean
            yield "transform.mean"
    if uses_policy:
        yield "transform.jitter"
    if transform.resize_mode != "crop" and not transform.is_custom:
        yield "transform.crop_fraction"
    if transform.min_crop_area is None:  # in-memory images need no workers
        yield "trainer.workers"


def build_recipe(config: Config, has_predefined_splits: bool = False) -> Recipe:
    """Return the hashed settings, with a digest of each custom component's source file."""
    recipe = {
        key: _canonicalize_value(value)
        for key, value in get_effective_settings(config, has_predefined_splits).items()
        if key not in HASH_EXCLUDED_KEYS and value != HASH_OMITTED_DEFAULTS.get(key)
    }
    for component in get_custom_components(config):
        group = component.group
        if not component.is_torch_optimizer:
            recipe[f"{group}.code"] = hash_source_file(component.target)
        if group not in ("loss", "model"):  # whose stored hashes omit null arguments
            recipe |= {f"{group}.{name}": _canonicalize_value(value) for name, value in component.arguments.items()}
    for group in UNTYPED_SECTIONS:
        # A built-in option implies these keys, so its class can move between releases.
        section = getattr(config, group)
        for key, value in load_builtin_options(group).get(section["kind"], {}).items():
            if key in ("_target_", "architecture") and section.get(key) == value:
                recipe.pop(f"{group}.{key}", None)
    # Not in HASH_OMITTED_DEFAULTS, since the stored hashes of custom models include their own `width`.
    if config.model["_target_"] == RESNET32_TARGET and recipe.get("model.width") == 16:
        del recipe["model.width"]
    if is_builtin("model", config.model):
        is_pinned = recipe.get("model.weights") == get_pinned_version(config.model.get("architecture", ""))
        # A digest replaces the path. Benchmark hashes from before the version was pinned imply that version.
        if "model.weights_digest" in recipe or (is_pinned and config.dataset.is_benchmark):
            del recipe["model.weights"]
    return recipe


def find_non_default_keys(config: Config, recipe: Recipe, default_config: dict[str, Any]) -> list[str]:
    """Return the recipe keys whose values differ from those in `default_config`."""
    values, default_values = (
        HASH_OMITTED_DEFAULTS | {key: value for key, value in flatten_config(item).items() if value is not None}
        for item in (config.to_dict(), default_config)
    )
    default_values["optimizer.parameter_groups"] = [  # with the fields that the YAML omits
        dataclasses.asdict(ParameterGroupConfig(**group)) for group in default_values["optimizer.parameter_groups"]
    ]
    return [
        key
        for key in dict.fromkeys([*recipe, *HASH_OMITTED_DEFAULTS])
        if recipe.get(key, values.get(key)) != default_values.get(key)
        and not (config.is_probe and is_stepwise_key(key))
    ]


def _canonicalize_value(value: Any) -> Any:
    """Convert whole floats to int, so that 1 and 1.0 have the same hash."""
    if isinstance(value, list):
        return [_canonicalize_value(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def hash_source_file(target: str) -> str:
    return hash_file(find_source_file(target))[:8]


def find_source_file(target: str) -> Path:
    """Return the path of the module that `target` names, which may only re-export the class."""
    module = target.rpartition(".")[0]
    try:
        spec = importlib.util.find_spec(module) if module else None
    except ModuleNotFoundError:
        spec = None
    if spec is None or not spec.has_location or spec.origin is None:
        raise UserError(f"Cannot find the file of {target}. Put it in the directory passed to --config-dir.")
    return Path(spec.origin)


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def compute_run_hash(recipe: Recipe, data_fingerprint: str, weights_digest: str | None) -> str:
    content = json.dumps([recipe, data_fingerprint, weights_digest], sort_keys=True)
    return hashlib.sha256(content.encode()).hexdigest()[:10]


def format_method_name(recipe: Recipe) -> str:
    """Return a shell-safe summary of `recipe`, such as ldam-drw-cmo-resnet32-if100-200ep. It is not unique."""
    name_tokens = [
        "imported" if "imported" in recipe else None,
        {"head": "crt", "scales": "lws", "head_and_scales": "mislas"}.get(recipe.get("trainer.tune", "all")),
        recipe.get("method"),
        "lift" if "model.adapter_width" in recipe else None,
        recipe.get("loss"),
        *(recipe.get(group) for group in ("reweight", "augmentation") if recipe.get(group) != "none"),
        f"r{recipe['sampler.r']}" if recipe.get("sampler.r", 1) != 1 else None,
        *(recipe[group] for group in ("sampler", "transform") if f"{group}.code" in recipe),
        recipe.get("model.name", recipe["model"]),
        f"w{recipe['model.width']}" if recipe["model"] == "resnet32" and "model.width" in recipe else None,
        recipe.get("optimizer"),
        "sam" if "optimizer.sam_radius" in recipe else None,
        recipe.get("dataset.imbalance_profile"),
        f"if{recipe['dataset.imbalance_factor']}" if "dataset.imbalance_factor" in recipe else None,
        f"{recipe['trainer.epochs']}ep" if "trainer.epochs" in recipe else None,
    ]
    return re.sub(r"[^A-Za-z0-9_.-]+", "_", "-".join(str(token) for token in name_tokens if token))[:120]
