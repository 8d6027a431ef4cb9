"""The figures of a report, each one column of a paper wide. `iter_plots` describes them, and draws none."""

import collections
import contextlib
import functools
import re
import textwrap
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, StrMethodFormatter
from numpy.typing import NDArray

from cmo_bench.reporting.columns import get_setting
from cmo_bench.reporting.display_names import format_dataset_name
from cmo_bench.reporting.escaping import escape_undecodable
from cmo_bench.reporting.figures import COLORS, create_figure, save_figure
from cmo_bench.reporting.method_rows import arrange_rows
from cmo_bench.reporting.run_groups import RunGroup
from cmo_bench.reporting.table import ResultsTable
from cmo_bench.reporting.table_metrics import OVERALL

COLUMN_INCHES = 3.25
PLOT_INCHES = 1.7  # the minimum height of the axes
DECORATION_INCHES = 0.5  # the height of the x axis's labels and the padding
TITLE_LINE_INCHES = 0.18
MAX_LINE_LENGTH = 46  # of the title and the legend, in characters
CLASS_SIZE_BIN_COUNT = 10
MAX_SERIES_PER_FIGURE = 12
MAX_SCATTERED_SERIES = 4  # the points of more series would hide the lines
MAX_LABELED_TICKS = 7
LINE_STYLES = ("-", "--")
TITLE_KEYS = ("dataset", "dataset.imbalance_factor", "dataset.imbalance_profile", "dataset.split_seed")

COLUMN_STYLE = {
    "font.size": 8,
    "figure.titlesize": 8,
    "xtick.labelsize": 7,
    "ytick.labelsize": 7,
    "legend.fontsize": 7,
    "legend.columnspacing": 1.0,
    "legend.handletextpad": 0.5,
    "legend.labelspacing": 0.3,
    "legend.borderpad": 0.1,
    "legend.borderaxespad": 0.3,
    "axes.linewidth": 0.6,
}

T = TypeVar("T")


class Plot(NamedTuple):
    name: str
    page_index: int  # above 0 for the series that do not fit in the first figure
    description: str
    draw: Callable[[], Figure]


class Series(NamedTuple):
    style_index: int  # the same in all figures of a dataset
    label: str
    group: RunGroup
    baseline: RunGroup | None = None


class SweepSeries(NamedTuple):
    label: str
    points: list[tuple[float, float, float]]  # the setting's value, and the accuracy's mean and standard deviation


class PlotWriter:
    """Saves the figures of `table` in `directory`."""

    def __init__(self, table: ResultsTable, directory: Path) -> None:
        self.table, self.directory = table, directory

    def write_all_plots(self) -> list[Path]:
        """Save each figure as PNG and PDF, and return the paths."""
        output_paths = []
        for plot in iter_plots(self.table):
            figure, stem = plot.draw(), re.sub(r"[^\w-]+", "_", plot.name)
            for suffix in (".png", ".pdf"):
                output_paths.append(self.directory / f"{stem}{suffix}")
                save_figure(figure, output_paths[-1], crop=False)
        return output_paths


def iter_plots(table: ResultsTable) -> Iterator[Plot]:
    """Yield the plots by class and by epoch for each dataset, and then one for each swept number."""
    yield from _iter_dataset_plots(table)
    for key in table.columns:
        # A key that no run overrides was not swept, and the split seed is not an ordered quantity.
        if key != "dataset.split_seed" and any(key in row.metadata.departures for row in table.rows):
            axis_label = table.labels.format_key(key)
            description = f"Macro accuracy against {key}: mean ± sd."
            for page_index, suffix, series in _paginate_series(_collect_sweep_series(table, key)):
                draw = functools.partial(plot_sweep, series, table.split, axis_label)
                yield Plot(f"accuracy_by_{key}{suffix}", page_index, description, draw)


def _iter_dataset_plots(table: ResultsTable) -> Iterator[Plot]:
    split, series_by_fingerprint = table.split, _collect_dataset_series(table)
    titles = {
        fingerprint: format_dataset_name(series[0].group, table.labels)
        for fingerprint, series in series_by_fingerprint.items()
    }
    title_counts = collections.Counter(titles.values())
    for fingerprint, dataset_series in series_by_fingerprint.items():
        title = titles[fingerprint] + (f", data {fingerprint[:6]}" if title_counts[titles[fingerprint]] > 1 else "")
        recipe = dataset_series[0].group.metadata.recipe
        factor = recipe.get("dataset.imbalance_factor")
        dataset_suffix = f"-{recipe['dataset']}{f', imbalance factor {factor}' if factor else ''}-{fingerprint[:6]}"
        for page_index, page_suffix, series in _paginate_series(dataset_series):
            suffix = (dataset_suffix if len(titles) > 1 else "") + page_suffix
            yield Plot(
                f"accuracy_by_class_size{suffix}",
                page_index,
                "Class accuracy against class size. Lines join the means of classes of similar size.",
                functools.partial(plot_accuracy_by_class_size, series, split, title),
            )
            if gain_series := [item for item in series if item.baseline]:
                baseline_labels = {_find_label(series_by_fingerprint, item.baseline) for item in gain_series}
                if len(baseline_labels) == 1:
                    gain_title = f"{title}\nBaseline: {baseline_labels.pop()}"
                else:
                    gain_title = title
                    gain_series = [
                        item._replace(label=f"{item.label} vs. {_find_label(series_by_fingerprint, item.baseline)}")
                        for item in gain_series
                    ]
                draw = functools.partial(plot_gain_per_class, gain_series, split, gain_title)
                yield Plot(f"gain_per_class{suffix}", page_index, "Gain over the baseline against class size.", draw)
            if any(item.group.has_learning_curve() for item in series):
                draw = functools.partial(plot_learning_curves, series, split, title)
                yield Plot(f"learning_curves{suffix}", page_index, "Learning curves: the mean over seeds.", draw)


