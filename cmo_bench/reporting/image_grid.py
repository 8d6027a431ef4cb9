"""A grid of captioned images, for mixed training samples and class activation maps."""

import math
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.figure import Figure
from numpy.typing import NDArray

from cmo_bench.reporting.figures import create_figure, save_figure

TILE_INCHES = 1.5


class Tile(NamedTuple):
    image: NDArray[Any]  # [H, W, 3] in 0–1
    caption: str
    heatmap: NDArray[Any] | None = None  # [h, w] in 0–1, overlaid on the image


def plot_image_grid(tiles: Sequence[Tile], column_count: int, headings: Sequence[str] = ()) -> Figure:
    """Lay out `tiles` in row-major order, with `headings` above the first row."""
    row_count = math.ceil(len(tiles) / column_count)
    caption_line_count = max(tile.caption.count("\n") for tile in tiles) + 1
    height = row_count * (TILE_INCHES + 0.13 * caption_line_count) + (0.3 if headings else 0)
    with create_figure(column_count * TILE_INCHES, height) as figure:
        for index, tile in enumerate(tiles):
            axes = figure.add_subplot(row_count, column_count, index + 1, xticks=[], yticks=[], frame_on=False)
            axes.imshow(tile.image, extent=(0, 1, 0, 1))
            if tile.heatmap is not None:
                axes.imshow(
                    tile.heatmap, "turbo", vmin=0, vmax=1, alpha=0.55, extent=(0, 1, 0, 1), interpolation="bicubic"
                )
            axes.set_xlabel("\n".join(_truncate_caption(line) for line in tile.caption.split("\n")), fontsize=7.5)
            if index < len(headings):
                axes.set_title(textwrap.fill(headings[index], 22), fontsize=8)
    return figure


def draw_image_grid(tiles: Sequence[Tile], column_count: int, output_path: Path, headings: Sequence[str] = ()) -> None:
    """Plot `tiles` and save the figure to `output_path`."""
    save_figure(plot_image_grid(tiles, column_count, headings), output_path)


def _truncate_caption(line: str) -> str:
    return line if len(line) <= 26 else f"{line[:17]}…{line[-8:]}"
