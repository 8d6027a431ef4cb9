"""The mixed images of one view of a run, as the model gets them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from cmo_bench.engine.epoch_plan import EpochPlanner
from cmo_bench.errors import UserError
from cmo_bench.sources.base import ImageSource, Indices


class MixedSample(NamedTuple):
    image: torch.Tensor  # [3, H, W] in 0–1, on the CPU
    labels: Indices  # [K]
    label_fractions: NDArray[np.float64]  # [K]


def iter_mixed_samples(
    planner: EpochPlanner, source: ImageSource, count: int, view_index: int = 0
) -> Iterator[MixedSample]:
    """Yield `count` images from the first epochs that mix, or from the first epochs if none does."""
    has_mixing = next(planner.iter_mixing_epochs(), None) is not None
    for epoch in planner.iter_mixing_epochs() if has_mixing else range(planner.epochs):
        samples = _sample_epoch(planner, source, epoch, count, view_index)
        yield from samples
        if not (count := count - len(samples)):
            return


@torch.no_grad()
def _sample_epoch(
    planner: EpochPlanner, source: ImageSource, epoch: int, count: int, view_index: int
) -> list[MixedSample]:
    """Return up to `count` images, spread over the epoch's mixed steps so that their boxes differ."""
    plan, mixer = planner.plan_epoch(epoch), planner.mixers[view_index]
    view, rows = plan.views[view_index], np.arange(planner.images_per_epoch)
    if plan.is_mixed.any():
        rows = rows[plan.is_mixed[rows // planner.batch_size]]
    rows = rows[np.linspace(0, len(rows) - 1, min(count, len(rows))).astype(int)]
    rng = np.random.default_rng(view.crop_seed)
    (inputs,) = source.iter_training_batches(view.image_indices, [view.input_indices[:, rows]], rng)
    params = torch.from_numpy(view.mix_params.params[rows]).float().to(inputs.device)
    images, pixel_fractions = mixer.mix_images(inputs / 255, params)
    fractions = view.mix_params.label_fractions[:, rows] if pixel_fractions is None else pixel_fractions.cpu().numpy()
    if not (np.allclose(fractions.sum(0), 1, atol=1e-3) and (fractions >= -1e-3).all()):
        raise UserError(
            f"{type(mixer).__name__} must give each image label fractions that sum to 1, not {fractions[:, 0]}. "
            "Return them from sample_params, or from forward together with the images."
        )
    return list(map(MixedSample, images.clamp(0, 1).cpu(), view.labels[:, rows].T, fractions.T))
