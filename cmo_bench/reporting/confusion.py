"""A sparse confusion matrix, whose size depends on the number of images and not on the number of classes squared."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class ConfusionMatrix:
    """The nonzero cells, as three arrays of equal length."""

    labels: NDArray[np.int64]
    predicted_labels: NDArray[np.int64]
    counts: NDArray[np.int64]

    @classmethod
    def from_labels(cls, labels: NDArray[np.int64], predicted_labels: NDArray[np.int64]) -> "ConfusionMatrix":
        cells, counts = np.unique(np.stack([labels, predicted_labels]), axis=1, return_counts=True)
        return cls(cells[0], cells[1], counts)

    def find_most_confused_classes(self, max_class_count: int) -> list[int]:
        """Return the classes of the largest off-diagonal cells. The two classes of a cell are added together."""
        classes: dict[int, None] = {}
        for cell in np.argsort(-self.counts, kind="stable"):
            pair = dict.fromkeys([int(self.labels[cell]), int(self.predicted_labels[cell])])
            if len(pair) == 2:
                if len(classes | pair) > max_class_count:
                    break
                classes |= pair
        return list(classes)

    def extract_submatrix(self, classes: list[int]) -> list[list[int]]:
        """Return the dense rows of `classes`, with a last column for the predictions of all other classes."""
        indices = {label: index for index, label in enumerate(classes)}
        rows = [[0] * (len(classes) + 1) for _ in classes]
        for cell in np.flatnonzero(np.isin(self.labels, classes)):
            rows[indices[self.labels[cell]]][indices.get(self.predicted_labels[cell], -1)] += int(self.counts[cell])
        return rows
