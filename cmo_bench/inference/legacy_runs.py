"""The datasets of runs from release 0.1.0, which wrote no trained_on.txt and kept cross-split duplicates."""

import dataclasses
import logging
from typing import cast

from cmo_bench.datasets.dataset import Dataset, FileSplit
from cmo_bench.jobs import is_dataset_of_run
from cmo_bench.runs import RunDirectory

log = logging.getLogger(__name__)

DUPLICATE_WARNING = "This run's splits have images in common, so its scores may be too high. Train it again."


def match_legacy_dataset(indexed_dataset: Dataset, run: RunDirectory) -> Dataset | None:
    """Return `indexed_dataset` with a warning if `run` was trained on it with its duplicates, or else None."""
    if run.trained_on_file.exists() or not indexed_dataset.has_predefined_splits:
        return None
    if not (is_dataset_of_run(indexed_dataset, run) and _has_cross_split_duplicates(indexed_dataset)):
        return None
    log.info(DUPLICATE_WARNING)
    return dataclasses.replace(indexed_dataset, notes=[*indexed_dataset.notes, DUPLICATE_WARNING])


def _has_cross_split_duplicates(dataset: Dataset) -> bool:
    split_digests = [set(cast(FileSplit, split).get_digests()) for split in dataset.splits.values()]
    return len(set().union(*split_digests)) < sum(map(len, split_digests))
