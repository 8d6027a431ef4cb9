"""The CutMix variant of GLMC."""

import numpy as np
import torch
from torch import Tensor

from cmo_bench.mixing.base import MixContext, MixParams
from cmo_bench.mixing.blend import Blend
from cmo_bench.mixing.boxes import build_box_mask, sample_boxes


class UncorrectedPaste(Blend):
    """Paste one box per step, with label fractions λ and 1 − λ whatever its clipped area. Parameters are [N, 4].

    From an identically seeded generator, it draws the same λ as `Blend`.
    """

    def sample_params(self, rng: np.random.Generator, context: MixContext) -> MixParams:
        mix_ratios, label_fractions = super().sample_params(rng, context)
        _, first_rows, box_indices = np.unique(context.step_indices, return_index=True, return_inverse=True)
        boxes = sample_boxes(rng, np.sqrt(1 - mix_ratios[first_rows]), context.height, context.width, round_up=True)
        return MixParams(boxes[box_indices], label_fractions)

    def forward(self, images: Tensor, params: Tensor) -> Tensor:
        return torch.where(build_box_mask(params, *images.shape[-2:]), images[1], images[0])
