"""Generate datasets and runs of a given size for the benchmark."""

import dataclasses
import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from sklearn.datasets import load_sample_images

from cmo_bench.image_files import find_images
from cmo_bench.runs import RunDirectory


def find_sample_images(directory: Path | None) -> list[Path]:
    """Return up to 2,000 images under `directory`, or the two that ship with scikit-learn."""
    paths = find_images([directory]) if directory else load_sample_images().filenames
    return [Path(path) for path in itertools.islice(paths, 2000)]


def write_resized_images(image_paths: list[Path], directory: Path, max_side_length: int) -> list[Path]:
    directory.mkdir(parents=True, exist_ok=True)
    for index, path in enumerate(image_paths):
        image = Image.open(path).convert("RGB")
        width, height = (round(side_length * max_side_length / max(image.size)) for side_length in image.size)
        image.resize((width, height), Image.Resampling.LANCZOS).save(directory / f"{index}.jpg", quality=90)
    return sorted(directory.iterdir())


def create_image_dataset(
    root: Path, image_paths: list[Path], image_count: int, class_count: int = 10, file_count: int | None = None
) -> Path:
    """Create a long-tailed dataset in iNaturalist's layout, whose entries cycle through `file_count` symlinks."""
    file_count = file_count or len(image_paths)
    (root / "train_val2018").mkdir(parents=True)
    names = [f"train_val2018/{index:032x}.jpg" for index in range(file_count)]
    for name, image_path in zip(names, itertools.cycle(image_paths), strict=False):
        (root / name).symlink_to(image_path.absolute())
    class_weights = 1 / np.arange(1, class_count + 1)
    sampled_labels = np.random.default_rng(0).choice(
        class_count, image_count - class_count, p=class_weights / class_weights.sum()
    )
    for split, labels in {
        "train": [*range(class_count), *sampled_labels.tolist()],
        "val": list(range(class_count)),
    }.items():
        content = {
            "images": [{"id": row, "file_name": names[row % file_count]} for row in range(len(labels))],
            "annotations": [{"image_id": row, "category_id": label} for row, label in enumerate(labels)],
        }
        (root / f"{split}2018.json").write_text(json.dumps(content))
    return root


def create_class_directories(root: Path, image_count: int, class_count: int = 10) -> Path:
    """Write random 500 × 375 JPEGs in long-tailed classes. They are distinct, so none is removed as a duplicate."""
    rng = np.random.default_rng(0)
    class_weights = 1 / np.arange(1, class_count + 1)
    labels = np.repeat(range(class_count), rng.multinomial(image_count, class_weights / class_weights.sum()))
    for index, label in enumerate(labels):
        (root / str(label)).mkdir(parents=True, exist_ok=True)
        image = Image.fromarray(rng.integers(256, size=(75, 100, 3), dtype=np.uint8))
        image.resize((500, 375), Image.Resampling.BICUBIC).save(root / str(label) / f"{index}.jpg", quality=90)
    return root


def write_random_weights(model_name: str, directory: Path) -> list[str]:
    """Save a randomly initialized timm model, and return the overrides that load it as pretrained weights."""
    path = directory / f"{model_name}.pth"
    torch.save(timm.create_model(model_name).state_dict(), path)
    return [f"model.name={model_name}", f"model.weights={path}"]


def create_run_copies(run: RunDirectory, directory: Path, method_count: int, seed_count: int) -> Path:
    """Write copies of `run` that differ in sampler.r and seed, with the result extended to 100 classes."""
    metadata, result = run.read_metadata(), run.read_result()
    for mapping, key in ((result, "class_counts"), (result, "class_names"), (result["test"], "per_class")):
        mapping[key] = (mapping[key] * 100)[:100]
    departures = list(dict.fromkeys([*metadata.departures, "sampler.r"]))
    shutil.rmtree(directory, ignore_errors=True)
    for method, seed in itertools.product(range(method_count), range(seed_count)):
        run_copy, recipe = (
            RunDirectory(directory / str(method) / f"seed{seed}"),
            metadata.recipe | {"sampler.r": method},
        )
        run_copy.write_metadata(
            dataclasses.replace(metadata, recipe=recipe, departures=departures, hash=str(method), seed=seed)
        )
        shutil.copyfile(run.metrics_file, run_copy.metrics_file)
        run_copy.write_result(result)
    return directory
