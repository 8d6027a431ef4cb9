import pytest
import torch
from support import OFFICIAL_VALUES

from cmo_bench import losses
from cmo_bench.errors import UserError

INPUTS = OFFICIAL_VALUES["inputs"]
CLASS_COUNTS = INPUTS["class_counts"]
LABELS = torch.tensor([INPUTS["background_labels"], INPUTS["foreground_labels"]])
LOSS_CLASSES = {
    "ce": losses.CrossEntropy,
    "bsce": losses.BalancedSoftmax,
    "ldam": losses.LDAM,
    "ib": losses.InfluenceBalanced,
    "ride": losses.RIDE,
}


def compute_loss_and_gradient(name, background_fraction, position=0.9, reweight_start=0.8):
    kind = name.partition("_")[0]
    leaf_logits = torch.tensor(INPUTS["logits"], requires_grad=True)
    logits = torch.stack([leaf_logits, torch.tensor(INPUTS["second_expert_logits"])]) if kind == "ride" else leaf_logits
    weights = losses.class_balanced_weights(CLASS_COUNTS) if name.endswith("reweighted") else None
    label_fractions = torch.tensor([[background_fraction] * 4, [1 - background_fraction] * 4])
    target = losses.build_target(LABELS, label_fractions, torch.tensor(position), weights, reweight_start)
    scale = 30 if kind in ("ldam", "ride") else 1
    loss = LOSS_CLASSES[kind](CLASS_COUNTS)(scale * logits, target, torch.tensor(INPUTS["features"]))
    loss.backward()
    return loss.item(), leaf_logits.grad


@pytest.mark.parametrize("name", OFFICIAL_VALUES["losses"])
def test_loss_and_gradient_match_official_values(name):
    expected = OFFICIAL_VALUES["losses"][name]
    mixed_loss, gradient = compute_loss_and_gradient(name, INPUTS["background_share"])
    assert compute_loss_and_gradient(name, 1.0)[0] == pytest.approx(expected["unmixed"], rel=1e-5)
    assert mixed_loss == pytest.approx(expected["mixed"], rel=1e-5)
    torch.testing.assert_close(gradient, torch.tensor(expected["gradient"]), atol=2e-5, rtol=1e-5)


def test_class_balanced_weights_match_official_values():
    assert losses.class_balanced_weights(CLASS_COUNTS).tolist() == pytest.approx(
        OFFICIAL_VALUES["class_balanced_weights"], rel=1e-5
    )


@pytest.mark.parametrize(
    ("name", "initial_loss_name"), [("ib", "ce"), ("ce_reweighted", "ce"), ("ride_reweighted", "ride")]
)
def test_deferred_terms_are_inactive_before_start(name, initial_loss_name):
    assert compute_loss_and_gradient(name, 0.625, position=0.49)[0] == pytest.approx(
        OFFICIAL_VALUES["losses"][initial_loss_name]["mixed"], rel=1e-5
    )


def test_reweighted_ib_loss_matches_closed_form():
    logits, labels = torch.tensor(INPUTS["logits"]), LABELS[0]
    influence = (logits.softmax(1) - torch.eye(3)[labels]).abs().sum(1) * torch.tensor(INPUTS["features"]).sum(1)
    weights = torch.tensor(OFFICIAL_VALUES["class_balanced_weights"])[labels]
    expected = (weights * -logits.log_softmax(1)[range(4), labels] * 1000 / (influence + 0.001)).mean()
    assert compute_loss_and_gradient("ib_reweighted", 1.0)[0] == pytest.approx(expected.item(), rel=1e-4)


def test_focal_loss_matches_closed_form():
    logits = torch.tensor([[0.8, 0.2], [0.5, 0.5]]).log()
    expected = (0.2**2 * 0.2231436 + 0.5**2 * 0.6931472) / 2
    assert losses.Focal([3, 1])(logits, torch.tensor([0, 1])).item() == pytest.approx(expected, rel=1e-5)


def test_focal_gradient_is_finite_at_probability_one():
    logits = torch.tensor([[200.0, 0.0]], requires_grad=True)
    losses.Focal([3, 1], gamma=0.5)(logits, torch.tensor([0])).backward()
    assert logits.grad.isfinite().all()


def test_ib_requires_position():
    with pytest.raises(ValueError, match="position"):
        losses.InfluenceBalanced(CLASS_COUNTS)(
            torch.tensor(INPUTS["logits"]), LABELS[0], torch.tensor(INPUTS["features"])
        )


@pytest.mark.parametrize(
    ("loss", "name", "invalid_value"),
    [
        (losses.Focal, "gamma", -1),
        (losses.LDAM, "scale", 0),
        (losses.LDAM, "max_margin", float("nan")),
        (losses.RIDE, "diversity", -0.45),
        (losses.RIDE, "temperature_spread", 1),
        (losses.InfluenceBalanced, "start", 100),
    ],
)
def test_loss_constructor_rejects_out_of_range_argument(loss, name, invalid_value):
    with pytest.raises(UserError, match=f"^{name} must be"):
        loss(CLASS_COUNTS, **{name: invalid_value})
