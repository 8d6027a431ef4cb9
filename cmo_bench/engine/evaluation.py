"""Running a model over a split, in float32, with each image counted once whatever the number of ranks."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from cmo_bench.datasets.dataset import Dataset
from cmo_bench.engine.distributed import ProcessGroup
from cmo_bench.engine.runtime import Runtime
from cmo_bench.errors import UserError
from cmo_bench.metrics import Predictions
from cmo_bench.models.classifier import to_channels_last
from cmo_bench.sources.base import ImageSource

TOP_K = 5

ComputeLogits = Callable[[Tensor], Tensor]


def get_evaluation_batch_size(image_size: int, device: torch.device) -> int:
    """On a CPU, small enough for the activations to stay in cache."""
    pixel_count = 2**16 if device.type == "cpu" else 2**22
    return min(max(pixel_count // image_size**2, 8), 2048)


def iter_split_batches(
    source: ImageSource, split: str, image_count: int, image_size: int, runtime: Runtime
) -> Iterator[Tensor]:
    """Yield this rank's contiguous part of a split, as float batches."""
    rows = np.array_split(np.arange(image_count), runtime.world_size)[runtime.rank]
    batch_size = get_evaluation_batch_size(image_size, runtime.device)
    batches = [rows[start : start + batch_size] for start in range(0, len(rows), batch_size)]
    image_batches = source.iter_evaluation_batches(split, batches)
    for images in tqdm(image_batches, split, len(batches), leave=False, delay=2, disable=runtime.disable_progress):
        yield to_channels_last(images / 255)


def compute_top_k(logits: Tensor, top: int = TOP_K) -> tuple[Tensor, Tensor]:
    """Return the best classes [B, top] and their probabilities."""
    class_indices = logits.topk(min(top, logits.shape[1])).indices
    return class_indices, logits.softmax(1).gather(1, class_indices)


def predict_dataset(
    model: ComputeLogits, source: ImageSource, dataset: Dataset, image_size: int, runtime: Runtime
) -> dict[str, Predictions]:
    """Predict the test split and, if there is one, the validation split."""
    return {
        name: predict_split(model, iter_split_batches(source, name, len(split.labels), image_size, runtime), runtime)
        for name, split in dataset.evaluation_splits.items()
    }


@torch.no_grad()
def predict_split(model: ComputeLogits, batches: Iterable[Tensor], process_group: ProcessGroup) -> Predictions:
    """Return the predictions of all ranks, in the split's order."""
    top_k_batches = [compute_top_k(model(batch)) for batch in batches]
    rank_columns = [torch.cat(column).cpu().numpy() for column in zip(*top_k_batches, strict=True)]
    all_columns = [columns for columns in process_group.all_gather_object(rank_columns) if columns]
    predictions = Predictions(*(np.concatenate(column) for column in zip(*all_columns, strict=True)))
    if not np.isfinite(predictions.probabilities).all():
        raise UserError("The model's outputs are NaN, so its training diverged. Try a lower optimizer.lr.")
    return predictions
