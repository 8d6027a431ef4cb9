"""method=bcl and method=proco. contrastive_values.json holds float64 results of the authors' code."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from method_checks import assert_compiles_fullgraph, assert_step_runs_on_meta_device, build_trainer_and_batches
from support import (
    CUSTOM_DIRECTORY,
    DIGITS_ARGV,
    FILES_ARGV,
    PROJECT_DIRECTORY,
    assert_same_weights,
    compose_config,
    create_imagenet_tree,
    get_error_message,
    interrupt_after_first_epoch,
    load_weights,
    read_csv,
    read_result,
    run_cli,
    run_with_torchrun,
    train_with_cli,
)
from torch import nn
from torch.nn import functional as F

from cmo_bench import build
from cmo_bench.config.compose import ConfigComposer
from cmo_bench.methods.batch import Batch, View
from cmo_bench.methods.proco import compute_vmf_logits

REFERENCE = json.loads((PROJECT_DIRECTORY / "tests" / "contrastive_values.json").read_text())
METHODS = ("bcl", "proco")


def build_method(class_counts, *overrides):
    config = compose_config(*overrides)
    return build.build_method(
        config, np.array(class_counts), build.build_model(config, len(class_counts)), torch.float32
    )


def compute_reference_step(method, inputs):
    """Run `method` on given network outputs, padded into features. Return its loss, their gradients and the batch."""
    leaves = {
        name: torch.tensor(inputs[name], requires_grad=True) for name in ("logits", "projections_1", "projections_2")
    }
    class_count, projection_size = leaves["logits"].shape[1], leaves["projections_1"].shape[1]
    features = torch.cat([F.pad(values, (0, projection_size - values.shape[1])) for values in leaves.values()])
    method.extract_features = lambda images: features[None]
    method.model.compute_expert_logits = lambda features: features[..., :class_count]
    method.projection_head = nn.Identity()
    labels, size = torch.tensor([inputs["labels"]]), len(inputs["labels"])
    view = View(torch.zeros(1, size, 3, 1, 1, dtype=torch.uint8), torch.zeros(size, 0), labels, torch.ones(1, size))
    batch = Batch((view,) * 3, torch.zeros(()), torch.arange(size), torch.ones(size))
    loss = method(batch)
    loss.backward()
    return loss.item(), {name: values.grad for name, values in leaves.items()}, batch


def assert_same_gradients(actual, expected, tolerance):
    expected = {name: torch.tensor(values) for name, values in expected.items()}
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("expected", REFERENCE["bcl"]["results"])
def test_bcl_matches_official_loss_and_gradients(expected):
    inputs = REFERENCE["bcl"]["inputs"]
    settings = (
        f"method.{key}={expected[key]}" for key in ("temperature", "classification_weight", "contrastive_weight")
    )
    method = build_method(REFERENCE["class_counts"], "method=bcl", "model=tiny", *settings)
    method.prototype_head = nn.Identity()
    method.model.head.weight = nn.Parameter(torch.tensor([inputs["prototypes"]]))
    loss, gradients, _ = compute_reference_step(method, inputs)
    assert loss == pytest.approx(expected["loss"], abs=1e-5)
    assert_same_gradients(gradients | {"prototypes": method.model.head.weight.grad[0]}, expected["gradients"], 1e-5)


def test_proco_matches_official_loss_and_gradients_over_three_epochs():
    inputs = REFERENCE["proco"]["inputs"]
    method = build_method(REFERENCE["class_counts"], "method=proco", "model=tiny", "method.projection_size=32")
    method.initial_means.copy_(0.9 * F.normalize(torch.tensor(inputs["initial_directions"])))
    epoch = None
    for step_inputs, expected in zip(inputs["batches"], REFERENCE["proco"]["results"], strict=True):
        if step_inputs["epoch"] != epoch:
            method.start_epoch(epoch := step_inputs["epoch"])
        loss, gradients, batch = compute_reference_step(method, step_inputs)
        method.finish_step(batch)
        assert loss == pytest.approx(expected["loss_with_exact_bessel"], abs=2e-5)
        assert loss == pytest.approx(expected["loss"], abs=3e-5)
        assert_same_gradients(gradients, expected["gradients"], 2e-4)


def compute_exact_log_normalizer(arguments, order):
    """log I(x) − order·log x up to a constant, from the Bessel function's power series, in float64."""
    indices = torch.arange(60_000, dtype=torch.float64)
    log_terms = 2 * indices * (arguments[..., None] / 2).log() - (indices + 1).lgamma() - (indices + order + 1).lgamma()
    return log_terms.logsumexp(-1)


