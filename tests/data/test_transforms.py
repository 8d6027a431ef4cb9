"""The batched transforms, compared with torchvision's on Pillow images."""

import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.ndimage import gaussian_filter
from scipy.stats import ks_2samp
from support import compose_config, load_sample_photos
from timm.data import rand_augment_transform
from torchvision import transforms as T
from torchvision.transforms import functional as F
from torchvision.transforms.autoaugment import _apply_op

from cmo_bench.preprocessing import build_file_transform, build_in_memory_transform
from cmo_bench.transforms import color, geometry
from cmo_bench.transforms.autoaugment import VARIANTS, apply_autoaugment, apply_variants
from cmo_bench.transforms.files import FileTransform
from cmo_bench.transforms.in_memory import BasicTransform, StrongTransform

SAMPLE_IMAGE = F.pil_to_tensor(load_sample_photos()[1].resize((32, 32)))


def assert_same_distribution(actual, expected):
    """Assert that two uint8 batches have the same distribution of brightness, contrast, color and detail."""

    def compute_statistics(images):
        x = images.float()
        left = x[..., : x.shape[-1] // 3]
        return (
            x.mean((1, 2, 3)),
            x.std((1, 2, 3)),
            x.std(1).mean((1, 2)),
            x.diff().abs().mean((1, 2, 3)),
            left.mean((1, 2, 3)),
        )

    for first, second in zip(compute_statistics(actual), compute_statistics(expected), strict=True):
        assert ks_2samp(first, second).pvalue > 0.001


def sample_crops(seed, count, *arguments):
    rng = np.random.default_rng(seed)
    return np.array([geometry.sample_crop(rng, *arguments) for _ in range(count)])


def test_basic_transform_covers_all_crops_and_flips():
    padded = F.pad(SAMPLE_IMAGE, 2)
    crops = [padded[:, y : y + 32, x : x + 32] for y in range(5) for x in range(5)]
    actual = BasicTransform(pad=2, flip=True, rotation=0)(
        SAMPLE_IMAGE.expand(1000, -1, -1, -1), np.random.default_rng(0)
    )
    assert {image.numpy().tobytes() for image in actual} == {
        image.numpy().tobytes() for crop in crops for image in (crop, crop.flip(-1))
    }


def test_rotation_matches_torchvision():
    torch.manual_seed(0)
    expected = torch.stack([T.RandomRotation(15)(SAMPLE_IMAGE) for _ in range(400)])
    assert_same_distribution(
        geometry.apply_random_rotation(SAMPLE_IMAGE.expand(400, -1, -1, -1), np.random.default_rng(0), 15), expected
    )


@given(st.integers(1, 900), st.integers(1, 900), st.floats(0, 1), st.integers(0, 99))
def test_crops_are_within_image_bounds(height, width, min_area, seed):
    crops = sample_crops(seed, 20, height, width, min_area)
    assert (crops >= (0, 0, 1, 1)).all()
    assert (crops[:, :2] + crops[:, 2:] <= (height, width)).all()


@given(st.integers(1, 900), st.integers(1, 900), st.floats(0, 1), st.integers(0, 99))
def test_batched_crops_equal_single_crops(height, width, min_area, seed):
    actual = geometry.sample_crops(np.random.default_rng(seed), 50, height, width, min_area)
    np.testing.assert_array_equal(actual, sample_crops(seed, 50, height, width, min_area))


@pytest.mark.parametrize("shape", [(375, 500), (600, 100)])
def test_crop_distribution_matches_torchvision(shape):
    torch.manual_seed(0)
    expected = [T.RandomResizedCrop.get_params(torch.empty(3, *shape), (0.08, 1), (3 / 4, 4 / 3)) for _ in range(1500)]
    actual = sample_crops(0, 1500, *shape, 0.08)
    assert all(ks_2samp(a, b).pvalue > 0.001 for a, b in zip(actual.T, np.array(expected).T, strict=True))


def test_resize_crops_matches_torchvision():
    actual = geometry.resize_crops(SAMPLE_IMAGE[None] / 255, np.array([[3, 5, 20, 17]]))[0]
    torch.testing.assert_close(actual, F.resized_crop(SAMPLE_IMAGE / 255, 3, 5, 20, 17, [32, 32]), atol=1e-5, rtol=0)


def test_jitter_applies_per_image_factors_and_order():
    stages = color.sample_jitter_factors(np.random.default_rng(0), 12, 0.4)
    actual = color.apply_color_jitter(SAMPLE_IMAGE.expand(12, -1, -1, -1) / 255, torch.from_numpy(stages))
    for image, image_stages in zip(actual, stages, strict=True):
        expected = SAMPLE_IMAGE / 255
        for factors in image_stages:
            (factor_index,) = np.flatnonzero(factors != 1)
            expected = (F.adjust_brightness, F.adjust_contrast, F.adjust_saturation)[factor_index](
                expected, factors[factor_index].item()
            )
        torch.testing.assert_close(image, expected, atol=1e-3, rtol=0)


def test_hue_and_blur_match_reference():
    images = SAMPLE_IMAGE[None] / 255
    torch.testing.assert_close(color.shift_hue(images, torch.tensor([-0.08])), F.adjust_hue(images, -0.08))
    blurred = gaussian_filter(images.numpy(), (0, 0, 1.5, 1.5))
    np.testing.assert_allclose(
        color.apply_gaussian_blur(images, torch.tensor([1.5]))[..., 6:-6, 6:-6], blurred[..., 6:-6, 6:-6], atol=1e-3
    )


def test_autoaugment_operations_match_torchvision():
    augmentation_space = T.AutoAugment()._augmentation_space(10, (32, 32))
    images = torch.stack([SAMPLE_IMAGE.roll(index, 2) for index in range(2 * len(VARIANTS))])
    variant_indices = np.arange(len(images)) // 2
    for image, actual, index in zip(images, apply_variants(images, variant_indices), variant_indices, strict=True):
        name, fraction = VARIANTS[index]
        magnitudes, is_signed = augmentation_space[name]
        magnitude = magnitudes[round(9 * abs(fraction))].item() if magnitudes.ndim else 0
        magnitude *= np.sign(fraction) if is_signed else 1
        expected = _apply_op(image, name, float(magnitude), T.InterpolationMode.NEAREST, [128.0] * 3)
        assert (actual.float() - expected).abs().mean() < 1, VARIANTS[index]


@pytest.mark.parametrize("seed", range(5))
def test_autoaugment_applies_the_sampled_policy_to_a_single_image(seed):
    rng = np.random.default_rng(seed)
    expected = SAMPLE_IMAGE[None]
    for name, probability, level in T.AutoAugment(T.AutoAugmentPolicy.CIFAR10).policies[rng.integers(25)]:
        is_applied, sign = rng.random() < probability, rng.choice([-1, 1])
        if is_applied:
            expected = apply_variants(expected, np.array([VARIANTS.index((name, sign * (level or 0) / 9))]))
    assert torch.equal(apply_autoaugment(SAMPLE_IMAGE[None].clone(), np.random.default_rng(seed)), expected)


def build_simclr_reference(min_area, blur_probability):
    return T.Compose(
        [
            T.RandomResizedCrop(32, (min_area, 1)),
            T.RandomHorizontalFlip(),
            T.RandomApply([T.ColorJitter(0.4, 0.4, 0.4, 0.1)], 0.8),
            T.RandomGrayscale(0.2),
            T.RandomApply([T.GaussianBlur(13)], blur_probability),
        ]
    )


@pytest.mark.parametrize(("name", "min_area", "blur_probability"), [("simclr", 0.08, 0), ("mocov2", 0.2, 0.5)])
def test_contrastive_view_matches_reference_distribution(name, min_area, blur_probability):
    torch.manual_seed(0)
    reference_transform = build_simclr_reference(min_area, blur_probability)
    transform = build_in_memory_transform(compose_config(), name)
    assert_same_distribution(
        transform(SAMPLE_IMAGE.expand(400, -1, -1, -1), np.random.default_rng(0)),
        torch.stack([reference_transform(SAMPLE_IMAGE) for _ in range(400)]),
    )


def test_strong_transform_matches_reference_distribution():
    def apply_cutout(image):
        y, x = torch.randint(32, (2,)).tolist()
        image[:, max(y - 8, 0) : y + 8, max(x - 8, 0) : x + 8] = 0
        return image

    policy = T.AutoAugment(T.AutoAugmentPolicy.CIFAR10, fill=[128] * 3)
    branches = [
        T.Compose([T.RandomCrop(32, 4), T.RandomHorizontalFlip(), policy, apply_cutout]),
        build_simclr_reference(min_area=0.2, blur_probability=0.5),
    ]
    torch.manual_seed(0)
    expected = torch.stack([branches[index % 2](SAMPLE_IMAGE.clone()) for index in range(600)])
    assert_same_distribution(
        StrongTransform(pad=4, flip=True, rotation=0)(SAMPLE_IMAGE.expand(600, -1, -1, -1), np.random.default_rng(0)),
        expected,
    )


@pytest.mark.parametrize("size", [(640, 427), (333, 500), (120, 97), (256, 256)])
def test_evaluation_transform_matches_pillow(size):
    load_sample_photos()[0].resize(size).save("photo.jpg")
    expected = np.array(T.CenterCrop(224)(T.Resize(256)(Image.open("photo.jpg"))), int)
    assert np.abs(FileTransform(size=224).load_evaluation_image("photo.jpg").numpy() - expected).max() <= 1


@pytest.mark.parametrize("orientation", [1, 6])
def test_training_image_distribution_matches_torchvision(orientation):
    upright, exif = load_sample_photos()[1].resize((150, 100)), Image.Exif()
    exif[0x0112] = orientation
    (upright if orientation == 1 else upright.transpose(Image.ROTATE_90)).save("photo.jpg", quality=98, exif=exif)
    reference_transform = T.Compose(
        [T.RandomResizedCrop(32), T.RandomHorizontalFlip(), T.ColorJitter(0.4, 0.4, 0.4, 0), T.PILToTensor()]
    )
    torch.manual_seed(0)
    expected = torch.stack([reference_transform(upright) for _ in range(500)])
    transform, rng = FileTransform(size=32, jitter=0.4), np.random.default_rng(0)
    crops = torch.stack([transform.load_training_image("photo.jpg", rng) for _ in range(500)]).permute(0, 3, 1, 2)
    assert_same_distribution(
        transform.apply_device_transforms(crops, *map(torch.from_numpy, transform.sample_device_params(rng, 500))),
        expected,
    )


@pytest.mark.parametrize("name", ["autoaugment", "simclr", "blur"])
def test_file_view_matches_reference_distribution(name):
    image = load_sample_photos()[1].resize((75, 50))
    image.save("photo.png")
    reference_transform = build_simclr_reference(min_area=0.08, blur_probability=0)
    if name == "autoaugment":
        policy = rand_augment_transform("rand-n2-m10-mstd0.5", {"translate_const": 14, "img_mean": (124, 116, 104)})
        reference_transform = T.Compose([*reference_transform.transforms[:2], T.ColorJitter(0.4, 0.4, 0.4, 0), policy])
    if name == "blur":
        crop, flip, _, *grayscale_and_blur = build_simclr_reference(min_area=0.08, blur_probability=0.5).transforms
        reference_transform = T.Compose([crop, flip, T.ColorJitter(0.4, 0.4, 0.4, 0), *grayscale_and_blur])
    for seed_generator in (torch.manual_seed, random.seed, np.random.seed):
        seed_generator(0)
    expected = torch.stack([F.pil_to_tensor(reference_transform(image)) for _ in range(300)])
    transform = build_file_transform(compose_config("dataset=imagenetlt", "transform.size=32"), name)
    rng = np.random.default_rng(0)
    crops = torch.stack([transform.load_training_image("photo.png", rng) for _ in range(300)]).permute(0, 3, 1, 2)
    actual = transform.apply_device_transforms(crops, *map(torch.from_numpy, transform.sample_device_params(rng, 300)))
    assert_same_distribution(actual, expected)
    if name == "autoaugment":  # only RandAugment's geometric operations fill a corner with the mean color
        fill_rates = [
            (images[:, :, 0, 0] == torch.tensor([124, 116, 104])).all(1).float().mean() for images in (actual, expected)
        ]
        assert fill_rates[0] == pytest.approx(fill_rates[1], rel=0.5)
