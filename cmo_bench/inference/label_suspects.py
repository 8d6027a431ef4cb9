"""Training images whose labels look wrong: a probe that was fitted without them prefers another class."""

import contextlib
import heapq
from typing import NamedTuple

from torch.nn import functional as F

from cmo_bench import build
from cmo_bench.datasets.dataset import Dataset
from cmo_bench.inference.trained_model import TrainedModel
from cmo_bench.probing.cross_validation import iter_out_of_fold_probabilities


class LabelSuspect(NamedTuple):
    index: int  # type: ignore[assignment]  # into the training split
    label: int
    predicted_label: int  # the most probable other class
    probability: float  # of `predicted_label`


def find_label_suspects(model: TrainedModel, dataset: Dataset, count: int) -> list[LabelSuspect]:
    """Return the `count` images with the highest ratio of another class's probability to their label's."""
    config, runtime = model.config, model.runtime
    with model.activate(), contextlib.closing(build.build_source(config, dataset, runtime.device)) as source:
        extractor = build.build_feature_extractor(config, dataset, runtime, model.classifier, source)
        train = extractor.load_features("train")
        assert train
        train = train._replace(features=F.normalize(train.features.transpose(0, 1).flatten(1)))
        scored_suspects: list[tuple[float, LabelSuspect]] = []
        for rows, probabilities in iter_out_of_fold_probabilities(train, len(dataset.class_names)):
            labels = train.labels[rows]
            other_probabilities, other_labels = probabilities.scatter(1, labels[:, None], -1).max(1)
            ratios = other_probabilities / probabilities.gather(1, labels[:, None])[:, 0].clamp_min(1e-30)
            columns = (column.tolist() for column in (rows, labels, other_labels, other_probabilities))
            scored_suspects += zip(ratios.tolist(), map(LabelSuspect, *columns), strict=True)
    return [suspect for _, suspect in heapq.nlargest(count, scored_suspects)]
