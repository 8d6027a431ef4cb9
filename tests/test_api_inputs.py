import pytest
import torch

from cmo_bench.api import CMO, CrossEntropy
from cmo_bench.errors import UserError

IMAGES, LABELS = torch.zeros(2, 3, 8, 8), torch.tensor([0, 1])
INVALID_LABELS = [
    (torch.tensor([0.9, 0.1]), "not torch.float32"),
    (torch.tensor([True, False]), "not torch.bool"),
    (torch.eye(2, dtype=torch.long), "one-hot"),
    (torch.tensor([0]), r"shape \[2\]"),
    (torch.tensor([0, -100]), "include -100"),
    (torch.tensor([0, 2]), "from 0 to 1, but include 2"),
    (("cat", "dog"), "not a tuple"),
]
INVALID_IMAGES = [
    (torch.zeros(2, 8, 12, 3), "permute"),
    (torch.zeros(2, 32, 32, 13), "permute"),
    (torch.zeros(2, 8, 8), r"not \[2, 8, 8\]"),
    (IMAGES.byte(), "torch.uint8"),
    (IMAGES.numpy(), "not a ndarray"),
]


@pytest.mark.parametrize(
    ("batch", "message"),
    [((IMAGES, labels), message) for labels, message in INVALID_LABELS]
    + [((images, LABELS), message) for images, message in INVALID_IMAGES],
)
def test_cmo_rejects_invalid_background_or_foreground(batch, message):
    for batches in ((batch, (IMAGES, LABELS)), ((IMAGES, LABELS), batch)):
        with pytest.raises(UserError, match=message):
            CMO([0, 1])(*batches)


@pytest.mark.parametrize(("labels", "message"), INVALID_LABELS)
def test_loss_rejects_invalid_label_tensor(labels, message):
    with pytest.raises(UserError, match=message):
        CrossEntropy([1, 1])(torch.zeros(2, 2), labels)


@pytest.mark.parametrize("channel_count", [1, 3, 13])
def test_uint8_batches_are_mixed_like_float_batches(channel_count):
    batches = [(torch.full((2, channel_count, 16, 20), value, dtype=torch.uint8), LABELS.int()) for value in (9, 200)]
    expected, _ = CMO([0, 1], prob=1, seed=3)(*((images.float(), labels) for images, labels in batches))
    actual, _ = CMO([0, 1], prob=1, seed=3)(*batches)
    assert actual.unique().tolist() == [9, 200]
    assert torch.equal(actual.float(), expected)
