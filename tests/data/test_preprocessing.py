"""Deep images, HEIC and resize modes, from training to an exported model."""

import json
import re
import struct
import zlib
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
import tifffile
import torch
import yaml
from PIL import Image
from support import (
    FILES_ARGV,
    PROJECT_DIRECTORY,
    assert_same_weights,
    create_scene,
    get_error_message,
    invoke_cli,
    read_csv,
    read_result,
    run_cli,
    save_scene,
    train_with_cli,
)

from cmo_bench.transforms.files import FileTransform

DIRECTORY_OVERRIDES = ("dataset=folder", "dataset.root=photos", *FILES_ARGV)
IMAGE_NAMES = ("train/a/0", "train/a/1", "train/b/0", "train/b/1", "test/a/0", "test/b/0")


def write_16_bit_png(path, samples):
    height, width, channel_count = np.atleast_3d(samples).shape
    header = struct.pack(">IIBB3x", width, height, 16, {1: 0, 2: 4, 3: 2, 4: 6}[channel_count])
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples)
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND")
    body = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    Path(path).write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(body))


def load_pixels(path, **options):
    return FileTransform(size=48, resize_mode="squash", **options).load_evaluation_image(path).numpy()


@pytest.mark.parametrize("mode", ["L", "RGB"])
@pytest.mark.parametrize(
    ("dtype", "max_value"),
    [
        ("u2", 255),
        ("u2", 1023),
        (">u2", 4095),
        ("u2", 65535),
        ("u4", 4095),
        ("i4", 255),
        ("f4", 1),
        ("f4", 255),
        ("f8", 1),
    ],
)
@pytest.mark.parametrize("options", [{}, {"compression": "zlib"}, {"is_inverted": True}], ids=str)
def test_deep_tiff_matches_8_bit_pixels(mode, dtype, max_value, options):
    image = create_scene(0, (48, 48)).convert(mode)
    is_inverted = mode == "L" and "is_inverted" in options
    samples = (255 - np.array(image) if is_inverted else np.array(image)) / 255 * max_value
    tifffile.imwrite(
        "deep.tif",
        (samples if "f" in dtype else samples.round()).astype(dtype),
        photometric="miniswhite" if is_inverted else "minisblack" if mode == "L" else "rgb",
        compression=options.get("compression"),
    )
    assert (load_pixels("deep.tif", max_value="auto") == np.array(image.convert("RGB"))).all()


@pytest.mark.parametrize("mode", ["L", "LA", "RGB", "RGBA"])
def test_12_bit_png_matches_8_bit_pixels(mode):
    image = create_scene(0, (48, 48)).convert(mode)
    write_16_bit_png("deep.png", (np.array(image) / 255 * 4095).round())
    assert (load_pixels("deep.png", max_value="auto") == np.array(image.convert("RGB"))).all()


