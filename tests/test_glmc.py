"""method=glmc and model.width."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from method_checks import assert_compiles_fullgraph, assert_step_runs_on_meta_device, build_trainer_and_batches
from support import (
    DIGITS_ARGV,
    PROJECT_DIRECTORY,
    assert_same_weights,
    compose_config,
    get_error_message,
    interrupt_after_first_epoch,
    run_cli,
    run_with_torchrun,
    train_with_cli,
)

from cmo_bench import build
from cmo_bench.config.identity import build_recipe, format_method_name
from cmo_bench.engine.divergence import detect_divergence
from cmo_bench.jobs import read_dataset
from cmo_bench.kernels.fused_resnet32 import supports_backbone
from cmo_bench.methods.batch import Batch, View
from cmo_bench.methods.glmc import ViewOutputs
from cmo_bench.mixing.base import MixContext
from cmo_bench.mixing.uncorrected_paste import UncorrectedPaste
from cmo_bench.models.resnet32 import ResNet32

REFERENCE = json.loads((PROJECT_DIRECTORY / "tests" / "vs_glmc_mislas_values.json").read_text())
INPUTS, EXPECTED = REFERENCE["glmc_inputs"], REFERENCE["glmc"]
GLMC_ARGV = (*DIGITS_ARGV, "method=glmc")


def build_glmc(class_counts, *overrides):
    config = compose_config("method=glmc", *overrides)
    return build.build_method(
        config, np.array(class_counts), build.build_model(config, len(class_counts)), torch.float32
    )


def test_loss_and_gradients_equal_reference():
    method = build_glmc(REFERENCE["class_counts"], "model=tiny")
    method.model.head = torch.nn.Identity()  # so that the features are the logits
    tensors = {name: torch.tensor([INPUTS[name]], requires_grad=True) for name in EXPECTED["gradients"]}
    outputs = [
        ViewOutputs(*(tensors[f"{name}_{view}"] for name in ("logits", *ViewOutputs._fields[1:])))
        for view in ("mixup", "cutmix")
    ]
    labels = torch.tensor([INPUTS["background_labels"], INPUTS["foreground_labels"]])
    fractions = torch.tensor([[INPUTS["background_share"]], [1 - INPUTS["background_share"]]]).expand(2, 4)
    progress = torch.tensor(INPUTS["epoch"] / INPUTS["epochs"])
    batch = Batch((View(None, None, labels, fractions),), progress, torch.arange(4), torch.ones(4))
    loss = method.compute_total_loss(outputs, method.build_target(labels, fractions, progress), batch)
    assert loss.item() == pytest.approx(EXPECTED["loss"], rel=1e-5)
    gradients = torch.autograd.grad(loss, list(tensors.values()), materialize_grads=True)
    for name, gradient in zip(tensors, gradients, strict=True):
        torch.testing.assert_close(gradient[0], torch.tensor(EXPECTED["gradients"][name]))


def test_box_equals_reference_and_ratio_is_not_corrected():
    centers = iter([INPUTS["box_centre_row"], INPUTS["box_centre_column"]])
    rng = SimpleNamespace(
        beta=lambda *_: np.array([INPUTS["background_share"]]), integers=lambda *_, size: np.full(size, next(centers))
    )
    context = MixContext(step_indices=np.zeros(1, int), is_mixed=np.ones(1, bool), height=32, width=32)
    boxes, fractions = UncorrectedPaste().sample_params(rng, context)
    assert boxes.tolist() == [EXPECTED["box_rows"] + EXPECTED["box_columns"]]
    assert fractions.tolist() == [[0.625], [0.375]]


def test_views_share_pairs_and_ratio_in_every_step():
    trainer, _ = build_trainer_and_batches("method=glmc", "method.sampling_exponent=1")
    plan = trainer.planner.plan_epoch(0)
    blended, pasted = plan.views
    assert plan.is_mixed.all()
    assert np.array_equal(blended.image_indices, pasted.image_indices)
    assert np.array_equal(blended.mix_params.label_fractions, pasted.mix_params.label_fractions)
    assert blended.crop_seed != pasted.crop_seed
    assert np.array_equal(np.bincount(blended.labels[0]), trainer.dataset.class_counts)
    assert np.bincount(blended.labels[1]) == pytest.approx(np.full(10, 40.5), abs=20)


def test_published_network_parameter_count():
    method = build_glmc([5] * 100, "model.width=64")
    assert sum(parameter.numel() for parameter in method.parameters()) == 7_484_424


def test_only_a_nonstandard_width_changes_the_recipe_and_disables_the_kernels():
    assert build_recipe(compose_config("model.width=16")) == build_recipe(compose_config())
    assert "resnet32-w64" in format_method_name(build_recipe(compose_config("model.width=64")))
    assert build_recipe(compose_config("model=tiny", "model.width=16"))["model.width"] == 16
    assert [supports_backbone(ResNet32(width=width)) for width in (8, 16, 32)] == [False, True, False]
    assert "model.width must be a multiple of 4" in get_error_message("plan", "dataset=digitslt", "model.width=10")


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("dataset=cifar100lt", (200, 64, 0.01, 5e-3, 0, 1.2, 4)),
        ("dataset=cifar10lt", (200, 64, 0.01, 5e-3, 0, 1.2, 4)),
        ("dataset.imbalance_factor=50", (200, 64, 0.01, 5e-3, 0.2, 1.2, 6)),
        ("dataset.imbalance_factor=10", (200, 64, 0.01, 5e-3, 0.2, 1.2, 4)),
        ("dataset.imbalance_factor=25", (200, 64, 0.01, 5e-3, 0.2, 1.2, 6)),  # nearer to 50 than to 10 by ratio
        ("method.consistency_weight=2", (200, 64, 0.01, 5e-3, 0, 1.2, 2)),
        ("dataset=imagenetlt", (135, 120, 0.1, 2e-4, 0.2, 1, 10)),
        ("dataset=inat2018", (120, 128, 0.1, 1e-4, 0.2, 1, 10)),
    ],
)
def test_recipe_constants(override, expected):
    config = compose_config("method=glmc", override)
    trainer, optimizer = config.trainer, config.optimizer
    constants = (config.method[name] for name in ("sampling_exponent", "label_exponent", "consistency_weight"))
    assert (trainer.epochs, trainer.batch_size, optimizer.lr, optimizer.weight_decay, *constants) == expected
    assert (config.augmentation.kind, config.schedule.kind) == ("none", "cosine")
    expected_transform = ("basic", None) if config.transform.size == 32 else ("blur", 0.4)
    assert (config.transform.kind, config.transform.jitter) == expected_transform


def test_fine_tuning_preset_keeps_cross_entropy():
    assert compose_config("method=glmc", "dataset=folder", "dataset.root=photos").loss["kind"] == "ce"


@pytest.mark.parametrize("override", ["augmentation=cmo", "augmentation=ros", "reweight=drw"])
def test_other_rebalancing_raises_error(override):
    assert f"Use {override.partition('=')[0]}=none" in get_error_message(*GLMC_ARGV, override)


def test_step_has_no_host_dependency():
    assert_step_runs_on_meta_device("method=glmc")
    assert_compiles_fullgraph("method=glmc")


def test_resumed_and_two_rank_runs_match_uninterrupted_run(monkeypatch):
    argv = (*GLMC_ARGV, "trainer.batch_size=101", "trainer.eval_every=1")
    expected = train_with_cli(*argv, "out=uninterrupted")
    interrupt_after_first_epoch(monkeypatch, *argv)
    assert_same_weights(train_with_cli(*argv), expected)
    assert_same_weights(run_with_torchrun(2, *argv), expected, tolerance=1e-5)


def test_divergence_check_uses_the_scale_of_the_plain_loss():
    trainer, _ = build_trainer_and_batches("method=glmc", "trainer.epochs=3")
    losses = [trainer.train_epoch(epoch)["classification_loss"] for epoch in range(3)]
    assert losses[0] == pytest.approx(np.log(10), rel=0.2)
    assert not detect_divergence(trainer, losses)
    assert detect_divergence(trainer, [losses[0], 50, 2.3])


def test_plan_and_preview_show_the_mixing():
    output = run_cli("plan", *GLMC_ARGV).stdout
    assert "method=glmc mixes every step" in output
    assert "share of foregrounds" in output
    config = compose_config("dataset=digitslt", "model=tiny", "method=glmc")
    blended, pasted, _ = build.iter_preview_samples(config, read_dataset(config.dataset), 3)
    assert np.array_equal(blended.label_fractions, pasted.label_fractions)
    assert 0 < blended.label_fractions[0] < 1
    assert not torch.equal(blended.image, pasted.image)
