"""A job is a validated config with the run directory that its recipe and data determine. No torch is imported."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cmo_bench import provenance
from cmo_bench.config import identity
from cmo_bench.config.components import build_component, get_custom_components, get_section_component
from cmo_bench.config.compose import ConfigComposer, make_paths_absolute
from cmo_bench.config.diagnostics import collect_config_warnings
from cmo_bench.config.groups import GROUPS
from cmo_bench.config.model_weights import get_transform_defaults
from cmo_bench.config.overrides import Overrides, to_builtin_value
from cmo_bench.config.schema import Config, DatasetConfig
from cmo_bench.config.serialization import check_component_trust, load_config, save_config
from cmo_bench.config.source_code import SourceFiles
from cmo_bench.datasets.csv_rows import CsvColumns
from cmo_bench.datasets.custom import ImageLocation, read_custom_dataset
from cmo_bench.datasets.dataset import Dataset, FileSplit
from cmo_bench.datasets.duplicates import remove_cross_split_duplicates
from cmo_bench.datasets.legacy import compute_legacy_fingerprint
from cmo_bench.datasets.readers import DatasetReader
from cmo_bench.datasets.split_merging import find_related_digests, merge_all_splits, move_inherited_images
from cmo_bench.datasets.value_range import infer_dataset_max_value
from cmo_bench.errors import UserError, format_truncated_list
from cmo_bench.metrics import ShotGroups
from cmo_bench.runs import HASH_OMITTED_DEFAULTS, RunDirectory, RunMetadata
from cmo_bench.storage import write_file

log = logging.getLogger(__name__)

MAX_LISTED_CLASSES = 20

ReadDataset = Callable[[DatasetConfig], Dataset]


@dataclass(frozen=True)
class JobOptions:
    allow_reuse: bool = False  # accept a stored run that other source code trained
    command_line: Sequence[str] = ()  # recorded in run.json


DEFAULT_OPTIONS = JobOptions()


@dataclass(frozen=True)
class Job:
    config: Config
    metadata: RunMetadata
    config_directory: Path | None = None
    allow_reuse: bool = False
    custom_files: SourceFiles = field(default_factory=dict)  # the contents from which the digests were computed
    process_id: int = field(default_factory=os.getpid)  # of the process that computed the digests

    @property
    def run(self) -> RunDirectory:
        name = f"{self.metadata.method}-{self.metadata.hash}"
        output_directory = Path(self.config.out).expanduser()
        return RunDirectory(output_directory / self.config.dataset.kind / name / f"seed{self.config.seed}")

    def find_conflicting_digest(self) -> str | None:
        """Return the stored run's source digest if other source code of this version trained it."""
        return provenance.find_conflicting_digest(self.run, self.metadata)

    def write_metadata(self) -> None:
        """Write config.yaml, run.json and code/, so that a report lists the run before it has a result."""
        job = self
        if self.process_id != os.getpid():  # a worker imports the source code when it starts, possibly much later
            options = JobOptions(self.allow_reuse, self.metadata.command_line or ())
            job = _assemble_job(self.config, self.metadata, self.config_directory, options)
        check_reusable([job])
        metadata = job.metadata
        if stored_digest := job.find_conflicting_digest():
            digests = dict.fromkeys(f"{stored_digest}+{metadata.source_digest}".split("+"))
            metadata = dataclasses.replace(metadata, source_digest="+".join(digests))
        for path, content in job.custom_files.items():
            write_file(job.run.code_directory / path, content)
        save_config(job.run, job.config)
        job.run.write_metadata(metadata)


def _assemble_job(config: Config, metadata: RunMetadata, config_directory: Path | None, options: JobOptions) -> Job:
    metadata = dataclasses.replace(metadata, command_line=list(options.command_line) or None)
    metadata, custom_files = provenance.record_provenance(metadata, config, config_directory)
    return Job(config, metadata, config_directory, options.allow_reuse, custom_files)


def check_reusable(jobs: Sequence[Job]) -> None:
    """Raise `UserError` if a job without `allow_reuse` has a stored run that other source code trained."""
    conflicts = [job for job in jobs if not job.allow_reuse and job.find_conflicting_digest()]
    if conflicts:
        job = conflicts[0]
        others = f" The same holds for {len(conflicts) - 1} more of these runs." if len(conflicts) > 1 else ""
        raise UserError(
            f"{job.run.path} was trained with other source code: digest {job.find_conflicting_digest()}, "
            f"now {job.metadata.source_digest}.{others}\n"
            "Add --reuse to accept it. To train again, delete the run or set another out=."
        )


