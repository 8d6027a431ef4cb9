import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cmo_bench.sampling import ClassWeightedSampler

CLASS_COUNTS = np.array([100, 25, 5])
EXPECTED_PERCENTAGES = {0.5: [13.4, 26.8, 59.9], 1: [4.0, 16.0, 80.0], 2: [0.2, 3.8, 95.9], None: [5.5, 16.8, 77.8]}


@pytest.mark.parametrize("r", EXPECTED_PERCENTAGES)
@pytest.mark.parametrize("level", ["class", "image"])
def test_sampled_class_frequencies_match_formula(r, level):
    labels = np.random.default_rng(0).permutation(np.repeat(range(3), CLASS_COUNTS))
    sizes = CLASS_COUNTS.astype(float) ** r if r else (1 - (129 / 130) ** CLASS_COUNTS) * 130
    probabilities = 1 / sizes / (1 / sizes).sum()
    assert 100 * probabilities == pytest.approx(EXPECTED_PERCENTAGES[r], abs=0.051)
    indices = ClassWeightedSampler(labels, r=r, level=level).sample_indices(np.random.default_rng(1), 200_000)
    expected = (
        probabilities if level == "class" else CLASS_COUNTS * probabilities / (CLASS_COUNTS * probabilities).sum()
    )
    assert np.bincount(labels[indices]) / len(indices) == pytest.approx(expected, abs=0.004)


@given(st.lists(st.integers(1, 12), min_size=1, max_size=6), st.integers(0, 99))
def test_sampler_covers_every_index(counts, seed):
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.repeat(range(len(counts)), counts))
    assert set(ClassWeightedSampler(labels).sample_indices(rng, 3000)) == set(range(len(labels)))


def test_sampler_exceeds_multinomial_category_limit():
    labels = np.zeros(2**24 + 10, np.int8)
    labels[-1] = 1
    indices = ClassWeightedSampler(labels).sample_indices(np.random.default_rng(0), 2000)
    assert (indices == len(labels) - 1).mean() == pytest.approx(0.5, abs=0.04)