def _collect_dataset_series(table: ResultsTable) -> dict[str, list[Series]]:
    """Return the scored rows by fingerprint. Without baselines, each is compared with its dataset's first row."""
    indices = [index for index, row in enumerate(table.rows) if row.compute_statistics(table.split, OVERALL)]
    method_rows = arrange_rows([table.rows[index] for index in indices], table.labels, "data", TITLE_KEYS).rows
    series_by_fingerprint: dict[str, list[Series]] = {}
    for row_index, method_row in enumerate(method_rows):
        for fingerprint, scored_index in method_row.group_indices.items():
            series, index = series_by_fingerprint.setdefault(fingerprint, []), indices[scored_index]
            if table.baselines:
                baseline_index = table.get_baseline_index(index)
                baseline = table.rows[baseline_index] if baseline_index in indices else None
            else:
                baseline = series[0].group if series else None
            style_index = row_index if len(method_rows) <= MAX_SERIES_PER_FIGURE else len(series)
            series.append(Series(style_index % MAX_SERIES_PER_FIGURE, method_row.label, table.rows[index], baseline))
    return series_by_fingerprint


def _find_label(series_by_fingerprint: dict[str, list[Series]], group: RunGroup | None) -> str:
    return next(item.label for series in series_by_fingerprint.values() for item in series if item.group is group)


def _collect_sweep_series(table: ResultsTable, key: str) -> list[SweepSeries]:
    """Return one series for each method that has several numeric values of `key`."""
    groups = [
        row
        for row in table.rows
        if type(get_setting(row, key)) in (int, float) and row.compute_statistics(table.split, OVERALL)
    ]
    series = []
    for method_row in arrange_rows(groups, table.labels, key).rows:
        points = [
            (get_setting(groups[index], key), accuracy.mean, accuracy.std or 0)
            for index in method_row.group_indices.values()
            if (accuracy := groups[index].compute_statistics(table.split, OVERALL))
        ]
        series += [SweepSeries(method_row.label, points)] if len(points) > 1 else []
    return series


def _paginate_series(series: Sequence[T]) -> Iterator[tuple[int, str, Sequence[T]]]:
    """Yield each page's index, name suffix and series."""
    for page_index, start in enumerate(range(0, len(series), MAX_SERIES_PER_FIGURE)):
        yield page_index, f"-{page_index + 1}" if page_index else "", series[start : start + MAX_SERIES_PER_FIGURE]


def plot_accuracy_by_class_size(series: Sequence[Series], split: str, title: str) -> Figure:
    with _create_panels("Class accuracy (%)", title) as (figure, (axes,)):
        for item in series:
            _plot_by_class_size(axes, item, item.group.compute_class_accuracies(split), len(series))
        axes.set_ylim(-2, 102)
    return figure


def plot_gain_per_class(series: Sequence[Series], split: str, title: str) -> Figure:
    with _create_panels("Gain in accuracy (points)", title) as (figure, (axes,)):
        axes.axhline(0, color="black", linewidth=0.6)
        for item in series:
            assert item.baseline
            gains = item.group.compute_class_accuracies(split) - item.baseline.compute_class_accuracies(split)
            _plot_by_class_size(axes, item, gains, len(series))
    return figure


def plot_learning_curves(series: Sequence[Series], split: str, title: str) -> Figure:
    with _create_panels("Training loss", title, panel_count=2) as (figure, (loss_axes, accuracy_axes)):
        for style_index, label, group, _ in series:
            if group.has_learning_curve():
                style = _get_line_style(style_index)
                loss_axes.plot(*group.read_learning_curve("loss"), label=_format_legend_label(label), **style)
                accuracy_axes.plot(*group.read_learning_curve(f"{split}_macro"), marker="o", markersize=2, **style)
        accuracy_axes.set(xlabel="Epochs", ylabel=f"{split.capitalize()} macro\naccuracy (%)")
        accuracy_axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        figure.align_ylabels()
    return figure