def list_dataset(config: DatasetConfig, download: bool = True) -> Dataset:
    """Return the dataset as listed, including missing files and duplicates across splits."""
    if component := get_section_component("dataset", config):
        config.check_trust()
        dataset = build_component(component, DatasetReader).read_dataset(download=download)  # type: ignore[type-abstract]
        if not isinstance(dataset, Dataset):
            raise UserError(
                f"{component.target}.read_dataset must return the result of make_array_dataset or make_file_dataset, "
                f"got {type(dataset).__name__}."
            )
        dataset = merge_all_splits(dataset) if config.holdout == 0 else dataset
        return (
            move_inherited_images(dataset, _read_inherited_digests(config))
            if isinstance(dataset.train, FileSplit)
            else dataset
        )
    root, imbalance_factor, seed = Path(config.root or "."), config.imbalance_factor or 1, config.split_seed or 0
    profile = config.imbalance_profile or "exponential"
    match config.kind:
        case "cifar100lt" | "cifar10lt":
            from cmo_bench.datasets.cifar import ARCHIVES, read_cifar

            return read_cifar(ARCHIVES[config.kind], root, imbalance_factor, profile, seed, download)
        case "digitslt":
            from cmo_bench.datasets.digits import read_digits

            return read_digits(imbalance_factor, profile, seed)
        case "imagenetlt":
            from cmo_bench.datasets.imagenet import read_imagenet

            return read_imagenet(root, download)
        case "placeslt":
            from cmo_bench.datasets.places import read_places

            return read_places(root, download)
        case "inat2018":
            from cmo_bench.datasets.inaturalist import read_inaturalist

            return read_inaturalist(root)
        case _:
            return read_custom_dataset(locate_images(config), config.holdout or 0, seed)


def locate_images(config: DatasetConfig) -> ImageLocation:
    image_directory = config.image_directory
    return ImageLocation(
        root=Path(config.root or "."),
        is_csv=config.kind == "csv",
        columns=CsvColumns(config.path_column, config.label_column, config.split_column, config.group_column),
        image_directory=Path(image_directory) if image_directory and image_directory != "auto" else None,
        is_legacy=config.holdout_version == 1,
        inherited_digests=_read_inherited_digests(config),
    )


def _read_inherited_digests(config: DatasetConfig) -> frozenset[str]:
    digests = read_training_digests(RunDirectory(Path(config._trained_run_))) if config._trained_run_ else ()
    return config._related_digests_.union(digests)


def read_dataset(config: DatasetConfig, download: bool = True) -> Dataset:
    dataset = remove_cross_split_duplicates(list_dataset(config, download))
    dataset.require_files()
    return dataset


def build_shot_groups(config: Config, dataset: Dataset) -> ShotGroups:
    return ShotGroups(dataset.class_counts, config.dataset.many_above, config.dataset.few_below)


def read_training_digests(run: RunDirectory) -> set[str]:
    """Return the SHA-256 of each custom image that `run` was trained on. Release 0.1.0 recorded none."""
    file = run.trained_on_file
    return set(file.read_text(encoding="utf-8", errors="replace").split()) if file.is_file() else set()


def is_dataset_of_run(dataset: Dataset, run: RunDirectory) -> bool:
    fingerprint = run.read_metadata().data
    if dataset.fingerprint == fingerprint:
        return True
    if not (dataset.is_custom and isinstance(dataset.train, FileSplit)):
        return False
    # That fingerprint does not cover content, so compare the training images' digests too.
    training_digests = read_training_digests(run)
    has_same_images = not training_digests or training_digests == set(dataset.train.get_digests())
    return has_same_images and compute_legacy_fingerprint(dataset) == fingerprint


def resolve_source_dataset(config: Config, read: ReadDataset, trust: bool) -> Config:
    """Return `config` with the source's split on the same data, or else a split that scores none of its images."""
    if not config.source:
        return config
    source_run = RunDirectory(Path(config.source))
    training_digests = read_training_digests(source_run)
    dataset_config = config.dataset.keep_training_images(source_run.path)
    can_continue = bool(training_digests) and config.trainer.tune == "all"
    with contextlib.suppress(*([UserError] if can_continue else [])):  # release 0.3.0 read fewer layouts
        if is_dataset_of_run(read(dataset_config), source_run):
            return dataclasses.replace(config, dataset=dataset_config)
    if not can_continue:
        reason = f"trainer.tune={config.trainer.tune} needs the source's data"
        if not training_digests:
            reason = "Only a run on custom image files, which has a trained_on.txt, can continue on other images"
        raise UserError(f"The source run {config.source} was trained on other data. Use the same dataset.\n{reason}.")
    if not dataset_config.is_custom:
        dataset_config = dataclasses.replace(dataset_config, holdout_version=2).keep_training_images(source_run.path)
    source_datasets = list(_iter_source_datasets(source_run, trust))
    related_digests = find_related_digests(read(dataset_config), training_digests, source_datasets)
    return dataclasses.replace(config, dataset=dataclasses.replace(dataset_config, _related_digests_=related_digests))


