import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import compose_config

from cmo_bench.build import build_planner

RECIPES = [  # overrides, epochs, batch_size, lr, weight_decay, warm-up, milestones, gamma
    ("dataset=cifar100lt", 200, 128, 0.1, 2e-4, 5, (160, 180), 0.01),
    ("dataset=cifar10lt", 200, 128, 0.1, 2e-4, 5, (160, 180), 0.01),
    ("dataset=imagenetlt", 100, 128, 0.1, 2e-4, 5, (60, 80), 0.1),
    ("dataset=inat2018", 200, 256, 0.1, 2e-4, 5, (75, 160), 0.1),
    ("loss=ride", 200, 128, 0.1, 5e-4, 5, (160, 180), 0.01),
    ("dataset=imagenetlt loss=ride", 100, 256, 0.1, 2e-4, 5, (60, 80), 0.1),
    ("dataset=inat2018 loss=ride", 100, 512, 0.2, 2e-4, 5, (60, 80), 0.1),
    ("experiment=long", 400, 128, 0.1, 2e-4, 10, (320, 360), 0.1),
]


@pytest.mark.parametrize(
    ("overrides", "epochs", "batch_size", "lr", "weight_decay", "warmup_epochs", "milestones", "gamma"), RECIPES
)
def test_step_schedule_matches_published_epoch_schedule(
    overrides, epochs, batch_size, lr, weight_decay, warmup_epochs, milestones, gamma
):
    config = compose_config(*overrides.split(), "augmentation.prob=1")
    assert (config.trainer.epochs, config.trainer.batch_size) == (epochs, batch_size)
    assert (config.optimizer.lr, config.optimizer.weight_decay) == (lr, weight_decay)
    planner = build_planner(config, np.arange(10_847) % 10)
    for epoch in range(epochs):
        progress, is_mixed = planner.sample_mixed_steps(epoch)
        expected = (
            (epoch + 1) / warmup_epochs
            if epoch < warmup_epochs
            else gamma ** sum(epoch >= milestone for milestone in milestones)
        )
        np.testing.assert_allclose(config.schedule.compute_lr_factors(progress), expected)
        assert (is_mixed == (4 <= epoch < epochs - 3)).all()


@given(st.integers(3, 300))
def test_schedule_has_every_phase_for_any_epoch_count(epochs):
    factors = compose_config().schedule.compute_lr_factors(np.arange(85 * epochs) / (85 * epochs))
    assert set(factors.round(8)) == {0.2, 0.4, 0.6, 0.8, 1, 0.01, 0.0001}
    assert np.isclose(factors, 0.01).mean() == pytest.approx(0.1, abs=0.005)


def test_cosine_schedule_matches_closed_form():
    schedule = compose_config("schedule=cosine", "schedule.warmup=0.2").schedule
    assert schedule.compute_lr_factors(np.array([0, 0.2, 0.6, 1])) == pytest.approx([0.2, 1, 0.5, 0])


def test_ib_scales_lr_after_start():
    progress = np.array([0.29, 0.3, 0.85])
    for kind in ("step", "cosine"):
        baseline_schedule, ib_schedule = (
            compose_config(f"schedule={kind}", *overrides).schedule for overrides in ([], ["loss=ib", "loss.start=0.3"])
        )
        assert ib_schedule.compute_lr_factors(progress) / baseline_schedule.compute_lr_factors(
            progress
        ) == pytest.approx([1, 0.01, 0.01])
