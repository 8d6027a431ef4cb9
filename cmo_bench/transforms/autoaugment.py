"""AutoAugment's CIFAR policy (Cubuk et al., CVPR 2019) on a batch, with a sub-policy sampled per image.

A call to torchvision for each operation and magnitude would take a GPU's host longer than the GPU. So the geometric and
the pointwise operations are tabulated, and the magnitudes of each other operation share most of their work.
"""

import functools
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torchvision.transforms import AutoAugment, AutoAugmentPolicy
from torchvision.transforms.v2 import functional as F

from cmo_bench.transforms.geometry import to_device_like

FILL_VALUE = 128.0
POLICIES = AutoAugment(AutoAugmentPolicy.CIFAR10).policies


def _apply_affine(images: Tensor, shift: tuple[float, float] = (0, 0), shear: float = 0) -> Tensor:
    translation = [int(fraction * 150 / 331 * images.shape[-1]) for fraction in shift]
    shear_degrees = [0.0, np.degrees(np.arctan(shear))]
    return F.affine(images, 0.0, translation, 1.0, shear_degrees, fill=[FILL_VALUE], center=[0, 0])


def _blend_images(images: Tensor, targets: Tensor, magnitudes: list[float], counts: list[int]) -> Tensor:
    """Move each group of `counts` images away from its `targets`, by that group's magnitude."""
    output = images.float()
    for group, group_targets, magnitude in zip(output.split(counts), targets.split(counts), magnitudes, strict=True):
        factor = 1 + 0.9 * magnitude
        group.mul_(factor).add_(group_targets, alpha=1 - factor)
    return output.clamp_(0, 255).byte()


def _adjust_saturation(images: Tensor, magnitudes: list[float], counts: list[int]) -> Tensor:
    return _blend_images(images, F.rgb_to_grayscale(images).float(), magnitudes, counts)


def _adjust_contrast(images: Tensor, magnitudes: list[float], counts: list[int]) -> Tensor:
    return _blend_images(images, F.rgb_to_grayscale(images).float().mean((1, 2, 3), keepdim=True), magnitudes, counts)


def _adjust_sharpness(images: Tensor, magnitudes: list[float], counts: list[int]) -> Tensor:
    output = images.float()
    differences = F.adjust_sharpness(images, 0) - output  # factor 0 gives the smoothed image
    interiors = (tensor[..., 1:-1, 1:-1].split(counts) for tensor in (output, differences))
    for magnitude, group, group_differences in zip(magnitudes, *interiors, strict=True):
        group.add_(group_differences, alpha=1 - (1 + 0.9 * magnitude))
    return output.clamp_(0, 255).byte()


# A magnitude is a fraction of the operation's range, with a random sign that some ignore.
GEOMETRIC_OPERATIONS: dict[str, Callable[[Tensor, float], Tensor]] = {
    "ShearY": lambda images, magnitude: _apply_affine(images, shear=0.3 * magnitude),
    "TranslateX": lambda images, magnitude: _apply_affine(images, shift=(magnitude, 0)),
    "TranslateY": lambda images, magnitude: _apply_affine(images, shift=(0, magnitude)),
    "Rotate": lambda images, magnitude: F.rotate(images, 30 * magnitude, fill=[FILL_VALUE]),
}
POINTWISE_OPERATIONS: dict[str, Callable[[Tensor, float], Tensor]] = {
    "Brightness": lambda images, magnitude: F.adjust_brightness(images, 1 + 0.9 * magnitude),
    "Posterize": lambda images, magnitude: F.posterize(images, 8 - round(4 * abs(magnitude))),
    "Solarize": lambda images, magnitude: F.solarize(images, 255 * (1 - abs(magnitude))),
    "Invert": lambda images, _: F.invert(images),
}
GROUPED_OPERATIONS: dict[str, Callable[[Tensor, list[float], list[int]], Tensor]] = {
    "Color": _adjust_saturation,
    "Contrast": _adjust_contrast,
    "Sharpness": _adjust_sharpness,
    "AutoContrast": lambda images, *_: F.autocontrast(images),
    "Equalize": lambda images, *_: F.equalize(images),
}

