"""Render the self-contained page of `report --format html`."""

from cmo_bench.reporting.figures import encode_figure
from cmo_bench.reporting.formats import format_settings_cells
from cmo_bench.reporting.html_templates import render_template
from cmo_bench.reporting.paper_formats import render_paper_tables
from cmo_bench.reporting.paper_layout import build_paper_tables
from cmo_bench.reporting.plots import MAX_SERIES_PER_FIGURE, iter_plots
from cmo_bench.reporting.table import ResultsTable

MAX_FIGURE_COUNT = 12  # bounds the time to draw a large report


def render_report_page(table: ResultsTable) -> str:
    paper_tables, plots = build_paper_tables(table), list(iter_plots(table))
    shown_plots = [plot for plot in plots if not plot.page_index]
    figures = [(plot.description, encode_figure(plot.draw())) for plot in shown_plots[:MAX_FIGURE_COUNT]]
    datasets = dict.fromkeys(
        table.labels.format_option("dataset", row.metadata.recipe["dataset"]) for row in table.rows
    )
    return render_template(
        "report_page.html",
        title=f"Results on {', '.join(datasets)}",
        run_count=len({path for row in table.rows for path in row.run_paths}),
        split=table.split,
        tables=paper_tables,
        latex=render_paper_tables(paper_tables, "latex"),
        figures=figures,
        omitted_figure_count=len(plots) - len(figures),
        max_series_count=MAX_SERIES_PER_FIGURE,
        settings=format_settings_cells(table),
        errors=table.errors,
    )