def plot_sweep(series: Sequence[SweepSeries], split: str, axis_label: str) -> Figure:
    """Plot the macro accuracy against a numeric setting."""
    with _create_panels(f"{split.capitalize()} macro accuracy (%)", "") as (figure, (axes,)):
        for index, (label, points) in enumerate(series):
            values, means, stds = zip(*sorted(points), strict=True)
            errorbar = axes.errorbar(values, means, stds, marker="o", markersize=3, capsize=2, **_get_line_style(index))
            errorbar.lines[0].set_label(_format_legend_label(label))
        ticks = sorted({value for _, points in series for value, _, _ in points})
        if ticks[0] > 0 and ticks[-1] / ticks[0] >= 4:
            axes.set_xscale("log")
        if len(ticks) <= MAX_LABELED_TICKS:
            axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
        elif axes.get_xscale() == "log":
            _set_logarithmic_ticks(axes, ticks[-1] / ticks[0])
        axes.minorticks_off()
        axes.set_xlabel(axis_label)
    return figure


@contextlib.contextmanager
def _create_panels(y_label: str, title: str, panel_count: int = 1) -> Iterator[tuple[Figure, list[Axes]]]:
    """Yield stacked axes. Afterward, add the legend below them and fit the figure's height to both."""
    with create_figure(COLUMN_INCHES, PLOT_INCHES, COLUMN_STYLE) as figure:
        panels = list(figure.subplots(panel_count, squeeze=False, sharex=True)[:, 0])
        title_lines = [line for paragraph in title.splitlines() for line in textwrap.wrap(paragraph, MAX_LINE_LENGTH)]
        panels[0].set_ylabel(y_label)
        if title:
            figure.suptitle("\n".join(title_lines))
        yield figure, panels
        for axes in panels:
            axes.grid(axis="y")
        legend_inches = _add_legend(figure, panels[0])
        plot_inches = max(PLOT_INCHES * (1 + 0.3 * (panel_count - 1)), legend_inches + 0.1 * panel_count)
        figure.set_figheight(plot_inches + legend_inches + DECORATION_INCHES + TITLE_LINE_INCHES * len(title_lines))


def _add_legend(figure: Figure, axes: Axes) -> float:
    """Add a legend with as many columns as fit, and return its height in inches."""
    renderer = FigureCanvasAgg(figure).get_renderer()
    for column_count in (3, 2, 1):
        legend = figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=column_count)
        with warnings.catch_warnings(action="ignore"):  # `save_figure` reports missing glyphs
            box = legend.get_window_extent(renderer)
        if box.width / figure.dpi <= COLUMN_INCHES - 0.1 or column_count == 1:
            break
        legend.remove()
    return box.height / figure.dpi


def _format_legend_label(label: str) -> str:
    # Matplotlib hides a label that starts with an underscore.
    return textwrap.fill(re.sub("^_", " _", escape_undecodable(label)), MAX_LINE_LENGTH)


def _get_line_style(index: int) -> dict[str, Any]:
    return {"color": COLORS[index % len(COLORS)], "linestyle": LINE_STYLES[index // len(COLORS)], "linewidth": 1.2}


def _plot_by_class_size(axes: Axes, series: Series, values: NDArray[np.float64], series_count: int) -> None:
    """Scatter the per-class `values`, and draw a line through their means over bins of similar class size."""
    has_value, style = ~np.isnan(values), _get_line_style(series.style_index)
    class_sizes, values = np.array(series.group.results[0]["class_counts"])[has_value], values[has_value]
    if not len(values):  # pooled splits with no scored class in common
        return
    if series_count <= MAX_SCATTERED_SERIES:
        opacity = float(np.clip(3 / np.sqrt(len(values)), 0.04, 0.6))
        axes.scatter(class_sizes, values, 5, style["color"], alpha=opacity, linewidths=0, rasterized=len(values) > 500)
    if len(distinct_sizes := np.unique(class_sizes)) <= CLASS_SIZE_BIN_COUNT:  # such as a step imbalance
        bins = [np.flatnonzero(class_sizes == size) for size in distinct_sizes]
        style |= {"marker": "o", "markersize": 3} if len(bins) == 1 else {}
    else:
        bins = np.array_split(np.argsort(class_sizes, kind="stable"), CLASS_SIZE_BIN_COUNT)
    bin_centers = [np.exp(np.log(class_sizes[class_indices]).mean()) for class_indices in bins]
    bin_means = [values[class_indices].mean() for class_indices in bins]
    axes.plot(bin_centers, bin_means, label=_format_legend_label(series.label), **style)
    axes.set(xscale="log", xlabel="Training images in the class")
    _set_logarithmic_ticks(axes, class_sizes.max() / class_sizes.min())


def _set_logarithmic_ticks(axes: Axes, range_ratio: float) -> None:
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if range_ratio <= 200 else (1,)))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    axes.xaxis.set_minor_formatter(NullFormatter())
