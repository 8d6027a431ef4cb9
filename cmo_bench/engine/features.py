"""A backbone's features for whole splits, cached on disk by image content."""

import contextlib
import hashlib
import json
import zipfile
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from tqdm import tqdm

from cmo_bench.datasets.dataset import Dataset, FileSplit
from cmo_bench.engine.evaluation import get_evaluation_batch_size
from cmo_bench.engine.runtime import Runtime
from cmo_bench.errors import UserError
from cmo_bench.models.classifier import Classifier, to_channels_last
from cmo_bench.probing.cross_validation import LabeledFeatures
from cmo_bench.sources.base import ImageSource
from cmo_bench.storage import get_cache_directory, replace_atomically

SHARD_SIZE = 2048  # images per cache file, which is also the most that an interruption loses
CACHE_ERRORS = (OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile)


class FeatureExtractor:
    """Extracts the features of a dataset's unaugmented images.

    Args:
        model: A classifier in evaluation mode.
        source: The source of `dataset`'s images.
        image_size: The model's input size.
        settings: All that determines the features, apart from the backbone's weights and the images.
    """

    def __init__(
        self, model: Classifier, source: ImageSource, dataset: Dataset, runtime: Runtime, image_size: int, settings: Any
    ) -> None:
        self.model, self.source, self.dataset, self.runtime = model, source, dataset, runtime
        self.loaded_splits: dict[str, LabeledFeatures] = {}
        self.batch_size = get_evaluation_batch_size(image_size, runtime.device)
        versions = [metadata.version(package) for package in ("torch", "timm", "pillow")]
        digest = hashlib.sha256(json.dumps([settings, versions, runtime.device.type], sort_keys=True).encode())
        for tensor in (model.mean, model.std, *model.backbone.state_dict().values()):
            digest.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
        self.cache_directory = get_cache_directory() / "features" / digest.hexdigest()[:16]

    def load_features(self, split_name: str) -> LabeledFeatures | None:
        """Return features [experts, N, D] and labels on the device, or None if the dataset lacks that split."""
        if split_name in self.dataset.splits and split_name not in self.loaded_splits:
            self.loaded_splits[split_name] = self._load_split(split_name)
        return self.loaded_splits.get(split_name)

    def _load_split(self, split_name: str) -> LabeledFeatures:
        split = self.dataset.splits[split_name]
        if isinstance(split, FileSplit) and split.scan:
            keys = split.get_digests()
        else:
            keys = [f"{self.dataset.fingerprint}/{split_name}/{row}" for row in range(len(split.labels))]
        features = np.empty((len(keys), self.model.experts, self.model.feature_count), np.float32)
        self._extract_rows(split_name, keys, self._read_cache(keys, features), features)
        return LabeledFeatures(
            torch.from_numpy(features).to(self.runtime.device).transpose(0, 1),
            torch.from_numpy(split.labels).to(self.runtime.device),
            np.array([self.dataset.group_keys.get(key, key) for key in keys]),
        )

    def _read_cache(self, keys: Sequence[str], features: NDArray[np.float32]) -> NDArray[np.int64]:
        """Fill the rows of `features` that the cache has, and return the others."""
        missing_rows: dict[str, list[int]] = {}
        for row, key in enumerate(keys):
            missing_rows.setdefault(key, []).append(row)
        for path in self.cache_directory.glob("[!.]*.npz"):
            with contextlib.suppress(*CACHE_ERRORS), np.load(path) as shard:
                shard_keys = shard["keys"].astype(str).tolist()
                if not missing_rows.keys().isdisjoint(shard_keys):
                    for key, image_features in zip(shard_keys, shard["features"], strict=True):
                        features[missing_rows.pop(key, [])] = image_features
        return np.array(sorted(row for rows in missing_rows.values() for row in rows), np.int64)

    @torch.no_grad()
    def _extract_rows(
        self, split_name: str, keys: Sequence[str], rows: NDArray[np.int64], features: NDArray[np.float32]
    ) -> None:
        if not len(rows):
            return
        batches = [rows[start : start + self.batch_size] for start in range(0, len(rows), self.batch_size)]
        image_batches = self.source.iter_evaluation_batches(split_name, batches)
        unsaved_rows: list[int] = []
        with tqdm(
            desc=f"{split_name} features",
            total=len(rows),
            unit="image",
            leave=False,
            disable=self.runtime.disable_progress,
        ) as progress_bar:
            for batch_rows, images in zip(batches, image_batches, strict=True):
                batch_features: Tensor = self.model.extract_features(to_channels_last(images / 255))
                features[batch_rows] = batch_features.transpose(0, 1).cpu().numpy()
                if not np.isfinite(features[batch_rows]).all():
                    raise UserError("The backbone's features are NaN or infinite. Check its weights.")
                unsaved_rows += batch_rows.tolist()
                if len(unsaved_rows) >= SHARD_SIZE or batch_rows is batches[-1]:
                    _write_shard(self.cache_directory, [keys[row] for row in unsaved_rows], features[unsaved_rows])
                    unsaved_rows = []
                progress_bar.update(len(batch_rows))


def _write_shard(directory: Path, keys: list[str], features: NDArray[np.float32]) -> None:
    path = directory / f"{hashlib.sha256(''.join(keys).encode()).hexdigest()[:16]}.npz"
    with (
        contextlib.suppress(UserError),
        replace_atomically(path) as temporary_path,
    ):  # an unwritable cache only costs time
        np.savez(temporary_path, keys=np.array(keys, np.bytes_), features=features)
