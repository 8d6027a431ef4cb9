"""The solvers, folds and calibration, against scikit-learn and closed forms."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression
from torch.nn import functional as F

from cmo_bench.probing import cross_validation
from cmo_bench.probing.calibration import fit_temperature
from cmo_bench.probing.cross_validation import LabeledFeatures, fit_head, iter_folds
from cmo_bench.probing.solvers import iter_discriminants, iter_logistic_regressions


def sample_features(class_counts, seed=0, noise=1.0):
    labels = torch.repeat_interleave(torch.tensor(class_counts))
    centers = torch.randn(len(class_counts), 12, generator=torch.Generator().manual_seed(99))
    features = centers[labels] + noise * torch.randn(len(labels), 12, generator=torch.Generator().manual_seed(seed))
    return LabeledFeatures(F.normalize(features + 2), labels)


def test_logistic_regression_matches_scikit_learn_minus_log_counts(monkeypatch):
    monkeypatch.setattr("cmo_bench.probing.solvers.MAX_CHUNK_ELEMENTS", 100)
    features, labels, _ = sample_features([60, 20, 5])
    for penalty, classifier in zip([1, 0.1], iter_logistic_regressions(features, labels, 3, [1, 0.1]), strict=True):
        reference = LogisticRegression(C=1 / penalty, tol=1e-8).fit(features.double(), labels)
        expected = torch.from_numpy(reference.decision_function(features) - np.log([60, 20, 5])).softmax(1)
        torch.testing.assert_close(classifier.compute_logits(features).softmax(1), expected.float(), atol=0.01, rtol=0)


def test_discriminant_matches_scikit_learn_with_equal_priors():
    features, labels, _ = sample_features([40, 40, 40])
    (classifier,) = iter_discriminants(features, labels, 3, [1])
    expected = LinearDiscriminantAnalysis(solver="lsqr", shrinkage=0.5).fit(features, labels).predict_proba(features)
    # A ridge of 1 is a shrinkage of 0.5 with twice the covariance.
    assert (2 * classifier.compute_logits(features)).softmax(1).numpy() == pytest.approx(expected, abs=1e-3)


def test_temperature_recovers_the_scale_of_overconfident_logits():
    generator = torch.Generator().manual_seed(0)
    logits = 2 * torch.randn(5000, 8, generator=generator)
    labels = torch.multinomial(logits.softmax(1), 1, generator=generator)[:, 0]
    assert fit_temperature(3 * logits, labels).temperature == pytest.approx(3, rel=0.05)


def test_perfect_predictions_do_not_give_certainty():
    labels = torch.arange(10) % 2
    logits = F.one_hot(labels).float()
    assert 0.85 < (logits / fit_temperature(logits, labels).temperature).softmax(1).max() < 0.99


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 15)), min_size=1), st.integers(0, 99))
def test_folds_keep_every_class_and_predict_each_image_at_most_once(images, seed):
    labels, groups = np.array(images).T
    train = LabeledFeatures(torch.zeros(len(labels), 1), torch.from_numpy(labels), groups)
    predicted_rows = []
    for fit_rows, held_out_rows in iter_folds(train, 4, np.random.default_rng(seed)):
        fit_rows, held_out_rows = fit_rows.numpy(), held_out_rows.numpy()
        assert set(labels[fit_rows]) == set(labels)
        fitted_pairs = set(zip(labels[fit_rows], groups[fit_rows], strict=True))
        assert fitted_pairs.isdisjoint(zip(labels[held_out_rows], groups[held_out_rows], strict=True))
        predicted_rows += held_out_rows.tolist()
    assert len(set(predicted_rows)) == len(predicted_rows)


@pytest.mark.parametrize("head_type", ["logistic", "lda"])
def test_head_is_balanced_and_calibrated(head_type):
    head = fit_head(sample_features([600, 100, 20], noise=2), None, 3, head_type=head_type)
    features, labels, _ = sample_features([2000] * 3, seed=1, noise=2)
    confidences, predictions = (head.classifier.compute_logits(features) / head.temperature).softmax(1).max(1)
    assert torch.bincount(predictions).min() > 1400
    assert abs(confidences.mean() - (predictions == labels).float().mean()) < 0.06


def test_large_problem_uses_closed_form_solver(monkeypatch):
    monkeypatch.setattr(cross_validation, "MAX_LOGISTIC_ELEMENTS", 59)
    assert [fit_head(sample_features([count] * 2), None, 2).head_type for count in (14, 15)] == ["logistic", "lda"]


@pytest.mark.parametrize("head_type", ["logistic", "lda"])
def test_one_image_per_class_is_fitted_without_folds(head_type):
    train = sample_features([1, 1, 1])
    head = fit_head(train, None, 3, head_type=head_type)
    assert (head.classifier.compute_logits(train.features).argmax(1).tolist(), head.temperature) == ([0, 1, 2], 1)