def _iter_source_datasets(run: RunDirectory, trust: bool) -> Iterator[Dataset]:
    """Yield the data of `run` and of its own sources, as far as those runs and their images still exist."""
    visited_paths = set()
    with contextlib.suppress(UserError):
        while run.path not in visited_paths:
            visited_paths.add(run.path)
            config = load_config(run, trust)
            with contextlib.suppress(UserError):
                yield list_dataset(config.dataset, download=False)
            run = RunDirectory(Path(config.source)) if config.source else run


def _unset_other_storage_keys(config: Config, dataset: Dataset) -> Config:
    """Keep only the transform keys of a custom reader's storage, which is unknown until it has run."""
    transform = config.transform
    names: tuple[str, ...] = ("pad", "rotation")
    if not isinstance(dataset.train, FileSplit):
        names = ("min_crop_area", "jitter", "resize_mode", "interpolation", "crop_fraction", "max_value")
    elif transform.min_crop_area is None:
        raise UserError(f"dataset={config.dataset.kind} reads image files, so its YAML needs transform.min_crop_area.")
    changes: dict[str, Any] = dict.fromkeys(names)
    return dataclasses.replace(config, transform=dataclasses.replace(transform, **changes))


def resolve_transform_config(config: Config, dataset: Dataset) -> Config:
    """Resolve the transform keys that depend on the data, such as `max_value=auto` for images deeper than 8 bits."""
    if config.dataset.is_custom:
        config = _unset_other_storage_keys(config, dataset)
    if config.transform.max_value != "auto" or not isinstance(dataset.train, FileSplit):
        return config
    transform = dataclasses.replace(config.transform, max_value=infer_dataset_max_value(dataset.train) or "auto")
    return dataclasses.replace(config, transform=transform)


def make_job(
    config: Config,
    dataset: Dataset,
    composer: ConfigComposer,
    imported: Path | None = None,
    options: JobOptions = DEFAULT_OPTIONS,
) -> Job:
    """Compute the identity of a run. `imported` is the checkpoint of a run that is imported instead of trained.

    A `config` with a source must come from `resolve_source_dataset`.
    """
    config = resolve_transform_config(config, dataset)
    recipe = identity.build_recipe(config, dataset.has_predefined_splits)
    weights_digest = None
    if imported:
        recipe["imported"] = weights_digest = identity.hash_file(imported)
    elif config.source:
        source_run = RunDirectory(Path(config.source))
        # The recipe omits the source's seed, so that a report pools the second stages of several seeds.
        source_metadata = source_run.read_metadata()
        recipe["source"] = f"{source_metadata.method}-{source_metadata.hash}"
        weights_digest = _hash_checkpoint(source_run)
        composer = composer.use_stored_code(source_run, config)

    metadata = RunMetadata(
        method=identity.format_method_name(recipe),
        hash=identity.compute_run_hash(recipe, dataset.fingerprint, weights_digest),
        seed=config.seed,
        recipe=recipe,
        data=dataset.fingerprint,
        weights=weights_digest,
        experiment=config.experiment,
        departures=_find_departures(config, recipe, composer),
    )
    return _assemble_job(config, metadata, composer.config_directory, options)


def _find_departures(config: Config, recipe: identity.Recipe, composer: ConfigComposer) -> list[str]:
    """Return the groups whose option is not the method's default, then the keys that no selected option implies."""
    groups = ("dataset", "loss", "reweight", "augmentation")
    selection = {group: recipe[group] for group in groups if group in recipe}
    selection |= {"method": config.method["kind"], "experiment": config.experiment}
    if config.is_probe or not config.dataset.is_benchmark:  # the optimizer selects the preset
        selection["optimizer"] = config.optimizer.kind

    def find_non_default_keys(selection: Overrides) -> list[str]:
        default_config = composer.compose_defaults(selection, config.dataset.imbalance_factor)
        if "model" in selection:
            default_config["model"].pop("name", None)  # model=timm alone does not name a network
        default_config["transform"] |= get_transform_defaults(config.to_dict())
        return identity.find_non_default_keys(config, recipe, default_config)

    keys = find_non_default_keys(selection)
    options = {key: (HASH_OMITTED_DEFAULTS | recipe)[key] for key in keys if key in GROUPS}
    if not options:
        return keys
    return [*options, *(key for key in find_non_default_keys(selection | options) if key not in GROUPS)]


