"""Boxes as (top, bottom, left, right) on the last axis. Bottom and right are exclusive."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Boxes = NDArray[np.int64]


def sample_boxes(
    rng: np.random.Generator, side_fractions: NDArray[np.float64], height: int, width: int, *, round_up: bool = False
) -> Boxes:
    """Sample boxes around uniform centers. `side_fractions` are relative to the image's sides, before clipping.

    A side is rounded down to whole pixels, or with `round_up` up, before it is halved.
    """
    edges = []
    for length in (height, width):
        centers = rng.integers(length, size=side_fractions.shape)
        half_lengths = (np.ceil if round_up else np.floor)(length * side_fractions).astype(int) // 2
        edges += [np.maximum(centers - half_lengths, 0), np.minimum(centers + half_lengths, length)]
    return np.stack(edges, axis=-1)


def compute_visible_fractions(boxes: Boxes, height: int, width: int) -> NDArray[np.float64]:
    """Return [1 + patches, steps]: the visible area of the background and of `boxes` [steps, patches, 4], in order."""
    background_box = np.broadcast_to([0, height, 0, width], (len(boxes), 1, 4))
    layers = np.concatenate([background_box, boxes], axis=1)
    # The edges cut each image into a grid of cells, each of which shows a single layer.
    row_edges = np.sort(layers[..., :2].reshape(len(boxes), -1))[:, :, None]
    column_edges = np.sort(layers[..., 2:].reshape(len(boxes), -1))[:, None, :]
    uncovered_areas = np.diff(row_edges, axis=1) * np.diff(column_edges, axis=2)
    y, x = row_edges[:, :-1], column_edges[:, :, :-1]
    layer_areas = []
    for top, bottom, left, right in layers.transpose(1, 2, 0)[::-1, :, :, None, None]:
        visible_areas = uncovered_areas * ((top <= y) & (y < bottom) & (left <= x) & (x < right))
        layer_areas.append(visible_areas.sum(axis=(1, 2)))
        uncovered_areas = uncovered_areas - visible_areas
    return np.stack(layer_areas[::-1]) / (height * width)


def build_box_mask(boxes: Tensor, height: int, width: int) -> Tensor:
    """Return [B, 1, H, W], true inside `boxes` [B, 4]. Unlike a slice, its shape does not depend on the box."""
    top, bottom, left, right = boxes[:, :, None, None, None].unbind(1)
    y = torch.arange(height, device=boxes.device)[:, None]
    x = torch.arange(width, device=boxes.device)
    return ((top <= y) & (y < bottom)) & ((left <= x) & (x < right))
