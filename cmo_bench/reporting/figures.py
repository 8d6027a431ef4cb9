"""Create and save Matplotlib figures in the shared style."""

import base64
import contextlib
import io
import logging
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.text import Text

from cmo_bench.reporting.escaping import escape_undecodable
from cmo_bench.storage import replace_atomically

log = logging.getLogger(__name__)

# The Okabe-Ito palette, which is distinguishable with color vision deficiency.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")
PRINT_DPI = 400
STYLE: Any = {
    "font.size": 9,
    "text.parse_math": False,  # a class may be named $x$
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 9,
    "grid.alpha": 0.25,
    "legend.frameon": False,
    "legend.fontsize": 8,
    "savefig.dpi": 200,
    "svg.hashsalt": "",  # element IDs are otherwise random
    "pdf.fonttype": 42,  # publishers reject Type 3 fonts
}


@contextlib.contextmanager
def create_figure(width: float, height: float, style: Mapping[str, Any] | None = None) -> Iterator[Figure]:
    """Yield a figure of `width` × `height` inches. `STYLE` and `style` apply to artists created in the block."""
    with matplotlib.rc_context(STYLE | dict(style or {})):
        figure = Figure((width, height), layout="constrained")
        yield figure
        for text in figure.findobj(Text):
            text.set_text(escape_undecodable(text.get_text()))  # FreeType rejects surrogates


def save_figure(figure: Figure, output_path: Path, crop: bool = True) -> None:
    """Write `figure` atomically, in the format of `output_path`'s suffix. Without `crop`, it keeps its size."""
    with replace_atomically(output_path) as temporary_path, _apply_output_style(str(output_path)):
        figure.savefig(temporary_path, bbox_inches="tight" if crop else None, dpi=None if crop else PRINT_DPI)


def encode_figure(figure: Figure) -> str:
    """Return `figure` as the data URL of an SVG image."""
    buffer = io.BytesIO()
    with _apply_output_style("a figure"):
        figure.savefig(buffer, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return f"data:image/svg+xml;base64,{base64.b64encode(buffer.getvalue()).decode()}"


@contextlib.contextmanager
def _apply_output_style(figure_name: str) -> Iterator[None]:
    with matplotlib.rc_context(STYLE), warnings.catch_warnings(record=True) as caught_warnings:
        yield
    if any("missing from" in str(warning.message) for warning in caught_warnings):
        log.info(f"Some letters in {figure_name} show as boxes. Set a font.family that has them in matplotlibrc.")
