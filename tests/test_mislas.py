"""experiment=mislas: label-aware smoothing, the class-cycling sampler and both stages."""

import json

import numpy as np
import pytest
import torch
from support import (
    DIGITS_ARGV,
    PROJECT_DIRECTORY,
    TINY_ARGV,
    assert_same_weights,
    compose_config,
    get_error_message,
    interrupt_after_first_epoch,
    load_weights,
    read_result,
    run_cli,
    train_with_cli,
)

from cmo_bench.losses import LabelAwareSmoothing
from cmo_bench.sampling import ClassCycleSampler

REFERENCE = json.loads((PROJECT_DIRECTORY / "tests" / "vs_glmc_mislas_values.json").read_text())


@pytest.mark.parametrize("case", REFERENCE["label_aware_smoothing"])
def test_loss_and_gradients_equal_reference(case):
    inputs = {name: torch.tensor(REFERENCE[name], requires_grad=True) for name in ("logits", "class_scales")}
    settings = {name: case[name] for name in ("head_smoothing", "tail_smoothing")}
    loss_function = LabelAwareSmoothing(REFERENCE["class_counts"], **settings)
    loss = loss_function(inputs["logits"] * inputs["class_scales"], torch.tensor(REFERENCE["labels"]))
    loss.backward()
    assert loss.item() == pytest.approx(case["loss"], rel=1e-5)
    for name, tensor in inputs.items():
        torch.testing.assert_close(tensor.grad, torch.tensor(case["gradients"][name]))


def test_equal_class_sizes_get_tail_smoothing():
    logits, labels = torch.tensor(REFERENCE["logits"]), torch.tensor(REFERENCE["labels"])
    loss = LabelAwareSmoothing([7, 7, 7], head_smoothing=0.4, tail_smoothing=0.1)(logits, labels)
    torch.testing.assert_close(loss, torch.nn.functional.cross_entropy(logits, labels, label_smoothing=0.1))


def test_sampler_cycles_through_classes_and_their_images():
    labels = np.random.default_rng(0).permutation(np.repeat([0, 1, 2], [100, 17, 3]))
    indices = ClassCycleSampler(labels, images_per_visit=4).sample_indices(np.random.default_rng(0), 120)
    cycles = labels[indices].reshape(10, 3, 4)
    assert (cycles == cycles[:, :, :1]).all()
    assert (np.sort(cycles[:, :, 0]) == [0, 1, 2]).all()
    assert len(np.unique(cycles, axis=0)) > 1
    for cycle in indices[labels[indices] == 1][:34].reshape(2, 17):
        assert sorted(cycle) == np.flatnonzero(labels == 1).tolist()


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("dataset=cifar100lt", (200, 128, 2e-4, 1, "step")),
        ("dataset=imagenetlt", (180, 256, 5e-4, 0.2, "cosine")),
        ("dataset=inat2018", (200, 256, 1e-4, 0.2, "cosine")),
        ("dataset=placeslt", (90, 256, 5e-4, 0.2, "cosine")),
    ],
)
def test_first_stage_constants(override, expected):
    config = compose_config("experiment=mislas_stage1", override)
    trainer, optimizer, augmentation = config.trainer, config.optimizer, config.augmentation
    assert (
        trainer.epochs,
        trainer.batch_size,
        optimizer.weight_decay,
        augmentation.alpha,
        config.schedule.kind,
    ) == expected
    assert (augmentation.kind, optimizer.lr, config.schedule.gamma) == ("mixup", 0.1, 0.1)


@pytest.mark.parametrize(
    ("dataset", "augmentation"), [("imagenetlt", "cmo"), ("inat2018", "remix"), ("placeslt", "cmo")]
)
def test_first_stage_alpha_applies_only_to_mixup(dataset, augmentation):
    config = compose_config("experiment=mislas_stage1", f"dataset={dataset}", f"augmentation={augmentation}")
    assert config.augmentation.alpha == 1


@pytest.fixture(scope="module")
def first_stage_run(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("mislas")
    return train_with_cli(*DIGITS_ARGV, "experiment=mislas_stage1", "model.norm=true", f"out={output_directory}")


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("dataset=cifar100lt", (0.4, 0.1, 0.2)),
        ("dataset=cifar10lt", (0.4, 0.1, 0.2)),
        ("dataset.imbalance_factor=50", (0.3, 0, 0.1)),
        ("dataset.imbalance_factor=10", (0.2, 0, 0.1)),
        ("dataset=imagenetlt", (0.3, 0, 0.05)),
        ("dataset=inat2018", (0.3, 0, 0.05)),
        ("dataset=placeslt", (0.4, 0.1, 0.05)),
    ],
)
def test_second_stage_constants_follow_the_source(first_stage_run, monkeypatch, override, expected):
    source_config = compose_config("experiment=mislas_stage1", override)
    monkeypatch.setattr("cmo_bench.config.compose.load_config", lambda *_: source_config)
    config = compose_config("experiment=mislas", f"source={first_stage_run}")
    (head_group,) = config.optimizer.parameter_groups
    assert (config.loss["head_smoothing"], config.loss["tail_smoothing"], head_group.lr_scale) == expected
    assert (config.trainer.epochs, config.optimizer.lr, config.schedule.kind) == (10, 0.1, "cosine")
    assert config.trainer.batch_size == source_config.trainer.batch_size
    assert config.optimizer.weight_decay == source_config.optimizer.weight_decay


@pytest.mark.parametrize(
    ("source_override", "overrides", "expected"),
    [
        ("experiment=mislas_stage1", (), True),
        ("method=probe", (), True),
        ("method.freeze_batch_norm=false", (), False),
        ("experiment=mislas_stage1", ("method.freeze_batch_norm=false",), False),
    ],
)
def test_second_stage_inherits_frozen_batch_norm(first_stage_run, monkeypatch, source_override, overrides, expected):
    source_config = compose_config("dataset=folder", "dataset.root=photos", source_override)
    monkeypatch.setattr("cmo_bench.config.compose.load_config", lambda *_: source_config)
    config = compose_config("experiment=mislas", f"source={first_stage_run}", *overrides)
    assert config.method.get("freeze_batch_norm", False) == expected


def test_missing_source_names_the_first_stage():
    assert "experiment=mislas_stage1" in get_error_message("dataset=digitslt", "experiment=mislas")


def test_second_stage_trains_head_scales_and_statistics_and_resumes(first_stage_run, monkeypatch):
    argv = (*TINY_ARGV, "--trust", "experiment=mislas", f"source={first_stage_run}", "trainer.epochs=2")
    run = train_with_cli(*argv, "out=uninterrupted")
    initial, final = load_weights(first_stage_run), load_weights(run)
    changed_names = {
        name.rpartition(".")[2] if "backbone" in name else name
        for name in initial
        if not initial[name].equal(final[name])
    }
    assert changed_names == {"head.weight", "head.bias", "running_mean", "running_var", "num_batches_tracked"}
    torch.testing.assert_close(final["head.weight"], initial["head.weight"], atol=0.1, rtol=0)
    assert (final["class_scales"] != 1).all()
    assert "diverged" not in read_result(run)
    assert "sampler=class_cycle" in run_cli("plan", *argv).stdout
    assert "Wrote" in run_cli("preview", *argv, "--output", "preview.png", "--count", 1).stdout
    interrupt_after_first_epoch(monkeypatch, *argv)
    assert_same_weights(train_with_cli(*argv), run)
