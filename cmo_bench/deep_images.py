"""Images with more than 8 bits per sample, which Pillow's own conversion clips, darkens or leaves inverted."""

import io
import sys
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile

# The full-scale value of deep images. "auto" infers it for each image, and None uses the range of the file format.
MaxValue = float | Literal["auto"] | None

INTEGER_MAX_VALUES = tuple(2.0**bit_count - 1 for bit_count in (8, 10, 12, 14, 16, 24, 32))
FLOAT_MAX_VALUES = (1.0, 2.0, 4.0, 8.0, 16.0)
MIN_HOT_PIXEL_LIMIT = 2
PIXELS_PER_HOT_PIXEL = 50_000  # the limit grows with the sensor
MAX_FLOAT_OVERSHOOT = 1.25  # resampling leaves float images with values slightly above full scale
MIN_IS_WHITE = 0  # TIFF's PhotometricInterpretation
OPPOSITE_BYTE_ORDERS = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


class DeepImage(NamedTuple):
    samples: NDArray[Any]  # [H, W, C]: gray or RGB, optionally followed by alpha
    is_inverted: bool = False
    orientation: int = 1  # as in EXIF

    @property
    def color_samples(self) -> NDArray[Any]:
        return self.samples[..., : 3 if self.samples.shape[2] > 2 else 1]

    def infer_max_value(self) -> float:
        """Return the smallest usual full-scale value that covers the color samples, except for hot pixels."""
        color = self.color_samples
        low = float(color.min())
        if not np.isfinite([low, color.max()]).all():
            raise ValueError("it has NaN or infinite values")
        max_value = _find_covering_max_value(_remove_hot_pixels(color.max(axis=2)))
        if low < -max_value / 4:
            raise ValueError(f"its values go down to {low:g}, so its black level is unknown; shift them to start at 0")
        return max_value

    def to_uint8(self, max_value: float) -> Image.Image:
        """Map 0 to `max_value` onto 0 to 255, clipping values outside that range."""
        color = self.color_samples
        if np.count_nonzero(color > max_value) > 0.9 * color.size:
            raise ValueError(f"nearly all its values exceed transform.max_value={max_value:g}, so it would be blank")
        scaled = np.clip(color * np.float32(1 / max_value), 0, 1)
        channels = [1 - scaled if self.is_inverted else scaled]
        if (alpha := self.samples[..., color.shape[2] :]).size:
            channels.append(np.clip(alpha / _find_covering_max_value(alpha), 0, 1))
        pixels = (np.concatenate(channels, axis=2) * 255).round().astype(np.uint8)
        image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
        image.getexif()[ExifTags.Base.Orientation] = self.orientation
        return image


def _find_covering_max_value(samples: NDArray[Any]) -> float:
    """Return the smallest usual full-scale value that covers `samples`."""
    high = float(samples.max(initial=0))
    is_float = samples.dtype.kind == "f"
    max_values = (*FLOAT_MAX_VALUES, *INTEGER_MAX_VALUES) if is_float else INTEGER_MAX_VALUES
    tolerance = MAX_FLOAT_OVERSHOOT if is_float else 1
    return next((value for value in max_values if high <= value * tolerance), high)


def _remove_hot_pixels(intensities: NDArray[Any]) -> NDArray[Any]:
    """Return the values of `intensities`, [H, W], without the few isolated pixels that alone need a larger range.

    Many such pixels are signal. So is a spot whose neighbors also exceed the range of the rest of the image.
    """
    inlier_count = max(intensities.size - MIN_HOT_PIXEL_LIMIT - intensities.size // PIXELS_PER_HOT_PIXEL, 1)
    inlier_values = np.partition(intensities, inlier_count - 1, axis=None)[:inlier_count]
    max_value = _find_covering_max_value(inlier_values)
    if max_value == _find_covering_max_value(intensities):
        return intensities
    background = intensities.copy()
    for row, column in np.argwhere(intensities > max(max_value, inlier_values[-1])):
        background[max(row - 1, 0) : row + 2, max(column - 1, 0) : column + 2] = 0
    return inlier_values if _find_covering_max_value(background) == max_value else intensities


def read_deep_image(image: ImageFile.ImageFile, content: bytes) -> DeepImage | None:
    """Decode an opened but unloaded `image` from its file `content`. Returns None for an 8-bit image."""
    if image.mode.startswith(("I", "F")):
        photometric = getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation)
        return DeepImage(np.asarray(image)[..., None], photometric == MIN_IS_WHITE)
    raw_mode = _get_raw_mode(image.tile[0].args) if image.format in ("PNG", "TIFF") else ""
    bands, _, depth = raw_mode.partition(";")
    if not depth.startswith("16") or bands not in ("LA", "RGB", "RGBX", "RGBA"):
        return None
    if bands == "LA":
        return DeepImage(_decode_with_raw_mode(content, "RGBA").view(">u2"))
    # Pillow keeps only the high byte of color samples, so with the byte order swapped it keeps the low one.
    low_bytes = _decode_with_raw_mode(content, f"{bands};16{OPPOSITE_BYTE_ORDERS[depth[-1]]}")
    return DeepImage(np.asarray(image).astype(np.uint16) << 8 | low_bytes)


def _get_raw_mode(decoder_arguments: Any) -> str:
    return decoder_arguments if isinstance(decoder_arguments, str) else decoder_arguments[0]


def _decode_with_raw_mode(content: bytes, raw_mode: str) -> NDArray[np.uint8]:
    image = Image.open(io.BytesIO(content))
    image.tile = [
        tile._replace(args=(raw_mode, *tile.args[1:]) if isinstance(tile.args, tuple) else raw_mode)
        for tile in image.tile
    ]
    return np.asarray(image)


def read_deep_tiff(content: bytes, max_pixels: int) -> DeepImage:
    """Decode a TIFF whose sample format Pillow lacks, such as float RGB or float64."""
    import tifffile

    with tifffile.TiffFile(io.BytesIO(content)) as file:
        page = file.pages.first
        if page.imagewidth * page.imagelength > max_pixels or page.samplesperpixel > 4 or page.imagedepth > 1:
            raise ValueError(f"its shape {page.shape} is not a gray or RGB image of at most {max_pixels:,} pixels")
        samples = np.moveaxis(page.asarray(), 0, -1) if page.axes == "SYX" else np.atleast_3d(page.asarray())
        return DeepImage(samples, page.photometric == MIN_IS_WHITE)
