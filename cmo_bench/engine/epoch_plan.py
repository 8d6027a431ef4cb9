"""All the randomness of an epoch, sampled in advance from (seed, epoch).

A resumed run therefore needs no generator state, every rank knows the whole plan, and a step needs no synchronization.
"""

import enum
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from cmo_bench.errors import UserError
from cmo_bench.mixing.base import MixContext, Mixer, MixParams
from cmo_bench.sampling import Sampler
from cmo_bench.sources.base import Indices

BackgroundMode = Literal["shuffle", "weighted"]
ForegroundMode = Literal["none", "shuffle", "weighted", "permuted"]


class RandomStream(enum.IntEnum):
    """Each purpose has its own generator, so that turning mixing on does not change the backgrounds."""

    BACKGROUNDS = 1
    FOREGROUNDS = 2
    MIXED_STEPS = 3
    MIXER = 4
    CROPS = 5
    DROPOUT = 6


@dataclass(frozen=True, kw_only=True)
class ViewPlan:
    """N training images, each mixed from K inputs. An input is one augmented copy of a dataset image."""

    image_indices: Indices  # [inputs], the dataset image of each input
    input_indices: Indices  # [K, N]; an unmixed step repeats its backgrounds, so that no foreground is decoded
    labels: Indices  # [K, N]
    mix_params: MixParams
    crop_seed: list[int]


@dataclass(frozen=True, kw_only=True)
class EpochPlan:
    views: tuple[ViewPlan, ...]
    batch_slices: list[slice]  # each step's part of N
    progress: NDArray[np.float64]  # [steps], the fraction of the run that is done
    is_mixed: NDArray[np.bool_]  # [steps]


@dataclass(frozen=True, kw_only=True)
class EpochPlanner:
    labels: Indices
    sampler: Sampler
    mixers: Sequence[Mixer]  # one for each view
    background: BackgroundMode
    foreground: ForegroundMode
    mix_probability: float
    mix_window: tuple[float, float]
    image_size: int
    batch_size: int
    epochs: int
    seed: int
    drop_last: bool = False
    shares_mixer_seed: bool = False  # between the views

    @property
    def images_per_epoch(self) -> int:
        """N. `drop_last` omits a partial batch, unless it is the only one."""
        image_count = len(self.labels)
        return image_count - (image_count % self.batch_size if self.drop_last and image_count > self.batch_size else 0)

    @property
    def steps_per_epoch(self) -> int:
        return -(-self.images_per_epoch // self.batch_size)

    @functools.cached_property
    def _class_counts(self) -> Indices:
        return np.bincount(self.labels)

    @functools.cached_property
    def _step_indices(self) -> Indices:
        """[N], the step of each row."""
        return np.arange(self.images_per_epoch) // self.batch_size

    def get_seed(self, epoch: int, stream: RandomStream, view_index: int = 0) -> list[int]:
        return [self.seed, epoch, stream, view_index] if view_index else [self.seed, epoch, stream]

    def create_rng(self, epoch: int, stream: RandomStream, view_index: int = 0) -> np.random.Generator:
        return np.random.default_rng(self.get_seed(epoch, stream, view_index))

    def sample_mixed_steps(self, epoch: int) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
        """Return the run's progress at each of the epoch's steps, and whether the step is mixed."""
        step_count = self.steps_per_epoch
        progress = (epoch * step_count + np.arange(step_count)) / (self.epochs * step_count)
        start, stop = self.mix_window
        is_selected = self.create_rng(epoch, RandomStream.MIXED_STEPS).random(step_count) < self.mix_probability
        return progress, is_selected & (start <= progress) & (progress < stop)

    def iter_mixing_epochs(self) -> Iterator[int]:
        epochs = range(self.epochs if self.mix_probability else 0)
        return (epoch for epoch in epochs if self.sample_mixed_steps(epoch)[1].any())

    def plan_epoch(self, epoch: int) -> EpochPlan:
        image_count = self.images_per_epoch
        progress, is_mixed = self.sample_mixed_steps(epoch)
        step_indices = self._step_indices.copy()  # a custom mixer may modify it
        image_indices, input_indices = self._sample_inputs(epoch, step_indices, is_mixed)
        views = []
        for view_index, mixer in enumerate(self.mixers):
            view_inputs = input_indices[: mixer.input_count]
            labels = self.labels.take(image_indices).take(view_inputs)
            context = MixContext(
                step_indices=step_indices,
                is_mixed=is_mixed,
                height=self.image_size,
                width=self.image_size,
                input_class_counts=self._class_counts.take(labels),
            )
            mixer_rng = self.create_rng(epoch, RandomStream.MIXER, 0 if self.shares_mixer_seed else view_index)
            view = ViewPlan(
                image_indices=image_indices[: view_inputs.max() + 1],
                input_indices=view_inputs,
                labels=labels,
                mix_params=mixer.sample_params(mixer_rng, context),
                crop_seed=self.get_seed(epoch, RandomStream.CROPS, view_index),
            )
            _validate_mix_params(mixer, view)
            views.append(view)
        starts = range(0, image_count, self.batch_size)
        batch_slices = [slice(start, min(start + self.batch_size, image_count)) for start in starts]
        return EpochPlan(views=tuple(views), batch_slices=batch_slices, progress=progress, is_mixed=is_mixed)

    def _sample_inputs(self, epoch: int, step_indices: Indices, is_mixed: NDArray[np.bool_]) -> tuple[Indices, Indices]:
        """Return the `image_indices` and `input_indices` that all views share."""
        image_count, mixed_rows = self.images_per_epoch, np.flatnonzero(is_mixed[step_indices])
        image_indices = self._sample_indices(self.background, self.create_rng(epoch, RandomStream.BACKGROUNDS))
        input_indices = np.tile(np.arange(image_count), (max(mixer.input_count for mixer in self.mixers), 1))
        rng = self.create_rng(epoch, RandomStream.FOREGROUNDS)
        for foreground_indices in input_indices[1:]:
            if self.foreground == "permuted":
                # Sorting by step, with a random fraction as the tie-breaker, shuffles within each batch.
                permutation = np.argsort(step_indices + rng.random(image_count) / 2)
                foreground_indices[mixed_rows] = permutation[mixed_rows]
            else:
                foreground_indices[mixed_rows] = len(image_indices) + np.arange(len(mixed_rows))
                image_indices = np.concatenate([image_indices, self._sample_indices(self.foreground, rng)[mixed_rows]])
        return image_indices, input_indices

    def _sample_indices(self, mode: BackgroundMode | ForegroundMode, rng: np.random.Generator) -> Indices:
        count = len(self.labels)
        if mode != "weighted":
            return rng.permutation(count)[: self.images_per_epoch]
        indices = np.asarray(self.sampler.sample_indices(rng, count))
        if indices.shape != (count,) or indices.dtype.kind not in "iu" or indices.min() < 0 or indices.max() >= count:
            name = type(self.sampler).__name__
            raise UserError(f"{name}.sample_indices must return {count} integers from 0 to {count - 1}.")
        return indices[: self.images_per_epoch].astype(np.int64, copy=False)


def _validate_mix_params(mixer: Mixer, view: ViewPlan) -> None:
    params, fractions = view.mix_params
    if params.shape[:1] != view.labels.shape[1:] or fractions.shape != view.labels.shape:
        raise UserError(
            f"{type(mixer).__name__}.sample_params must return params [{view.labels.shape[1]}, ...] and "
            f"label_fractions {list(view.labels.shape)}, not {list(params.shape)} and {list(fractions.shape)}."
        )
