import copy

import pytest
import torch
from support import DIGITS_ARGV, compose_config, get_error_message

from cmo_bench import build
from cmo_bench.engine.batches import iter_epoch_batches
from cmo_bench.engine.runtime import Runtime
from cmo_bench.jobs import read_dataset
from cmo_bench.optim.muon import orthogonalize_matrices

DATASET = read_dataset(compose_config("dataset=digitslt").dataset)


def build_trainer(*overrides):
    config = compose_config("dataset=digitslt", "model=tiny", *overrides)
    return build.build_trainer(config, DATASET, Runtime(device=torch.device("cpu")))


def iter_batches(trainer):
    return iter_epoch_batches(trainer.planner.plan_epoch(0), trainer.sources, trainer.runtime)


@pytest.mark.parametrize(
    ("name", "optimizer_class", "options"),
    [("sgd", torch.optim.SGD, {"momentum": 0.9}), ("adamw", torch.optim.AdamW, {})],
)
def test_parameter_groups_follow_reference_optimizer(name, optimizer_class, options):
    trainer = build_trainer(
        f"optimizer={name}",
        "optimizer.lr=0.01",
        "optimizer.weight_decay=0.1",
        "optimizer.parameter_groups=[{pattern:'model.backbone.*',lr_scale:0.1,weight_decay:0}]",
        "schedule=cosine",
        "schedule.warmup=0",
        "trainer.epochs=1",
    )
    expected = copy.deepcopy(trainer.method)
    backbone_group = {"params": expected.model.backbone.parameters(), "lr": 0.001, "weight_decay": 0}
    groups = [backbone_group, {"params": expected.model.head.parameters()}]
    optimizer = optimizer_class(groups, lr=0.01, weight_decay=0.1, **options)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, trainer.planner.steps_per_epoch)
    for batch in iter_batches(trainer):
        optimizer.zero_grad()
        expected(batch).backward()
        optimizer.step()
        scheduler.step()
    trainer.train_epoch(0)
    torch.testing.assert_close(trainer.model.state_dict(), expected.model.state_dict(), rtol=1e-4, atol=1e-5)


def test_zero_lr_scale_freezes_parameters():
    trainer = build_trainer(
        "optimizer.parameter_groups=[{pattern:'model.backbone.0.*'},{pattern:'*.weight',lr_scale:0}]"
    )
    trainer.method(next(iter_batches(trainer))).backward()
    frozen_names = {name for name, parameter in trainer.model.named_parameters() if parameter.grad is None}
    assert frozen_names == {"backbone.4.weight", "head.weight"}


def test_validation_does_not_share_frozen_parameters_between_jobs():
    model_cache = {}
    for name, trained_name in (("backbone", "head"), ("head", "backbone")):
        groups = f"optimizer.parameter_groups=[{{pattern:'model.{name}.*',lr_scale:0}}]"
        config = compose_config("dataset=digitslt", "model=tiny", groups)
        method = build.validate_components(config, DATASET.class_counts, load_weights=False, model_cache=model_cache)
        assert all(parameter.requires_grad for parameter in getattr(method.model, trained_name).parameters())


def test_freezing_every_parameter_raises_error():
    message = get_error_message(*DIGITS_ARGV, "optimizer.parameter_groups=[{pattern:'*',lr_scale:0}]")
    assert "lr_scale=0 for every trainable parameter" in message


def test_unmatched_pattern_raises_error():
    message = get_error_message(*DIGITS_ARGV, "optimizer.parameter_groups=[{pattern:'backbone.*'}]")
    assert "matches no parameter. Their names start with model.backbone, model.head" in message


@pytest.mark.parametrize("shape", [(16, 144), (64, 27)])
def test_orthogonalization_normalizes_singular_values(shape):
    matrices = torch.randn(2, *shape, generator=torch.Generator().manual_seed(0)) * torch.logspace(0, -1, shape[1])
    u, _, v = torch.linalg.svd(matrices, full_matrices=False)
    diagonal = u.mT @ orthogonalize_matrices(matrices) @ v.mT
    torch.testing.assert_close(diagonal, torch.eye(min(shape)).expand_as(diagonal), atol=0.33, rtol=0)


def test_muon_update_scales_with_lr_and_preserves_norm():
    trainer = build_trainer("model=resnet32", "optimizer.muon_lr=0.04", "optimizer.lr=0.1")
    kernel, head = trainer.model.backbone.shared.layer1[2].conv1.weight, trainer.model.head.weight
    initial_kernel, initial_head = kernel.detach().clone(), head.detach().clone()
    trainer.executor(next(iter_batches(trainer)), torch.tensor([0.05]))
    torch.testing.assert_close(kernel.norm(), initial_kernel.norm())
    assert ((kernel - initial_kernel).norm() / initial_kernel.norm()).item() == pytest.approx(0.02, rel=0.25)
    assert not torch.equal(head, initial_head)
