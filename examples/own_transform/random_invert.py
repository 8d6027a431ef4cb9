import numpy as np
import torch
from torch import Tensor

from cmo_bench.transforms.base import Transform


class RandomInvert(Transform):
    def __init__(self, *, probability: float) -> None:
        self.probability = probability

    def __call__(self, images: Tensor, rng: np.random.Generator) -> Tensor:
        is_inverted = torch.from_numpy(rng.random(len(images)) < self.probability).to(images.device)
        return torch.where(is_inverted[:, None, None, None], 255 - images, images)
