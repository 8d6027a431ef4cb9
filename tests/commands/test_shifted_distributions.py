"""evaluate --test-distributions."""

import json
from pathlib import Path

import numpy as np
import pytest
from support import FILES_ARGV, create_image_directory, get_error_message, run_cli, train_with_cli

from cmo_bench.inference.shifted_distributions import build_distributions, score_distributions


def build_from_counts(training_counts, test_counts):
    labels = np.arange(len(training_counts))
    return build_distributions(np.array(training_counts), labels.repeat(test_counts), labels.astype(str).tolist())


@pytest.mark.parametrize(
    ("class_count", "class_size", "expected"),
    [
        (100, 100, [7166, 4932, 3876, 2956, 2486]),
        (1000, 50, [35574, 24365, 19059, 14437, 12058]),
        (365, 100, [26155, 17970, 14103, 10727, 8989]),
    ],
)
def test_image_counts_match_published_subsets(class_count, class_size, expected):
    image_counts = [item.class_weights.sum() for item in build_from_counts(range(1, class_count + 1), class_size)]
    assert image_counts == [*reversed(expected), class_count * class_size, *expected]


def test_classes_are_ranked_by_training_count_and_factors_are_limited_by_class_size():
    assert [(*item[:2], item.class_weights.tolist()) for item in build_from_counts([5, 2, 9], 3)] == [
        ("forward", 3, [1, 1, 3]),
        ("forward", 2, [2, 1, 3]),
        ("uniform", 1, [3, 3, 3]),
        ("backward", 2, [2, 3, 1]),
        ("backward", 3, [1, 3, 1]),
    ]


def test_imbalanced_test_set_uses_unrounded_weights():
    scores = score_distributions(build_from_counts([2, 9], [1, 7]), [0, 100])["scores"]
    ratios = np.array([50, 25, 10, 5, 2, 1, 1 / 2, 1 / 5, 1 / 10, 1 / 25, 1 / 50])
    assert [score["top1"] for score in scores] == pytest.approx(100 * ratios / (1 + ratios))


def test_scores_use_the_corrections(digits_run):
    argv = ("evaluate", digits_run, "--test-distributions", "--logit-adjust", "2")
    result = json.loads(run_cli(*argv, "--json").stdout)
    assert result["test_distributions"]["test_prior_known"] is False
    scores = {(s["direction"], s["imbalance_factor"]): s["top1"] for s in result["test_distributions"]["scores"]}
    forward_counts = [40, 30, 23, 18, 14, 11, 8, 6, 5, 4]
    assert scores["forward", 10] == pytest.approx(np.dot(forward_counts, result["test"]["per_class"]) / 159)
    assert scores["backward", 10] == pytest.approx(np.dot(forward_counts[::-1], result["test"]["per_class"]) / 159)
    assert scores["uniform", 1] == pytest.approx(result["test"]["macro"])
    output = run_cli(*argv).stdout
    assert "test prior unknown" in output
    assert ["backward", "10", f"{scores['backward', 10]:.2f}"] in [line.split() for line in output.splitlines()]


def test_external_test_set_needs_every_class():
    root = create_image_directory(Path("photos"), {"cat": 3, "dog": 6})
    run = train_with_cli("dataset=folder", f"dataset.root={root}", "dataset.holdout=0", *FILES_ARGV)
    argv = ("evaluate", run, "--trust", "--test-distributions", "--root", "new")
    create_image_directory(Path("new"), {"dog": 3}, first_seed=100)
    assert "1 of 2 have none: cat" in get_error_message(*argv)
    create_image_directory(Path("new"), {"cat": 1}, first_seed=200)
    result = json.loads(run_cli(*argv, "--json").stdout)
    expected = np.average(result["test"]["per_class"], weights=[1, 50])
    assert result["test_distributions"]["scores"][0]["top1"] == pytest.approx(expected)
