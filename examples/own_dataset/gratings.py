"""A generated long-tailed dataset: noisy gratings, whose class is their spatial frequency."""

import numpy as np

from cmo_bench.datasets.readers import Dataset, DatasetReader, make_array_dataset

FREQUENCIES = np.array([1, 2, 4, 6])  # cycles per image
IMAGE_SIZE = 16


class Gratings(DatasetReader):
    def __init__(self, split_seed: int, imbalance_factor: float, noise: float) -> None:
        self.split_seed, self.imbalance_factor, self.noise = split_seed, imbalance_factor, noise

    def read_dataset(self, *, download: bool) -> Dataset:
        rng = np.random.default_rng(self.split_seed)
        train_counts = np.geomspace(200, 200 / self.imbalance_factor, len(FREQUENCIES)).round().astype(int)
        return make_array_dataset(
            train=self.generate_split(rng, train_counts),
            validation=self.generate_split(rng, 25),
            test=self.generate_split(rng, 50),
            class_names=[f"frequency_{frequency}" for frequency in FREQUENCIES],
        )

    def generate_split(self, rng: np.random.Generator, class_counts: np.ndarray | int) -> tuple[np.ndarray, np.ndarray]:
        """Return uint8 images [N, H, W] and labels [N]."""
        labels = np.arange(len(FREQUENCIES)).repeat(class_counts)
        phases = FREQUENCIES[labels, None] * np.arange(IMAGE_SIZE) / IMAGE_SIZE + rng.random((len(labels), 1))
        noise = rng.normal(0, self.noise, (len(labels), IMAGE_SIZE, IMAGE_SIZE))
        images = 0.5 + 0.25 * np.sin(2 * np.pi * phases)[:, None] + noise
        return (255 * images.clip(0, 1)).astype(np.uint8), labels
