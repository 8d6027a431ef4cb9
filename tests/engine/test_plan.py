import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import compose_config, create_image_directory

from cmo_bench import build
from cmo_bench.engine.batches import compute_rank_shard, iter_epoch_batches
from cmo_bench.engine.runtime import resolve_runtime
from cmo_bench.jobs import read_dataset
from cmo_bench.methods import ViewSpec
from cmo_bench.transforms.files import FileTransform

LABELS = np.repeat(range(3), [3000, 900, 100])


def build_epoch_plan(*overrides, epoch=50):
    return build.build_planner(compose_config(*overrides), LABELS).plan_epoch(epoch)


def load_epoch_batches(*overrides):
    config = compose_config(*overrides)
    dataset, runtime = read_dataset(config.dataset), resolve_runtime("cpu")
    planner = build.build_planner(config, dataset.train.labels)
    source = build.build_source(config, dataset, runtime.device, ViewSpec())
    return [batch.views[0] for batch in iter_epoch_batches(planner.plan_epoch(5), [source], runtime)]


@pytest.mark.parametrize(
    ("name", "tail_fractions"),
    [
        ("none", [0.025]),
        ("ros", [1 / 3]),
        ("cmo", [0.025, 1 / 3]),
        ("cmo_back", [1 / 3, 0.025]),
        ("cmo_minor", [1 / 3, 1 / 3]),
    ],
)
def test_tail_class_frequency_matches_sampler(name, tail_fractions):
    labels = build_epoch_plan(f"augmentation={name}", "augmentation.prob=1").views[0].labels
    assert (labels == 2).mean(1) == pytest.approx(tail_fractions, abs=0.02)


@pytest.mark.parametrize(("batch_size", "expected_sizes"), [(1500, [1500] * 2), (2000, [2000] * 2), (5000, [4000])])
def test_drop_last_omits_a_partial_batch_unless_it_is_the_only_one(batch_size, expected_sizes):
    plan = build_epoch_plan("trainer.drop_last=true", f"trainer.batch_size={batch_size}", "augmentation.prob=1")
    assert [rows.stop - rows.start for rows in plan.batch_slices] == expected_sizes
    backgrounds = plan.views[0].image_indices[plan.views[0].input_indices[0]]
    assert len(set(backgrounds)) == plan.views[0].labels.shape[1] == sum(expected_sizes)
    assert (LABELS[backgrounds] == 2).any()


def test_epoch_covers_every_index_and_keeps_partial_batch():
    plan = build_epoch_plan()
    assert sorted(plan.views[0].image_indices[plan.views[0].input_indices[0]]) == list(range(4000))
    assert plan.batch_slices[-1] == slice(3968, 4000)


def test_cutmix_permutes_within_the_batch():
    plan = build_epoch_plan("augmentation=cutmix", "augmentation.patches=2")
    assert len(plan.views[0].image_indices) == 4000
    for batch, mixed in zip(plan.batch_slices, plan.is_mixed, strict=True):
        backgrounds, *foregrounds = plan.views[0].input_indices[:, batch].tolist()
        assert all(sorted(other) == backgrounds and (other != backgrounds) == mixed for other in foregrounds)


def test_half_of_steps_are_mixed():
    assert np.mean([build_epoch_plan(epoch=epoch).is_mixed for epoch in range(10, 40)]) == pytest.approx(0.5, abs=0.05)


def test_plan_depends_on_seed_and_epoch():
    for other in (build_epoch_plan("seed=1"), build_epoch_plan(epoch=51)):
        assert not np.array_equal(build_epoch_plan().views[0].image_indices[:4000], other.views[0].image_indices[:4000])
        assert not np.array_equal(build_epoch_plan().views[0].mix_params.params, other.views[0].mix_params.params)


@pytest.mark.parametrize(
    "overrides",
    [
        ["dataset=digitslt"],
        ["dataset=folder", "dataset.root=photos", "transform.jitter=0.4", "transform.size=16", "trainer.workers=0"],
    ],
)
def test_mixing_does_not_change_background_batches(overrides):
    create_image_directory("photos", {"a": 20, "b": 5})
    unmixed, mixed = (
        load_epoch_batches(*overrides, "trainer.batch_size=4", f"augmentation={name}") for name in ("none", "cmo")
    )
    assert all(torch.equal(a.images[0], b.images[0]) for a, b in zip(unmixed, mixed, strict=True))
    assert any(not torch.equal(batch.images[0], batch.images[1]) for batch in mixed)


def test_unmixed_step_decodes_no_foreground(monkeypatch):
    create_image_directory("photos/train", {"a": 32, "b": 8})
    create_image_directory("photos/test", {"a": 1}, first_seed=50)
    decoded, decode = [], FileTransform.load_training_image
    monkeypatch.setattr(
        FileTransform, "load_training_image", lambda *arguments: decoded.append(1) or decode(*arguments)
    )
    views = load_epoch_batches(
        "dataset=folder", "dataset.root=photos", "augmentation=cmo", "trainer.batch_size=4", "trainer.workers=0"
    )
    mixed_steps = sum(not torch.equal(*batch.images) for batch in views)
    assert 0 < mixed_steps < 10
    assert len(decoded) == 40 + 4 * mixed_steps


@given(st.integers(1, 40), st.integers(1, 9))
def test_each_image_counts_once_over_ranks(size, world_size):
    shards = [compute_rank_shard(size, rank, world_size) for rank in range(world_size)]
    assert all(len(rows) >= 2 for rows, _ in shards)
    assert (sum(np.bincount(*shard, minlength=size) for shard in shards) == world_size).all()
