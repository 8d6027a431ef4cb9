import numpy as np
import pytest
from sklearn.metrics import balanced_accuracy_score, top_k_accuracy_score

from cmo_bench.metrics import Predictions, ShotGroups, compute_metrics


def test_metrics_match_scikit_learn():
    rng = np.random.default_rng(0)
    labels, probabilities = rng.choice(8, 500, p=np.arange(1, 9) / 36), rng.dirichlet(np.ones(8), 500)
    top_classes = np.argsort(-probabilities)[:, :5]
    groups = ShotGroups(np.array([500, 101, 100, 50, 20, 19, 5, 1]), 100, 20)
    scores = compute_metrics(
        Predictions(top_classes, np.take_along_axis(probabilities, top_classes, 1)), labels, groups
    )
    assert scores["macro"] == pytest.approx(100 * balanced_accuracy_score(labels, top_classes[:, 0]))
    assert scores["top5"] == pytest.approx(100 * top_k_accuracy_score(labels, probabilities, k=5))
    for group, class_slice in {"many": slice(0, 2), "medium": slice(2, 5), "few": slice(5, 8)}.items():
        assert scores[group] == pytest.approx(np.mean(scores["per_class"][class_slice]))


def test_undefined_metrics_are_none():
    predictions = Predictions(np.array([[0], [0], [0], [2]]), np.array([[0.9], [0.9], [0.9], [0.5]]))
    scores = compute_metrics(predictions, np.array([0, 0, 2, 2]), ShotGroups(np.array([50, 5, 50]), 100, 20))
    assert scores["per_class"] == [100, None, 50]
    assert (scores["macro"], scores["many"], scores["few"], scores["top5"]) == (75, None, None, None)
    assert scores["ece"] == pytest.approx(100 * (0.75 * (0.9 - 2 / 3) + 0.25 * 0.5))
