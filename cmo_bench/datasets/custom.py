"""Read a custom dataset from class directories or a CSV file."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import numpy as np

from cmo_bench.datasets.csv_manifest import read_csv_manifests
from cmo_bench.datasets.csv_rows import CsvColumns
from cmo_bench.datasets.dataset import Dataset, FileSplit
from cmo_bench.datasets.duplicates import remove_cross_split_duplicates, remove_training_images
from cmo_bench.datasets.holdout import merge_groups, sample_holdout
from cmo_bench.datasets.image_directory import list_image_directory
from cmo_bench.datasets.image_scan import ScanCache
from cmo_bench.datasets.legacy import sample_legacy_holdout
from cmo_bench.datasets.manifest import Manifest, build_file_splits, sort_class_names
from cmo_bench.datasets.split_merging import merge_all_splits, move_inherited_images
from cmo_bench.errors import UserError, format_truncated_list


@dataclass(frozen=True, kw_only=True)
class ImageLocation:
    """The paths and column settings of a custom dataset."""

    root: Path
    is_csv: bool
    columns: CsvColumns = CsvColumns()  # noqa: RUF009, a tuple is immutable
    image_directory: Path | None = None  # the base of a CSV's relative paths; defaults to the CSV's directory
    is_legacy: bool = False  # list and split the images as release 0.3.0 did
    inherited_digests: frozenset[str] = frozenset()  # images that must be in the training split

    def relocate(self, root: Path) -> "ImageLocation":
        """Return the same layout at another `root`. An image directory next to the CSV moves with it."""
        image_directory = self.image_directory
        if image_directory and image_directory.is_relative_to(self.root.parent):
            moved_directory = root.parent / image_directory.relative_to(self.root.parent)
            image_directory = moved_directory if moved_directory.is_dir() else image_directory
        return dataclasses.replace(self, root=root, is_csv=root.is_file(), image_directory=image_directory)

    def list_images(self, notes: list[str]) -> tuple[Path, dict[str, Manifest]]:
        """Return the directory that paths are relative to, and the images by split."""
        if not self.is_csv:
            return self.root, list_image_directory(self.root, notes, detect_layout=not self.is_legacy)
        directory = self.image_directory or self.root.parent
        return directory, read_csv_manifests(
            self.root, directory, self.columns, notes, validate_labels=not self.is_legacy
        )


def read_custom_dataset(location: ImageLocation, holdout_fraction: float, seed: int) -> Dataset:
    """Read the images at `location`. Without predefined splits, sample a test split of about `holdout_fraction`.

    With a `holdout_fraction` of 0, every image is a training image, even with predefined splits.
    """
    notes: list[str] = []
    caveats: list[str] = []
    root, (directory, manifests) = location.root, location.list_images(notes)
    if "train" not in manifests:
        raise UserError(f"{root} has no training images, only {' and '.join(manifests)}.")
    training_manifests = [manifests["train"]] if holdout_fraction else manifests.values()
    class_names = sort_class_names(name for manifest in training_manifests for name in manifest.classes)
    if len(class_names) < 2:
        raise UserError(
            f"{root} has only the class {class_names[0]}. If it contains the classes, set dataset.root to it."
        )
    splits, group_keys = _scan_splits(root, directory, manifests, class_names, find_groups=not location.is_legacy)
    keys_by_digest = {
        digest: key
        for name, keys in group_keys.items()
        for digest, key in zip(splits[name].get_digests(), keys, strict=True)
    }
    has_predefined_splits = len(splits) > 1
    if has_predefined_splits:
        if "test" not in splits:
            splits["test"] = splits.pop("validation")
            if holdout_fraction:
                notes.append("There is no test split, so val is the test set, and there is no validation set.")
    elif not holdout_fraction:
        splits["test"] = splits["train"].select_subset(np.zeros(len(splits["train"].labels), bool))
    else:
        images = splits["train"]
        if location.is_legacy:
            holdout_mask = sample_legacy_holdout(images, holdout_fraction, seed)
        else:
            holdout_mask, single_group_labels = sample_holdout(
                images.labels, group_keys["train"], images.get_digests(), holdout_fraction, seed
            )
            if single_group_labels:
                names = format_truncated_list([class_names[label] for label in single_group_labels])
                caveats.append(f"The score of {names} may be too high: one group or scene is in both train and test.")
        if not holdout_mask.any():
            Dataset(class_names=class_names, train=images, test=images.select_subset(holdout_mask)).require_files()
            raise UserError(f"No class of {root} has two different images, so none can be held out for testing.")
        splits = {"train": images.select_subset(~holdout_mask), "test": images.select_subset(holdout_mask)}
        notes.append(
            f"There is no val or test split, so {holdout_mask.sum():,} of {len(holdout_mask):,} images "
            f"are held out for testing, with dataset.holdout={holdout_fraction:g} and dataset.split_seed={seed}."
        )
    dataset = Dataset.from_splits(
        splits,
        class_names,
        is_custom=True,
        has_predefined_splits=has_predefined_splits,
        group_keys=keys_by_digest,
        notes=notes,
        caveats=caveats,
    )
    dataset = move_inherited_images(
        dataset if holdout_fraction else merge_all_splits(dataset), location.inherited_digests
    )
    test_labels = set(dataset.test.labels.tolist())
    untested_classes = [name for label, name in enumerate(class_names) if label not in test_labels]
    if test_labels and untested_classes:
        dataset.notes.append(
            f"These classes have no test image, and read n/a: {format_truncated_list(untested_classes)}."
        )
    dataset.caveats.extend(_describe_shared_groups(dataset))
    return dataset


def read_external_test_set(
    location: ImageLocation, class_names: list[str], training_digests: set[str] | None
) -> Dataset:
    """Read evaluation images for a model with `class_names`, excluding those whose digest is in `training_digests`.

    If `location` has no validation or test split, all its images form the test split.
    """
    notes: list[str] = []
    directory, manifests = location.list_images(notes)
    test = manifests.get("test") or manifests.get("validation") or manifests["train"]
    if training_digests is None:
        notes.append(f"Scoring all {len(test.paths):,} images of {location.root}. Make sure that none was trained on.")
    requested_splits = {"train": Manifest([], []), "test": test}
    if {"test", "validation"} <= manifests.keys():
        requested_splits["validation"] = manifests["validation"]
    splits, _ = _scan_splits(location.root, directory, requested_splits, class_names, find_groups=False)
    dataset = Dataset.from_splits(splits, class_names, has_predefined_splits=True, notes=notes)
    dataset.require_files(evaluation_only=True)
    return remove_cross_split_duplicates(
        remove_training_images(dataset, training_digests) if training_digests else dataset
    )


def _scan_splits(
    root: Path, directory: Path, manifests: dict[str, Manifest], class_names: Sequence[str], find_groups: bool
) -> tuple[dict[str, FileSplit], dict[str, list[str]]]:
    """Return each split with its files' digests and, if `find_groups`, each split's group keys."""
    splits, cache = build_file_splits(directory, manifests, class_names), ScanCache(root)
    scan = cache.scan_images([path for split in splits.values() for path in split.get_full_paths()])
    end_offsets = np.cumsum([len(split.labels) for split in splits.values()]).tolist()
    slices = {name: slice(end - len(splits[name].labels), end) for name, end in zip(splits, end_offsets, strict=True)}
    splits = {name: dataclasses.replace(splits[name], scan=scan.select_subset(rows)) for name, rows in slices.items()}
    if not find_groups:
        return splits, {}
    group_names = [name for manifest in manifests.values() for name in manifest.groups or [""] * len(manifest.paths)]
    keys = merge_groups(scan.digests.astype(str).tolist(), cache.group_near_duplicates(scan), group_names)
    return splits, {name: keys[rows] for name, rows in slices.items()}


def _describe_shared_groups(dataset: Dataset) -> list[str]:
    """Return a caveat if a predefined test split has groups in common with training, ignoring identical files."""
    if not (dataset.has_predefined_splits and dataset.group_keys):
        return []
    train, test, keys = cast(FileSplit, dataset.train), cast(FileSplit, dataset.test), dataset.group_keys
    test_digests = test.get_digests()
    train_keys = {keys[digest] for digest in set(train.get_digests()).difference(test_digests)}
    is_shared = np.array([keys[digest] in train_keys for digest in test_digests], bool)
    shared_names = test.select_subset(is_shared).get_image_names()
    caveat = f"{len(shared_names):,} of {len(test_digests):,} test images have a near-duplicate or their group in train"
    return [f"{caveat}: {format_truncated_list(shared_names, 2)}."] if shared_names else []
