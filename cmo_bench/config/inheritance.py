"""The settings that a run inherits from its source run."""

from pathlib import Path
from typing import Any

from cmo_bench.config.overrides import Overrides
from cmo_bench.config.schema import Config, DatasetConfig, TransformConfig, list_setting_names
from cmo_bench.errors import UserError

INTERCHANGEABLE_DATASETS = {"folder", "csv"}
SHARED_DATASET_SETTINGS = ("split_seed", "holdout", "holdout_version", "many_above", "few_below")


def select_dataset_kind(source: DatasetConfig, overrides: Overrides) -> str:
    """Return the source's dataset option, or the other of folder and csv if `dataset.root` is of that type."""
    root = overrides.get("dataset.root")
    if source.kind in INTERCHANGEABLE_DATASETS and isinstance(root, str) and Path(root).expanduser().exists():
        return "csv" if Path(root).expanduser().is_file() else "folder"
    return source.kind


def inherit_source_config(values: dict[str, Any], source_config: Config, overrides: Overrides, is_probe: bool) -> None:
    """Copy the source run's dataset, model, seed and basic transform settings, but not its transform class."""
    source_values = source_config.to_dict()
    source_dataset, source_model = source_values["dataset"], source_values["model"]
    if {values["dataset"]["kind"], source_dataset["kind"]} == INTERCHANGEABLE_DATASETS:
        values["dataset"].update({name: source_dataset[name] for name in SHARED_DATASET_SETTINGS})
    elif values["dataset"]["kind"] == source_dataset["kind"]:
        values["dataset"] = source_dataset
        if source_dataset.get("image_directory") not in (None, "auto") and "dataset.root" in overrides:
            source_dataset["image_directory"] = _relocate_image_directory(source_dataset, overrides["dataset.root"])
    else:
        raise UserError(f"The source run has dataset={source_dataset['kind']}. Leave dataset= out.")
    if overrides.get("model", source_model["kind"]) != source_model["kind"]:
        raise UserError(f"The source run has model={source_model['kind']}. Leave model= out.")
    adapter_width = overrides.get("model.adapter_width", values["model"].get("adapter_width"))
    if adapter_width and not source_model.get("adapter_width") and not is_probe:
        raise UserError("The source run has no adapters. Remove source, or experiment=lift and model.adapter_width.")
    values.update(model=source_model, seed=source_values["seed"])
    names = [name for name in list_setting_names(TransformConfig) if name != "rotation"]
    values["transform"].update({name: source_values["transform"][name] for name in names})


def inherit_batch_norm_mode(values: dict[str, Any], source_config: Config, overrides: Overrides) -> None:
    """With trainer.tune=head_and_scales, keep BatchNorm's statistics frozen if the source run did.

    Its backbone and head were fitted to those statistics, and the backbone can no longer adapt to others.
    """
    is_frozen = source_config.is_probe or source_config.method.get("freeze_batch_norm")
    if is_frozen and overrides.get("trainer.tune", values["trainer"]["tune"]) == "head_and_scales":
        values["method"].setdefault("freeze_batch_norm", True)


def _relocate_image_directory(dataset: dict[str, Any], root: Any) -> str:
    """Return the directory beside the CSV file `root` that corresponds to the source's, if there is one."""
    directory, source_parent = Path(dataset["image_directory"]), Path(dataset["root"]).parent
    if directory.is_relative_to(source_parent):
        moved_directory = Path(str(root)).expanduser().parent / directory.relative_to(source_parent)
        directory = moved_directory if moved_directory.is_dir() else directory
    return str(directory)
