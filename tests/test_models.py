import pytest
import torch
from support import OFFICIAL_VALUES, compose_config

from cmo_bench.build import build_model
from cmo_bench.errors import UserError
from cmo_bench.models.activation_maps import compute_activation_map
from cmo_bench.models.corrections import CorrectedClassifier, Corrections
from cmo_bench.optim.muon import Muon, validate_kernels

PARAMETER_COUNTS = [
    ("loss=ce", 100, OFFICIAL_VALUES["parameters"]["resnet32"]),
    ("loss=ldam", 100, OFFICIAL_VALUES["parameters"]["resnet32_cosine_head"]),
    ("loss=ride", 100, OFFICIAL_VALUES["parameters"]["ride_resnet32_3_experts"]),
    # From torchvision's documentation.
    ("model=resnet18", 1000, 11_689_512),
    ("model=resnet50", 1000, 25_557_032),
    ("model=resnet152", 1000, 60_192_808),
    ("model=resnext50", 1000, 25_028_904),
    ("model=wide_resnet50", 1000, 68_883_240),
]


def find_batch_norm_names(model):
    return [name for name, module in model.named_modules() if isinstance(module, torch.nn.BatchNorm2d)]


@pytest.mark.parametrize(("override", "class_count", "expected"), PARAMETER_COUNTS)
def test_parameter_counts_match_reference(override, class_count, expected):
    assert (
        sum(parameter.numel() for parameter in build_model(compose_config(override), class_count).parameters())
        == expected
    )


@pytest.mark.parametrize(("model_name", "feature_count"), [("resnet18", 384), ("resnet50", 1536), ("resnext50", 1536)])
def test_large_experts_have_three_quarters_width(model_name, feature_count):
    model = build_model(compose_config("loss=ride", f"model={model_name}"), 7)
    assert model.extract_features(torch.rand(2, 3, 32, 32)).shape == (3, 2, feature_count)


@pytest.mark.parametrize(
    ("overrides", "has_batch_norm"),
    [
        ("loss=ride", True),
        ("model=resnet18", True),
        ("model=timm model.name=resnet10t", True),
        ("model=timm model.name=test_vit loss=ldam", False),
    ],
)
def test_inference_copy_folds_batch_norm_and_preserves_logits(overrides, has_batch_norm):
    model, images = build_model(compose_config(*overrides.split()), 5), torch.rand(4, 3, 32, 32)
    model(images)  # updates the BatchNorm running statistics
    folded_model = model.copy_for_inference()
    assert model.training
    assert bool(find_batch_norm_names(model)) == has_batch_norm
    # In timm's deep stem, bn1 follows a Sequential and not a convolution.
    assert find_batch_norm_names(folded_model) == (["backbone.network.bn1"] if "resnet10t" in overrides else [])
    torch.testing.assert_close(folded_model(images), model.eval()(images), atol=1e-3, rtol=1e-3)


def test_cosine_head_returns_scaled_cosine_similarity():
    head, features = build_model(compose_config("loss=ldam"), 5).head, torch.randn(1, 2, 64)
    torch.testing.assert_close(head.weight.norm(dim=-1), torch.ones(1, 5))
    torch.testing.assert_close(head(features)[0], 30 * torch.cosine_similarity(features[0, :, None], head.weight, -1))


def test_corrections_match_closed_form():
    model, images = build_model(compose_config(), 3).copy_for_inference(), torch.rand(2, 3, 32, 32)
    class_counts, logits, weight = torch.tensor([70, 20, 10]), model(images), model.head.weight[0]
    adjusted_logits = CorrectedClassifier(model, class_counts, Corrections(logit_adjust=2))(images)
    torch.testing.assert_close(adjusted_logits, logits - 2 * torch.tensor([0.7, 0.2, 0.1]).log())
    normalized_logits = CorrectedClassifier(model, class_counts, Corrections(tau_norm=0.5))(images)
    torch.testing.assert_close(
        normalized_logits, model.extract_features(images)[0] @ weight.T / weight.norm(dim=1).sqrt()
    )
    assert torch.equal(model(images), logits)


def test_muon_trains_zero_initialized_gains():
    model = build_model(compose_config("model=timm", "model.name=nf_resnet26"), 3)
    gains = [parameter for parameter in model.parameters() if parameter.ndim == 4 and not parameter.any()]
    parameters = [parameter for parameter in model.parameters() if len(parameter) <= 64 or not parameter.any()]
    optimizer = Muon([{"params": parameters}], muon_lr=0.04, lr=0.1, momentum=0.9)  # narrow layers only, for speed
    for parameter in model.parameters():
        optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    model(torch.rand(2, 3, 32, 32)).square().sum().backward()
    optimizer.step()
    assert gains
    assert all(gain.any() for gain in gains)
    assert all(parameter.isfinite().all() for parameter in model.parameters())


def test_muon_rejects_zero_initialized_kernel():
    convolution = torch.nn.Conv2d(3, 4, 3)
    torch.nn.init.zeros_(convolution.weight)
    with pytest.raises(UserError, match="cannot train weight"):
        validate_kernels(convolution)


def test_activation_map_rejects_backbone_without_feature_maps():
    model = build_model(compose_config("model=timm", "model.name=crossvit_tiny_240", "transform.size=240"), 3)
    with pytest.raises(UserError, match="no class activation map"):
        compute_activation_map(model.copy_for_inference(), torch.rand(3, 240, 240), 0)


def test_vit_activation_map_locates_outlier_patch():
    model = build_model(
        compose_config("model=timm", "model.name=test_vit", "transform.size=64"), 3
    ).copy_for_inference()
    model.backbone.network.pos_embed.zero_()
    image = torch.zeros(3, 64, 64)
    image[:, 16:32, 48:] = 1
    activation_map = compute_activation_map(model, image, 0)
    assert activation_map.shape == (4, 4)
    assert divmod(int((activation_map - activation_map.median()).abs().argmax()), 4) == (1, 3)


def test_activation_map_mean_equals_logit_without_bias():
    model, image = build_model(compose_config(), 3).copy_for_inference(), torch.rand(3, 32, 32)
    expected = model(image[None])[0, 2] - model.head.bias[0, 0, 2]
    torch.testing.assert_close(compute_activation_map(model, image, 2).mean(), expected, atol=1e-3, rtol=1e-4)
