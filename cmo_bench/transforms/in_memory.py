"""The built-in training transforms for in-memory images, from uint8 [B, 3, H, W] to the same."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cmo_bench.transforms import color, geometry
from cmo_bench.transforms.geometry import to_device_like

CPU_CHUNK_SIZE = 256  # images whose float copies fit the CPU's cache


@dataclass(frozen=True, kw_only=True)
class BasicTransform:
    pad: int
    flip: bool
    rotation: float

    def __call__(self, images: Tensor, rng: np.random.Generator) -> Tensor:
        return self.apply_rotation(geometry.apply_random_crop_and_flip(images, rng, self.pad, self.flip), rng)

    def apply_rotation(self, images: Tensor, rng: np.random.Generator) -> Tensor:
        return geometry.apply_random_rotation(images, rng, self.rotation) if self.rotation else images


class StrongTransform(BasicTransform):
    """Each image takes one of two equally likely branches: AutoAugment with a cutout, or SimCLR's transforms."""

    min_crop_area = 0.2
    blur_probability = 0.5

    def __call__(self, images: Tensor, rng: np.random.Generator) -> Tensor:
        output = torch.empty_like(images)
        uses_autoaugment = rng.random(len(images)) < 0.5
        simclr_chunk_size = CPU_CHUNK_SIZE if images.device.type == "cpu" else len(images)
        for mask, apply_branch, chunk_size in (
            (uses_autoaugment, self.apply_autoaugment_branch, len(images)),
            (~uses_autoaugment, self.apply_simclr_branch, simclr_chunk_size),
        ):
            if mask.any():
                for rows in to_device_like(images, np.flatnonzero(mask)).split(chunk_size):
                    output.index_copy_(0, rows, apply_branch(images.index_select(0, rows), rng))
        return self.apply_rotation(output, rng)

    def apply_autoaugment_branch(self, images: Tensor, rng: np.random.Generator) -> Tensor:
        from cmo_bench.transforms.autoaugment import apply_autoaugment  # imports torchvision, which takes a second

        images = apply_autoaugment(geometry.apply_random_crop_and_flip(images, rng, self.pad, self.flip), rng)
        side_length = images.shape[-1]
        offsets = torch.arange(side_length, device=images.device) - to_device_like(
            images, rng.integers(side_length, size=(2, len(images), 1))
        )
        rows, columns = (-(side_length // 4) <= offsets) & (offsets < side_length // 4)
        return images.masked_fill_(rows[:, None, :, None] & columns[:, None, None, :], 0)

    def apply_simclr_branch(self, images: Tensor, rng: np.random.Generator) -> Tensor:
        image_count, _, height, width = images.shape
        crops = geometry.sample_crops(rng, image_count, height, width, self.min_crop_area)
        float_images = geometry.resize_crops(images / 255, crops)
        float_images = geometry.flip_selected_images(float_images, rng.random(image_count) < 0.5 * self.flip)
        return color.to_uint8(color.apply_simclr_distortion(float_images, rng, self.blur_probability))


class AutoAugmentTransform(StrongTransform):
    def __call__(self, images: Tensor, rng: np.random.Generator) -> Tensor:
        return self.apply_rotation(self.apply_autoaugment_branch(images, rng), rng)


class MoCoV2Transform(StrongTransform):
    """The SimCLR branch of `StrongTransform`, whose constants are MoCo v2's, for every image."""

    def __call__(self, images: Tensor, rng: np.random.Generator) -> Tensor:
        chunks = images.split(CPU_CHUNK_SIZE if images.device.type == "cpu" else len(images))
        return self.apply_rotation(torch.cat([self.apply_simclr_branch(chunk, rng) for chunk in chunks]), rng)


class SimCLRTransform(MoCoV2Transform):
    """SimCLR's constants for CIFAR: smaller crops, and no blur."""

    min_crop_area = 0.08
    blur_probability = 0.0
