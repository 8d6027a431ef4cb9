"""Mixers that blend whole images."""

import numpy as np
import torch
from torch import Tensor

from cmo_bench.mixing.base import MixContext, Mixer, MixParams


class Blend(Mixer):
    """Mixup (Zhang et al. 2018). The parameter [N] is the background's weight, from Beta(`alpha`, `alpha`) per step."""

    def __init__(self, *, alpha: float = 1.0) -> None:
        super().__init__()
        self.alpha = alpha

    def sample_params(self, rng: np.random.Generator, context: MixContext) -> MixParams:
        step_ratios = np.where(context.is_mixed, rng.beta(self.alpha, self.alpha, len(context.is_mixed)), 1.0)
        mix_ratios = step_ratios[context.step_indices]
        return MixParams(mix_ratios, np.stack([mix_ratios, 1 - mix_ratios]))

    def forward(self, images: Tensor, params: Tensor) -> Tensor:
        return torch.lerp(images[1], images[0], params[:, None, None, None])


class Remix(Blend):
    """Mixup in which a much rarer class takes the whole label if it has over half the weight (Chou et al. 2020)."""

    MIN_CLASS_COUNT_RATIO = 3

    def sample_params(self, rng: np.random.Generator, context: MixContext) -> MixParams:
        assert context.input_class_counts is not None
        mix_ratios = super().sample_params(rng, context).params
        background_counts, foreground_counts = context.input_class_counts
        is_foreground_rare = background_counts >= self.MIN_CLASS_COUNT_RATIO * foreground_counts
        is_background_rare = foreground_counts >= self.MIN_CLASS_COUNT_RATIO * background_counts
        fractions = np.where(is_foreground_rare & (mix_ratios < 0.5), 0.0, mix_ratios)
        fractions = np.where(is_background_rare & (mix_ratios > 0.5), 1.0, fractions)
        return MixParams(mix_ratios, np.stack([fractions, 1 - fractions]))
