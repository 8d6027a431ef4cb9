"""Crops, resizes and rotations of uint8 images [B, 3, H, W], with per-image parameters."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

MAX_ASPECT_RATIO = 4 / 3
CROP_ATTEMPTS = 10


def to_device_like(images: Tensor, values: NDArray[Any]) -> Tensor:
    """Copy `values` to the device of `images`, converting floats to float32."""
    return torch.as_tensor(values, dtype=torch.float32 if values.dtype.kind == "f" else None, device=images.device)


def resize_images(images: Tensor, height: int, width: int) -> Tensor:
    """Resize to `height` × `width`, matching Pillow's bilinear filter up to rounding."""
    if images.shape[-2:] == (height, width):
        return images
    if images.device.type == "cpu":  # only the CPU has a fast uint8 kernel
        return F.interpolate(images, (height, width), mode="bilinear", antialias=True)
    return F.interpolate(images.float(), (height, width), mode="bilinear", antialias=True).round_().byte()


def apply_random_crop_and_flip(images: Tensor, rng: np.random.Generator, pad: int, flip: bool) -> Tensor:
    """Zero-pad by `pad`, crop at a random offset and, if `flip`, flip horizontally with probability 0.5."""
    image_count, channel_count, height, width = images.shape
    # One row per image, so that appending foregrounds does not change the backgrounds' crops.
    uniform_samples = rng.random((image_count, 3))
    top, left = (uniform_samples * (2 * pad + 1)).astype(np.int64).T[:2]
    padded_images = F.pad(images, [pad] * 4)
    # A view with one window at every element of the storage, so that a single index selects the image and the crop.
    strides = image_stride, _, row_stride, column_stride = padded_images.stride()
    offsets = np.arange(image_count) * image_stride + top * row_stride + left * column_stride
    windows = padded_images.as_strided((offsets.max(initial=-1) + 1, channel_count, height, width), (1, *strides[1:]))
    crops = windows[to_device_like(images, offsets)]
    return flip_selected_images(crops, uniform_samples[:, 2] < 0.5) if flip else crops


def flip_selected_images(images: Tensor, mask: NDArray[np.bool_]) -> Tensor:
    """Horizontally flip the images where `mask` is true, in place."""
    rows = to_device_like(images, np.flatnonzero(mask))
    return images.index_copy_(0, rows, images.index_select(0, rows).flip(-1))


def apply_random_rotation(images: Tensor, rng: np.random.Generator, degrees: float) -> Tensor:
    """Rotate square images by up to ±`degrees`, with nearest-neighbor interpolation and zero fill."""
    angles = np.deg2rad(rng.uniform(-degrees, degrees, len(images)))
    cos, sin, zero = np.cos(angles), np.sin(angles), np.zeros_like(angles)
    matrices = np.stack([cos, -sin, zero, sin, cos, zero], axis=1).reshape(-1, 2, 3)
    grid = F.affine_grid(to_device_like(images, matrices), list(images.shape), align_corners=False)
    return F.grid_sample(images.float(), grid, mode="nearest", align_corners=False).byte()


class Crop(NamedTuple):
    top: int
    left: int
    height: int
    width: int


def sample_crop(rng: np.random.Generator, height: int, width: int, min_area: float) -> Crop:
    """Sample a crop from the distribution of torchvision's RandomResizedCrop with scale (`min_area`, 1)."""
    for area_sample, ratio_sample, y, x in rng.random((CROP_ATTEMPTS, 4)).tolist():
        area = height * width * (min_area + (1 - min_area) * area_sample)
        ratio = MAX_ASPECT_RATIO ** (2 * ratio_sample - 1)
        crop_height, crop_width = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if 0 < crop_height <= height and 0 < crop_width <= width:
            return Crop(int(y * (height - crop_height + 1)), int(x * (width - crop_width + 1)), crop_height, crop_width)
    return _compute_fallback_crop(height, width)


def sample_crops(rng: np.random.Generator, count: int, height: int, width: int, min_area: float) -> NDArray[np.int64]:
    """Return [count, 4], equal to `count` calls of `sample_crop`, which is ten times faster for a single crop."""
    uniform_samples, image_shape = rng.random((count, CROP_ATTEMPTS, 4)), np.array([height, width])
    crops, rows = np.empty((count, 4), np.int64), np.arange(count)
    for attempt in range(CROP_ATTEMPTS):
        samples = uniform_samples[rows, attempt].T
        area = height * width * (min_area + (1 - min_area) * samples[0])
        ratio = MAX_ASPECT_RATIO ** (2 * samples[1] - 1)
        shapes = np.sqrt([area / ratio, area * ratio]).round()
        margins = image_shape[:, None] - shapes
        crops[rows] = np.concatenate([samples[2:] * (margins + 1), shapes]).T
        rows = rows[((shapes == 0) | (margins < 0)).any(axis=0)]
        if not len(rows):
            return crops
    crops[rows] = _compute_fallback_crop(height, width)
    return crops


def _compute_fallback_crop(height: int, width: int) -> Crop:
    crop_height, crop_width = min(height, round(width * MAX_ASPECT_RATIO)), min(width, round(height * MAX_ASPECT_RATIO))
    return Crop((height - crop_height) // 2, (width - crop_width) // 2, crop_height, crop_width)


def resize_crops(images: Tensor, crops: NDArray[np.int64]) -> Tensor:
    """Bilinearly resize `crops` [B, 4], in `Crop` field order, of float `images` to the input size."""

    def build_interpolation_matrix(start: Tensor, length: Tensor, size: int) -> Tensor:
        coordinates = torch.arange(size, device=images.device)
        centers = ((coordinates + 0.5) * length[:, None] / size - 0.5).clamp_min(0).minimum(length[:, None] - 1)
        return (1 - ((start[:, None] + centers)[:, None, :, None] - coordinates).abs()).clamp_min(0)

    top, left, height, width = to_device_like(images, crops).T
    return (
        build_interpolation_matrix(top, height, images.shape[2])
        @ images
        @ build_interpolation_matrix(left, width, images.shape[3]).mT
    )