@pytest.mark.parametrize(
    ("dimension", "temperature", "tolerance"), [(32, 0.1, 2e-4), (128, 0.1, 1e-5), (1024, 0.07, 1e-5)]
)
def test_vmf_logits_and_derivatives_match_power_series(dimension, temperature, tolerance):
    concentrations = torch.tensor([1e-3, 5, 20, 50, 150, 600, 5000, 1e5])
    cosines = torch.tensor([-1, 0, 0.5, 1])[:, None].repeat(1, len(concentrations)).requires_grad_()
    actual = compute_vmf_logits(cosines, concentrations, dimension, temperature)
    kappa, order = concentrations.double(), dimension / 2 - 1
    norms = (kappa**2 + 2 * kappa * cosines.double() / temperature + temperature**-2).sqrt()
    expected = compute_exact_log_normalizer(norms, order) - compute_exact_log_normalizer(kappa, order)
    torch.testing.assert_close(actual, expected.float(), rtol=0, atol=tolerance)
    actual_derivatives, expected_derivatives = (
        torch.autograd.grad(logits.sum(), cosines) for logits in (actual, expected)
    )
    torch.testing.assert_close(actual_derivatives, expected_derivatives, rtol=0, atol=2 * tolerance)


@pytest.mark.parametrize(("name", "expected"), [("bcl", 669_940), ("proco", 569_972)])
def test_parameter_count_matches_official_model(name, expected):
    method = build_method([10] * 100, f"method={name}")
    assert sum(parameter.numel() for parameter in method.parameters()) == expected


@pytest.mark.parametrize(("name", "expected"), [("bcl", (2 / 64) ** 0.5), ("proco", (1 / 3 / 64) ** 0.5)])
def test_initial_head_has_official_standard_deviation(name, expected):
    model = build.build_initial_model(compose_config(f"method={name}"), list(map(str, range(100))))
    assert model.head.weight.std().item() == pytest.approx(expected, rel=0.05)


def test_proco_keeps_the_head_of_a_source_run():
    source = train_with_cli(*DIGITS_ARGV, "trainer.epochs=1")
    overrides = {"source": str(source), "method": "proco"}
    config = ConfigComposer(CUSTOM_DIRECTORY, trust=True)(overrides)
    model = build.build_initial_model(config, read_result(source)["class_names"])
    assert torch.equal(model.head.weight, load_weights(source)["head.weight"])


@pytest.mark.parametrize("name", METHODS)
def test_step_supports_cuda_graphs_and_compilation(name):
    assert_step_runs_on_meta_device(f"method={name}", "augmentation=cmo")
    assert_compiles_fullgraph(f"method={name}")


