"""The transform of an image file: decoding and cropping in a worker, then flip and jitter on the device."""

import functools
import io
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from cmo_bench.deep_images import MaxValue
from cmo_bench.image_files import check_pixel_limit, decode_image, read_image_bytes, to_rgb, wrap_image_errors
from cmo_bench.transforms import color, geometry
from cmo_bench.transforms.base import TransformName
from cmo_bench.transforms.partial_jpeg import find_frame_header, truncate_jpeg_height

CPU_CHUNK_SIZE = 4  # images whose float copies fit the cache


@dataclass(frozen=True, kw_only=True)
class FileTransform:
    """Workers return uint8 [H, W, 3], the layout in which images are decoded and resized."""

    size: int
    resize_mode: Literal["crop", "squash", "pad"] = "crop"
    crop_fraction: float = 224 / 256  # of the shorter side that the evaluation crop keeps
    interpolation: str = "bilinear"
    max_value: MaxValue = None
    apply_exif_and_alpha: bool = True
    policy: TransformName = "basic"  # any other is applied by the workers, and only `blur` uses `jitter`
    min_crop_area: float = 0.08
    flip: bool = True
    jitter: float = 0.0
    mean: Sequence[float] = (0.5, 0.5, 0.5)

    @property
    def short_side(self) -> int:
        return round(self.size / self.crop_fraction)

    @property
    def pad_color(self) -> tuple[int, ...]:
        return tuple(round(255 * channel) for channel in self.mean)

    @property
    def resampling(self) -> Image.Resampling:
        return Image.Resampling[self.interpolation.upper()]

    def describe_preprocessing(self) -> dict[str, Any]:
        """Return what a user of an exported model needs to reproduce `load_evaluation_image`."""
        is_cropped = self.resize_mode == "crop"
        return {
            "channels": "RGB",
            "range": [0, 1],
            "size": self.size,
            "resize_mode": self.resize_mode,
            "resize_short_side": self.short_side if is_cropped else None,
            "centre_crop": self.size if is_cropped else None,
            "pad_color": self.pad_color if self.resize_mode == "pad" else None,
            "interpolation": self.interpolation,
            "antialias": self.interpolation != "nearest",
            "exif_transpose": self.apply_exif_and_alpha,
            "transparency": "white" if self.apply_exif_and_alpha else "ignore",
            "max_value": self.max_value,
        }

    def load_evaluation_image(self, path: str, digest: bytes | None = None) -> Tensor:
        with wrap_image_errors(path):
            image = decode_image(read_image_bytes(path, digest), self.apply_exif_and_alpha, self.max_value)
        return self.resize_for_evaluation(image)

    def resize_for_evaluation(self, image: Image.Image) -> Tensor:
        if self.resize_mode == "pad":
            resized = self._pad_to_square(image, self.size)
        else:
            box = self._get_center_box(image) if self.resize_mode == "crop" else None
            resized = image.resize((self.size, self.size), self.resampling, box)
        return torch.from_numpy(np.array(resized))

    def _get_center_box(self, image: Image.Image) -> tuple[float, float, float, float]:
        """The source region of torchvision's Resize and CenterCrop, so that only its pixels are computed."""
        spans = []
        for side_length in image.size:
            resized = int(self.short_side * side_length / min(image.size))
            start = round((resized - self.size) / 2)
            spans.append((start * side_length / resized, (start + self.size) * side_length / resized))
        (left, right), (top, bottom) = spans
        return left, top, right, bottom

    def _pad_to_square(self, image: Image.Image, side_length: int) -> Image.Image:
        """ImageOps.pad, which fails on a strip that would shrink below one pixel."""
        width, height = (max(round(length * side_length / max(image.size)), 1) for length in image.size)
        square = Image.new("RGB", (side_length, side_length), self.pad_color)
        offset = (round((side_length - width) / 2), round((side_length - height) / 2))
        square.paste(image.resize((width, height), self.resampling), offset)
        return square

    def load_training_image(self, path: str, rng: np.random.Generator, digest: bytes | None = None) -> Tensor:
        with wrap_image_errors(path):
            region = self._decode_random_crop(read_image_bytes(path, digest), rng)
        if self.interpolation != "bilinear":  # for which torch's kernel, below, is faster
            region = region.resize((self.size, self.size), self.resampling)
        pixels = geometry.resize_images(_to_batch_tensor(region), self.size, self.size)
        return (self._apply_strong_augmentation(pixels, rng) if self.policy != "basic" else pixels)[0].permute(1, 2, 0)

    def _sample_crop(self, rng: np.random.Generator, height: int, width: int) -> geometry.Crop:
        if self.resize_mode == "crop":
            return geometry.sample_crop(rng, height, width, self.min_crop_area)
        # Sampled on the squashed image, so that crops reach every part of an elongated one.
        side_length = max(height, width)
        crop = geometry.sample_crop(rng, side_length, side_length, self.min_crop_area)
        top, left = crop.top * height // side_length, crop.left * width // side_length
        bottom = math.ceil((crop.top + crop.height) * height / side_length)
        right = math.ceil((crop.left + crop.width) * width / side_length)
        return geometry.Crop(top, left, bottom - top, right - left)

    def _decode_random_crop(self, content: bytes, rng: np.random.Generator) -> Image.Image:
        """The distribution of crops does not depend on the orientation, so EXIF rotation is applied after cropping."""
        if self.resize_mode == "pad" or (frame := find_frame_header(content)) is None:
            full_image = decode_image(content, self.apply_exif_and_alpha, self.max_value)
            if self.resize_mode == "pad":
                full_image = self._pad_to_square(full_image, min(max(full_image.size), 2 * self.size))
            top, left, height, width = self._sample_crop(rng, full_image.height, full_image.width)
            return full_image.crop((left, top, left + width, top + height))

        check_pixel_limit(frame.width, frame.height)
        top, left, height, width = self._sample_crop(rng, frame.height, frame.width)
        image = Image.open(io.BytesIO(truncate_jpeg_height(content, frame, top + height)))
        image.decodermaxblock = len(content)  # in one call, not one per block
        # A JPEG can be decoded at 1/2, 1/4 or 1/8 scale, if the crop still has more pixels than it needs.
        if (downscale_factor := min(height, width) // self.size) >= 2:
            image.draft(None, (image.width // downscale_factor, image.height // downscale_factor))
        scale = round(frame.width / image.width)
        region = image.crop((left // scale, top // scale, (left + width) // scale, (top + height) // scale))
        return to_rgb(region, self.apply_exif_and_alpha)

    def _apply_strong_augmentation(self, pixels: Tensor, rng: np.random.Generator) -> Tensor:
        if self.policy in ("simclr", "mocov2"):
            blur_probability = 0.5 if self.policy == "mocov2" else 0
            return color.to_uint8(color.apply_simclr_distortion((pixels / 255).contiguous(), rng, blur_probability))
        jitter_strength = self.jitter if self.policy == "blur" else color.JITTER_STRENGTH
        jitter_factors = torch.from_numpy(color.sample_jitter_factors(rng, 1, jitter_strength))
        float_images = color.apply_color_jitter(pixels / 255, jitter_factors)
        if self.policy == "autoaugment" or (self.policy == "strong" and rng.random() < 0.5):
            # timm draws from the global generators, which nothing else here uses.
            random.seed(int(rng.integers(2**32)))
            np.random.seed(rng.integers(2**32))
            image = Image.fromarray(color.to_uint8(float_images)[0].permute(1, 2, 0).numpy())
            return _to_batch_tensor(_build_rand_augment(self.size, self.pad_color)(image))
        if rng.random() < 0.2:
            float_images = color.to_grayscale(float_images).expand_as(float_images)
        if rng.random() < 0.5:
            float_images = color.apply_gaussian_blur(
                float_images, torch.tensor([rng.uniform(*color.BLUR_SIGMAS)]).float()
            )
        return color.to_uint8(float_images)

    def sample_device_params(
        self, rng: np.random.Generator, input_count: int
    ) -> tuple[NDArray[np.bool_], NDArray[np.float32]]:
        """Sample the parameters of `apply_device_transforms`: each input's flip and jitter."""
        flip_rng, jitter_rng = rng.spawn(2)
        return flip_rng.random(input_count) < 0.5 * self.flip, color.sample_jitter_factors(
            jitter_rng, input_count, self.jitter
        )

    def apply_device_transforms(self, images: Tensor, flips: Tensor, jitter_factors: Tensor) -> Tensor:
        """Flip and jitter uint8 [B, 3, H, W] on the device."""
        chunk_size = CPU_CHUNK_SIZE if images.device.type == "cpu" else len(images)
        output = torch.empty(images.shape, dtype=torch.uint8, device=images.device)
        for rows in (slice(start, start + chunk_size) for start in range(0, len(images), chunk_size)):
            chunk_images = images[rows].contiguous()
            if self.jitter and self.policy == "basic":
                chunk_images = color.to_uint8(color.apply_color_jitter(chunk_images / 255, jitter_factors[rows]))
            source_rows = torch.arange(len(chunk_images), device=chunk_images.device) + len(chunk_images) * flips[rows]
            torch.index_select(torch.cat([chunk_images, chunk_images.flip(-1)]), 0, source_rows, out=output[rows])
        return output


def _to_batch_tensor(image: Image.Image) -> Tensor:
    return torch.from_numpy(np.array(image))[None].permute(0, 3, 1, 2)


@functools.cache
def _build_rand_augment(size: int, fill: tuple[int, ...]) -> Callable[[Image.Image], Image.Image]:
    from timm.data import rand_augment_transform

    return rand_augment_transform("rand-n2-m10-mstd0.5", {"translate_const": int(size * 0.45), "img_mean": fill})
