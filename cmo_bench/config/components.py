"""Components: the classes that config sections name with `_target_`, and how they are imported and constructed."""

import contextlib
import contextvars
import importlib
import importlib.machinery
import inspect
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import CodeType, MappingProxyType
from typing import Any, NamedTuple, TypeVar

from cmo_bench.config.groups import is_builtin
from cmo_bench.config.schema import Config, TypedSection
from cmo_bench.errors import UserError, format_error_summary
from cmo_bench.validation import validate_arguments

T = TypeVar("T")

COMPONENT_GROUPS = ("dataset", "method", "loss", "model", "augmentation", "sampler", "transform", "optimizer")

_import_scope: contextvars.ContextVar[contextlib.ExitStack | None] = contextvars.ContextVar("scope", default=None)


class Component(NamedTuple):
    group: str
    target: str  # the class's import path
    arguments: dict[str, Any]  # constructor keywords from the YAML and the overrides
    settings: Mapping[str, Any] = MappingProxyType({})  # a typed section's fixed settings, passed like context

    @property
    def is_torch_optimizer(self) -> bool:
        """Like the built-in optimizers, these are identified by name, and not by source code."""
        return self.target.startswith("torch.optim.")


def get_component(config: Config, group: str) -> Component | None:
    """Return the component of `group`, or None for a typed section without `_target_`."""
    return get_section_component(group, getattr(config, group))


def get_section_component(group: str, section: TypedSection | dict[str, Any]) -> Component | None:
    if isinstance(section, TypedSection):
        if not section._target_:
            return None
        return Component(group, section._target_, dict(section._arguments_), section.get_constructor_settings())
    arguments = {key: value for key, value in section.items() if key not in ("kind", "_target_")}
    return Component(group, section["_target_"], arguments)


def get_custom_components(config: Config) -> list[Component]:
    """Return the components whose classes no built-in option names."""
    components = filter(None, (get_component(config, group) for group in COMPONENT_GROUPS))
    return [component for component in components if not is_builtin(component.group, {"_target_": component.target})]


def import_component_class(component: Component, base: type[T]) -> type[T]:
    """Import `component.target`, and check that it subclasses `base`."""
    module_name, _, class_name = component.target.rpartition(".")
    try:
        component_class = getattr(importlib.import_module(module_name), class_name)
    except (ImportError, AttributeError, ValueError, SyntaxError) as error:
        raise UserError(
            f"Cannot import {component.target}: {format_error_summary(error)}. Is its directory the --config-dir?"
        ) from None
    if not (isinstance(component_class, type) and issubclass(component_class, base)):
        raise UserError(f"{component.target} must be a subclass of {base.__module__}.{base.__name__}.")
    return component_class


def build_component(component: Component, base: type[T], /, **context: Any) -> T:
    """Construct a component.

    Args:
        component: Its arguments are validated against the constructor's annotations, and override `context`.
        base: The required base class.
        context: Each entry is passed only if the constructor declares its name. None does not replace a default.
    """
    component_class = import_component_class(component, base)
    if inspect.isabstract(component_class):
        method_names = sorted(getattr(component_class, "__abstractmethods__", ()))
        raise UserError(f"{component.target} must define {' and '.join(method_names)}.")
    parameters = inspect.signature(component_class).parameters
    declared_context = {
        name: value
        for name, value in {**component.settings, **context}.items()
        if name in parameters
        and name not in component.arguments
        and (value is not None or parameters[name].default is inspect.Parameter.empty)
    }
    arguments = validate_arguments(component_class, component.arguments, component.group, provided=declared_context)
    return component_class(**declared_context, **arguments)


class _UncachedSourceLoader(importlib.machinery.SourceFileLoader):
    """Bypasses .pyc files, whose check of size and whole-second mtime misses a quick edit."""

    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(self.get_data(self.path), self.path)


@contextlib.contextmanager
def add_import_path(config_directory: Path | None) -> Iterator[None]:
    """Make `config_directory` importable. On exit, remove it from `sys.path` and unload the modules found in it."""
    with contextlib.ExitStack() as scope:
        scope.callback(_import_scope.reset, _import_scope.set(scope))
        if config_directory is not None:
            scope.enter_context(_insert_import_path(Path(config_directory).resolve(), 0))
        yield


def add_fallback_import_path(directory: Path) -> None:
    """Append `directory` to `sys.path`, where it shadows no module, until the enclosing `add_import_path` exits."""
    if (scope := _import_scope.get()) and str(directory) not in sys.path:
        scope.enter_context(_insert_import_path(directory, len(sys.path)))


@contextlib.contextmanager
def _insert_import_path(root: Path, index: int) -> Iterator[None]:
    preloaded_names = set(sys.modules)

    def is_custom_location(location: str | Path, name: str) -> bool:
        # Comparing the first component excludes a virtual environment inside the directory.
        return name != "cmo_bench" and any(
            Path(location).is_relative_to(root / entry) for entry in (name, f"{name}.py")
        )

    def make_finder(entry: str) -> importlib.machinery.FileFinder:
        path = Path(entry)
        if not path.is_relative_to(root) or {"site-packages", "cmo_bench"} & set(path.relative_to(root).parts):
            raise ImportError(entry)  # defers to the next hook
        return importlib.machinery.FileFinder(
            entry,
            (importlib.machinery.ExtensionFileLoader, importlib.machinery.EXTENSION_SUFFIXES),
            (_UncachedSourceLoader, importlib.machinery.SOURCE_SUFFIXES),
        )

    def clear_finders() -> None:
        for entry in [entry for entry in sys.path_importer_cache if Path(entry).is_relative_to(root)]:
            del sys.path_importer_cache[entry]

    clear_finders()
    sys.path_hooks.insert(0, make_finder)
    sys.path.insert(index, str(root))
    try:
        yield
    finally:
        custom_names = []
        for name in sys.modules.keys() - preloaded_names:
            spec = getattr(sys.modules[name], "__dict__", {}).get("__spec__")
            locations = [spec.origin or "", *(spec.submodule_search_locations or [])] if spec else []
            if any(is_custom_location(location, name.partition(".")[0]) for location in locations):
                custom_names.append(name)
        for name in custom_names:
            del sys.modules[name]
        sys.path.remove(str(root))
        sys.path_hooks.remove(make_finder)
        clear_finders()
