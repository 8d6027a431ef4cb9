"""Render the self-contained page of `evaluate --html`."""

import base64
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from cmo_bench.errors import UserError
from cmo_bench.metrics import CALIBRATION_BIN_COUNT, Predictions, compute_calibration_bin_indices
from cmo_bench.reporting.confusion import ConfusionMatrix
from cmo_bench.reporting.escaping import escape_undecodable
from cmo_bench.reporting.html_templates import render_template
from cmo_bench.reporting.summary import format_corrections, format_zero_recall_classes

MAX_LABELED_CLASS_COUNT = 20
THUMBNAIL_SIZE = 256
MAX_LOSSLESS_SIZE = 64  # the browser enlarges smaller images, which would show JPEG artifacts
GENERATOR = "cmo-bench evaluate"


class Example(NamedTuple):
    name: str
    thumbnail: str  # a data URL
    label: int
    predicted_label: int
    probability: float  # of `predicted_label`


@dataclass(frozen=True, kw_only=True)
class ErrorAnalysis:
    """The content of the page."""

    title: str
    result: Mapping[str, Any]  # as `evaluate --json` prints it
    labels: NDArray[np.int64]  # of the test split
    predictions: Predictions
    mistakes: Sequence[Example]
    suspects: Sequence[Example]
    suspects_error: str | None  # why the training labels were not checked


class ClassScores(NamedTuple):
    """Percentages are None where they are undefined."""

    name: str
    precision: float | None
    recall: float | None
    f1: float | None
    support: int
    training_count: int


class CalibrationBin(NamedTuple):
    lower_bound: float
    image_count: int
    confidence: float
    accuracy: float


def validate_page_path(output_path: Path) -> None:
    """Refuse to replace a file that is not an earlier page, since it may belong to the dataset or the run."""
    if output_path.exists():
        with output_path.open("rb") as file:
            header = file.read(512)
        if header and f'content="{GENERATOR}"'.encode() not in header:
            raise UserError(f"{output_path} exists, and evaluate did not write it. Delete it or choose another --html.")


def encode_thumbnail(image: Image.Image) -> str:
    """Shrink the RGB `image` in place, and return it as a data URL without its metadata."""
    image.thumbnail((THUMBNAIL_SIZE, THUMBNAIL_SIZE))
    image.info.clear()
    buffer, image_format = io.BytesIO(), "png" if max(image.size) <= MAX_LOSSLESS_SIZE else "jpeg"
    image.save(buffer, image_format)
    return f"data:image/{image_format};base64,{base64.b64encode(buffer.getvalue()).decode()}"


def render_error_page(analysis: ErrorAnalysis) -> str:
    result, labels, predicted_labels = analysis.result, analysis.labels, analysis.predictions.class_indices[:, 0]
    class_names = [escape_undecodable(name) for name in result["class_names"]]
    class_order = np.argsort(-np.array(result["class_counts"]), kind="stable")
    matrix = ConfusionMatrix.from_labels(labels, predicted_labels)
    is_matrix_small = len(class_names) <= MAX_LABELED_CLASS_COUNT
    labeled_classes = (
        class_order.tolist() if is_matrix_small else matrix.find_most_confused_classes(MAX_LABELED_CLASS_COUNT)
    )
    class_scores = _compute_class_scores(result, labels, predicted_labels)

    return render_template(
        "error_page.html",
        generator=GENERATOR,
        analysis=analysis,
        result=result,
        class_names=class_names,
        corrections=format_corrections(result),
        zero_recall_classes=format_zero_recall_classes(result, "test"),
        mistake_count=int((labels != predicted_labels).sum()),
        class_scores=sorted(class_scores, key=lambda scores: (scores.recall is None, scores.recall, -scores.support)),
        labeled_classes=labeled_classes,
        labeled_rows=matrix.extract_submatrix(labeled_classes),
        full_matrix=None if is_matrix_small else _serialize_matrix(matrix, class_names, class_order),
        calibration_bins=_compute_calibration_bins(
            analysis.predictions.probabilities[:, 0], labels == predicted_labels
        ),
        calibration_bin_width=1 / CALIBRATION_BIN_COUNT,
    )


def _compute_class_scores(
    result: Mapping[str, Any], labels: NDArray[np.int64], predicted_labels: NDArray[np.int64]
) -> list[ClassScores]:
    def compute_percentage(numerator: int, denominator: int) -> float | None:
        return 100 * numerator / denominator if denominator else None

    class_names = result["class_names"]
    count_columns = [
        np.bincount(values, minlength=len(class_names)).tolist()
        for values in (labels[labels == predicted_labels], predicted_labels, labels)
    ]
    return [
        ClassScores(
            name,
            precision=compute_percentage(correct_count, predicted_count),
            recall=compute_percentage(correct_count, support),
            f1=compute_percentage(2 * correct_count, predicted_count + support),
            support=support,
            training_count=training_count,
        )
        for name, training_count, correct_count, predicted_count, support in zip(
            class_names, result["class_counts"], *count_columns, strict=True
        )
    ]


def _compute_calibration_bins(confidences: NDArray[np.float32], is_correct: NDArray[np.bool_]) -> list[CalibrationBin]:
    bin_indices = compute_calibration_bin_indices(confidences)
    return [
        CalibrationBin(
            index / CALIBRATION_BIN_COUNT,
            int(mask.sum()),
            float(confidences[mask].mean()),
            float(is_correct[mask].mean()),
        )
        for index in range(CALIBRATION_BIN_COUNT)
        if (mask := bin_indices == index).any()
    ]


def _serialize_matrix(matrix: ConfusionMatrix, class_names: list[str], class_order: NDArray[np.intp]) -> dict[str, Any]:
    """Return the data of confusion_matrix.js, whose rows and columns are in `class_order`."""
    ranks = np.argsort(class_order)
    return {
        "names": [class_names[label] for label in class_order],
        "rows": ranks[matrix.labels].tolist(),
        "columns": ranks[matrix.predicted_labels].tolist(),
        "counts": matrix.counts.tolist(),
    }
