"""Build a `Config`: compose the selected groups, inherit from the source run, apply the overrides, and validate."""

import dataclasses
import logging
import re
import typing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from omegaconf import OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from cmo_bench.config.components import add_fallback_import_path, get_custom_components
from cmo_bench.config.factor_tables import resolve_factor_tables
from cmo_bench.config.group_composition import Composition, compose_groups, to_container
from cmo_bench.config.groups import GROUPS, is_builtin, list_group_options, load_builtin_options
from cmo_bench.config.identity import find_source_file, flatten_config, get_effective_settings
from cmo_bench.config.inheritance import inherit_batch_norm_mode, inherit_source_config, select_dataset_kind
from cmo_bench.config.model_weights import get_model_library, resolve_weights
from cmo_bench.config.overrides import Overrides, to_builtin_value
from cmo_bench.config.presets import (
    PROBE_SELECTION,
    Preset,
    describe_method,
    has_fine_tuning_keys,
    reset_stepwise_settings,
    select_preset,
)
from cmo_bench.config.schema import FINE_TUNING_KEYS, RESNET32_TARGET, UNTYPED_SECTIONS, Config, list_setting_names
from cmo_bench.config.serialization import load_config
from cmo_bench.errors import UserError, format_error_summary, format_suggestion
from cmo_bench.runs import RunDirectory
from cmo_bench.validation import validate_value

log = logging.getLogger(__name__)

INTERNAL_KEYS = ("dataset.holdout_version",)


class ComposedConfig(NamedTuple):
    config: Config
    method_summary: str
    notes: list[str]


