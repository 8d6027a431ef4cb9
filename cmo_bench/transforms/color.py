"""Color operations on float images [B, 3, H, W] in 0–1, with per-image parameters."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cmo_bench.transforms.geometry import to_device_like

BLUR_SIGMAS = (0.1, 2.0)
JITTER_STRENGTH = 0.4


def to_uint8(images: Tensor) -> Tensor:
    return (images * 255).round_().byte()


def to_grayscale(images: Tensor) -> Tensor:
    """Return the ITU-R 601 luma, [B, 1, H, W]."""
    red, green, blue = images.split(1, dim=1)
    return (0.299 * red).add_(green, alpha=0.587).add_(blue, alpha=0.114)


def sample_jitter_factors(rng: np.random.Generator, image_count: int, strength: float) -> NDArray[np.float32]:
    """Return brightness, contrast and saturation factors, [image_count, 3 stages, 3], one per stage in random order."""
    # One row per image, so that a larger image_count does not change the earlier rows.
    uniform_samples = rng.random((image_count, 6))
    factors, order = 1 + strength * (2 * uniform_samples[:, :3, None] - 1), uniform_samples[:, 3:].argsort(axis=1)
    return np.where(order[:, :, None] == np.arange(3), factors, 1).astype(np.float32)


def apply_color_jitter(images: Tensor, stages: Tensor) -> Tensor:
    """Apply `stages` from `sample_jitter_factors`. One formula covers all three, so the order can differ per image."""
    for stage in stages.unbind(1):
        brightness, contrast, saturation = stage[:, :, None, None, None].unbind(1)
        luma = to_grayscale(images)
        offset = torch.addcmul((1 - contrast) * luma.mean((2, 3), keepdim=True), luma, 1 - saturation)
        images = torch.addcmul(offset, images, brightness * contrast * saturation).clamp_(0, 1)
    return images


def shift_hue(images: Tensor, turns: Tensor) -> Tensor:
    """Rotate each image's hue by `turns` [B] of the color wheel."""
    red, green, blue = images.split(1, dim=1)
    value = images.amax(1, keepdim=True)
    chroma = value - images.amin(1, keepdim=True)
    sextant = torch.where(
        value == red,
        green - blue,
        torch.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma),
    ) / chroma.clamp_min(1e-8)
    channel_offsets = torch.arange(5, 0, -2, device=images.device)[:, None, None]
    phase = (sextant + 6 * turns[:, None, None, None] + channel_offsets) % 6
    return value - chroma * torch.minimum(phase, 4 - phase).clamp_(0, 1)


def apply_gaussian_blur(images: Tensor, sigmas: Tensor) -> Tensor:
    """Blur with standard deviations `sigmas` [B], in pixels, using one matrix product per axis."""

    def build_blur_matrix(size: int) -> Tensor:
        coordinates = torch.arange(size, device=images.device)
        exponent = -0.5 * ((coordinates[:, None] - coordinates) / sigmas[:, None, None, None]) ** 2
        # Truncate the kernel, because a CPU multiplies denormal numbers slowly.
        weights = exponent.clamp_min(-20).exp() * (exponent > -20)
        return weights / weights.sum(-1, keepdim=True)

    height, width = images.shape[2:]
    row_matrix = build_blur_matrix(height)
    return row_matrix @ images @ (row_matrix if width == height else build_blur_matrix(width)).mT


def apply_simclr_distortion(images: Tensor, rng: np.random.Generator, blur_probability: float) -> Tensor:
    """In place, apply jitter with probability 0.8, grayscale with 0.2 and blur with `blur_probability`."""
    masks = [rng.random(len(images)) < probability for probability in (0.8, 0.2, blur_probability)]
    jittered, grayscaled, blurred = (to_device_like(images, np.flatnonzero(mask)) for mask in masks)
    if len(jittered):
        images[jittered] = _apply_jitter_with_hue(images[jittered], rng)
    if len(grayscaled):
        images[grayscaled] = to_grayscale(images[grayscaled])
    if len(blurred):
        sigmas = to_device_like(images, rng.uniform(*BLUR_SIGMAS, len(blurred)))
        images[blurred] = apply_gaussian_blur(images[blurred], sigmas)
    return images


def _apply_jitter_with_hue(images: Tensor, rng: np.random.Generator) -> Tensor:
    """ColorJitter(0.4, 0.4, 0.4, 0.1): the hue shift falls before, between or after the other three."""
    stages = to_device_like(images, sample_jitter_factors(rng, len(images), JITTER_STRENGTH))
    hue_stage_indices = rng.integers(4, size=len(images))
    for stage_index in range(4):
        rows = to_device_like(images, np.flatnonzero(hue_stage_indices == stage_index))
        if len(rows):
            images[rows] = shift_hue(images[rows], to_device_like(images, rng.uniform(-0.1, 0.1, len(rows))))
        images = apply_color_jitter(images, stages[:, stage_index : stage_index + 1])
    return images