def make_seed_job(
    run: RunDirectory,
    seed: int,
    composer: ConfigComposer,
    read: ReadDataset,
    options: JobOptions = DEFAULT_OPTIONS,
    overrides: Overrides | None = None,
) -> Job:
    """Return the job that trains `seed` with the config.yaml and the hash of `run`, by default in the same `out`.

    `overrides` may set only keys that are excluded from the hash, such as `dataset.root` or `trainer.device`.
    """
    config, metadata = load_config(run, composer.trust), run.read_metadata()
    if "imported" in metadata.recipe:
        raise UserError(f"{run.path} was imported, so it has no training recipe to repeat.")
    for component in get_custom_components(config):
        check_component_trust(run, component, composer.trust)
    run_path = run.path.resolve()
    is_in_output_directory = run_path.parts[-3:-1] == (config.dataset.kind, f"{metadata.method}-{metadata.hash}")
    output_directory = str(run_path.parents[2]) if is_in_output_directory else "runs"
    values: dict[str, Any] = config.to_dict() | {"seed": to_builtin_value(seed), "out": output_directory}
    allowed_keys = sorted(identity.HASH_EXCLUDED_KEYS - {"seed", "experiment"})
    for key, value in (overrides or {}).items():
        if key not in allowed_keys:
            raise UserError(f"Another seed of a run keeps its {key}. Only these can be set: {', '.join(allowed_keys)}.")
        group, _, name = key.rpartition(".")
        (values[group] if group else values)[name] = to_builtin_value(value)
    make_paths_absolute(values)
    config = Config.from_dict(values)
    if config.source:
        config = dataclasses.replace(config, dataset=config.dataset.keep_training_images(run.path))
    dataset = read(config.dataset)
    if not is_dataset_of_run(dataset, run):
        raise UserError(f"{run.path} was trained on other data than dataset.root={config.dataset.root} holds now.")
    if (_hash_checkpoint(RunDirectory.open_finished(config.source)) if config.source else None) != metadata.weights:
        raise UserError(f"source={config.source} does not hold the checkpoint that {run.path} started from.")
    recipe = identity.build_recipe(config, dataset.has_predefined_splits)
    changed_keys = [key for key in recipe | metadata.recipe if recipe.get(key) != metadata.recipe.get(key)]
    if changed_keys := [key for key in changed_keys if key != "source"]:
        raise UserError(f"{run.config_file} and run.json differ in {format_truncated_list(changed_keys)}.")
    metadata = dataclasses.replace(
        metadata,  # the directory's name is recomputed, since run.json is untrusted
        method=identity.format_method_name(metadata.recipe),
        hash=identity.compute_run_hash(metadata.recipe, metadata.data, metadata.weights),
        seed=config.seed,
    )
    job = _assemble_job(config, metadata, composer.config_directory, options)
    check_reusable([job])
    return job


def _hash_checkpoint(run: RunDirectory) -> str:
    if not run.checkpoint_file.is_file():
        raise UserError(f"There is no checkpoint at {run.checkpoint_file}.")
    return identity.hash_file(run.checkpoint_file)


def prepare_jobs(
    job_overrides: Iterable[Overrides],
    composer: ConfigComposer,
    read: ReadDataset,
    options: JobOptions = DEFAULT_OPTIONS,
) -> list[Job]:
    """Validate every job's config, then its data and its stored run. Jobs with the same run directory are merged."""
    configs = [(overrides, composer.compose(overrides)) for overrides in job_overrides]
    for summary in dict.fromkeys(composed.method_summary for _, composed in configs):
        log.info(summary)
    jobs: dict[Path, Job] = {}
    notes: list[str] = []
    for overrides, (config, _, config_notes) in configs:
        notes += config_notes
        config = resolve_source_dataset(config, read, composer.trust)
        dataset = read(config.dataset)
        job = make_job(config, dataset, composer, options=options)
        jobs.setdefault(job.run.path, job)
        if dataset.is_custom:
            class_list = format_truncated_list(dataset.class_names, MAX_LISTED_CLASSES)
            notes.append(f"{len(dataset.class_names):,} classes: {class_list}")
        if job.config.transform.max_value not in (None, config.transform.max_value):
            notes.append(f"Images deeper than 8 bits use transform.max_value={job.config.transform.max_value:.10g}.")
        notes += [*dataset.notes, *collect_config_warnings(overrides, job.config, dataset.has_predefined_splits)]
    for note in dict.fromkeys(notes):
        log.info(note)
    check_reusable(list(jobs.values()))
    return list(jobs.values())