@dataclass(frozen=True)
class ConfigComposer:
    """Converts overrides, a mapping of dotted keys to values, to a validated `Config`.

    Args:
        config_directory: A directory of custom options, as GROUP/NAME.yaml.
        trust: Whether a source run may name a custom model or dataset reader.
    """

    config_directory: Path | None = None
    trust: bool = False

    def __call__(self, overrides: Overrides) -> Config:
        composed = self.compose(overrides)
        for note in composed.notes:
            log.info(note)
        return composed.config

    def compose(self, overrides: Overrides) -> ComposedConfig:
        """Return the config with the messages about it, without logging them."""
        overrides = to_builtin_value(overrides)
        selection = {key: self._validate_group_option(key, value) for key, value in overrides.items() if key in GROUPS}
        default_source = compose_groups(selection, self.config_directory).values["source"]
        source_config = None
        if source_path := validate_value(overrides.get("source", default_source), str | None, "source"):
            if "model.weights" in overrides:
                raise UserError("source=RUN gives the initial weights. Remove model.weights or source.")
            source_run = RunDirectory.open_finished(source_path)
            overrides["source"] = str(source_run.path)  # the seed's directory, so that nothing resolves it again
            if self.trust:
                add_fallback_import_path(source_run.code_directory.resolve())
            source_config = load_config(source_run, self.trust)
            source_config.dataset.check_trust()
            if (composer := self.use_stored_code(source_run, source_config)) != self:
                return composer.compose(overrides)  # a custom dataset's YAML is stored there too
            dataset_kind = select_dataset_kind(source_config.dataset, overrides)
            selection = {"dataset": self._validate_group_option("dataset", dataset_kind)} | selection
        (values, file_keys, _), preset = self._compose_with_preset(selection, overrides, source_config)
        file_values = {
            key: value for key, value in flatten_config(values).items() if key in file_keys - overrides.keys()
        }
        _unset_inapplicable_keys(values, file_keys)
        # Computed before inheriting, since a run of an earlier release has None for the settings added since.
        applicable_keys = _get_applicable_keys(values)
        if source_config:
            inherit_source_config(values, source_config, selection | overrides, preset.is_probe)
            if "method.freeze_batch_norm" in applicable_keys:
                inherit_batch_norm_mode(values, source_config, overrides)
        _apply_preset(values, preset)
        if "optimizer.sam_radius" in overrides and "optimizer.sam_later_radii" not in file_keys:
            values["optimizer"]["sam_later_radii"] = []  # a recipe's later radii would replace the requested one
        for key, value in overrides.items():
            # The probe has replaced these options, so the arguments of a custom one are unknown here.
            is_replaced = preset.is_probe and key.partition(".")[0] in selection.keys() & PROBE_SELECTION
            if key not in GROUPS and not (is_replaced and key not in list_config_keys()):
                _apply_override(values, key, value, applicable_keys)
        if preset.is_probe:
            reset_stepwise_settings(values, has_source=source_config is not None)
        unresolved_values = flatten_config(values)
        replaced_keys = {key for key, value in unresolved_values.items() if file_values.get(key, value) != value}
        values = _resolve_interpolations(values)
        if not source_config:
            resolve_weights(values, file_keys | overrides.keys())
        config = _validate_config(values, unresolved_values)
        if "dataset" not in selection and "dataset.root" in overrides and config.dataset.is_benchmark:
            _validate_default_dataset_root(Path(config.dataset.root or ""))

        unused_keys = (file_values.keys() - get_effective_settings(config).keys()) | replaced_keys
        notes = []
        if keys := sorted(key for key in unused_keys if file_values[key] is not None and "recipe" not in key):
            notes.append(
                f"These keys from {self.config_directory} have no effect on this run, and are ignored: "
                f"{', '.join(keys)}."
            )
        if "method" in preset.defaults and not is_builtin("model", config.model):
            notes.append(
                f"The weights of model={config.model['kind']} stay frozen. To train them, add method=supervised."
            )
        return ComposedConfig(config, describe_method(config, preset.supervised_reason), notes)

    def use_stored_code(self, source_run: RunDirectory, config: Config) -> "ConfigComposer":
        """Default `config_directory` to the code/ of `source_run`, if the inherited classes are imported from there."""
        code_directory = source_run.code_directory.resolve()
        uses_stored_code = any(
            find_source_file(component.target).is_relative_to(code_directory)
            for component in get_custom_components(config)
            if component.group in ("dataset", "model")
        )
        return ConfigComposer(self.config_directory or code_directory, self.trust) if uses_stored_code else self

    def compose_defaults(self, selection: Overrides, imbalance_factor: float | None = None) -> dict[str, Any]:
        """Return the unvalidated values of these group options without overrides. Unknown options are skipped.

        `imbalance_factor` selects the entries of `by_imbalance_factor` tables, in place of the dataset's default.
        """
        available = {group: option for group, option in selection.items() if option in self._list_options(group)}
        composition, preset = self._compose_with_preset(available, available, None)
        _apply_preset(composition.values, preset)
        values = to_container(OmegaConf.create(composition.values), resolve=True)
        return resolve_factor_tables(values, imbalance_factor or values["dataset"]["imbalance_factor"])

    def _compose_with_preset(
        self, selection: dict[str, str], overrides: Overrides, source_config: Config | None
    ) -> tuple[Composition, Preset]:
        """Compose `selection` with the group options of the preset that the explicit keys select."""
        values, _, explicit_keys = compose_groups(selection, self.config_directory)
        preset = select_preset(values, overrides, explicit_keys | overrides.keys(), source_config)
        selection = selection | {key: option for key, option in preset.defaults.items() if key in GROUPS}
        return compose_groups(selection | (PROBE_SELECTION if preset.is_probe else {}), self.config_directory), preset

    def _list_options(self, group: str) -> list[str]:
        custom_options = list_group_options(group, self.config_directory) if self.config_directory else []
        return list_group_options(group) + custom_options

    def _validate_group_option(self, group: str, option: Any) -> str:
        if option is None and group == "experiment":
            return "null"
        options = self._list_options(group)
        if options.count(option) > 1:
            raise UserError(
                f"{self.config_directory}/{group}/{option}.yaml has the name of a built-in option. Rename it."
            )
        if option not in options:
            raise UserError(f"There is no {group}={option}. {format_suggestion(str(option), options)}")
        return option


def _apply_preset(values: dict[str, Any], preset: Preset) -> None:
    for key, value in preset.defaults.items():
        if key not in GROUPS:
            group, _, name = key.partition(".")
            values[group][name] = value


def _get_applicable_keys(values: dict[str, Any]) -> set[str]:
    """Return the settings that the selected options have."""
    keys = {key for key, value in flatten_config(values).items() if value is not None}
    if values["transform"]["min_crop_area"] is not None:
        keys.add("transform.resize_mode")
    if get_model_library(values["model"]):
        keys.add("model.weights")
    if get_model_library(values["model"]) == "timm":
        keys.add("model.adapter_width")
    if values["model"].get("_target_") == RESNET32_TARGET:
        keys.add("model.width")
    if has_fine_tuning_keys(values["method"]):
        keys.update(FINE_TUNING_KEYS)
    return keys


def _is_custom_setting(values: dict[str, Any], key: str) -> bool:
    """Whether `key` is in the section of a custom component, which may use any key."""
    group = key.rpartition(".")[0]
    section = values.get(group)
    is_custom = isinstance(section, dict) and "_target_" in section and not is_builtin(group, section)
    return is_custom and key != "transform.min_crop_area"  # that key being set marks a dataset of image files


