import numpy as np
import pytest

from cmo_bench.sampling import ClassWeightedSampler


@pytest.mark.parametrize(("class_count", "r"), [(2, 1.0), (100, 1.0), (100, None), (8000, 2.0)])
def test_sampled_classes_equal_numpy_choice(class_count, r):
    labels = np.repeat(np.arange(class_count), np.random.default_rng(0).integers(1, 50, class_count))
    sampler = ClassWeightedSampler(labels, r=r)
    expected = np.random.default_rng(1).choice(class_count, 50_000, p=sampler.class_probabilities)
    np.testing.assert_array_equal(labels[sampler.sample_indices(np.random.default_rng(1), 50_000)], expected)
