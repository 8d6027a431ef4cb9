"""Sample a deterministic test split for a dataset without predefined splits.

A group of images is held out if the hash of its key and the seed falls below the holdout fraction, so adding images
does not move the others. Only named groups that would make the test split far too large are exempt.
"""

import collections
import hashlib
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

K = TypeVar("K")
V = TypeVar("V")
NAMED_KEY_PREFIX = " "  # sorts before any digest


class Holdout(NamedTuple):
    mask: NDArray[np.bool_]
    single_group_labels: list[int]  # classes that form one group, and so were split per image


def merge_groups(digests: Sequence[str], near_duplicate_groups: NDArray[np.int64], names: Sequence[str]) -> list[str]:
    """Return a key for each image, shared by near-duplicates and by images with the same group name.

    The key is the group's first name or, without one, its first digest, so that it does not depend on file order.
    """
    groups = near_duplicate_groups
    if any(names):
        from scipy.sparse import coo_array, csgraph

        first_rows: dict[str, int] = {}
        linked_rows = [first_rows.setdefault(name, row) if name else row for row, name in enumerate(names)]
        links = coo_array((np.ones(len(groups)), (groups, groups[linked_rows])), shape=(groups.max() + 1,) * 2)
        groups = csgraph.connected_components(links, directed=False)[1][groups]
    keys: dict[int, str] = {}
    for row, group in enumerate(groups.tolist()):
        key = NAMED_KEY_PREFIX + names[row] if names and names[row] else digests[row]
        keys[group] = min(keys.get(group, key), key)
    return [keys[group] for group in groups.tolist()]


def sample_holdout(
    labels: NDArray[np.int64], group_keys: Sequence[str], digests: Sequence[str], fraction: float, seed: int
) -> Holdout:
    """Hold out each group with probability `fraction`. Every class keeps a training and, if it can, a test group."""
    label_list = labels.tolist()
    single_group_labels = {
        label for label, keys in _group_values_by_key(label_list, group_keys).items() if len(keys) == 1
    }
    rows = list(zip(label_list, group_keys, digests, strict=True))
    # The other classes' images in a group that is split must not be tested either.
    split_groups = {key for label, key, _ in rows if label in single_group_labels}
    split_digests = {digest for label, _, digest in rows if label in single_group_labels}
    keys = [f"image {digest}" if digest in split_digests else key for _, key, digest in rows]

    keys_by_label, labels_by_key = _group_values_by_key(label_list, keys), _group_values_by_key(keys, label_list)
    scores = {key: _hash_to_unit_interval(key, seed) for key in labels_by_key}
    test_keys = {key for key, score in scores.items() if score < fraction} - split_groups
    named_group_sizes = collections.Counter(key for key in keys if key.startswith(NAMED_KEY_PREFIX))
    max_test_count = min(2 * fraction, (1 + fraction) / 2) * len(keys)
    test_count = sum(key in test_keys and key not in named_group_sizes for key in keys)
    for key in sorted(test_keys & named_group_sizes.keys(), key=scores.__getitem__):
        if test_count + named_group_sizes[key] > max_test_count:
            test_keys.remove(key)
        else:
            test_count += named_group_sizes[key]

    def get_selection_priority(key: str) -> tuple[float, float]:
        """Order by score, except that groups above `max_test_count` come last, from smallest to largest."""
        return max(named_group_sizes[key], max_test_count), scores[key]

    for label in sorted(keys_by_label):
        if keys_by_label[label] <= test_keys:
            test_keys.remove(max(keys_by_label[label], key=scores.__getitem__))
    train_group_counts = {label: len(class_keys - test_keys) for label, class_keys in keys_by_label.items()}
    for label in sorted(keys_by_label):
        if keys_by_label[label].isdisjoint(test_keys):
            for key in sorted(keys_by_label[label] - split_groups, key=get_selection_priority):
                if all(train_group_counts[other_label] > 1 for other_label in labels_by_key[key]):
                    test_keys.add(key)
                    train_group_counts.update(
                        {other_label: train_group_counts[other_label] - 1 for other_label in labels_by_key[key]}
                    )
                    break
    mask = np.array([key in test_keys for key in keys], bool)
    return Holdout(mask, sorted(single_group_labels & set(labels[mask].tolist())))


def _group_values_by_key(keys: Sequence[K], values: Sequence[V]) -> dict[K, set[V]]:
    index = collections.defaultdict(set)
    for key, value in zip(keys, values, strict=True):
        index[key].add(value)
    return index


def _hash_to_unit_interval(key: str, seed: int) -> float:
    return int.from_bytes(hashlib.sha256(f"{seed}:{key}".encode()).digest()[:8]) / 2**64
