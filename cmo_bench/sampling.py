"""Samplers, which choose the training images that an augmentation marks as `weighted`."""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

Level = Literal["image", "class"]

CDF_BIN_COUNT = 4096  # a power of 2, so that bin edges are exact


class Sampler:
    """A subclass implements `sample_indices`.

    Args:
        labels: [N], the class of each training image.
    """

    def __init__(self, labels: NDArray[np.int64]) -> None:
        self.labels, self.class_counts = labels, np.bincount(labels)

    def sample_indices(self, rng: np.random.Generator, sample_count: int) -> NDArray[np.int64]:
        """Return `sample_count` indices of training images, taking all randomness from `rng`."""
        raise NotImplementedError

    @property
    def class_probabilities(self) -> NDArray[np.float64]:
        """[C], how often each class is sampled. The default is an estimate from ten epochs."""
        rng = np.random.default_rng(0)
        indices = np.concatenate([self.sample_indices(rng, len(self.labels)) for _ in range(10)])
        return np.bincount(self.labels[indices], minlength=len(self.class_counts)) / len(indices)


class ClassWeightedSampler(Sampler):
    """CMO's minority-weighted sampler: a class, then one of its images, with replacement.

    Args:
        labels: [N], the class of each training image.
        r: A class of n images has the weight n^−r. None uses the inverse of its effective number.
        level: Whether that weight applies to each image or to the class as a whole.
    """

    def __init__(self, labels: NDArray[np.int64], *, r: float | None = 1.0, level: Level = "image") -> None:
        super().__init__(labels)
        self._class_probabilities = compute_class_probabilities(self.class_counts, r, level)
        self._cdf = self._class_probabilities.cumsum()
        self._cdf /= self._cdf[-1]
        self._bin_edge_classes = self._cdf.searchsorted(np.arange(CDF_BIN_COUNT + 1) / CDF_BIN_COUNT, side="right")
        self._indices_by_class = np.argsort(labels, kind="stable")
        self._class_offsets = np.cumsum(self.class_counts) - self.class_counts

    @property
    def class_probabilities(self) -> NDArray[np.float64]:
        return self._class_probabilities

    def sample_indices(self, rng: np.random.Generator, sample_count: int) -> NDArray[np.int64]:
        class_indices = self._sample_classes(rng, sample_count)
        return self._indices_by_class[
            self._class_offsets[class_indices] + rng.integers(self.class_counts[class_indices])
        ]

    def _sample_classes(self, rng: np.random.Generator, sample_count: int) -> NDArray[np.int64]:
        """Equal to `rng.choice`, with a table lookup in place of its binary search where a bin has a single class."""
        samples = rng.random(sample_count)
        bin_indices = (samples * CDF_BIN_COUNT).astype(np.int64)
        class_indices = self._bin_edge_classes[bin_indices]
        is_ambiguous = class_indices != self._bin_edge_classes[bin_indices + 1]
        class_indices[is_ambiguous] = self._cdf.searchsorted(samples[is_ambiguous], side="right")
        return class_indices


class ClassCycleSampler(Sampler):
    """Visits the classes in shuffled cycles, and takes `images_per_visit` images from each one's own shuffled cycle.

    All cycles restart in every epoch.
    """

    def __init__(self, labels: NDArray[np.int64], *, images_per_visit: int) -> None:
        super().__init__(labels)
        self.images_per_visit = images_per_visit
        self._indices_by_class = np.split(np.argsort(labels, kind="stable"), self.class_counts.cumsum()[:-1])

    @property
    def class_probabilities(self) -> NDArray[np.float64]:
        return np.full(len(self.class_counts), 1 / len(self.class_counts))

    def sample_indices(self, rng: np.random.Generator, sample_count: int) -> NDArray[np.int64]:
        class_count, visit_indices = len(self.class_counts), np.arange(sample_count) // self.images_per_visit
        sample_labels = _sample_cycles(rng, np.arange(class_count), visit_indices[-1] + 1)[visit_indices]
        label_counts = np.bincount(sample_labels, minlength=class_count)
        indices = np.empty(sample_count, np.int64)
        indices[np.argsort(sample_labels, kind="stable")] = np.concatenate(
            [_sample_cycles(rng, *pair) for pair in zip(self._indices_by_class, label_counts, strict=True)]
        )
        return indices


def _sample_cycles(rng: np.random.Generator, values: NDArray[np.int64], sample_count: int) -> NDArray[np.int64]:
    """Return the first `sample_count` items of consecutive permutations of `values`."""
    cycle_count = -(-sample_count // len(values))
    return rng.permuted(np.tile(values, (cycle_count, 1)), axis=1).ravel()[:sample_count]


def compute_class_probabilities(class_counts: NDArray[np.int64], r: float | None, level: Level) -> NDArray[np.float64]:
    counts = class_counts.astype(float)
    if r is None:
        beta = 1 - 1 / counts.sum()
        log_weights = -np.log1p(-(beta**counts))
    else:
        log_weights = -r * np.log(counts)
    if level == "image":
        log_weights += np.log(counts)
    weights = np.exp(log_weights - log_weights.max())
    return weights / weights.sum()