def _unset_inapplicable_keys(values: dict[str, Any], file_keys: set[str]) -> None:
    """Unset the `file_keys` that a built-in dataset does not have, as `_apply_override` skips such overrides."""
    if file_keys and (kind := values["dataset"]["kind"]) in list_group_options("dataset"):
        applicable_keys = _get_applicable_keys(compose_groups({"dataset": kind}, None).values)
        for key in file_keys.intersection(list_config_keys()) - applicable_keys:
            group, _, name = key.partition(".")
            if group in ("dataset", "transform") and not _is_custom_setting(values, key):
                values[group][name] = None


def _validate_default_dataset_root(root: Path) -> None:
    """Without `dataset=`, `root` is CIFAR's. Refuse to download CIFAR into a directory of other images."""
    image_paths = (path for suffix in ("[jJ][pP]*[gG]", "[pP][nN][gG]") for path in root.glob(f"*/*.{suffix}"))
    if root.is_file() or (not any(root.glob("cifar-100-python*")) and ((root / "train").is_dir() or any(image_paths))):
        raise UserError(
            f"dataset.root={root} needs a dataset: add dataset=folder, dataset=csv or another, "
            "such as the default cifar100lt."
        )


def _apply_override(values: dict[str, Any], key: str, value: Any, applicable_keys: set[str]) -> None:
    """Set `key`. A key that only other options of its group have is skipped here, and reported as unused later."""
    group, _, name = key.rpartition(".")
    if key in ("seed", "out", "source"):
        values[key] = value
        return
    section = values.get(group) if group != "recipe" and name != "kind" else None
    if isinstance(section, dict) and (
        key in applicable_keys or section.get(name) is not None or _is_custom_setting(values, key)
    ):
        if value is None:
            raise UserError(f"{key} needs a value.")
        section[name] = value
    elif key not in (known_keys := list_config_keys()):
        matching_keys = [known_key for known_key in known_keys if known_key.endswith(f".{name}")]
        hint = f"Did you mean {' or '.join(matching_keys)}?" if matching_keys else format_suggestion(key, known_keys)
        raise UserError(f"Unknown setting {key}. {hint}")


def list_config_keys() -> list[str]:
    """Return every key that a built-in option accepts as an override."""
    keys = list(GROUPS)
    for group, annotation in typing.get_type_hints(Config).items():
        if isinstance(annotation, type) and dataclasses.is_dataclass(annotation):
            keys += [f"{group}.{name}" for name in list_setting_names(annotation)]
        elif group in UNTYPED_SECTIONS:
            sections = load_builtin_options(group).values()
            keys += [f"{group}.{name}" for section in sections for name in section if name != "_target_"]
        else:
            keys.append(group)
    keys += ["model.weights", "model.head", "model.scale", "model.experts", "model.width", "model.adapter_width"]
    keys += FINE_TUNING_KEYS
    return [key for key in dict.fromkeys(keys) if key not in INTERNAL_KEYS]


def _resolve_interpolations(values: dict[str, Any]) -> dict[str, Any]:
    try:
        values = to_container(OmegaConf.create(values), resolve=True, throw_on_missing=True)
    except MissingMandatoryValue as error:
        raise UserError(f"{error.full_key} needs a value. Add {error.full_key}=...") from None
    except OmegaConfBaseException as error:
        raise UserError(f"Cannot resolve {error.full_key}: {format_error_summary(error)}") from None
    del values["recipe"]
    make_paths_absolute(values)
    return resolve_factor_tables(values, values["dataset"].get("imbalance_factor"))


def _validate_config(values: dict[str, Any], unresolved_values: dict[str, Any]) -> Config:
    """Validate `values`. An error in an interpolated value names the key that it refers to."""
    try:
        return Config.from_dict(values)
    except UserError as error:
        key, _, reason = str(error).partition(" ")
        if reference := re.fullmatch(r"\$\{([\w.]+)\}", str(unresolved_values.get(key))):
            raise UserError(f"{reference[1]} {reason}") from None
        raise


def make_paths_absolute(values: dict[str, Any]) -> None:
    """Modify `values` so that the run finds its data and its source run from any working directory."""
    for section, key in ((values["dataset"], "root"), (values["dataset"], "image_directory"), (values, "source")):
        if isinstance(section.get(key), str) and (key, section[key]) != ("image_directory", "auto"):
            section[key] = str(Path(section[key]).expanduser().absolute())
