"""Oversampling without mixing: a mixed step trains on the foreground alone, distorted.

The CMO paper compares pasting with these, and its authors published no code for them. This follows the paper's text.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cmo_bench.mixing.base import MixContext, Mixer, MixParams
from cmo_bench.transforms import color


class DistortionMixer(Mixer):
    """Parameters are [N, 1 + P]: whether the step is mixed, then the distortion's parameters."""

    def sample_distortion_params(self, rng: np.random.Generator, image_count: int) -> NDArray[Any]:
        raise NotImplementedError

    def apply_distortion(self, images: Tensor, params: Tensor) -> Tensor:
        raise NotImplementedError

    def sample_params(self, rng: np.random.Generator, context: MixContext) -> MixParams:
        is_mixed = context.is_mixed[context.step_indices].astype(float)
        return MixParams(
            np.column_stack([is_mixed, self.sample_distortion_params(rng, len(is_mixed))]),
            np.stack([1 - is_mixed, is_mixed]),
        )

    def forward(self, images: Tensor, params: Tensor) -> Tensor:
        return torch.where(
            params[:, 0, None, None, None] > 0, self.apply_distortion(images[1], params[:, 1:]), images[0]
        )


class Blur(DistortionMixer):
    def sample_distortion_params(self, rng: np.random.Generator, image_count: int) -> NDArray[Any]:
        return rng.uniform(*color.BLUR_SIGMAS, image_count)

    def apply_distortion(self, images: Tensor, params: Tensor) -> Tensor:
        return color.apply_gaussian_blur(images, params[:, 0])


class Jitter(DistortionMixer):
    def sample_distortion_params(self, rng: np.random.Generator, image_count: int) -> NDArray[Any]:
        return color.sample_jitter_factors(rng, image_count, color.JITTER_STRENGTH).reshape(image_count, -1)

    def apply_distortion(self, images: Tensor, params: Tensor) -> Tensor:
        return color.apply_color_jitter(images, params.unflatten(1, (3, 3)))
