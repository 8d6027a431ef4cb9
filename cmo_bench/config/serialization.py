"""A run's config.yaml. It may be untrusted, so it is parsed as plain data and imports nothing."""

import dataclasses

import yaml

from cmo_bench.config.components import Component, get_custom_components
from cmo_bench.config.identity import find_source_file, hash_source_file
from cmo_bench.config.schema import Config
from cmo_bench.config.source_code import compute_digest, read_imported_modules
from cmo_bench.config.yaml_files import load_yaml
from cmo_bench.errors import UserError, format_error_summary
from cmo_bench.runs import RunDirectory, RunMetadata
from cmo_bench.storage import write_file


def save_config(run: RunDirectory, config: Config) -> None:
    write_file(run.config_file, to_yaml(config))


def to_yaml(config: Config) -> str:
    return yaml.safe_dump(config.to_dict(), sort_keys=False, allow_unicode=True)


def load_config(run: RunDirectory, trust: bool) -> Config:
    """Read the config of `run` for inference, which imports only the model and the dataset reader.

    A custom model requires `trust` now. For a custom reader, the error is deferred until the dataset is read.
    """
    values = load_yaml(run.config_file)
    try:
        config = Config.from_dict(values)
    except UserError as error:
        raise UserError(f"Cannot read {run.config_file}: {format_error_summary(error)}") from None
    if config.source:  # reproduces the split without the source run
        config = dataclasses.replace(config, dataset=config.dataset.keep_training_images(run.path))
    components = {component.group: component for component in get_custom_components(config)}
    if "model" in components:
        check_component_trust(run, components["model"], trust)
    if "dataset" in components:
        try:
            check_component_trust(run, components["dataset"], trust)
        except UserError as error:
            return dataclasses.replace(config, dataset=dataclasses.replace(config.dataset, _trust_error_=str(error)))
    return config


def check_component_trust(run: RunDirectory, component: Component, trust: bool) -> None:
    """Raise `UserError` unless `trust` is set and the component's source code is the one that trained `run`."""
    if not trust:
        raise UserError(
            f"{run.path} names the class {component.target}, which is not part of cmo_bench. "
            "To run its code, add --trust, or trust=True in Python."
        )
    if changed_file := _find_changed_module(component, run.read_metadata()):
        raise UserError(
            f"{changed_file} has changed since the run was trained. "
            f"To use the stored copy, pass --config-dir {run.code_directory}, or config_directory in Python."
        )


def _find_changed_module(component: Component, metadata: RunMetadata) -> str | None:
    if component.is_torch_optimizer:
        return None
    target = component.target
    if hash_source_file(target) != metadata.recipe.get(f"{component.group}.code"):
        return str(find_source_file(target))
    if metadata.module_digests is not None:
        for path, content in read_imported_modules(target).items():
            if compute_digest({path: content}) != metadata.module_digests.get(path):
                return f"{path}, which {target} imports,"
    return None
