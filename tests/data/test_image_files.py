import io
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps
from support import load_sample_photos

from cmo_bench.image_files import UnreadableImageError
from cmo_bench.transforms.files import FileTransform
from cmo_bench.transforms.partial_jpeg import find_frame_header, truncate_jpeg_height

PHOTO = load_sample_photos()[1].resize((48, 48))


def load_image(path, **options):
    return FileTransform(size=48, crop_fraction=1, **options).load_evaluation_image(path).numpy().astype(float)


@pytest.mark.parametrize(
    ("mode", "image_format"),
    [
        ("L", "JPEG"),
        ("CMYK", "JPEG"),
        ("RGBA", "PNG"),
        ("LA", "PNG"),
        ("P", "PNG"),
        ("RGB", "WEBP"),
        ("RGB", "BMP"),
        ("RGB", "TIFF"),
    ],
)
def test_any_mode_and_format_gives_three_correct_channels(mode, image_format):
    image = PHOTO.quantize() if mode == "P" else PHOTO.convert(mode)
    image.save(
        "photo.JPEG", image_format, **({"quality": 98, "lossless": True} if image_format in ("JPEG", "WEBP") else {})
    )
    expected = np.array(PHOTO.convert("L").convert("RGB") if mode[0] == "L" else PHOTO)
    assert np.abs(load_image("photo.JPEG") - expected).mean() < 3
    assert FileTransform(size=16, policy="strong").load_training_image(
        "photo.JPEG", np.random.default_rng(0)
    ).shape == (
        16,
        16,
        3,
    )


def test_16_bit_grayscale_is_scaled():
    gray_pixels = np.array(PHOTO.convert("L"))
    Image.fromarray(gray_pixels.astype(np.uint16) * 257).save("deep.png")
    assert (load_image("deep.png") == gray_pixels[..., None]).all()


def test_transparency_is_composited_on_white():
    Image.new("RGBA", (48, 48), (0, 0, 0, 0)).save("clear.png")
    assert (load_image("clear.png") == 255).all()


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("name", ["photo.png", "photo.jpg", "photo.tiff"])
def test_exif_rotation_applies_only_to_custom_datasets(orientation, name):
    exif = Image.Exif()
    exif[0x0112] = orientation
    PHOTO.save(name, exif=exif)
    assert (load_image(name) == np.array(ImageOps.exif_transpose(Image.open(name)))).all()
    assert (load_image(name, apply_exif_and_alpha=False) == np.array(Image.open(name))).all()


def test_pixel_limit_is_checked_before_decoding():
    PHOTO.save("huge.png")
    content = Path("huge.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", 20_000, 20_000) + content[24:29]
    Path("huge.png").write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    with pytest.raises(UnreadableImageError, match=r"huge.png: 20000 × 20000 is over the limit"):
        load_image("huge.png")


def test_extreme_aspect_ratio_decodes():
    Image.new("RGB", (60_000, 1), "red").save("strip.png")
    assert (load_image("strip.png") == (255, 0, 0)).all()


@pytest.mark.parametrize("options", [{}, {"subsampling": 0}, {"progressive": True}, {"restart_marker_rows": 1}])
def test_partial_jpeg_decode_matches_full_decode(options):
    load_sample_photos()[0].save("photo.jpg", **options)
    content, expected = Path("photo.jpg").read_bytes(), np.array(Image.open("photo.jpg"))
    for row_count in (1, 16, 100, 255, 420, 427):
        actual = np.array(Image.open(io.BytesIO(truncate_jpeg_height(content, find_frame_header(content), row_count))))
        assert len(actual) <= row_count + 16
        assert (actual[:row_count] == expected[:row_count]).all()


def test_truncated_jpeg_raises_for_any_crop():
    load_sample_photos()[0].save("photo.jpg")
    Path("photo.jpg").write_bytes(Path("photo.jpg").read_bytes()[:-500])
    for seed in range(20):
        with pytest.raises(UnreadableImageError, match="truncated"):
            FileTransform(size=32).load_training_image("photo.jpg", np.random.default_rng(seed))