def test_value_range_comes_from_training_images_and_is_stored():
    for index, name in enumerate(IMAGE_NAMES):
        pixels = np.array(create_scene(index).convert("L")) // (1 if index == 0 else 20)  # the others are dark
        for root in ("photos", "deep"):
            Path(root, name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(f"photos/{name}.png")
        write_16_bit_png(f"deep/{name}.png", (pixels / 255 * 4095).round())
    expected_run, actual_run = (
        train_with_cli(*DIRECTORY_OVERRIDES),
        train_with_cli(*DIRECTORY_OVERRIDES, "dataset.root=deep"),
    )
    assert_same_weights(actual_run, expected_run)
    assert read_result(actual_run)["test"] == read_result(expected_run)["test"]
    assert read_max_value(actual_run) == 4095

    def predict_probabilities(run_directory, root):
        return [
            row["probability"] for row in read_csv(run_cli("predict", run_directory, f"{root}/test", "--trust").stdout)
        ]

    assert predict_probabilities(actual_run, "deep") == predict_probabilities(expected_run, "photos")
    darker_run = train_with_cli(*DIRECTORY_OVERRIDES, "dataset.root=deep", "transform.max_value=65535")
    assert predict_probabilities(darker_run, "deep") != predict_probabilities(actual_run, "deep")
    write_16_bit_png("saturated.png", np.full((8, 8), 50_000))
    assert "exceed transform.max_value=4095" in invoke_cli("predict", actual_run, "saturated.png", "--trust").stderr


def write_deep_dataset(max_value, dtype):
    """Write 12 training and 2 test images, and return the samples of photos/train/a/0.tif."""
    for index in reversed(range(14)):
        path = Path(f"photos/{'train' if index < 12 else 'test'}/{'ab'[index % 2]}/{index}.tif")
        path.parent.mkdir(parents=True, exist_ok=True)
        samples = (np.array(create_scene(index).convert("L")) / 255 * max_value).astype(dtype)
        tifffile.imwrite(path, samples)
    return samples


def read_max_value(run_directory):
    return yaml.safe_load((run_directory / "config.yaml").read_text())["transform"]["max_value"]


@pytest.mark.parametrize(("dtype", "max_value", "hot_value"), [("u2", 4095, 65535), ("f4", 1, 1.3), ("f4", 1, 1e6)])
def test_hot_pixel_does_not_set_value_range(dtype, max_value, hot_value):
    samples = write_deep_dataset(max_value, dtype)
    samples[0, 0] = samples[20, 30] = hot_value
    tifffile.imwrite("photos/train/a/0.tif", samples)
    assert read_max_value(train_with_cli(*DIRECTORY_OVERRIDES)) == max_value


@pytest.mark.parametrize("spot_kind", ["blurred", "single pixels"])
def test_sparse_bright_spots_are_not_clipped(spot_kind):
    samples = np.full((48, 48), 100, "u2")
    if spot_kind == "blurred":
        samples[9:12, 9:12] = 900
    else:
        samples[30, 5::10] = 3000
    samples[10, 10] = 3000
    tifffile.imwrite("spots.tif", samples)
    assert load_pixels("spots.tif", max_value="auto").max() == round(3000 / 4095 * 255)


def test_outlier_file_raises_error_unless_max_value_is_set():
    tifffile.imwrite("photos/train/a/0.tif", write_deep_dataset(4095, "u2") * 16)
    message = get_error_message(*DIRECTORY_OVERRIDES)
    assert "train/a/0.tif" in message
    assert "transform.max_value=65535" in message
    assert read_max_value(train_with_cli(*DIRECTORY_OVERRIDES, "transform.max_value=65535")) == 65535


def test_image_with_nan_is_reported():
    for index, name in enumerate(IMAGE_NAMES):
        save_scene(Path(f"photos/{name}.png"), index)
    tifffile.imwrite("photos/train/a/nan.tif", np.full((8, 8), np.nan, "f4"))
    assert "nan.tif: it has NaN" in get_error_message(*DIRECTORY_OVERRIDES)


def test_heic_is_read_upright():
    upright, exif = create_scene(0, (64, 48)), Image.Exif()
    exif[0x0112] = 6
    stored = upright.transpose(Image.Transpose.ROTATE_90)
    pillow_heif.encode("RGB", stored.size, stored.tobytes(), "phone.heic", quality=95, exif=exif.tobytes())
    upright.save("upright.png")
    assert np.abs(load_pixels("phone.heic", max_value="auto") - load_pixels("upright.png").astype(int)).mean() < 6


@pytest.mark.parametrize("overrides", [(), ("transform.resize_mode=pad",)])
def test_class_feature_at_end_of_elongated_image_is_learned(overrides):
    rng = np.random.default_rng(0)
    for index in range(80):
        pixels = rng.integers(100, 156, (320, 64, 3), dtype=np.uint8)
        pixels[:64] = (255, 0, 0) if index % 2 else (0, 0, 255)
        path = Path(f"photos/{'train' if index < 60 else 'test'}/{index % 2}/{index}.jpg")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)
    run_directory = train_with_cli(
        *DIRECTORY_OVERRIDES, *overrides, "trainer.epochs=8", "trainer.batch_size=10", "augmentation=none"
    )
    assert read_result(run_directory)["test"]["macro"] == 100


@pytest.mark.parametrize(
    "overrides", [(), ("transform.resize_mode=pad",), ("transform.resize_mode=crop", "transform.interpolation=bicubic")]
)
def test_documented_snippet_reproduces_predict(overrides):
    for index, name in enumerate(IMAGE_NAMES):
        save_scene(Path(f"photos/{name}.png"), index)
    run_directory = train_with_cli(*DIRECTORY_OVERRIDES, *overrides)
    run_cli("export", run_directory, "--trust", "--output", "model.pt2")
    image, exif = create_scene(9, (150, 70)), Image.Exif()
    exif[0x0112] = 6
    image.putalpha(create_scene(10, image.size).convert("L"))
    image.save("photo.jpg", "PNG", exif=exif)

    (snippet,) = re.findall(r"```python\n([^`]*model\.pt2[^`]*)```", (PROJECT_DIRECTORY / "docs/models.md").read_text())
    variables = {}
    exec(snippet, variables)
    (row,) = read_csv(run_cli("predict", run_directory, "photo.jpg", "--trust").stdout)
    assert variables["label"] == row["label"]
    assert torch.softmax(variables["logits"], 1).max().item() == pytest.approx(float(row["probability"]), abs=1e-4)
    assert json.loads(variables["metadata"]["preprocessing"])["antialias"]
