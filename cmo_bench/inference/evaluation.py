"""Evaluate a trained model on a dataset."""

import dataclasses
import time
from contextlib import closing
from typing import Any, NamedTuple

from cmo_bench import build
from cmo_bench.datasets.dataset import Dataset
from cmo_bench.engine.evaluation import predict_dataset
from cmo_bench.engine.results import compute_split_metrics
from cmo_bench.inference.trained_model import TrainedModel
from cmo_bench.metrics import Predictions
from cmo_bench.runs import FORMAT_VERSION


class Evaluation(NamedTuple):
    result: dict[str, Any]  # the keys of result.json, and `corrections`, `trained_on_test` and `notes`
    predictions: dict[str, Predictions]  # by split


def evaluate_model(model: TrainedModel, dataset: Dataset) -> Evaluation:
    """Score the test and validation splits of `dataset`, with the corrections of `model`."""
    start_time, config, runtime = time.perf_counter(), model.config, model.runtime
    with model.activate(), closing(build.build_source(config, dataset, runtime.device)) as source:
        predictions = predict_dataset(model.corrected_classifier, source, dataset, config.transform.size, runtime)
        environment = runtime.get_environment_info()
    result = {
        "format": FORMAT_VERSION,
        **compute_split_metrics(predictions, dataset, model.shot_groups),
        "temperature": model.temperature,
        "parameters": model.result["parameters"],
        "seconds": time.perf_counter() - start_time,
        "environment": environment,
        "corrections": dataclasses.asdict(model.corrections),
        "trained_on_test": dataset.trained_on_test,
        "notes": dataset.notes,
    }
    return Evaluation(result, predictions)
