"""Move evaluation images to training: all of them, or those that a source run was trained on."""

import dataclasses
from collections.abc import Callable, Sequence, Set
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cmo_bench.datasets.dataset import Dataset, FileSplit, Split
from cmo_bench.datasets.near_duplicates import group_near_duplicates
from cmo_bench.errors import format_truncated_list

NO_HOLDOUT_NOTE = "With dataset.holdout=0, every image is used for training, so there is no test score."


def merge_all_splits(dataset: Dataset) -> Dataset:
    dataset = _move_to_training(dataset, lambda split: np.ones(len(split.labels), bool))
    return dataclasses.replace(
        dataset, has_predefined_splits=False, notes=[*dataset.notes, NO_HOLDOUT_NOTE], caveats=[]
    )


def move_inherited_images(dataset: Dataset, inherited_digests: frozenset[str]) -> Dataset:
    """Move the evaluation images with one of `inherited_digests` to training, and record those digests."""
    if not inherited_digests:
        return dataset

    def compute_mask(split: Any) -> NDArray[np.bool_]:
        return np.array([digest in inherited_digests for digest in split.get_digests()], bool)

    notes = list(dataset.notes)
    for name, split in dataset.evaluation_splits.items():
        if names := split.select_subset(compute_mask(split)).get_image_names():
            notes.append(
                f"Moved {len(names):,} of {len(split.labels):,} {name} images to training, since the source run "
                f"was trained on them, a near-duplicate or their group: {format_truncated_list(names)}."
            )
    dataset = _move_to_training(dataset, compute_mask)
    return dataclasses.replace(dataset, inherited_digests=inherited_digests, notes=notes)


def find_related_digests(
    dataset: Dataset, training_digests: Set[str], source_datasets: Sequence[Dataset]
) -> frozenset[str]:
    """Return the digests of the evaluation images that are near-duplicates of, or in a group with, a trained image.

    Args:
        dataset: The new data.
        training_digests: The images that the source runs were trained on.
        source_datasets: Datasets that supply the pixels and group names of those images, if `dataset` lacks them.
    """
    datasets = [dataset, *source_datasets]
    splits = [split for item in datasets for split in item.splits.values() if isinstance(split, FileSplit)]
    digests = [digest for split in splits for digest in split.get_digests()]
    groups = group_near_duplicates(np.concatenate([split.scan.signatures for split in splits if split.scan])).tolist()
    trained_groups = {group for group, digest in zip(groups, digests, strict=True) if digest in training_digests}
    related = {digest for group, digest in zip(groups, digests, strict=True) if group in trained_groups}
    trained_keys = {key for item in datasets for digest, key in item.group_keys.items() if digest in related}
    related |= {digest for digest, key in dataset.group_keys.items() if key in trained_keys}
    evaluation_splits: list[Any] = list(dataset.evaluation_splits.values())
    return frozenset(digest for split in evaluation_splits for digest in split.get_digests() if digest in related)


def _move_to_training(dataset: Dataset, compute_mask: Callable[[Split], NDArray[np.bool_]]) -> Dataset:
    moved_splits, retained_splits = [], {}
    for name, split in dataset.evaluation_splits.items():
        mask = compute_mask(split)
        moved_splits.append(split.select_subset(mask))
        retained_splits[name] = split.select_subset(~mask)
    validation = retained_splits.get("validation")
    return dataclasses.replace(
        dataset,
        train=_concatenate_fields([dataset.train, *moved_splits]),
        test=retained_splits.get("test", dataset.test),
        validation=validation if validation and len(validation.labels) else None,
    )


def _concatenate_fields(parts: Sequence[Any]) -> Any:
    """Concatenate arrays, or dataclasses of arrays. Other values, such as `FileSplit.root`, are equal in all parts."""
    first = parts[0]
    if isinstance(first, np.ndarray):
        return np.concatenate(parts)
    if not dataclasses.is_dataclass(first):
        return first
    columns = {field.name: [getattr(part, field.name) for part in parts] for field in dataclasses.fields(first)}
    return dataclasses.replace(parts[0], **{name: _concatenate_fields(column) for name, column in columns.items()})
