"""loss=vs, against the values of the official code."""

import json

import pytest
import torch
from support import PROJECT_DIRECTORY, compose_config

from cmo_bench.losses import BalancedSoftmax, VectorScaling, build_target, class_balanced_weights

REFERENCE = json.loads((PROJECT_DIRECTORY / "tests" / "vs_glmc_mislas_values.json").read_text())
CLASS_COUNTS, LABELS = REFERENCE["class_counts"], torch.tensor(REFERENCE["labels"])


@pytest.mark.parametrize("case", REFERENCE["vs"])
def test_loss_and_gradient_equal_reference(case):
    logits = torch.tensor(REFERENCE["logits"], requires_grad=True)
    class_weights = class_balanced_weights(CLASS_COUNTS) if case["reweighted"] else None
    target = build_target(LABELS[None], torch.ones(1, len(LABELS)), class_weights=class_weights)
    loss = VectorScaling(CLASS_COUNTS, gamma=case["gamma"], tau=case["tau"])(logits, target)
    loss.backward()
    assert loss.item() == pytest.approx(case["loss"], rel=1e-5)
    torch.testing.assert_close(logits.grad, torch.tensor(case["gradients"]["logits"]))


def test_zero_gamma_equals_balanced_softmax():
    logits = torch.tensor(REFERENCE["logits"])
    assert VectorScaling(CLASS_COUNTS, gamma=0, tau=1)(logits, LABELS) == BalancedSoftmax(CLASS_COUNTS)(logits, LABELS)


@pytest.mark.parametrize(
    ("override", "expected"),
    [("dataset=cifar100lt", (0.05, 0.75)), ("loss.gamma=0", (0, 0.75)), ("dataset=imagenetlt", (0.3, 1))],
)
def test_recipe_constants(override, expected):
    settings = compose_config("loss=vs", override).loss
    assert (settings["gamma"], settings["tau"]) == expected
