"""Top-1 accuracy under forward, uniform and backward test class distributions (Hong et al., CVPR 2021).

The classifier does not know the test prior, so its predictions do not depend on it. The expected accuracy under a
distribution is then the weighted mean of the class accuracies, and no test subset is sampled.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from tabulate import tabulate

from cmo_bench.errors import UserError, format_truncated_list
from cmo_bench.metrics import format_percent

IMBALANCE_FACTORS = (2, 5, 10, 25, 50)


class ClassDistribution(NamedTuple):
    direction: str  # forward, uniform or backward
    imbalance_factor: int
    class_weights: NDArray[Any]  # [C], by label; image counts if the test set is balanced


def build_distributions(
    training_counts: NDArray[np.int64], test_labels: NDArray[np.int64], class_names: Sequence[str]
) -> list[ClassDistribution]:
    """Return the distributions from the most forward to the most backward.

    On a balanced test set, the weights are the image counts of the published subsets, so no imbalance factor
    exceeds the class size. On any other test set, or with one image per class, the weights are not rounded.
    """
    class_count = len(class_names)
    test_counts = np.bincount(test_labels, minlength=class_count)
    if missing_names := [class_names[label] for label in np.flatnonzero(test_counts == 0).tolist()]:
        raise UserError(
            f"--test-distributions needs a test image of every class, and {len(missing_names):,} of {class_count:,} "
            f"have none: {format_truncated_list(missing_names)}.\nPass a test set that has all classes with --root."
        )
    class_size = int(test_counts.max())
    is_rounded = class_size > 1 and test_counts.min() == class_size
    factors = sorted({min(factor, class_size) if is_rounded else factor for factor in IMBALANCE_FACTORS})
    ranks = np.argsort(np.argsort(-training_counts, kind="stable"))

    def compute_weights(factor: int, class_ranks: NDArray[np.int64]) -> NDArray[Any]:
        weights = np.array([class_size * (1 / factor) ** (rank / (class_count - 1)) for rank in class_ranks.tolist()])
        return weights.astype(np.int64).clip(1) if is_rounded else weights  # 49 * (1 / 49) truncates to 0

    return [
        *(ClassDistribution("forward", factor, compute_weights(factor, ranks)) for factor in reversed(factors)),
        ClassDistribution("uniform", 1, compute_weights(1, ranks)),
        *(ClassDistribution("backward", factor, compute_weights(factor, ranks.max() - ranks)) for factor in factors),
    ]


def score_distributions(
    distributions: Sequence[ClassDistribution], class_accuracies: Sequence[float]
) -> dict[str, Any]:
    """Return the `test_distributions` value of an evaluation's result."""
    scores = [
        {"direction": direction, "imbalance_factor": factor, "top1": np.average(class_accuracies, weights=weights)}
        for direction, factor, weights in distributions
    ]
    return {"test_prior_known": False, "scores": scores}


def format_distribution_scores(result: Mapping[str, Any]) -> str:
    rows = [
        (score["direction"], score["imbalance_factor"], format_percent(score["top1"]))
        for score in result["test_distributions"]["scores"]
    ]
    table = tabulate(rows, ("distribution", "imbalance factor", "top-1"), disable_numparse=True)
    images = "training" if result["trained_on_test"] else "test"
    return f"Top-1 accuracy in percent on the reweighted {images} images, with the test prior unknown\n{table}"
