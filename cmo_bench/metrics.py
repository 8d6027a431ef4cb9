"""Accuracies in percent, from per-image predictions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

SUMMARY_METRICS = ("macro", "many", "medium", "few")
CALIBRATION_BIN_COUNT = 15
BOOTSTRAP_SAMPLE_COUNT = 4000

Scores = dict[str, Any]


class Predictions(NamedTuple):
    class_indices: NDArray[np.int64]  # [N, K], by descending probability
    probabilities: NDArray[np.float32]  # [N, K]


@dataclass(frozen=True)
class ShotGroups:
    """Classes grouped by their number of training images."""

    class_counts: NDArray[np.int64]
    many_above: int
    few_below: int

    def compute_masks(self) -> dict[str, NDArray[np.bool_]]:
        many_mask, few_mask = self.class_counts > self.many_above, self.class_counts < self.few_below
        return {"many": many_mask, "medium": ~many_mask & ~few_mask, "few": few_mask}


def compute_class_accuracies(
    is_correct: NDArray[np.bool_], labels: NDArray[np.int64], class_count: int
) -> NDArray[Any]:
    """Return each class's accuracy in percent, or NaN for a class without images."""
    image_counts = np.bincount(labels, minlength=class_count)
    return 100 * np.bincount(labels, is_correct, minlength=class_count) / np.where(image_counts, image_counts, np.nan)


def compute_metrics(predictions: Predictions, labels: NDArray[np.int64], groups: ShotGroups) -> Scores:
    """Return one split's metrics in result.json. An undefined metric is None."""
    class_count = len(groups.class_counts)
    top_k_matches = predictions.class_indices == labels[:, None]
    is_correct = top_k_matches[:, 0]
    class_accuracies = compute_class_accuracies(is_correct, labels, class_count)
    has_images = ~np.isnan(class_accuracies)
    return {
        "macro": _compute_mean_or_none(class_accuracies[has_images]),
        "top1": _compute_mean_or_none(100 * is_correct),
        "top5": _compute_mean_or_none(100 * top_k_matches[:, :5].any(axis=1)) if class_count > 5 else None,
        **{
            name: _compute_mean_or_none(class_accuracies[has_images & mask])
            for name, mask in groups.compute_masks().items()
        },
        "ece": _compute_calibration_error(predictions.probabilities[:, 0], is_correct),
        "per_class": [None if np.isnan(accuracy) else accuracy for accuracy in class_accuracies.tolist()],
    }


def compute_macro_interval(class_accuracies: Sequence[float | None], image_counts: Sequence[int]) -> list[float]:
    """Return the bounds of a 95% interval of the macro accuracy, from a smoothed bootstrap within each class.

    A plain bootstrap has no variance in a class whose images are all correct or all wrong, as a single image always
    is. So each class is resampled at its accuracy with one correct and one wrong image added. That would bias the mean
    of many small classes, so the samples are centered on the accuracy with two of each added to the whole split.
    """
    class_outcomes = [
        (round(accuracy * image_count / 100), image_count)
        for accuracy, image_count in zip(class_accuracies, image_counts, strict=True)
        if accuracy is not None
    ]
    # The classes with equal outcomes are drawn as one binomial, which keeps 10,000 classes fast.
    outcomes, multiplicities = np.unique(class_outcomes, axis=0, return_counts=True)
    (correct_counts, sizes), class_count = outcomes.T, len(class_outcomes)
    weights, smoothed_accuracies = multiplicities / class_count, (correct_counts + 1) / (sizes + 2)
    trial_counts, shape = multiplicities * sizes, (BOOTSTRAP_SAMPLE_COUNT, len(sizes))
    samples = np.random.default_rng(0).binomial(trial_counts, smoothed_accuracies, shape) / trial_counts
    center = weights @ ((correct_counts + 2 / class_count) / (sizes + 4 / class_count))
    low, high = np.quantile(center + (samples - smoothed_accuracies) @ weights, [0.025, 0.975]).clip(0, 1)
    macro_accuracy = weights @ (correct_counts / sizes)
    return [100 * float(min(low, macro_accuracy)), 100 * float(max(high, macro_accuracy))]


def compute_calibration_bin_indices(confidences: NDArray[np.float32]) -> NDArray[np.int64]:
    return np.clip(np.ceil(confidences * CALIBRATION_BIN_COUNT).astype(int) - 1, 0, CALIBRATION_BIN_COUNT - 1)


def _compute_mean_or_none(values: NDArray[Any]) -> float | None:
    return float(values.mean()) if len(values) else None


def _compute_calibration_error(confidences: NDArray[np.float32], is_correct: NDArray[np.bool_]) -> float:
    confidence_gaps = np.bincount(compute_calibration_bin_indices(confidences), confidences.astype(float) - is_correct)
    return float(100 * np.abs(confidence_gaps).sum() / len(is_correct))


def format_percent(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.2f}"


def format_summary_metrics(scores: Mapping[str, Any]) -> str:
    return "  ".join(f"{'overall' if key == 'macro' else key} {format_percent(scores[key])}" for key in SUMMARY_METRICS)
