"""Sharpness-aware minimization, against a reference loop and through the command."""

import copy

import pytest
import torch
from support import (
    DIGITS_ARGV,
    assert_same_weights,
    compose_config,
    get_error_message,
    run_cli,
    run_with_torchrun,
    train_with_cli,
)
from torch.nn import functional as F

from cmo_bench import build
from cmo_bench.engine.runtime import Runtime
from cmo_bench.jobs import read_dataset
from cmo_bench.methods import Batch, View
from cmo_bench.optim.sam import SharpnessPerturbation


def test_step_matches_reference_loop():
    overrides = ("optimizer.sam_radius=0.2", "optimizer.sam_later_radii=[[0.5,0.8]]", "augmentation=none")
    config = compose_config("dataset=digitslt", "model=tiny", "model.norm=true", *overrides)
    dataset = read_dataset(config.dataset)
    trainer = build.build_trainer(config, dataset, Runtime(device=torch.device("cpu")))
    model = copy.deepcopy(trainer.model)
    parameters = list(model.parameters())
    optimizer = torch.optim.SGD(parameters, lr=0.05, momentum=0.9, weight_decay=2e-4)
    images, labels = torch.from_numpy(dataset.test.pixels[::20]), torch.from_numpy(dataset.test.labels[::20])
    view = View(images[None], torch.zeros(20), labels[None], torch.ones(1, 20))

    for progress, radius in ((0.1, 0.2), (0.4, 0.2), (0.5, 0.8)):
        loss = F.cross_entropy(model(images / 255), labels)
        gradient = torch.cat([part.flatten() for part in torch.autograd.grad(loss, parameters)])
        offsets = (radius * gradient / gradient.norm()).split([parameter.numel() for parameter in parameters])
        for parameter, offset in zip(parameters, offsets, strict=True):
            parameter.data += offset.view(parameter.shape)
        optimizer.zero_grad()
        F.cross_entropy(model(images / 255), labels).backward()
        for parameter, offset in zip(parameters, offsets, strict=True):
            parameter.data -= offset.view(parameter.shape)
        optimizer.step()

        batch = Batch((view,), torch.tensor(progress), torch.arange(20), torch.ones(20))
        assert trainer.executor(batch, torch.tensor([0.05]))["loss"].item() == pytest.approx(loss.item(), rel=1e-4)
    torch.testing.assert_close(trainer.model.state_dict(), model.state_dict(), rtol=1e-3, atol=1e-5)


def test_overflowed_gradient_keeps_parameters_finite():
    parameter = torch.ones(2, requires_grad=True)
    parameter.grad = torch.tensor([float("inf"), 3.0])
    with SharpnessPerturbation([parameter], 0.5, []).perturb_parameters(torch.zeros(()), may_overflow=True):
        assert parameter.tolist() == [1, 1.5]
    assert parameter.tolist() == [1, 1]


def test_perturbation_has_no_host_synchronization():
    parameter = torch.ones(2, device="meta", requires_grad=True)
    parameter.grad, progress = torch.ones_like(parameter), torch.zeros((), device="meta")
    with SharpnessPerturbation([parameter], 0.5, [[0.5, 1]]).perturb_parameters(progress, may_overflow=True):
        assert parameter.grad is None


def test_two_ranks_match_one_rank_with_one_box_per_image():
    argv = (*DIGITS_ARGV, "augmentation=cmo_per_image", "trainer.batch_size=101")
    argv += ("optimizer.sam_radius=0.05", "optimizer.lr=0.002")
    run_directory = train_with_cli(*argv)
    assert "-sam-" in run_directory.parent.name
    assert_same_weights(run_directory, run_with_torchrun(2, *argv), tolerance=1e-5)


@pytest.mark.parametrize(("dataset", "lr", "weight_decay"), [("imagenetlt", 0.2, 2e-4), ("inat2018", 0.1, 1e-4)])
def test_large_recipes_have_published_constants(dataset, lr, weight_decay):
    config = compose_config(f"dataset={dataset}", "experiment=sam")
    optimizer, epochs = config.optimizer, config.trainer.epochs
    assert (epochs, config.trainer.batch_size, optimizer.lr, optimizer.weight_decay) == (90, 256, lr, weight_decay)
    assert [(round(start * epochs), radius) for start, radius in optimizer.sam_later_radii] == [(5, 0.1), (60, 0.5)]
    assert (optimizer.sam_radius, config.loss["max_margin"], round(config.reweight.start * epochs)) == (0.05, 0.3, 60)
    assert (config.schedule.kind, config.transform.jitter) == ("cosine", 0.4)


def test_large_recipe_does_not_configure_other_options():
    config = compose_config("dataset=imagenetlt", "experiment=sam", "loss=ce", "reweight=cb")
    assert ("max_margin" in config.loss, config.reweight.start) == (False, 0)


@pytest.mark.parametrize(
    ("overrides", "expected"), [((), []), (("optimizer.sam_later_radii=[[0.5,0.3]]",), [[0.5, 0.3]])]
)
def test_radius_override_removes_the_later_radii_of_a_recipe(overrides, expected):
    config = compose_config("dataset=imagenetlt", "experiment=sam", *overrides, "optimizer.sam_radius=0.2")
    assert (config.optimizer.sam_radius, config.optimizer.sam_later_radii) == (0.2, expected)


def test_plan_shows_radii_or_why_they_are_unused():
    argv = ("plan", *DIGITS_ARGV, "optimizer.sam_later_radii=[[0.5,0.7]]")
    lines = run_cli(*argv, "optimizer.sam_radius=0.2").stdout.splitlines()
    assert [(line.split()[0], line.split()[-1]) for line in lines if "SAM radius" in line] == [
        ("0", "0.2"),
        ("1", "0.7"),
    ]
    result = run_cli(*argv)
    assert "SAM" not in result.stdout
    assert "optimizer.sam_later_radii has no effect with optimizer.sam_radius=0" in result.stderr


@pytest.mark.parametrize("pairs", ["[[0.5]]", "[[60,0.5]]", "[[0.8,0.1],[0.2,0.1]]"])
def test_invalid_later_radii_raise_error(pairs):
    message = get_error_message(*DIGITS_ARGV, "optimizer.sam_radius=0.1", f"optimizer.sam_later_radii={pairs}")
    assert "[progress,radius] pairs" in message
