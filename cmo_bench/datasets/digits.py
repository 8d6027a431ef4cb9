"""Digits-LT: the UCI handwritten digits that ship with scikit-learn, subsampled to a long-tailed distribution."""

import numpy as np
from PIL import Image

from cmo_bench.datasets.dataset import Dataset, InMemorySplit
from cmo_bench.datasets.longtail import compute_class_counts, shuffle_indices_by_class

CLASS_COUNT, IMAGE_SIZE = 10, 16
TEST_IMAGES, VALIDATION_IMAGES, MAX_TRAINING_IMAGES = 40, 10, 120  # images per class


def read_digits(imbalance_factor: float, profile: str, seed: int) -> Dataset:
    class_counts = compute_class_counts(MAX_TRAINING_IMAGES, CLASS_COUNT, imbalance_factor, profile)
    from sklearn.datasets import load_digits  # slow to import, so validate imbalance_factor first

    digits = load_digits()
    labels = digits.target.astype(np.int64)
    source_pixels = (digits.images * 255 / 16).round().astype(np.uint8)
    gray_pixels = np.stack(
        [
            np.array(Image.fromarray(image).resize((IMAGE_SIZE, IMAGE_SIZE), Image.Resampling.BILINEAR))
            for image in source_pixels
        ]
    )
    shuffled_indices = shuffle_indices_by_class(labels, CLASS_COUNT, seed)

    def build_split(start: int, counts: list[int]) -> InMemorySplit:
        rows = np.concatenate(
            [indices[start : start + count] for indices, count in zip(shuffled_indices, counts, strict=True)]
        )
        return InMemorySplit(labels[rows], gray_pixels[rows, None].repeat(3, axis=1))

    return Dataset(
        class_names=[str(digit) for digit in range(CLASS_COUNT)],
        test=build_split(0, [TEST_IMAGES] * CLASS_COUNT),
        validation=build_split(TEST_IMAGES, [VALIDATION_IMAGES] * CLASS_COUNT),
        train=build_split(TEST_IMAGES + VALIDATION_IMAGES, class_counts),
    )
