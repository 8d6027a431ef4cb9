"""Load a finished run's model, and apply it to images."""

import contextlib
import copy
import math
import os
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from cmo_bench import build
from cmo_bench.config.components import add_import_path
from cmo_bench.config.schema import Config
from cmo_bench.config.serialization import load_config
from cmo_bench.engine.evaluation import compute_top_k, get_evaluation_batch_size
from cmo_bench.engine.runtime import Runtime, resolve_runtime
from cmo_bench.errors import UserError
from cmo_bench.image_files import UnreadableImageError
from cmo_bench.inference.image_inputs import (
    ImageInputs,
    expand_image_inputs,
    iter_file_batches,
    preprocess_pillow_image,
)
from cmo_bench.metrics import ShotGroups
from cmo_bench.models.classifier import move_to_device, to_channels_last
from cmo_bench.models.corrections import CorrectedClassifier, Corrections
from cmo_bench.preprocessing import build_file_transform
from cmo_bench.runs import RunDirectory

T = TypeVar("T")


@dataclass(frozen=True)
class ImagePrediction:
    """The `top` most probable classes of one image, by descending probability."""

    labels: tuple[str | None, ...]  # None where the probability is below `min_probability`
    probabilities: tuple[float, ...]
    path: str | None = None  # None for a Pillow image

    @property
    def label(self) -> str | None:
        return self.labels[0]

    @property
    def probability(self) -> float:
        return self.probabilities[0]


class PredictionBatch(NamedTuple):
    predictions: list[ImagePrediction]
    errors: list[str]  # the path and the cause, for each unreadable file


def load_run(
    path: str | os.PathLike[str],
    *,
    device: str = "auto",
    trust: bool = False,
    config_directory: str | os.PathLike[str] | None = None,
) -> "TrainedModel":
    """Load the model of a finished run.

    Args:
        path: A run directory, or a method directory that contains exactly one seed.
        device: `auto`, `cpu`, `cuda` or `cuda:N`.
        trust: Whether to import a custom model or dataset reader that the run names, which runs its code.
        config_directory: The directory to import those from. The default is the run's copy in `code/`.
    """
    run = RunDirectory.open_finished(Path(path))
    import_directory = None
    if config_directory is not None:
        import_directory = Path(config_directory).expanduser().resolve()
        if not import_directory.is_dir():
            raise UserError(f"config_directory={config_directory} is not a directory.")
    elif trust and run.code_directory.is_dir():
        import_directory = run.code_directory.resolve()
    with add_import_path(import_directory):
        return TrainedModel(run, load_config(run, trust), resolve_runtime(str(device)), import_directory)


