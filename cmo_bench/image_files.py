"""Find image files and decode them to 8-bit RGB."""

import contextlib
import hashlib
import io
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from cmo_bench.deep_images import DeepImage, MaxValue, read_deep_image, read_deep_tiff
from cmo_bench.errors import UserError, format_error_summary

MAX_PIXELS = 250_000_000  # above a 200-megapixel phone photo
IMAGE_SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".ppm", ".pgm"}
IMAGE_SUFFIXES |= {".avif", ".heic", ".heif", ".hif"}
# Treated as image names, so that these files raise an error instead of being skipped.
UNREADABLE_SUFFIXES = {".jxl", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".dcm"}
IGNORED_FILE_NAMES = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin"}
EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class UnreadableImageError(UserError):
    """An image file cannot be decoded. The message contains its path and the cause."""


def list_visible_entries(directory: str | Path) -> list[os.DirEntry[str]]:
    """Return the entries of `directory` sorted by name, excluding hidden files and `IGNORED_FILE_NAMES`."""
    with os.scandir(directory) as entries:
        visible_entries = [
            entry for entry in entries if entry.name[0] != "." and entry.name.lower() not in IGNORED_FILE_NAMES
        ]
    return sorted(visible_entries, key=lambda entry: entry.name)


def walk_files(directory: str, ancestors: tuple[str, ...] = ()) -> Iterator[str]:
    """Yield every visible file under `directory` in sorted order, following symlinks except for cycles."""
    if (real_path := os.path.realpath(directory)) not in ancestors:
        for entry in list_visible_entries(directory):
            if entry.is_dir():
                yield from walk_files(entry.path, (*ancestors, real_path))
            else:
                yield entry.path


def find_images(paths: Sequence[Path]) -> Iterator[str]:
    """Yield each file in `paths` regardless of its suffix, and the images under each directory in `paths`."""
    for path in paths:
        if not path.exists():
            raise UserError(f"{path} does not exist.")
        image_paths = filter(is_image_name, walk_files(str(path))) if path.is_dir() else iter([str(path)])
        if (first_path := next(image_paths, None)) is None:
            raise UserError(f"There are no images under {path}.")
        yield first_path
        yield from image_paths


def is_image_name(path: str) -> bool:
    suffix = path[path.rfind(".") :].lower()
    return suffix in IMAGE_SUFFIXES or suffix in UNREADABLE_SUFFIXES


@contextlib.contextmanager
def wrap_image_errors(path: str) -> Iterator[None]:
    """Report any exception inside the block as an `UnreadableImageError` for `path`."""
    try:
        with allow_large_images():
            yield
    except FileNotFoundError:
        raise UnreadableImageError(f"{path}: missing") from None
    except UnidentifiedImageError:
        raise UnreadableImageError(f"{path}: empty, damaged, or in a format that Pillow cannot read") from None
    except Exception as error:  # Pillow's parsers raise many kinds
        raise UnreadableImageError(f"{path}: {format_error_summary(error)}") from None


@contextlib.contextmanager
def allow_large_images() -> Iterator[None]:
    """Suspend Pillow's warnings and its pixel limit, which is below `MAX_PIXELS`."""
    pillow_limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        Image.MAX_IMAGE_PIXELS = pillow_limit


def read_image_bytes(path: str, digest: bytes | None = None) -> bytes:
    """Read a file and, given a hexadecimal SHA-256 `digest`, verify it."""
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123, pathlib is several times slower
        content = file.read()
    if digest is not None and hashlib.sha256(content).hexdigest().encode() != digest:
        raise ValueError("its content changed after the command started")
    return content


def check_pixel_limit(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise ValueError(f"{width} × {height} is over the limit of {MAX_PIXELS:,} pixels")


def open_image(content: bytes, read_deep: bool = True) -> Image.Image | DeepImage:
    """Open a file's `content`. Only a deep image is decoded at once."""
    try:
        image = Image.open(io.BytesIO(content))
    except UnidentifiedImageError:
        if content[:2] in (b"II", b"MM"):
            return read_deep_tiff(content, MAX_PIXELS)
        if content[4:8] != b"ftyp":
            raise
        from pillow_heif import HeifImageFile  # not registered with Pillow, which would affect the whole process

        image = HeifImageFile(io.BytesIO(content))
    check_pixel_limit(*image.size)
    if read_deep and (deep_image := read_deep_image(image, content)):
        return deep_image._replace(orientation=_get_orientation(image))
    return image


def decode_image(content: bytes, apply_exif_and_alpha: bool, max_value: MaxValue) -> Image.Image:
    """Decode a file's `content` to 8-bit RGB."""
    image = open_image(content, read_deep=max_value is not None)
    if isinstance(image, DeepImage):
        image = image.to_uint8(max_value if isinstance(max_value, int | float) else image.infer_max_value())
    return to_rgb(image, apply_exif_and_alpha)


def _get_orientation(image: Image.Image) -> int:
    return image.getexif().get(ExifTags.Base.Orientation, 1)


def to_rgb(image: Image.Image, apply_exif_and_alpha: bool) -> Image.Image:
    """Decode `image` to RGB. `apply_exif_and_alpha` applies the EXIF orientation and composites onto white."""
    image.load()
    # Not ImageOps.exif_transpose, which raises when it rewrites unrelated malformed tags.
    if apply_exif_and_alpha and (transpose_method := EXIF_TRANSPOSES.get(_get_orientation(image))) is not None:
        image = image.transpose(transpose_method)
    if image.mode.startswith(("I", "F")):  # without transform.max_value, scale by the format's range
        values, full_scale = np.asarray(image), 1 if image.mode == "F" else 65535
        if not 0 <= values.min() <= values.max() <= full_scale:
            raise ValueError(f"its values lie outside 0 to {full_scale}, so its brightness is unknown")
        image = Image.fromarray((values * np.float32(255 / full_scale)).round().astype(np.uint8))
    if apply_exif_and_alpha and image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
