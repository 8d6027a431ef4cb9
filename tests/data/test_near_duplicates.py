"""Near-duplicate grouping: copies share a group, and images that are only similar do not."""

import io

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_digits, load_sample_images

from cmo_bench.datasets import near_duplicates
from cmo_bench.datasets.near_duplicates import NEIGHBOR_COUNT, SIGNATURE_BYTES, compute_signature, group_near_duplicates


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="module")
def photos():
    """Twelve disjoint tiles of two photos."""
    return [
        Image.fromarray(photo[top : top + 200, left : left + 200])
        for photo in load_sample_images().images
        for top in (20, 220)
        for left in (0, 200, 400)
    ]


def make_image(pixels):
    return Image.fromarray(np.clip(pixels, 0, 255).astype(np.uint8)).convert("RGB")


def make_scene(rng, size=64):
    return make_image(rng.integers(0, 256, (6, 6, 3))).resize((size, size), Image.Resampling.BICUBIC)


def make_frame(rng, scene, shift):
    pixels = np.roll(np.asarray(scene), shift, (0, 1))
    return make_image(pixels + rng.normal(rng.uniform(-8, 8), 3, pixels.shape))


def recompress_image(image):
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=30)
    return Image.open(buffer).convert("RGB")


def compute_groups(images):
    """Return group indices, renumbered in order of first appearance."""
    signatures = np.array([np.frombuffer(compute_signature(image), np.uint8) for image in images], np.uint8)
    indices = {}
    groups = group_near_duplicates(signatures.reshape(len(images), SIGNATURE_BYTES))
    return [indices.setdefault(group, len(indices)) for group in groups]


@pytest.mark.parametrize(
    "make_copy",
    [
        pytest.param(lambda photo: photo, id="identical"),
        pytest.param(lambda photo: photo.resize((50, 50)), id="downscaled"),
        pytest.param(lambda photo: photo.resize((400, 400)), id="upscaled"),
        pytest.param(recompress_image, id="recompressed"),
        pytest.param(lambda photo: photo.crop((6, 6, 200, 200)), id="cropped"),
        pytest.param(lambda photo: make_image(np.roll(np.asarray(photo), (6, -8), (0, 1))), id="rolled"),
        pytest.param(lambda photo: make_image(np.asarray(photo) * 0.9), id="darkened"),
    ],
)
def test_each_photo_is_grouped_with_its_copy_alone(photos, make_copy):
    assert compute_groups(photos + [make_copy(photo) for photo in photos]) == 2 * list(range(len(photos)))


@pytest.mark.parametrize("size", [64, 256])
def test_each_burst_is_one_group(rng, size):
    scenes = [make_scene(rng, size) for _ in range(20)]
    frames = [make_frame(rng, scene, shift) for scene in scenes for shift in rng.integers(1, 4, (5, 2)).cumsum(0)]
    assert compute_groups(frames) == np.repeat(range(20), 5).tolist()


def test_close_copies_do_not_hide_a_shifted_copy(rng):
    scene = make_scene(rng)
    frames = [make_frame(rng, scene, (shift, shift)) for shift in (0, 3) for _ in range(3 * NEIGHBOR_COUNT)]
    assert set(compute_groups(frames)) == {0}


def test_groups_do_not_depend_on_order_or_on_added_images(rng):
    scenes = [make_scene(rng) for _ in range(30)]
    images = scenes + [make_frame(rng, scene, (2, 2)) for scene in scenes]
    assert compute_groups(images + [make_scene(rng) for _ in range(300)])[:60] == 2 * list(range(30))
    signatures = np.stack([np.frombuffer(compute_signature(image), np.uint8) for image in images])
    order = rng.permutation(len(images))
    assert (group_near_duplicates(signatures[order]) == group_near_duplicates(signatures)[order]).all()


@pytest.mark.parametrize("size", [32, 128])
@pytest.mark.parametrize("shape", ["none", "band", "square", "color"])
def test_one_shape_on_independent_noise_is_distinct(rng, size, shape):
    pixels = rng.integers(0, 60, (50, size, size, 3))
    middle = slice(size // 4, size // 2)
    regions = {"none": np.s_[:0], "band": np.s_[:, middle], "square": np.s_[:, middle, middle], "color": np.s_[..., 0]}
    pixels[regions[shape]] += 180
    assert compute_groups([make_image(image) for image in pixels]) == list(range(50))


@pytest.mark.parametrize("size", [8, 32])
def test_handwritten_digits_are_distinct(size):
    digits = [make_image(digit * 15).resize((size, size)) for digit in load_digits().images]
    assert len(set(compute_groups(digits))) > 0.99 * len(digits)


def test_one_scene_in_two_colors_is_distinct(photos):
    gray = np.asarray(photos[0].convert("L"))[..., None]
    assert compute_groups([make_image(gray * tint) for tint in ([1, 0.6, 0.6], [0.6, 0.75, 1])]) == [0, 1]


def test_flat_images_link_only_if_practically_identical():
    colors = [(90, 90, 90), (90, 90, 90), (93, 93, 93), (200, 43, 43), (43, 123, 43)]  # the last two have luma 90
    images = [Image.new("RGB", (40 + index, 40), color) for index, color in enumerate(colors)]
    images[1].putpixel((20, 20), (99, 99, 99))
    assert compute_groups(images) == [0, 0, 1, 2, 3]


@pytest.mark.parametrize("scale", [1e-6, 257, 1e30])
def test_float_copies_are_grouped_at_any_scale(photos, scale):
    images = [Image.fromarray(np.asarray(photo.convert("F")) * np.float32(scale)) for photo in photos]
    assert compute_groups(images + [image.resize((100, 100)) for image in images]) == 2 * list(range(len(photos)))


def test_flat_float_images_differ_by_value():
    images = [Image.new("F", (size, size), value) for size in (40, 333) for value in (0, 0.3, 1000, 1100)]
    assert compute_groups(images) == 2 * [0, 1, 2, 3]


@pytest.mark.parametrize("count", [0, 1, 2])
def test_grouping_accepts_fewer_images_than_neighbors(rng, count):
    assert compute_groups([make_scene(rng) for _ in range(count)]) == list(range(count))


def test_many_copies_need_few_comparisons_per_image(rng, monkeypatch):
    pair_counts = []
    verify_pairs = near_duplicates._SignatureFeatures.verify_pairs

    def count_pairs(features, first, second):
        pair_counts.append(len(first))
        return verify_pairs(features, first, second)

    monkeypatch.setattr(near_duplicates._SignatureFeatures, "verify_pairs", count_pairs)
    scene = make_scene(rng, 32)
    assert set(compute_groups([make_frame(rng, scene, (0, 0)) for _ in range(2000)])) == {0}
    assert sum(pair_counts) < 3 * 2000
