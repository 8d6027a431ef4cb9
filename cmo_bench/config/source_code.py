"""The source files that a run depends on. They are found statically, without importing torch."""

import ast
import contextlib
import hashlib
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from cmo_bench.config.components import get_custom_components
from cmo_bench.config.groups import GROUPS
from cmo_bench.config.identity import find_source_file
from cmo_bench.config.schema import Config
from cmo_bench.errors import UserError

SourceFiles = dict[str, bytes]  # contents, by relative POSIX path

# Editing these packages and modules cannot change a stored result.
INTERFACE_MODULES = (
    "__main__.py",
    "api.py",
    "call_arguments.py",
    "cli.py",
    "commands/",
    "image_check.py",
    "inference/",
    "launchers/base.py",
    "launchers/hydra_plugin.py",
    "launchers/local.py",
    "logging_setup.py",
    "paper_tables.py",
    "repeat.py",
    "reporting/",
    "sweep.py",
)


def compute_digest(files: Mapping[str, bytes]) -> str:
    """Hash `files` independently of line endings, which differ between checkouts."""
    digest = hashlib.sha256()
    for name, content in sorted(files.items()):
        digest.update(ascii(name).encode() + hashlib.sha256(content.replace(b"\r\n", b"\n")).digest())
    return digest.hexdigest()[:10]


def _read_package_source() -> SourceFiles:
    package = Path(__file__).parents[1]
    paths = (file.relative_to(package).as_posix() for file in package.rglob("[!.]*.py"))
    return {path: (package / path).read_bytes() for path in paths if not path.startswith(INTERFACE_MODULES)}


# Computed at import, so that it describes the loaded code even if a file is edited later.
PACKAGE_DIGEST = compute_digest(_read_package_source())


def read_custom_modules(config: Config) -> SourceFiles:
    """Return the modules of every custom component."""
    modules: SourceFiles = {}
    for component in get_custom_components(config):
        if not component.is_torch_optimizer:
            modules |= read_imported_modules(component.target)
    return modules


def read_imported_modules(target: str) -> SourceFiles:
    """Return the module that `target` names, and its transitive imports from the same sys.path entry."""
    file, module = find_source_file(target), target.rpartition(".")[0]
    root = file.parents[module.count(".") + (file.stem == "__init__")]
    if root.name in ("site-packages", "dist-packages") or module.startswith("cmo_bench."):
        return {}  # an installed package is not custom code
    modules: SourceFiles = {}
    pending = [module]
    while pending:
        parts = pending.pop().split(".")
        if parts[0] == "cmo_bench":
            continue
        for length in range(1, len(parts) + 1):  # importing a module also runs its parent packages
            stem = "/".join(parts[:length])
            for path in (f"{stem}/__init__.py", f"{stem}.py"):
                if path not in modules and (root / path).is_file():
                    modules[path] = (root / path).read_bytes()
                    pending += _find_imports(root, path, modules[path])
    return modules


def _find_imports(root: Path, path: str, source: bytes) -> Iterator[str]:
    """Yield the absolute names of the modules that `source` may import, at any nesting level."""
    try:
        tree = ast.parse(source)
    except SyntaxError as error:
        raise UserError(f"{root / path} has a syntax error on line {error.lineno}: {error.msg}.") from None
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=aliases):
                yield from (alias.name for alias in aliases)
            case ast.ImportFrom(module=module, names=aliases, level=level):
                parent = [*path.split("/")[:-level], *(module.split(".") if module else [])]
                for alias in aliases:
                    names = [file.stem for file in root.joinpath(*parent).glob("*.py")] if alias.name == "*" else []
                    yield from (".".join([*parent, name]) for name in (alias.name, *names))
            case ast.Call(
                func=ast.Name(id="import_module" | "__import__") | ast.Attribute(attr="import_module"),
                args=[ast.Constant(value=str(name)), *_],
            ) if not name.startswith("."):
                yield name


def read_custom_yaml(config: Config, config_directory: Path | None) -> SourceFiles:
    """Return the files in `config_directory` that the run's options select, and those in their defaults lists."""
    if config_directory is None:
        return {}
    values = config.to_dict()
    options = {group: values[group]["kind"] if isinstance(values[group], dict) else values[group] for group in GROUPS}
    pending = [f"{group}/{option}" for group, option in options.items() if option]
    pending += [f"by_{group}/{options['dataset']}_{options[group]}" for group in ("loss", "experiment")]
    files: SourceFiles = {}
    while pending:
        for file in config_directory.glob(re.sub(r"\$\{.*?\}", "*", pending.pop()).removesuffix(".yaml") + ".yaml"):
            path = file.relative_to(config_directory)
            if path.as_posix() not in files and ".." not in path.parts:
                files[path.as_posix()] = content = file.read_bytes()
                with contextlib.suppress(yaml.YAMLError):  # an interpolation also matches files that are not in use
                    pending += _find_defaults(path.parent, yaml.safe_load(content))
    return files


def _find_defaults(group_directory: Path, content: Any) -> Iterator[str]:
    """Yield the config paths in a Hydra defaults list, whose entries are `path` or `[keyword] group: options`."""
    for entry in (content.get("defaults") or []) if isinstance(content, dict) else []:
        key, value = next(iter(entry.items())) if isinstance(entry, dict) else (entry, "")
        name = re.sub(r"^((override|optional) +)*|@.*", "", str(key))
        path = Path(name[1:]) if name.startswith("/") else group_directory / name
        yield from ((path / str(option)).as_posix() for option in (value if isinstance(value, list) else [value]))
