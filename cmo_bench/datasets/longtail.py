"""Subsample a balanced dataset to a long-tailed class distribution."""

import numpy as np
from numpy.typing import NDArray

from cmo_bench.errors import UserError


def compute_class_counts(
    max_count: int, class_count: int, imbalance_factor: float, profile: str = "exponential"
) -> list[int]:
    """Return image counts that fall from `max_count` to `max_count / imbalance_factor`, exponentially or in a step."""
    labels = range(class_count)
    if profile == "step":
        counts = [max_count if label < class_count // 2 else int(max_count / imbalance_factor) for label in labels]
    else:
        counts = [int(max_count * (1 / imbalance_factor) ** (label / (class_count - 1))) for label in labels]
    if empty_class_count := counts.count(0):
        raise UserError(
            f"dataset.imbalance_factor={imbalance_factor:g} leaves {empty_class_count} of {class_count} classes empty. "
            f"The largest factor that works is {max_count}."
        )
    return counts


def shuffle_indices_by_class(labels: NDArray[np.int64], class_count: int, seed: int) -> list[NDArray[np.int64]]:
    """Return each class's indices, shuffled with the generator and order that define the standard subsets."""
    rng = np.random.RandomState(seed)
    end_offsets = np.cumsum(np.bincount(labels, minlength=class_count))
    return [rng.permutation(indices) for indices in np.split(np.argsort(labels, kind="stable"), end_offsets[:-1])]
