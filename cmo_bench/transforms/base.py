"""The base class of custom transforms."""

from typing import Literal

import numpy as np
import torch
from torch import Tensor

from cmo_bench.errors import UserError

# The last two are for the views of contrastive methods, and are not options of the `transform` group.
TransformName = Literal["basic", "strong", "autoaugment", "blur", "simclr", "mocov2"]


class Transform:
    """A training augmentation that runs after the dataset's `basic` crop and flip, and before mixing."""

    def __call__(self, images: Tensor, rng: np.random.Generator) -> Tensor:
        """Augment each image independently.

        Args:
            images: uint8 [B, 3, H, W], on the training device. They may be modified in place.
            rng: The source of all randomness, so that a run can be reproduced and resumed.

        Returns:
            A tensor of the same shape and dtype.
        """
        raise NotImplementedError


def apply_transform(transform: Transform | None, images: Tensor, rng: np.random.Generator) -> Tensor:
    if transform is None:
        return images
    output = transform(images, rng)
    if not isinstance(output, Tensor) or (output.dtype, output.shape) != (torch.uint8, images.shape):
        actual = f"{output.dtype} {list(output.shape)}" if isinstance(output, Tensor) else type(output).__name__
        raise UserError(f"{type(transform).__name__} must return torch.uint8 {list(images.shape)}, not {actual}.")
    return output
