"""Mixers that work on boxes: the paste of CMO and CutMix, and Cutout."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from cmo_bench.mixing.base import MixContext, Mixer, MixParams
from cmo_bench.mixing.boxes import build_box_mask, compute_visible_fractions, sample_boxes


class Paste(Mixer):
    """Copy one box per step from each foreground (Yun et al. 2019; Park et al. 2022). Parameters are [N, patches, 4].

    Args:
        alpha: A box covers 1 − λ of the image before clipping, for λ from Beta(`alpha`, `alpha`).
        patches: The number of foregrounds.
        per_image: Whether each image has its own λ and box.
    """

    def __init__(self, *, alpha: float = 1.0, patches: int = 1, per_image: bool = False) -> None:
        super().__init__()
        self.alpha, self.input_count, self.per_image = alpha, 1 + patches, per_image

    def sample_params(self, rng: np.random.Generator, context: MixContext) -> MixParams:
        is_mixed, box_indices = context.is_mixed, context.step_indices
        if self.per_image:
            is_mixed, box_indices = is_mixed[box_indices], np.arange(len(box_indices))
        mix_ratios = rng.beta(self.alpha, self.alpha, (len(is_mixed), self.input_count - 1))
        boxes = sample_boxes(rng, np.sqrt(1 - mix_ratios), context.height, context.width)
        boxes[~is_mixed] = 0
        fractions = compute_visible_fractions(boxes, context.height, context.width)
        return MixParams(boxes.take(box_indices, axis=0), fractions.take(box_indices, axis=1))

    def forward(self, images: Tensor, params: Tensor) -> Tensor:
        mixed = images[0]
        for index in range(1, self.input_count):
            mixed = torch.where(build_box_mask(params[:, index - 1], *images.shape[-2:]), images[index], mixed)
        return mixed


class Cutout(Mixer):
    """Mask a square of half the side in each image (DeVries and Taylor 2017). Parameters are [N, 4].

    Args:
        fill: The RGB color of the mask. The authors' code uses the mean, which is zero after normalization.
    """

    input_count = 1
    fill: Tensor

    def __init__(self, *, fill: Sequence[float]) -> None:
        super().__init__()
        self.register_buffer("fill", torch.tensor(fill).view(3, 1, 1), persistent=False)

    def sample_params(self, rng: np.random.Generator, context: MixContext) -> MixParams:
        side_fractions = np.where(context.is_mixed[context.step_indices], 0.5, 0.0)
        boxes = sample_boxes(rng, side_fractions, context.height, context.width)
        return MixParams(boxes, np.ones((1, len(boxes))))

    def forward(self, images: Tensor, params: Tensor) -> Tensor:
        return torch.where(build_box_mask(params, *images.shape[-2:]), self.fill, images[0])
