"""Select the τ of each post-hoc correction on the validation set."""

import dataclasses
import logging
from collections.abc import Sequence
from contextlib import closing
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cmo_bench import build
from cmo_bench.datasets.dataset import FileSplit
from cmo_bench.datasets.duplicates import remove_test_images_from_validation
from cmo_bench.engine.evaluation import iter_split_batches
from cmo_bench.errors import UserError
from cmo_bench.inference.evaluation_data import EvaluationData
from cmo_bench.inference.trained_model import TrainedModel
from cmo_bench.metrics import compute_class_accuracies
from cmo_bench.models.corrections import Corrections

log = logging.getLogger(__name__)

TAU_GRID = [step / 20 for step in range(41)]
# τ-normalization drops the bias even at τ = 0, so disabling it is a separate candidate.
TAU_CANDIDATES: dict[str, Sequence[float | None]] = {"logit_adjust": TAU_GRID, "tau_norm": [None, *TAU_GRID]}
MAX_MISSING_CLASS_FRACTION = 0.05

Tau = float | str | None  # the only valid string is "auto"


def resolve_corrections(
    model: TrainedModel, data: EvaluationData, *, logit_adjust: Tau, tau_norm: Tau, exclude_test_images: bool
) -> Corrections:
    """Replace each `auto` with the smallest τ that maximizes the validation macro accuracy.

    With `exclude_test_images`, validation images that are also in the test set of `data` are not used.
    """
    taus = {"tau_norm": tau_norm, "logit_adjust": logit_adjust}
    corrections = Corrections(**{name: tau for name, tau in taus.items() if not isinstance(tau, str)})
    if "auto" not in taus.values():
        return corrections
    with model.activate():
        feature_batches, labels = _extract_validation_features(model, data, exclude_test_images)

        def compute_macro_accuracy(candidate: Corrections) -> float:
            classifier = model.apply_corrections(candidate).corrected_classifier
            predicted_labels = torch.cat([classifier.compute_logits(batch).argmax(1) for batch in feature_batches])
            is_correct = predicted_labels.cpu().numpy() == labels
            return float(np.nanmean(compute_class_accuracies(is_correct, labels, len(model.class_names))))

        for name in (name for name, tau in taus.items() if tau == "auto"):
            candidates = [dataclasses.replace(corrections, **{name: tau}) for tau in TAU_CANDIDATES[name]]
            corrections = max(candidates, key=compute_macro_accuracy)
            option, best_tau = f"--{name.replace('_', '-')}", getattr(corrections, name)
            selection = f"Omitting {option}" if best_tau is None else f"{option} {best_tau:g}"
            log.info(f"{selection} is best on the validation set.")
    return corrections


def _extract_validation_features(
    model: TrainedModel, data: EvaluationData, exclude_test_images: bool
) -> tuple[list[Tensor], NDArray[np.int64]]:
    """Return the validation set's feature batches [experts, B, D] and labels."""
    dataset = data.dataset
    if dataset.validation is None and model.result["validation"]:  # external test images without a validation split
        dataset = data.original_dataset
    if exclude_test_images and dataset.is_custom and isinstance(dataset.validation, FileSplit):
        dataset = remove_test_images_from_validation(dataset, cast(FileSplit, data.dataset.test))
    if dataset.validation is None:
        raise UserError("auto needs a validation set, and this dataset has none. Pass τ as a number.")
    labels, class_count = dataset.validation.labels, len(model.class_names)
    missing_class_count = class_count - len(np.unique(labels))
    if missing_class_count > MAX_MISSING_CLASS_FRACTION * class_count:
        raise UserError(
            f"The validation set lacks {missing_class_count} of {class_count} classes, and auto allows at most "
            f"{MAX_MISSING_CLASS_FRACTION:.0%}. Pass τ as a number."
        )
    with closing(build.build_source(model.config, dataset, model.runtime.device)) as source:
        batches = iter_split_batches(source, "validation", len(labels), model.config.transform.size, model.runtime)
        return [model.classifier.extract_features(batch) for batch in batches], labels
