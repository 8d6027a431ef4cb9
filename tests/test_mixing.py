import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import compose_config

from cmo_bench.build import build_mixer
from cmo_bench.config.groups import list_group_options
from cmo_bench.mixing.base import MixContext
from cmo_bench.mixing.blend import Blend, Remix
from cmo_bench.mixing.paste import Cutout, Paste

seeds, sides = st.integers(0, 2**32 - 1), st.integers(2, 40)


def mix_constant_images(mixer, seed, height, width, steps=6):
    """Mix images that are each flat at their own level. Every second step is unmixed."""
    rng, image_count = np.random.default_rng(seed), 2 * steps
    class_counts = rng.integers(1, 100, (mixer.input_count, image_count))
    mix_params = mixer.sample_params(
        rng,
        MixContext(
            step_indices=np.arange(image_count) // 2,
            is_mixed=np.arange(steps) % 2 == 0,
            height=height,
            width=width,
            input_class_counts=class_counts,
        ),
    )
    levels = torch.linspace(0.25, 1, mixer.input_count)
    images = levels.view(-1, 1, 1, 1, 1).expand(-1, image_count, 3, height, width)
    return mixer(images, torch.from_numpy(mix_params.params).float()), mix_params, levels, class_counts


@pytest.fixture(scope="module", params=list_group_options("augmentation"))
def builtin_mixer(request):
    return build_mixer(compose_config(f"augmentation={request.param}"))


@given(seeds, sides, sides)
def test_fractions_sum_to_one_and_unmixed_steps_are_identity(builtin_mixer, seed, height, width):
    mixed, mix_params, _, _ = mix_constant_images(builtin_mixer, seed, height, width)
    np.testing.assert_allclose(mix_params.label_fractions.sum(0), 1)
    assert (mix_params.label_fractions >= 0).all()
    assert (mixed[2:4] == 0.25).all()
    assert (mix_params.label_fractions[0, 2:4] == 1).all()


@given(seeds, sides, sides, st.integers(1, 4), st.floats(0.1, 5))
def test_label_fractions_equal_pixel_fractions(seed, height, width, patches, alpha):
    mixed, mix_params, levels, _ = mix_constant_images(Paste(alpha=alpha, patches=patches), seed, height, width)
    pixel_fractions = torch.stack([(mixed == level).double().mean((1, 2, 3)) for level in levels])
    np.testing.assert_allclose(mix_params.label_fractions, pixel_fractions, atol=1e-12)
    assert torch.equal(mixed[0], mixed[1]), "a step has one box for its whole batch"


@given(seeds, st.integers(1, 3))
def test_per_image_boxes_differ_within_a_step_and_match_their_labels(seed, patches):
    mixed, mix_params, levels, _ = mix_constant_images(Paste(patches=patches, per_image=True), seed, 30, 40)
    pixel_fractions = torch.stack([(mixed == level).double().mean((1, 2, 3)) for level in levels])
    np.testing.assert_allclose(mix_params.label_fractions, pixel_fractions, atol=1e-12)
    assert not torch.equal(mixed[0::2], mixed[1::2])


def test_box_areas_match_reference_distribution():
    rng, expected = np.random.RandomState(0), []
    for _ in range(20_000):
        half_width = int(32 * np.sqrt(1 - rng.beta(1, 1))) // 2
        width, height = (
            min(center + half_width, 32) - max(center - half_width, 0) for center in rng.randint(32, size=2)
        )
        expected.append(width * height / 1024)
    steps = np.arange(20_000)
    fractions = (
        Paste()
        .sample_params(
            np.random.default_rng(0), MixContext(step_indices=steps, is_mixed=steps >= 0, height=32, width=32)
        )
        .label_fractions[1]
    )
    assert (fractions.mean(), fractions.std()) == pytest.approx((np.mean(expected), np.std(expected)), abs=0.005)


@given(seeds)
def test_mixup_pixels_match_label_fractions(seed):
    mixed, mix_params, levels, _ = mix_constant_images(Blend(), seed, 3, 5)
    np.testing.assert_allclose(mixed[:, 0, 0, 0], levels.numpy() @ mix_params.label_fractions, atol=1e-6)


@given(seeds)
def test_remix_assigns_label_to_minority_class(seed):
    _, mix_params, _, class_counts = mix_constant_images(Remix(), seed, 2, 2)
    for mix_ratio, fraction, ratio in zip(
        mix_params.params, mix_params.label_fractions[0], class_counts[0] / class_counts[1], strict=True
    ):
        assert fraction == (
            0 if ratio >= 3 and mix_ratio < 0.5 else 1 if ratio <= 1 / 3 and 1 - mix_ratio < 0.5 else mix_ratio
        )


def test_cutout_mask_area_is_bounded():
    mixed, _, _, _ = mix_constant_images(Cutout(fill=[0.5] * 3), 0, 32, 32, steps=100)
    masked_areas = (mixed[::4, 0] == 0.5).sum((1, 2))
    assert masked_areas.max() == 16 * 16
    assert masked_areas.min() >= 8 * 8


@pytest.mark.parametrize("name", ["cmo_blur", "cmo_jitter"])
def test_distorting_trains_on_the_foreground_alone(name):
    mixer = build_mixer(compose_config(f"augmentation={name}"))
    mix_params = mixer.sample_params(
        np.random.default_rng(0),
        MixContext(step_indices=np.zeros(4, int), is_mixed=np.array([True]), height=8, width=8),
    )
    foregrounds, params = torch.rand(4, 3, 8, 8), torch.from_numpy(mix_params.params).float()
    mixed = [mixer(torch.stack([torch.rand(4, 3, 8, 8), foregrounds]), params) for _ in range(2)]
    assert torch.equal(*mixed)
    assert not torch.allclose(mixed[0], foregrounds)
    assert (mix_params.label_fractions[1] == 1).all()
