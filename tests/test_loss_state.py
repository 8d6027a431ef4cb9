"""The documented stateful loss, in the trainer and in a custom loop."""

import functools
import runpy

import pytest
import torch
from support import (
    DIGITS_ARGV,
    PROJECT_DIRECTORY,
    interrupt_after_first_epoch,
    read_result,
    run_with_torchrun,
    train_with_cli,
)

from cmo_bench.api import CMO

EXAMPLE_DIRECTORY = PROJECT_DIRECTORY / "examples" / "own_loss"
# 405 images leave a last batch of one, which is doubled on one rank and absent from the other.
ARGUMENTS = (*DIGITS_ARGV, "--config-dir", EXAMPLE_DIRECTORY, "loss=seen_prior", "trainer.batch_size=101")
ARGUMENTS = (*ARGUMENTS, "model=resnet32", "optimizer.lr=0.001")


def load_seen_counts(run_directory):
    return torch.load(run_directory / "checkpoint.pt", weights_only=True)["loss"]["seen_counts"].tolist()


def test_documentation_shows_example():
    example = (EXAMPLE_DIRECTORY / "seen_prior_loss.py").read_text(encoding="utf-8")
    assert example[example.index("class ") :] in (PROJECT_DIRECTORY / "docs" / "extending.md").read_text(
        encoding="utf-8"
    )


def test_each_image_counts_once_per_epoch_with_experts_and_after_resuming(monkeypatch):
    arguments = (*ARGUMENTS, "augmentation.prob=0", "model.experts=2")
    interrupt_after_first_epoch(monkeypatch, *arguments)
    run_directory = train_with_cli(*arguments)
    assert load_seen_counts(run_directory) == [2 * count for count in read_result(run_directory)["class_counts"]]


def test_two_ranks_keep_the_state_of_one():
    arguments = (*ARGUMENTS, "augmentation.prob=1")
    expected = load_seen_counts(train_with_cli(*arguments))
    assert sum(expected) == pytest.approx(2 * 405)
    assert load_seen_counts(run_with_torchrun(2, *arguments)) == pytest.approx(expected)


def test_finish_step_passes_the_label_fractions_in_a_custom_loop():
    cmo = CMO([0, 0, 1], prob=1, seed=3)
    loss = runpy.run_path(str(EXAMPLE_DIRECTORY / "seen_prior_loss.py"))["SeenPriorLoss"](cmo.class_counts)
    images, target = cmo(*((torch.full((4, 3, 20, 30), float(label)), torch.full((4,), label)) for label in (0, 1)))
    logits, pasted_fraction = torch.zeros(4, 2, requires_grad=True), images.mean().item()
    loss(logits, target).backward()
    loss.finish_step(logits, target)
    loss.finish_step(logits, torch.tensor([0, 0, 0, 1]))
    assert 0 < pasted_fraction < 1
    assert loss.seen_counts.tolist() == pytest.approx([4 * (1 - pasted_fraction) + 3, 4 * pasted_fraction + 1])


def test_compiled_step_updates_state_once(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE_DIRECTORY)
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager", fullgraph=True))
    run_directory = train_with_cli(*DIGITS_ARGV, "loss._target_=seen_prior_loss.SeenPriorLoss", "trainer.compile=true")
    assert sum(load_seen_counts(run_directory)) == pytest.approx(2 * 405)
