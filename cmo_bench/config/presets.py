"""Select the method, and the preset that supplies its defaults: a file of dotted keys in configs/presets/."""

from collections.abc import Set
from typing import Any, NamedTuple

import yaml

from cmo_bench.config.group_composition import compose_groups
from cmo_bench.config.groups import BUILTIN_CONFIG_DIRECTORY, is_builtin, list_group_options
from cmo_bench.config.model_weights import get_model_library
from cmo_bench.config.overrides import Overrides
from cmo_bench.config.schema import FINE_TUNING_KEYS, PROBE_TARGET, STEPWISE_GROUPS, Config, is_stepwise_key

# Without optimizer=, each of these selects the SGD recipe, for which its value was chosen.
SGD_RECIPE_KEYS = {f"optimizer.{name}" for name in ("lr", "momentum", "nesterov", "weight_decay", "muon_lr")}
INHERITED_KEYS = {"model", "model.name", "model.head", "transform.size"}  # those of the presets that a source run sets
# The probe uses none of these groups. A loss can also set the model's head.
PROBE_SELECTION = {"loss": "ce", "reweight": "none", "augmentation": "none", "transform": "basic"}


class Preset(NamedTuple):
    defaults: Overrides  # group options and values, for keys that are not explicit
    is_probe: bool = False
    supervised_reason: str | None = None  # why method=supervised replaced the default method


def select_preset(
    values: dict[str, Any], overrides: Overrides, explicit_keys: Set[str], source_config: Config | None
) -> Preset:
    """Return the preset for the composed `values`, to which `overrides` have not been applied yet."""
    model = source_config.model if source_config else values["model"]
    is_custom_model = "_target_" in model and not is_builtin("model", model)
    pretrained = overrides.get("model.pretrained", model.get("pretrained"))
    if pretrained == "${recipe.pretrained}":
        pretrained = values["recipe"]["pretrained"]
    is_pretrained = bool(get_model_library(model) and pretrained)

    is_probe, reason = values["method"].get("_target_") == PROBE_TARGET, None
    if values["recipe"]["has_presets"] and "method" not in explicit_keys:
        if key := min(filter(_requires_steps, explicit_keys), key=lambda key: (key not in overrides, key), default=""):
            reason = f"{key} is set" + ("" if key in overrides else " in a YAML file")
            if key not in overrides and values["experiment"] in list_group_options("experiment"):
                reason = f"experiment={values['experiment']} is set"
        elif not is_pretrained and not is_custom_model:
            reason = "model.pretrained is false" if get_model_library(model) else "the model has no pretrained weights"
        is_probe = reason is None

    defaults = {}
    if is_probe:
        defaults = _get_probe_defaults(values, explicit_keys)
    elif values["recipe"]["has_presets"] and is_pretrained and not _uses_sgd_recipe(values, overrides, explicit_keys):
        defaults = _get_fine_tuning_defaults(values, explicit_keys)
    kept_keys = explicit_keys | (INHERITED_KEYS if source_config else set())
    return Preset({key: value for key, value in defaults.items() if key not in kept_keys}, is_probe, reason)


def has_fine_tuning_keys(method: dict[str, Any]) -> bool:
    """Whether the `method` section is that of a built-in step-wise method, which accepts `FINE_TUNING_KEYS`."""
    return method.get("_target_") not in (None, PROBE_TARGET) and is_builtin("method", method)


def _requires_steps(key: str) -> bool:
    return key in ("model.adapter_width", *FINE_TUNING_KEYS) or (
        is_stepwise_key(key)
        and key not in ("trainer.precision", "trainer.compile", "trainer.kernels", "trainer.eval_every")
    )


def _uses_sgd_recipe(values: dict[str, Any], overrides: Overrides, explicit_keys: Set[str]) -> bool:
    if overrides.get("trainer.tune", values["trainer"]["tune"]) != "all":
        return True
    if "optimizer" in explicit_keys:
        return values["optimizer"]["kind"] != "adamw"
    return not SGD_RECIPE_KEYS.isdisjoint(explicit_keys)


def _load_preset(name: str) -> Overrides:
    return yaml.safe_load((BUILTIN_CONFIG_DIRECTORY / "presets" / f"{name}.yaml").read_bytes())


def _get_probe_defaults(values: dict[str, Any], explicit_keys: Set[str]) -> Overrides:
    defaults = _load_preset("probe")
    library = get_model_library(values["model"]) if "model" in explicit_keys else "timm"
    # A weights file without model.name has the architecture that model=timm names.
    if library != "timm" or "model.weights" in explicit_keys:
        del defaults["model.name"]
    if not library:
        del defaults["transform.size"]
    return defaults


def _get_fine_tuning_defaults(values: dict[str, Any], explicit_keys: Set[str]) -> Overrides:
    defaults = _load_preset("fine_tuning")
    if values["model"]["head"] == "cosine":  # as the loss requires
        del defaults["model.head"]
    if any(key.startswith(("augmentation.", "sampler")) for key in explicit_keys):  # these configure CMO
        del defaults["augmentation"]
    if not has_fine_tuning_keys(values["method"]):
        defaults = {key: value for key, value in defaults.items() if key not in FINE_TUNING_KEYS}
    if values["reweight"]["start"] is not None or values["augmentation"].get("background") == "weighted":
        del defaults["loss"]  # Balanced Softmax would correct the imbalance a second time
    return defaults


def reset_stepwise_settings(values: dict[str, Any], has_source: bool) -> None:
    """Replace the settings that the probe does not use, so that their explicit values have no effect."""
    neutral_values = compose_groups(PROBE_SELECTION, None).values
    values.update({group: neutral_values[group] for group in STEPWISE_GROUPS})
    values["trainer"].update(epochs=0, batch_size=32, tune="all", precision="auto")
    for key in FINE_TUNING_KEYS:
        values["method"].pop(key.removeprefix("method."), None)
    if not has_source:
        values["model"].pop("adapter_width", None)


def describe_method(config: Config, supervised_reason: str | None = None) -> str:
    """Return the line that starts a training command's output."""
    model_name = config.model.get("name", config.model["kind"]) if get_model_library(config.model) else None
    reason = f" (supervised because {supervised_reason})" if supervised_reason else ""
    return f"method={config.method['kind']}, model={model_name or config.model['kind']}{reason}"
