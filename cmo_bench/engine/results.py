"""From predictions to the files that finish a run."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import nn

from cmo_bench.datasets.dataset import Dataset, FileSplit
from cmo_bench.metrics import Predictions, ShotGroups, compute_macro_interval, compute_metrics
from cmo_bench.runs import RunDirectory
from cmo_bench.storage import format_csv, write_file


def compute_split_metrics(predictions: dict[str, Predictions], dataset: Dataset, groups: ShotGroups) -> dict[str, Any]:
    scores = {
        split: compute_metrics(split_predictions, dataset.splits[split].labels, groups)
        for split, split_predictions in predictions.items()
    }
    return {
        "test": scores.get("test"),
        "validation": scores.get("validation"),
        "image_counts": {split: len(dataset.splits[split].labels) for split in scores},
        "macro_intervals": {
            split: compute_macro_interval(
                split_scores["per_class"],
                np.bincount(dataset.splits[split].labels, minlength=len(dataset.class_names)).tolist(),
            )
            for split, split_scores in scores.items()
        },
        "class_counts": groups.class_counts.tolist(),
        "class_names": dataset.class_names,
        "caveats": dataset.caveats,
    }


def write_run_results(
    run: RunDirectory,
    predictions: dict[str, Predictions],
    dataset: Dataset,
    groups: ShotGroups,
    model: nn.Module,
    seconds: float,
    environment: dict[str, Any],
    has_diverged: bool = False,
    temperature: float = 1.0,
) -> None:
    """Write the test predictions, the digests of a user's training images and, last, result.json.

    The probabilities of `predictions` must be those of the logits divided by `temperature`.
    """
    dataset.verify_unchanged()
    rows = _iter_prediction_rows(predictions["test"], dataset) if "test" in predictions else ()
    write_file(run.predictions_file, format_csv([("image", "label", "prediction", "probability"), *rows]))
    if dataset.is_custom and isinstance(dataset.train, FileSplit):
        digests = dataset.train.get_digests()
        digests += sorted(dataset.inherited_digests.difference(digests))
        write_file(run.trained_on_file, "".join(f"{digest}\n" for digest in digests))
    parameter_count = sum(parameter.numel() for parameter in model.parameters())
    run_info = {
        "temperature": temperature,
        "parameters": parameter_count,
        "seconds": seconds,
        "environment": environment,
    }
    run.write_result(
        compute_split_metrics(predictions, dataset, groups) | run_info | ({"diverged": True} if has_diverged else {})
    )


def _iter_prediction_rows(predictions: Predictions, dataset: Dataset) -> Iterator[tuple[str, str, str, float]]:
    return zip(
        dataset.test.get_image_names(),
        (dataset.class_names[label] for label in dataset.test.labels),
        (dataset.class_names[label] for label in predictions.class_indices[:, 0]),
        predictions.probabilities[:, 0].astype(float).round(6).tolist(),
        strict=True,
    )
