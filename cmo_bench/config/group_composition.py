"""Compose the YAML files of the selected group options with Hydra, isolated from the caller's Hydra state."""

import contextlib
import copy
import threading
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, cast

import hydra
import yaml
from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins
from hydra.core.singleton import Singleton
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.basecontainer import BaseContainer
from omegaconf.errors import OmegaConfBaseException

from cmo_bench.config.groups import BUILTIN_CONFIG_DIRECTORY, GROUPS, list_group_options
from cmo_bench.config.hydra_plugin import BuiltinConfigSource, CustomConfigSource
from cmo_bench.config.overrides import quote_override_value
from cmo_bench.config.schema import BUILTIN_OPTIMIZER_KEYS
from cmo_bench.errors import UserError, format_suggestion

RECIPE_KEYS = ("recipe.mix_start", "recipe.mix_stop", "recipe.pretrained")


class Composition(NamedTuple):
    values: dict[str, Any]  # plain data with unresolved interpolations
    file_keys: set[str]  # the dotted keys that files in the config directory set
    explicit_keys: set[str]  # those, and the keys and groups that these files and built-in experiments set


class _CacheEntry(NamedTuple):
    composition: Composition
    file_contents: dict[Path, bytes]  # the entry is valid while these are unchanged


_CACHE: dict[tuple[frozenset[tuple[str, str]], Path | None], _CacheEntry] = {}
_HYDRA_LOCK = threading.Lock()


def compose_groups(selection: Mapping[str, str], config_directory: Path | None) -> Composition:
    """Compose the option that `selection` gives each group. The result is cached until a YAML file changes."""
    directory = config_directory and config_directory.absolute()
    key = (frozenset(selection.items()), directory)
    entry = _CACHE.get(key)
    if entry is None or entry.file_contents != _read_yaml_files(directory, entry.file_contents):
        with _isolate_hydra():
            composition = _compose_with_hydra(selection, directory)
            entry = _CACHE[key] = _CacheEntry(composition, _read_yaml_files(directory, CustomConfigSource.loaded_paths))
    return copy.deepcopy(entry.composition)


def to_container(config: DictConfig, **options: Any) -> dict[str, Any]:
    return cast(dict[str, Any], OmegaConf.to_container(config, **options))


def _read_yaml_files(config_directory: Path | None, loaded_paths: Iterable[Path]) -> dict[Path, bytes]:
    optional_paths = config_directory.glob("by_*/*.yaml") if config_directory else ()
    paths = {*BUILTIN_CONFIG_DIRECTORY.rglob("*.yaml"), *loaded_paths, *optional_paths}
    return {path: path.read_bytes() for path in paths if path.is_file()}


@contextlib.contextmanager
def _isolate_hydra() -> Iterator[None]:
    """Substitute Hydra's singletons and OmegaConf's resolvers, which initializing Hydra modifies."""
    with _HYDRA_LOCK:
        # Plugins and ConfigStore are shared because Hydra fills them once, as it imports its modules.
        isolated: dict[type, Any] = {Plugins: Plugins.instance(), ConfigStore: ConfigStore.instance()}
        isolated[SourcesRegistry] = copy.deepcopy(SourcesRegistry.instance())
        isolated[SourcesRegistry].register(CustomConfigSource)
        isolated[SourcesRegistry].types[BuiltinConfigSource.scheme()] = BuiltinConfigSource
        singletons, resolvers = Singleton._instances, BaseContainer._resolvers
        Singleton._instances, BaseContainer._resolvers = isolated, dict(resolvers)
        try:
            yield
        finally:
            Singleton._instances, BaseContainer._resolvers = singletons, resolvers


def _compose_with_hydra(selection: Mapping[str, str], config_directory: Path | None) -> Composition:
    CustomConfigSource.loaded_keys.clear()
    CustomConfigSource.loaded_paths.clear()
    CustomConfigSource.selected_groups.clear()
    BuiltinConfigSource.experiment_keys.clear()
    BuiltinConfigSource.loaded_options.clear()
    overrides = [f"{group}={option}" for group, option in selection.items() if option != "null"]
    if config_directory:
        search_path = f"{CustomConfigSource.scheme()}://{config_directory.as_posix()}"
        overrides.append(f"hydra.searchpath=[{quote_override_value(search_path)}]")
    try:
        with hydra.initialize_config_dir(str(BUILTIN_CONFIG_DIRECTORY), version_base="1.3"):
            composed = hydra.compose("config", overrides, return_hydra_config=True)
    except UserError:
        raise
    except RecursionError:
        raise UserError(f"The defaults lists in {config_directory} include one another. Remove the cycle.") from None
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError) as error:
        raise UserError(f"Cannot compose the config: {' '.join(str(error).split())[:400]}") from None
    values = to_container(OmegaConf.masked_copy(composed, [str(key) for key in composed if key != "hydra"]))
    selected_options = composed.hydra.runtime.choices
    for group in GROUPS:
        if group == "experiment":
            values[group] = selected_options[group]
            continue
        # A recipe may switch a group by setting its kind, unless `selection` has that group.
        kind = selection.get(group) or values[group].get("kind", selected_options[group])
        if group == "optimizer" and "_target_" not in values[group] and kind not in list_group_options(group):
            kind = BuiltinConfigSource.loaded_options.get(group, kind)  # the built-in option that it extends
        values[group] = {"kind": kind} | values[group] | {"kind": kind}
    file_keys = set(CustomConfigSource.loaded_keys)
    if unknown_keys := sorted(key for key in file_keys if key.startswith("recipe.") and key not in RECIPE_KEYS):
        raise UserError(f"Unknown setting {unknown_keys[0]}. {format_suggestion(unknown_keys[0], RECIPE_KEYS)}")
    if "_target_" in values["optimizer"]:  # the recipe's momentum must not replace a custom optimizer's default
        for name in BUILTIN_OPTIMIZER_KEYS:
            if f"optimizer.{name}" not in file_keys:
                del values["optimizer"][name]
    explicit_keys = file_keys | CustomConfigSource.selected_groups | BuiltinConfigSource.experiment_keys
    return Composition(values, file_keys, explicit_keys)