# A variant is an operation's name and a magnitude. A section is the variants that one call applies.
POLICY_VARIANTS = [
    (name, sign * (level or 0) / 9) for policy in POLICIES for name, _, level in policy for sign in (-1, 1)
]
SECTIONS = [
    sorted({variant for variant in POLICY_VARIANTS if variant[0] in names})
    for names in (GEOMETRIC_OPERATIONS, POINTWISE_OPERATIONS, *([name] for name in GROUPED_OPERATIONS))
]
VARIANTS = [variant for section in SECTIONS for variant in section]
VARIANT_INDICES = np.reshape([*map(VARIANTS.index, POLICY_VARIANTS)], (len(POLICIES), -1, 2))  # [policy, stage, sign]
PROBABILITIES = np.array([[probability for _, probability, _ in policy] for policy in POLICIES])  # [policy, stage]


def apply_autoaugment(images: Tensor, rng: np.random.Generator) -> Tensor:
    """Augment uint8 `images` [B, 3, H, W] in place."""
    policy_indices = rng.integers(len(POLICIES), size=len(images))
    for stage in range(PROBABILITIES.shape[1]):
        uniform_samples, sign_indices = rng.random(len(images)), rng.integers(2, size=len(images))
        rows = np.flatnonzero(uniform_samples < PROBABILITIES[policy_indices, stage])
        variant_indices = VARIANT_INDICES[policy_indices[rows], stage, sign_indices[rows]]
        order = variant_indices.argsort()
        sorted_rows = to_device_like(images, rows[order])
        images.index_copy_(0, sorted_rows, apply_variants(images.index_select(0, sorted_rows), variant_indices[order]))
    return images


def apply_variants(images: Tensor, variant_indices: NDArray[np.int64]) -> Tensor:
    """Apply one of `VARIANTS` to each image. `variant_indices` [B] must be ascending."""
    variant_counts = iter(np.bincount(variant_indices, minlength=len(VARIANTS)).tolist())
    section_counts = [[next(variant_counts) for _ in section] for section in SECTIONS]
    section_sizes = [sum(counts) for counts in section_counts]
    geometric_images, pointwise_images, *other_images = images.split(section_sizes)
    geometric_indices, pointwise_indices, *_ = to_device_like(images, variant_indices).split(section_sizes)

    pixel_table, value_table = _build_tables(images.shape[2], images.shape[3], images.device)
    pixels = nn.functional.pad(geometric_images.flatten(2), (0, 1), value=FILL_VALUE)
    source_pixels = pixel_table.index_select(0, geometric_indices).expand(-1, images.shape[1], -1)
    value_maps = value_table.index_select(0, pointwise_indices - len(pixel_table))
    outputs = [
        pixels.gather(2, source_pixels).view_as(geometric_images),
        value_maps.gather(1, pointwise_images.flatten(1).long()).view_as(pointwise_images),
    ]
    for operation, section, section_images, counts in zip(
        GROUPED_OPERATIONS.values(), SECTIONS[2:], other_images, section_counts[2:], strict=True
    ):
        outputs.append(operation(section_images, [magnitude for _, magnitude in section], counts))
    return torch.cat(outputs)


@functools.cache
def _build_tables(height: int, width: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the geometric variants' source pixels [V, 1, H·W], H·W where filled, and the pointwise ones' [V, 256]."""
    geometric_variants, pointwise_variants, *_ = SECTIONS
    pixel_count = height * width
    pixel_ids = torch.arange(-pixel_count, 0.0).view(1, 1, height, width)  # negative, to differ from FILL_VALUE
    moved_ids = torch.cat([GEOMETRIC_OPERATIONS[name](pixel_ids, magnitude) for name, magnitude in geometric_variants])
    values = torch.arange(256, dtype=torch.uint8).view(1, 1, 1, -1)
    new_values = torch.cat([POINTWISE_OPERATIONS[name](values, magnitude) for name, magnitude in pointwise_variants])
    return (moved_ids.flatten(2).long().clamp_max(0) + pixel_count).to(device), new_values.flatten(1).to(device)
