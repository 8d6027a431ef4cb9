import numpy as np
from numpy.typing import NDArray

from cmo_bench.sampling import Sampler


class TailSampler(Sampler):
    """Sample uniformly from the images of classes with at most `max_class_count` images."""

    def __init__(self, labels: NDArray[np.int64], *, max_class_count: int) -> None:
        super().__init__(labels)
        self.tail_indices = np.flatnonzero(self.class_counts[labels] <= max_class_count)

    def sample_indices(self, rng: np.random.Generator, sample_count: int) -> NDArray[np.int64]:
        return rng.choice(self.tail_indices, sample_count)
