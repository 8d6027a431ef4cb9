"""A linear probe: a head that is fitted to the features of a frozen backbone."""

import logging
from typing import Literal, cast

import torch
from torch.nn import functional as F

from cmo_bench.errors import UserError
from cmo_bench.methods.base import LoadFeatures, Method, MethodContext
from cmo_bench.models.classifier import Classifier
from cmo_bench.models.heads import LinearHead, NormalizedHead
from cmo_bench.probing.cross_validation import HeadType, LabeledFeatures, fit_head
from cmo_bench.validation import Positive

log = logging.getLogger(__name__)


class Probe(Method):
    """Fits the head before epoch 0, and has no training steps.

    Args:
        head_type: Logistic regression or linear discriminant analysis. `auto` takes the latter for large problems.
        regularization: The L2 penalty or the ridge. `auto` chooses it on out-of-fold and validation predictions.
    """

    def __init__(
        self,
        context: MethodContext,
        *,
        head_type: HeadType = "auto",
        regularization: Positive | Literal["auto"] = "auto",
    ) -> None:
        super().__init__(context)
        if not isinstance(context.model.head, LinearHead):
            raise UserError("method=probe fits a bias, which model.head=cosine lacks. Set model.head=normalized.")
        self.head_type, self.regularization = head_type, regularization

    def initialize_model(self, load_features: LoadFeatures, seed: int) -> float:
        return fit_model_head(self.model, load_features, seed, self.head_type, self.regularization)


def fit_model_head(
    model: Classifier,
    load_features: LoadFeatures,
    seed: int,
    head_type: HeadType = "auto",
    regularization: float | Literal["auto"] = "auto",
) -> float:
    """Replace the weights of `model.head` with a probe's, and return the temperature that calibrates them."""
    train, validation, head = load_features("train"), load_features("validation"), model.head
    assert train
    if model.class_scales is not None:
        model.class_scales.fill_(1)
    temperatures = []
    for expert, expert_features in enumerate(train.features):
        if not isinstance(head, LinearHead):  # a cosine head has no bias, so it starts from the class means, as in LIFT
            class_sums = torch.zeros_like(head.weight[expert]).index_add_(0, train.labels, expert_features)
            head.weight[expert] = F.normalize(class_sums, dim=1)
            continue
        # A plain linear head cannot normalize each image's features, but can divide them by their mean norm.
        mean_norm = None if isinstance(head, NormalizedHead) else float(expert_features.norm(dim=1).mean()) + 1e-12
        fitted = fit_head(
            _normalize_features(train, expert, mean_norm),
            validation and _normalize_features(validation, expert, mean_norm),
            head.weight.shape[1],
            head_type=head_type,
            regularization=regularization,
            seed=seed,
        )
        head.weight[expert] = fitted.classifier.weight / (mean_norm or cast(NormalizedHead, head).scale)
        head.bias[expert] = fitted.classifier.bias
        temperatures.append(fitted.temperature)
        log.info(
            f"Fitted a head with head_type={fitted.head_type} and regularization={fitted.regularization:g}, "
            f"calibrated on {fitted.held_out_count:,} held-out predictions."
        )
    return sum(temperatures) / len(temperatures) if temperatures else 1.0


def _normalize_features(split: LabeledFeatures, expert: int, mean_norm: float | None) -> LabeledFeatures:
    features = split.features[expert]
    return split._replace(features=features / mean_norm if mean_norm else F.normalize(features))
