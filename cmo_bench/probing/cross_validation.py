"""Choose a head's regularization and temperature on out-of-fold and validation predictions."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cmo_bench.probing.calibration import fit_temperature
from cmo_bench.probing.solvers import LinearClassifier, get_chunk_size, iter_discriminants, iter_logistic_regressions

HeadType = Literal["auto", "logistic", "lda"]
Solver = Callable[[Tensor, Tensor, int, Sequence[float]], Iterator[LinearClassifier]]

FOLD_COUNT = 5
SELECTION_IMAGE_COUNT = 2000  # more held-out images than this hardly change the choice
MAX_LOGISTIC_ELEMENTS = 20_000_000  # images × classes, above which `auto` uses the closed-form solver
SOLVERS: dict[str, Solver] = {"logistic": iter_logistic_regressions, "lda": iter_discriminants}
# From strong to weak. Without held-out images, the middle one is used.
REGULARIZATIONS = {"logistic": (3, 1, 0.3, 0.1, 0.03, 0.01, 0.003, 0.001, 0.0001), "lda": (100, 10, 3, 1, 0.1, 0.01)}


class LabeledFeatures(NamedTuple):
    features: Tensor  # [N, D], or [experts, N, D] as extracted
    labels: Tensor  # [N]
    groups: np.ndarray | None = None  # [N]; images with equal values, such as near-duplicates, share a fold


@dataclass(frozen=True)
class FittedHead:
    classifier: LinearClassifier
    head_type: str
    regularization: float
    temperature: float
    held_out_count: int  # the predictions that chose the regularization and the temperature


def fit_head(
    train: LabeledFeatures,
    validation: LabeledFeatures | None,
    class_count: int,
    *,
    head_type: HeadType = "auto",
    regularization: float | Literal["auto"] = "auto",
    seed: int = 0,
) -> FittedHead:
    """Fit a head to all of `train`, with the regularization that gives the lowest calibrated held-out loss."""
    if head_type == "auto":
        head_type = "logistic" if len(train.labels) * class_count <= MAX_LOGISTIC_ELEMENTS else "lda"
    solve = SOLVERS[head_type]
    candidates: Sequence[float] = REGULARIZATIONS[head_type] if regularization == "auto" else [regularization]
    rng = np.random.default_rng(seed)

    # Each path yields one classifier per candidate, and has the images that it is scored on.
    paths = [solve(train.features, train.labels, class_count, candidates)]
    held_out = [_sample_images(validation or LabeledFeatures(train.features[:0], train.labels[:0]), rng)]
    fold_count = math.ceil(FOLD_COUNT * min(SELECTION_IMAGE_COUNT / len(train.labels), 1))
    for fit_rows, held_out_rows in list(iter_folds(train, class_count, rng))[:fold_count]:
        paths.append(solve(train.features[fit_rows], train.labels[fit_rows], class_count, candidates))
        held_out.append(
            _sample_images(LabeledFeatures(train.features[held_out_rows], train.labels[held_out_rows]), rng)
        )
    labels = torch.cat([images.labels for images in held_out])
    if not len(labels):
        middle = candidates[len(candidates) // 2]
        return FittedHead(next(solve(train.features, train.labels, class_count, [middle])), head_type, middle, 1.0, 0)

    best_head, best_loss, worse_count = None, math.inf, 0
    for candidate, *classifiers in zip(candidates, *paths, strict=True):
        pairs = zip(classifiers, held_out, strict=True)
        temperature, loss = fit_temperature(
            torch.cat([fit.compute_logits(rows.features) for fit, rows in pairs]), labels
        )
        if best_head is None or loss < best_loss:
            best_head = FittedHead(classifiers[0], head_type, candidate, temperature, len(labels))
            best_loss, worse_count = loss, 0
        elif (worse_count := worse_count + 1) == 2:  # weaker regularization is also slower to fit
            break
    assert best_head
    return best_head


def iter_folds(train: LabeledFeatures, class_count: int, rng: np.random.Generator) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the rows to fit and the rows to predict. A fold keeps the images of a class that it would empty."""
    labels = train.labels.cpu().numpy()
    groups = np.arange(len(labels)) if train.groups is None else train.groups
    _, first_rows, group_indices = np.unique(groups, return_index=True, return_inverse=True)
    # Assigning the groups round-robin in class order, shuffled within each class, stratifies the folds.
    group_order = np.lexsort((rng.random(len(first_rows)), labels[first_rows]))
    fold_indices = (np.argsort(group_order) % FOLD_COUNT)[group_indices]
    for fold_index in range(FOLD_COUNT):
        is_held_out = fold_indices == fold_index
        is_held_out &= (np.bincount(labels[~is_held_out], minlength=class_count) > 0)[labels]
        if is_held_out.any():
            fit_rows, held_out_rows = (torch.from_numpy(np.flatnonzero(mask)) for mask in (~is_held_out, is_held_out))
            yield fit_rows, held_out_rows


def iter_out_of_fold_probabilities(train: LabeledFeatures, class_count: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield rows [n] of `train` with calibrated probabilities [n, C] from heads that were fitted without them."""
    head = fit_head(train, None, class_count)
    for fit_rows, held_out_rows in iter_folds(train, class_count, np.random.default_rng(0)):
        features, labels = train.features[fit_rows], train.labels[fit_rows]
        (classifier,) = SOLVERS[head.head_type](features, labels, class_count, [head.regularization])
        for rows in held_out_rows.split(get_chunk_size(class_count)):
            yield rows, (classifier.compute_logits(train.features[rows]) / head.temperature).softmax(1)


def _sample_images(images: LabeledFeatures, rng: np.random.Generator) -> LabeledFeatures:
    rows = torch.from_numpy(rng.permutation(len(images.labels))[:SELECTION_IMAGE_COUNT])
    return LabeledFeatures(images.features[rows], images.labels[rows])
