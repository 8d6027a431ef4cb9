"""The data to evaluate a run on: its original dataset, that dataset at a new root, or external test images."""

import dataclasses
import functools
import logging
from pathlib import Path
from typing import cast

from cmo_bench.datasets.custom import read_custom_dataset, read_external_test_set
from cmo_bench.datasets.dataset import Dataset, FileSplit
from cmo_bench.datasets.duplicates import remove_cross_split_duplicates
from cmo_bench.errors import UserError
from cmo_bench.inference.legacy_runs import match_legacy_dataset
from cmo_bench.inference.trained_model import TrainedModel
from cmo_bench.jobs import is_dataset_of_run, list_dataset, locate_images, read_training_digests

log = logging.getLogger(__name__)


class EvaluationData:
    """Reads the datasets for `model` on first use. `root` replaces the run's `dataset.root`."""

    def __init__(self, model: TrainedModel, root: Path | None = None) -> None:
        self.model, self.root = model, root
        self.run, self.config = model.run, model.config.dataset

    @functools.cached_property
    def dataset(self) -> Dataset:
        """The dataset at `root`, or the original dataset if `root` is None."""
        if self.root is None:
            return self.original_dataset
        if self.config.root is None:
            raise UserError(f"dataset={self.config.kind} has no root. To label other images, use predict.")
        if self.config.kind in ("folder", "csv"):
            return self._read_custom_images(self.root.absolute())
        return self._read_relocated_dataset(self.root.absolute())

    @functools.cached_property
    def original_dataset(self) -> Dataset:
        """The dataset at the run's `dataset.root`. Raises `UserError` if it has changed since training."""
        with self.model.activate():
            indexed_dataset = list_dataset(self.config)
        indexed_dataset.require_files()
        if (dataset := self._match_training_dataset(indexed_dataset)) is None:
            hint = "auto needs its validation set, so give τ as a number" if self.root else "Pass images with --root"
            raise UserError(f"The data at {self.config.root} has changed since the run. {hint}.")
        return dataset

    def _read_relocated_dataset(self, root: Path) -> Dataset:
        with self.model.activate():
            indexed_dataset = list_dataset(dataclasses.replace(self.config, root=str(root)), download=False)
        dataset = remove_cross_split_duplicates(indexed_dataset)
        if dataset.class_counts.tolist() != self.model.result["class_counts"]:
            raise UserError(f"The classes at {root} are not those that the run was trained on.")
        if dataset.fingerprint != self.run.read_metadata().data:
            log.info(f"The data at {root} differs from the run's original data.")
        dataset.require_files(evaluation_only=True)
        return dataset

    def _read_custom_images(self, root: Path) -> Dataset:
        """Read `root` as the relocated training dataset if it matches the run, or else as an external test set."""
        location = locate_images(self.config).relocate(root)
        try:
            indexed_dataset = read_custom_dataset(location, self.config.holdout or 0, self.config.split_seed or 0)
        except UserError:  # a test set need not be a valid training dataset: it may have a single class
            indexed_dataset = None
        if indexed_dataset is not None:
            if relocated_dataset := self._match_training_dataset(indexed_dataset):
                return relocated_dataset
            if not indexed_dataset.has_predefined_splits and root.resolve() == Path(self.config.root or "").resolve():
                # A training image that was edited in place has a new digest, and would count as a test image.
                raise UserError(
                    f"{root} has changed, and holds the run's training images. Put new test images elsewhere."
                )
        dataset = read_external_test_set(
            dataclasses.replace(location, is_legacy=False), self.model.class_names, self._find_training_digests()
        )
        for note in dataset.notes:
            log.info(note)
        return dataset

    def _match_training_dataset(self, indexed_dataset: Dataset) -> Dataset | None:
        """Return `indexed_dataset` with the splits that the run used, or None if it is not the run's dataset."""
        if legacy_dataset := match_legacy_dataset(indexed_dataset, self.run):
            return legacy_dataset
        try:
            dataset = remove_cross_split_duplicates(indexed_dataset)
        except UserError:  # training rejects this dataset too, so it is not the run's
            return None
        return dataset if is_dataset_of_run(dataset, self.run) else None

    def _find_training_digests(self) -> set[str] | None:
        """Return the training images' digests from trained_on.txt or the original dataset, or None if unknown."""
        if digests := read_training_digests(self.run):
            return digests
        try:
            return set(cast(FileSplit, self.original_dataset.train).get_digests())
        except UserError:  # the data is missing or changed; `read_external_test_set` notes the skipped check
            return None
