"""The base class of mixers, which sample an epoch's parameters on the host and apply them with fixed shapes."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from cmo_bench.errors import UserError
from cmo_bench.term_logging import TermLogger


@dataclass(frozen=True, kw_only=True)
class MixContext:
    """The N training images, in one or more steps, to sample parameters for."""

    step_indices: NDArray[np.int64]  # [N], the step of each image, counted from 0
    is_mixed: NDArray[np.bool_]  # [steps]
    height: int
    width: int
    input_class_counts: NDArray[np.int64] | None = None  # [K, N], the training images in each input's class


class MixParams(NamedTuple):
    params: NDArray[Any]  # [N, ...]; `forward` gets a batch's rows as float32
    label_fractions: NDArray[Any]  # [K, N], summing to 1 over K


class Mixer(TermLogger):
    """A subclass implements `forward`, and `sample_params` unless one uniform number per image is enough.

    In an unmixed step, all K inputs are the background, and the output must be too.

    Attributes:
        input_count: K. Input 0 is the background, and the others are foregrounds.
    """

    input_count = 2

    def sample_params(self, rng: np.random.Generator, context: MixContext) -> MixParams:
        """Sample the parameters and label fractions of N images, taking all randomness from `rng`.

        The default is a parameter [N] that is uniform in 0–1 in a mixed step and 0 in an unmixed one. With K above 1
        it leaves the label fractions to `forward`.
        """
        image_count = len(context.step_indices)
        params = rng.random(image_count) * context.is_mixed[context.step_indices]
        return MixParams(params, np.full((self.input_count, image_count), 1.0 if self.input_count == 1 else np.nan))

    def forward(self, images: Tensor, params: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        """Mix a batch.

        Args:
            images: Float [K, B, 3, H, W] in 0–1.
            params: [B, ...], from `sample_params`.

        Returns:
            Images [B, 3, H, W], optionally with label fractions [K, B] that replace those of `sample_params`.
        """
        raise NotImplementedError

    def mix_images(self, images: Tensor, params: Tensor) -> tuple[Tensor, Tensor | None]:
        """Call `forward`, and check the shapes that it returns."""
        output = self(images, params)
        mixed, fractions = output if isinstance(output, tuple) else (output, None)
        if mixed.shape != images.shape[1:] or (fractions is not None and fractions.shape != images.shape[:2]):
            shapes = [list(tensor.shape) for tensor in (mixed, fractions) if tensor is not None]
            raise UserError(
                f"{type(self).__name__}.forward must return images {list(images.shape[1:])} and, optionally, label "
                f"fractions {list(images.shape[:2])}, not {shapes}."
            )
        return mixed, fractions


class IdentityMixer(Mixer):
    input_count = 1

    def forward(self, images: Tensor, params: Tensor) -> Tensor:
        return images[0]
