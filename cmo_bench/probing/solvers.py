"""Linear classifiers of features [N, D] whose logits assume equally frequent classes."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

MAX_CHUNK_ELEMENTS = 2**22  # of logits, so that memory does not grow with images × classes
MAX_ITERATIONS = 100


class LinearClassifier(NamedTuple):
    weight: Tensor  # [C, D]
    bias: Tensor  # [C]

    def compute_logits(self, features: Tensor) -> Tensor:
        return torch.addmm(self.bias, features, self.weight.T)


def get_chunk_size(class_count: int) -> int:
    return max(MAX_CHUNK_ELEMENTS // class_count, 1)


def iter_logistic_regressions(
    features: Tensor, labels: Tensor, class_count: int, regularizations: Sequence[float]
) -> Iterator[LinearClassifier]:
    """Fit a logistic regression for each L2 penalty, which is scikit-learn's 1/C. Each starts from the previous one.

    The loss is Balanced Softmax, so the log of the class counts is not part of the classifier's bias.
    """
    logit_offsets = torch.bincount(labels, minlength=class_count).clamp_min(1).to(features).log()
    # Centering and scaling only condition the problem. Both are undone in the classifier.
    mean = features.mean(0)
    scale = 1 / (features - mean).square().mean().sqrt().clamp_min(1e-8) / features.shape[1] ** 0.25
    inputs = torch.cat([(features - mean) * scale, features.new_ones(len(features), 1)], 1)
    chunk_size = get_chunk_size(class_count)
    chunks = list(zip(inputs.split(chunk_size), labels[:, None].split(chunk_size), strict=True))
    parameters = features.new_zeros(class_count, inputs.shape[1])  # the last column is the bias

    def compute_loss_and_gradient(penalty: Tensor) -> Tensor:
        gradient = penalty * parameters
        gradient[:, -1] = 0
        loss = (gradient * parameters).sum() / 2
        for chunk_inputs, chunk_labels in chunks:
            log_probabilities = torch.addmm(logit_offsets, chunk_inputs, parameters.T).log_softmax(1)
            loss -= log_probabilities.gather(1, chunk_labels).sum() / len(inputs)
            errors = log_probabilities.exp_().scatter_add_(1, chunk_labels, -torch.ones_like(chunk_inputs[:, :1]))
            gradient.addmm_(errors.T, chunk_inputs, alpha=1 / len(inputs))
        parameters.grad = gradient
        return loss

    for regularization in regularizations:
        penalty = regularization * scale**2 / len(features)
        optimizer = torch.optim.LBFGS(
            [parameters], max_iter=MAX_ITERATIONS, tolerance_change=1e-6, history_size=8, line_search_fn="strong_wolfe"
        )
        optimizer.step(functools.partial(compute_loss_and_gradient, penalty))
        weight = parameters[:, :-1] * scale
        yield LinearClassifier(weight, parameters[:, -1] - weight @ mean)


def iter_discriminants(
    features: Tensor, labels: Tensor, class_count: int, regularizations: Sequence[float]
) -> Iterator[LinearClassifier]:
    """Fit a linear discriminant analysis for each ridge, relative to the mean variance. The cost is O((N + C)·D²)."""
    class_counts = torch.bincount(labels, minlength=class_count).clamp_min(1)
    center = features.mean(0)
    centered = features - center
    class_means = centered.new_zeros(class_count, features.shape[1]).index_add_(0, labels, centered)
    class_means /= class_counts[:, None]
    residuals = centered - class_means[labels]
    variances, axes = torch.linalg.eigh((residuals.T @ residuals).cpu().double() / len(features))
    variances, axes = variances.clamp_min(0).to(features), axes.to(features)
    # The floor covers classes of one image each, which have no residuals.
    mean_variance = variances.mean().clamp_min(1e-3 * centered.square().mean() + 1e-12)
    for regularization in regularizations:
        weight = class_means @ axes / (variances + regularization * mean_variance) @ axes.T
        yield LinearClassifier(weight, -(weight * (class_means / 2 + center)).sum(1))