@pytest.mark.parametrize(
    ("name", "dataset", "epochs", "lr", "weight_decay", "weights", "view_transform"),
    [
        ("bcl", "cifar100lt", 200, 0.15, 5e-4, (2, 0.6), "mocov2"),
        ("bcl", "cifar10lt", 200, 0.15, 5e-4, (2, 0.6), "mocov2"),
        ("bcl", "imagenetlt", 90, 0.1, 5e-4, (1, 0.35), "simclr"),
        ("bcl", "inat2018", 100, 0.2, 1e-4, (1, 0.35), "simclr"),
        ("proco", "cifar100lt", 200, 0.3, 2e-4, (1, 1), "simclr"),
        ("proco", "cifar10lt", 200, 0.3, 2e-4, (1, 1), "simclr"),
        ("proco", "imagenetlt", 90, 0.1, 5e-4, (1, 1), "simclr"),
        ("proco", "inat2018", 90, 0.2, 1e-4, (1, 1), "simclr"),
    ],
)
def test_recipes_have_published_constants(name, dataset, epochs, lr, weight_decay, weights, view_transform):
    config = compose_config(f"method={name}", f"dataset={dataset}")
    method, trainer, schedule = config.method, config.trainer, config.schedule
    assert (trainer.epochs, config.optimizer.lr, config.optimizer.weight_decay) == (epochs, lr, weight_decay)
    assert (trainer.batch_size, trainer.drop_last) == (256, name == "proco")
    assert (method["classification_weight"], method["contrastive_weight"]) == weights
    assert (config.transform.kind, method["view_transform"]) == ("autoaugment", view_transform)
    assert (config.loss["kind"], config.augmentation.kind) == ("bsce", "none")
    heads = (config.model["head"], method["hidden_size"], method["projection_size"], method["temperature"])
    if dataset.startswith("cifar"):
        assert heads == ("linear", 512, 128, 0.1)
        assert (schedule.kind, schedule.warmup, schedule.milestones, schedule.gamma) == ("step", 0.025, [0.8, 0.9], 0.1)
    else:
        assert heads == ("cosine", 2048, 1024, 0.07)
        assert (schedule.kind, schedule.warmup, config.model["scale"]) == ("cosine", 0, 30)


def test_cmo_mixes_only_the_classified_view():
    trainer, batches = build_trainer_and_batches("method=proco", "augmentation=cmo", "augmentation.prob=1")
    batch, inputs = next(batches), []
    trainer.model.backbone.register_forward_pre_hook(lambda _, arguments: inputs.extend(arguments))
    trainer.method(batch)
    (images,) = inputs
    backgrounds = [trainer.model.normalize_images(view.images[0] / 255) for view in batch.views]
    assert list(map(torch.equal, images.chunk(3), backgrounds)) == [False, True, True]
    assert not torch.equal(*backgrounds[1:])
    assert all(torch.equal(view.labels, batch.views[0].labels[:1]) for view in batch.views[1:])


def test_proco_state_ignores_the_second_pass_of_sam():
    totals = []
    for radius in (0, 0.5):
        trainer, batches = build_trainer_and_batches("method=proco", f"optimizer.sam_radius={radius}")
        batch = next(batches)
        trainer.executor(batch, torch.tensor([0.1]))
        totals.append(trainer.method.epoch_totals)
    assert torch.equal(*totals)
    assert torch.equal(totals[0][:, -1], 2.0 * batch.views[0].labels[0].bincount(minlength=10))


@pytest.mark.parametrize("name", METHODS)
def test_resumed_run_is_bit_exact(name, monkeypatch):
    argv = (*DIGITS_ARGV, f"method={name}", "trainer.batch_size=128", "trainer.eval_every=1")
    interrupt_after_first_epoch(monkeypatch, *argv)
    assert "Resuming at epoch 1" in run_cli(*argv).stderr
    assert_same_weights(train_with_cli(*argv), train_with_cli(*argv, "out=uninterrupted"))


def test_two_ranks_match_one_rank():
    # 405 images leave a last batch of one, so one rank has only padding rows.
    overrides = ("method=bcl", "method._target_=contrastive_sum.ContrastiveSum", "augmentation=cmo")
    argv = (*DIGITS_ARGV, *overrides, "optimizer.lr=0.002", "trainer.batch_size=101")
    assert_same_weights(train_with_cli(*argv), run_with_torchrun(2, *argv), tolerance=1e-5)


def test_trains_on_image_files():
    root = create_imagenet_tree(Path("imagenet"))
    argv = ("dataset=imagenetlt", f"dataset.root={root}", "method=proco", *FILES_ARGV, "method.hidden_size=8")
    (row,) = read_csv((train_with_cli(*argv) / "metrics.csv").read_text())
    assert float(row["contrastive_loss"]) > 0
    assert float(row["loss"]) == pytest.approx(float(row["classification_loss"]) + float(row["contrastive_loss"]), 1e-3)


@pytest.mark.parametrize(
    ("override", "expected"),
    [("loss=ride", "ProCo needs model.experts=1, not 3"), ("method.projection_size=8", "must be at least 32, not 8")],
)
def test_unsupported_setting_raises_error(override, expected):
    assert expected in get_error_message(*DIGITS_ARGV, "method=proco", override)
