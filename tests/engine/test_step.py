"""The properties that CUDA graphs need, checked without a GPU, and the step against a reference loop."""

import copy
import itertools

import pytest
import torch
from method_checks import (
    DATASET,
    SingleDeviceCheckMode,
    assert_compiles_fullgraph,
    assert_step_runs_on_meta_device,
    build_trainer_and_batches,
)
from torch.nn import functional as F

from cmo_bench.config.groups import list_group_options
from cmo_bench.methods import Batch, View

ALWAYS_MIXED = ("reweight=drw", "augmentation.prob=1")
# Augmentations that share an operation trace to the same graph.
OPERATIONS = ("none", "cmo", "mixup", "remix", "cutout", "cmo_blur", "cmo_jitter")


def list_pairs(augmentations):
    """A loss sees an augmentation only through its one or two labels, so the full product adds no case."""
    loss_pairs = itertools.product(list_group_options("loss"), ("none", "cmo"))
    return sorted({*loss_pairs, *itertools.product(["ride"], augmentations)})


@pytest.mark.parametrize(("loss", "augmentation"), list_pairs(list_group_options("augmentation")))
def test_step_has_no_host_synchronization(loss, augmentation):
    assert_step_runs_on_meta_device(f"loss={loss}", f"augmentation={augmentation}", *ALWAYS_MIXED)


@pytest.mark.parametrize(("loss", "augmentation"), list_pairs(OPERATIONS))
def test_step_compiles_as_one_graph(loss, augmentation):
    assert_compiles_fullgraph(f"loss={loss}", f"augmentation={augmentation}", *ALWAYS_MIXED)


def test_resnet32_with_experts_and_strong_transforms_passes_both_checks():
    assert_step_runs_on_meta_device(
        "model=resnet32", "loss=ride", "transform=strong", "transform.rotation=15", "transform.size=24", *ALWAYS_MIXED
    )
    assert_compiles_fullgraph("model=resnet32", *ALWAYS_MIXED)


def test_device_check_rejects_cpu_tensor():
    with pytest.raises(AssertionError), SingleDeviceCheckMode():
        torch.ones(3, device="meta")[torch.tensor([0])]


def test_train_step_matches_reference_loop():
    trainer, _ = build_trainer_and_batches("model=resnet32", "loss=bsce", "reweight=none")
    reference_model = copy.deepcopy(trainer.model)
    optimizer = torch.optim.SGD(reference_model.parameters(), lr=0.01, momentum=0.9, weight_decay=2e-4)
    images = torch.from_numpy(DATASET.test.pixels[::10]).view(2, 20, 3, 16, 16)
    labels = torch.from_numpy(DATASET.test.labels[::10]).view(2, 20)
    boxes, fractions = torch.tensor([2.0, 10, 4, 16]).expand(20, 1, 4), torch.tensor([[0.625], [0.375]]).expand(2, 20)
    batch = Batch((View(images, boxes, labels, fractions),), torch.tensor(0.5), torch.arange(20), torch.ones(20))
    pasted = images[0] / 255
    pasted[..., 2:10, 4:16] = images[1, ..., 2:10, 4:16] / 255
    for _ in range(3):
        logits = reference_model(pasted) + torch.from_numpy(DATASET.class_counts).log()
        loss = 0.625 * F.cross_entropy(logits, labels[0]) + 0.375 * F.cross_entropy(logits, labels[1])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        assert trainer.executor(batch, torch.tensor([0.01]))["loss"].item() == pytest.approx(loss.item(), rel=2e-3)
