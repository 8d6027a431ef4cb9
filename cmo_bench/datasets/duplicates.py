"""Remove byte-identical images that would leak between the splits of a custom dataset."""

import dataclasses
import logging
from typing import cast

import numpy as np
from numpy.typing import NDArray

from cmo_bench.datasets.dataset import Dataset, FileSplit
from cmo_bench.errors import UserError, format_truncated_list

log = logging.getLogger(__name__)


def remove_cross_split_duplicates(dataset: Dataset) -> Dataset:
    """Keep each image of predefined splits only in the first of test, validation and train that contains it."""
    if not dataset.has_predefined_splits:
        return dataset
    splits = cast(dict[str, FileSplit], dataset.splits)
    retained_splits, notes = {"test": cast(FileSplit, dataset.test)}, []
    for name in ("validation", "train"):
        if split := splits.get(name):
            duplicate_mask = _compute_duplicate_mask(split, list(retained_splits.values()))
            if duplicate_mask.any():
                names = format_truncated_list(split.select_subset(duplicate_mask).get_image_names())
                notes.append(f"Left out of {name}, since {' or '.join(retained_splits)} has the same images: {names}.")
            if not duplicate_mask.all():
                retained_splits[name] = split.select_subset(~duplicate_mask)
    remaining_labels = set(retained_splits["train"].labels.tolist()) if "train" in retained_splits else set()
    if empty_classes := [
        dataset.class_names[label] for label in sorted(set(dataset.train.labels.tolist()) - remaining_labels)
    ]:
        raise UserError(
            f"Every training image of these classes is also in test or val: {format_truncated_list(empty_classes)}."
        )
    train = retained_splits.get("train", dataset.train)
    return dataclasses.replace(
        dataset, train=train, validation=retained_splits.get("validation"), notes=[*dataset.notes, *notes]
    )


def remove_training_images(dataset: Dataset, training_digests: set[str]) -> Dataset:
    """Remove the evaluation images whose digest is in `training_digests`, unless that would empty the test split."""
    retained_splits, notes = {}, list(dataset.notes)
    for name, split in cast(dict[str, FileSplit], dataset.evaluation_splits).items():
        trained_mask = np.array([digest in training_digests for digest in split.get_digests()], bool)
        if name == "test" and trained_mask.all():
            notes.append("The run was trained on every one of these images, so this is its training accuracy.")
            dataset, trained_mask[:] = dataclasses.replace(dataset, trained_on_test=True), False
        elif trained_mask.any():
            names = format_truncated_list(split.select_subset(trained_mask).get_image_names())
            notes.append(f"Left out of {name}, since training has the same images: {names}.")
        if not trained_mask.all():
            retained_splits[name] = split.select_subset(~trained_mask)
    return dataclasses.replace(
        dataset, test=retained_splits["test"], validation=retained_splits.get("validation"), notes=notes
    )


def remove_test_images_from_validation(dataset: Dataset, test_split: FileSplit) -> Dataset:
    """Remove the validation images that are also in `test_split`, so that τ is not selected on test images."""
    validation = cast(FileSplit, dataset.validation)
    duplicate_mask = _compute_duplicate_mask(validation, [test_split])
    if duplicate_mask.all():
        raise UserError("auto would choose τ on the run's validation images, which are being scored. Give a number.")
    if duplicate_mask.any():
        names = format_truncated_list(validation.select_subset(duplicate_mask).get_image_names())
        log.info(f"auto excludes validation images that are also test images: {names}.")
    return dataclasses.replace(dataset, validation=validation.select_subset(~duplicate_mask))


def _compute_duplicate_mask(split: FileSplit, other_splits: list[FileSplit]) -> NDArray[np.bool_]:
    """Return a mask of the images in `split` that are byte-identical to an image in `other_splits`."""
    other_digests = {digest for other_split in other_splits for digest in other_split.get_digests() if digest}
    return np.array([digest in other_digests for digest in split.get_digests()], bool)
