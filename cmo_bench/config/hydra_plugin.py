"""Hydra config sources. That of --config-dir normalizes dotted keys, package headers and option selections."""

import dataclasses
import io
import re
from pathlib import Path
from typing import Any, ClassVar

import yaml
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from cmo_bench.config.groups import BUILTIN_CONFIG_DIRECTORY, GROUPS, list_group_options, load_builtin_options
from cmo_bench.config.identity import flatten_config
from cmo_bench.config.schema import Config
from cmo_bench.config.yaml_files import make_read_error, read_yaml_text
from cmo_bench.errors import UserError, format_suggestion

ROOT_KEYS = (*(field.name for field in dataclasses.fields(Config)), "recipe")
SCALAR_KEYS = ("experiment", "seed", "source", "out")
GLOBAL_GROUPS = ("experiment", "by_experiment", "by_loss", "by_method")


class BuiltinConfigSource(FileConfigSource):
    """Records the loaded options, and what counts as explicit: an experiment's keys, and a method's groups."""

    experiment_keys: ClassVar[set[str]] = set()
    loaded_options: ClassVar[dict[str, str]] = {}  # the last one of each group

    def load_config(self, config_path: str) -> ConfigResult:
        result = super().load_config(config_path)
        self.loaded_options[Path(config_path).parent.name] = Path(config_path).stem
        if config_path.startswith(("experiment/", "by_experiment/")):
            content: Any = OmegaConf.to_container(result.config)
            self.experiment_keys.update(_list_selected_groups(content.pop("defaults", [])), flatten_config(content))
        elif config_path.startswith("method/"):
            content = OmegaConf.to_container(result.config)
            self.experiment_keys.update(_list_selected_groups(content.get("defaults", [])))
        return result


class CustomConfigSource(FileConfigSource):
    # The loaded files and the dotted keys that they set. Class attributes, because Hydra owns the instances.
    loaded_paths: ClassVar[set[Path]] = set()
    loaded_keys: ClassVar[set[str]] = set()
    selected_groups: ClassVar[set[str]] = set()

    @staticmethod
    def scheme() -> str:
        return "cmo-bench"

    def load_config(self, config_path: str) -> ConfigResult:
        path = Path(self.path, self._normalize_file_name(config_path))
        group, text = config_path.partition("/")[0], read_yaml_text(path)
        try:
            content = OmegaConf.to_container(OmegaConf.load(io.StringIO(text)))
            if not isinstance(content, dict) or (group == "experiment" and not text.strip()):
                raise UserError("it must hold keys and values, such as `trainer: {epochs: 7}`.")
            defaults = content.pop("defaults", None) or []
            if not isinstance(defaults, list):
                raise UserError("defaults must be a list, such as `defaults: [quick]`.")
            is_flat = "_target_" in content  # then a key such as `method` is a constructor argument, not a group
            values: dict[Any, Any] = content if is_flat else _expand_dotted_keys(content)
            package = _find_package(text, group, values)
            is_global = package == "_global_"
            sections = values if is_global else {package or group: values}
            if is_global or package or group in ROOT_KEYS:
                defaults += _extract_option_overrides(sections, group, path)
                defaults = _add_custom_base(defaults, sections.get(group), group)
            self.loaded_paths.add(path)
            self.selected_groups.update(_list_selected_groups(defaults))
            self.loaded_keys.update(flatten_config(sections))
            config = OmegaConf.create(({"defaults": defaults} if defaults else {}) | values)
        except (yaml.YAMLError, OmegaConfBaseException, OSError, TypeError, ValueError) as error:
            raise make_read_error(path, error) from None
        return ConfigResult(self.provider, self.full_path(), config, {"package": package})


def _list_selected_groups(defaults: list[Any]) -> list[str]:
    """Return the groups of entries such as `override /loss: bsce` in a defaults list."""
    return [re.split("[ /]", str(key))[-1] for entry in defaults if isinstance(entry, dict) for key in entry]


def _add_custom_base(defaults: list[Any], section: Any, group: str) -> list[Any]:
    """Prepend the group's _custom.yaml, if it has one, for a custom component that extends no other option."""
    if not isinstance(section, dict) or "_target_" not in section:
        return defaults
    base = next((name for name in list_group_options("transform") if name != "basic" and name in defaults), None)
    if group == "transform" and base:
        raise UserError(f"a custom transform runs after transform=basic. Remove {base} from defaults.")
    has_base = any(isinstance(entry, str) and entry != "_self_" for entry in defaults)
    if has_base or not (BUILTIN_CONFIG_DIRECTORY / group / "_custom.yaml").is_file():
        return defaults
    return ["_custom", *defaults]


def _expand_dotted_keys(content: dict[Any, Any]) -> dict[str, Any]:
    """Convert `trainer.epochs: 7` to `trainer: {epochs: 7}`, and `loss: bsce` to `loss: {kind: bsce}`."""
    values: dict[str, Any] = {}
    for key, value in content.items():
        root, _, name = str(key).partition(".")
        if name:
            value = {name: value}
        elif root in GROUPS and root not in SCALAR_KEYS and isinstance(value, str):
            value = {"kind": value}
        if root in values:
            existing_value = values[root]
            if (
                not (isinstance(existing_value, dict) and isinstance(value, dict))
                or existing_value.keys() & value.keys()
            ):
                raise UserError(f"{key} is set twice. Keep one value.")
            value = existing_value | value
        values[root] = value
    return values


def _find_package(text: str, group: str, values: dict[str, Any]) -> str | None:
    """Take the `@package` header from any comment line, or else infer it from the top-level keys."""
    if header := re.search(r"^\s*#\s*@package\s+(\S+)", text, re.MULTILINE):
        return None if header[1] == "_group_" else header[1]
    has_sections = all(key in ROOT_KEYS and isinstance(value, dict) for key, value in values.items())
    has_group_section = group in values and "_target_" not in values
    return "_global_" if group in GLOBAL_GROUPS or has_group_section or (values and has_sections) else None


def _extract_option_overrides(sections: dict[str, Any], file_group: str, path: Path) -> list[dict[str, str]]:
    """Remove each `kind` from `sections`, and return the defaults-list overrides that select those options."""
    overrides = []
    for group, section in sections.items():
        if group not in ROOT_KEYS:
            raise UserError(f"{group} is not a top-level key. {format_suggestion(group, ROOT_KEYS[:-1])}")
        if group == "experiment" and section not in (None, path.stem):
            raise UserError(f"to build on another experiment, write `defaults: [{section}]`.")
        if group in SCALAR_KEYS:
            continue
        if not isinstance(section, dict):
            raise UserError(f"{group} must hold indented keys and values, not {section!r}.")
        if group not in GROUPS or "kind" not in section:
            continue
        kind, options = section["kind"], list_group_options(group) + list_group_options(group, path.parents[1])
        if group == file_group:
            if section.pop("kind") != path.stem:
                raise UserError(f"its kind is its file name. To build on {kind}, write `defaults: [{kind}]`.")
        elif kind in options:
            overrides.append({f"override /{group}": section.pop("kind")})
            if section.get("_target_") == load_builtin_options(group).get(kind, {}).get("_target_"):
                section.pop("_target_", None)  # so that an option on the command line replaces the class too
        elif "_target_" not in section:
            raise UserError(f"there is no {group}={kind}. {format_suggestion(str(kind), options)}")
    return overrides