class TrainedModel:
    """A run's classifier with its preprocessing and class names. Create one with `load_run`.

    The `images` of each method are a file path, a directory, a Pillow image, or an iterable of those. Results are
    in input order, with a directory's images sorted by path. An unreadable image raises `UnreadableImageError`.
    """

    def __init__(self, run: RunDirectory, config: Config, runtime: Runtime, import_directory: Path | None) -> None:
        self.run, self.config, self.runtime, self.import_directory = run, config, runtime, import_directory
        self.result = run.read_result()
        self.class_names: list[str] = self.result["class_names"]
        self.temperature: float = self.result.get("temperature", 1.0)
        if not (isinstance(self.temperature, int | float) and 0 < self.temperature < math.inf):
            raise UserError(f"{run.result_file} is damaged: temperature={self.temperature!r} is not a positive number.")
        class_counts = np.array(self.result["class_counts"])
        self.shot_groups = ShotGroups(class_counts, config.dataset.many_above, config.dataset.few_below)
        self.transform = build_file_transform(config)
        with runtime.activate():
            classifier = build.restore_model(config, len(self.class_names), run)
            self.classifier = move_to_device(classifier, runtime.device).copy_for_inference()
        self._set_corrections(Corrections())

    def apply_corrections(self, corrections: Corrections) -> "TrainedModel":
        """Return a model that shares this one's backbone and uses `corrections`."""
        model = copy.copy(self)
        model._set_corrections(corrections)
        return model

    def _set_corrections(self, corrections: Corrections) -> None:
        self.corrections = corrections
        class_counts = torch.from_numpy(self.shot_groups.class_counts)
        self.corrected_classifier = CorrectedClassifier(self.classifier, class_counts, corrections, self.temperature)

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        """Apply the runtime's settings, disable gradients and make the custom code importable, inside the block."""
        with add_import_path(self.import_directory), self.runtime.activate(), torch.no_grad():
            yield

    def predict_images(
        self, images: ImageInputs, top: int = 1, *, min_probability: float = 0.0
    ) -> list[ImagePrediction]:
        """Return each image's `top` most probable classes. A label with less than `min_probability` is None."""
        if not isinstance(top, int | np.integer) or top < 1:
            raise UserError(f"top must be a positive integer, got {top!r}.")
        if not isinstance(min_probability, int | float | np.floating) or not 0 <= min_probability <= 1:
            raise UserError(f"min_probability must be a number from 0 to 1, got {min_probability!r}.")
        outputs = self._map_images(images, lambda batch: self._compute_top_classes(batch, top, min_probability))
        return [ImagePrediction(labels, probabilities, path) for path, (labels, probabilities) in outputs]

    def compute_logits(self, images: ImageInputs) -> Tensor:
        """Return float32 logits [N, C] on the CPU, divided by `temperature`. Column k is for `class_names[k]`."""
        return self._stack_outputs(images, self.corrected_classifier, len(self.class_names))

    def extract_features(self, images: ImageInputs) -> Tensor:
        """Return the head's float32 input features [N, D] on the CPU. Several experts' features are concatenated."""
        expert_count, _, feature_count = self.classifier.head.weight.shape
        return self._stack_outputs(
            images,
            lambda batch: self.classifier.extract_features(batch).transpose(0, 1).flatten(1),
            expert_count * feature_count,
        )

    def iter_file_predictions(
        self, paths: Iterable[str], path_count: int, top: int, min_probability: float
    ) -> Iterator[PredictionBatch]:
        """Stream the predictions for `paths`, continuing past unreadable files. Iterate inside `activate`."""
        batches = self._map_files(
            paths, path_count, lambda batch: self._compute_top_classes(batch, top, min_probability)
        )
        for outputs, errors in batches:
            predictions = [ImagePrediction(labels, probabilities, path) for path, (labels, probabilities) in outputs]
            yield PredictionBatch(predictions, errors)

    def _compute_top_classes(
        self, batch: Tensor, top: int, min_probability: float
    ) -> Iterator[tuple[tuple[str | None, ...], tuple[float, ...]]]:
        class_indices, probabilities = compute_top_k(self.corrected_classifier(batch), top)
        for row_indices, row_probabilities in zip(class_indices.tolist(), probabilities.tolist(), strict=True):
            labels = tuple(
                self.class_names[index] if probability >= min_probability else None
                for index, probability in zip(row_indices, row_probabilities, strict=True)
            )
            yield labels, tuple(row_probabilities)

    def _stack_outputs(self, images: ImageInputs, forward: Callable[[Tensor], Tensor], column_count: int) -> Tensor:
        rows = [row for _, row in self._map_images(images, lambda batch: forward(batch).cpu().numpy())]
        return torch.from_numpy(np.array(rows, np.float32).reshape(len(rows), column_count))

    def _map_images(self, images: ImageInputs, forward: Callable[[Tensor], Iterable[T]]) -> list[tuple[str | None, T]]:
        """Apply `forward` to float batches [B, 3, H, W], and return each image's path and output in input order."""
        batch_size = get_evaluation_batch_size(self.transform.size, self.runtime.device)
        outputs: dict[int, tuple[str | None, T]] = {}
        paths: dict[int, str] = {}
        pending_pixels: dict[int, Tensor] = {}

        def process_pending_pixels() -> None:
            with self.activate():
                batch = torch.stack(list(pending_pixels.values())).to(self.runtime.device).permute(0, 3, 1, 2)
                for index, output in zip(pending_pixels, forward(to_channels_last(batch / 255)), strict=True):
                    outputs[index] = None, output
            pending_pixels.clear()

        # `images` may be the caller's generator, so it is advanced outside `activate`.
        for index, image in enumerate(expand_image_inputs(images)):
            if isinstance(image, Image.Image):
                name = getattr(image, "filename", "") or f"the image at index {index}"
                pending_pixels[index] = preprocess_pillow_image(image, self.transform, name)
            else:
                paths[index] = image
            if len(pending_pixels) == batch_size:
                process_pending_pixels()
        if pending_pixels:
            process_pending_pixels()

        path_indices = iter(paths)
        with self.activate(), contextlib.closing(self._map_files(paths.values(), len(paths), forward)) as batches:
            for batch_outputs, errors in batches:
                if errors:
                    raise UnreadableImageError(errors[0])
                for path_output in batch_outputs:
                    outputs[next(path_indices)] = path_output
        return [outputs[index] for index in range(len(outputs))]

    def _map_files(
        self, paths: Iterable[str], path_count: int, forward: Callable[[Tensor], Iterable[T]]
    ) -> Generator[tuple[list[tuple[str, T]], list[str]], None, None]:
        """For each batch, yield the paths and outputs of the readable files, and the errors of the others."""
        for batch in iter_file_batches(paths, path_count, self.transform, self.runtime.device):
            outputs = zip(batch.paths, forward(to_channels_last(batch.images / 255)), strict=True)
            yield [output for row, output in enumerate(outputs) if row not in batch.errors], list(batch.errors.values())
