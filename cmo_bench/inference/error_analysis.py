"""Collect the images for `evaluate --html`: the most confident mistakes, and the suspect training labels."""

import os
from pathlib import Path

import numpy as np
from PIL import Image

from cmo_bench.datasets.dataset import Dataset, FileSplit, Split
from cmo_bench.errors import UserError, format_error_summary
from cmo_bench.image_files import decode_image, read_image_bytes, wrap_image_errors
from cmo_bench.inference.evaluation import Evaluation
from cmo_bench.inference.evaluation_data import EvaluationData
from cmo_bench.inference.label_suspects import find_label_suspects
from cmo_bench.inference.trained_model import TrainedModel
from cmo_bench.reporting.error_page import ErrorAnalysis, Example, encode_thumbnail

EXAMPLE_COUNT = 24


def analyze_errors(model: TrainedModel, data: EvaluationData, evaluation: Evaluation) -> ErrorAnalysis:
    split, predictions = data.dataset.test, evaluation.predictions["test"]
    predicted_labels, confidences = predictions.class_indices[:, 0], predictions.probabilities[:, 0]
    indices = np.argsort(-confidences, kind="stable")
    mistakes = [
        _load_example(model, split, index, predicted_labels[index], confidences[index])
        for index in indices[(predicted_labels != split.labels)[indices]][:EXAMPLE_COUNT]
    ]
    try:
        suspects, suspects_error = _load_label_suspects(model, data), None
    except UserError as error:
        suspects, suspects_error = [], format_error_summary(error)
    return ErrorAnalysis(
        title=f"{model.run.read_metadata().method}, seed {model.config.seed}",
        result=evaluation.result,
        labels=split.labels,
        predictions=predictions,
        mistakes=mistakes,
        suspects=suspects,
        suspects_error=suspects_error,
    )


def _load_label_suspects(model: TrainedModel, data: EvaluationData) -> list[Example]:
    dataset = _read_training_dataset(data)
    return [
        _load_example(model, dataset.train, suspect.index, suspect.predicted_label, suspect.probability)
        for suspect in find_label_suspects(model, dataset, EXAMPLE_COUNT)
    ]


def _read_training_dataset(data: EvaluationData) -> Dataset:
    """Return the evaluated dataset or, if that is an external test set, the run's original one."""
    try:
        dataset = data.dataset if len(data.dataset.train.labels) else data.original_dataset
        dataset.require_files()
    except UserError:
        root = data.root if len(data.dataset.train.labels) else data.config.root
        raise UserError(f"The training images are not available: those at {root} are missing or changed.") from None
    return dataset


def _load_example(model: TrainedModel, split: Split, index: int, predicted_label: int, probability: float) -> Example:
    if isinstance(split, FileSplit):
        name, transform = os.fsdecode(split.paths[index]), model.transform
        path = str(Path(split.root, name))
        with wrap_image_errors(path):
            image = decode_image(read_image_bytes(path), transform.apply_exif_and_alpha, transform.max_value)
    else:
        name, image = f"image {index}", Image.fromarray(split.pixels[index].transpose(1, 2, 0))
    return Example(name, encode_thumbnail(image), int(split.labels[index]), int(predicted_label), float(probability))
