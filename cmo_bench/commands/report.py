"""Tables and figures from the runs under these paths: mean ± sd over seeds, and gains over a baseline."""

import argparse
import logging
from collections.abc import Iterable

from cmo_bench.commands.arguments import CommandParser, parse_path
from cmo_bench.errors import UserError, format_truncated_list
from cmo_bench.reporting.display_names import Labels
from cmo_bench.reporting.formats import render_table
from cmo_bench.reporting.paper_formats import render_paper_tables
from cmo_bench.reporting.paper_layout import build_paper_tables
from cmo_bench.reporting.run_groups import find_runs
from cmo_bench.reporting.table import ResultsTable
from cmo_bench.runs import RunDirectory

log = logging.getLogger(__name__)


def main(argv: list[str]) -> int:
    parser = CommandParser("report", __doc__)
    parser.add_argument("paths", nargs="+", type=parse_path, metavar="PATH")
    parser.add_table_options()
    arguments = parser.parse_intermixed_args(argv)
    table = build_results_table(find_runs(arguments.paths), arguments, sort=True)
    if not table.rows:
        raise UserError(table.errors[0] if table.errors else f"There are no runs under {arguments.paths[0]}.")
    if arguments.columns:
        table.set_column_key(arguments.columns)
    if arguments.baseline:
        table.set_baseline(arguments.baseline)
    print_report(table, arguments)
    return 0


def build_results_table(
    runs: Iterable[RunDirectory], arguments: argparse.Namespace, sort: bool = False, pool_digests: bool = False
) -> ResultsTable:
    if arguments.pool and arguments.pool == arguments.columns:
        raise UserError(f"--pool and --columns both name {arguments.pool}. Remove one.")
    split, conditions = arguments.split or "test", arguments.where or ()
    table = ResultsTable.from_runs(runs, split, sort, pool_digests, conditions, arguments.pool)
    table.metrics, table.labels = arguments.metrics or (), arguments.labels or Labels()
    return table


def print_report(table: ResultsTable, arguments: argparse.Namespace) -> None:
    default_layout = "paper" if arguments.columns or arguments.metrics or arguments.labels else "settings"
    has_display_names = bool(table.rows) and arguments.format not in ("csv", "json")
    if has_display_names and arguments.format == "html":
        from cmo_bench.reporting.report_page import render_report_page

        output = render_report_page(table)
    elif has_display_names := has_display_names and (arguments.layout or default_layout) == "paper":
        output = render_paper_tables(build_paper_tables(table), arguments.format)
    else:
        output = render_table(table, arguments.format)
    print(output, flush=True)
    for error_message in table.errors:
        log.warning(f"Not in the table: {error_message}")
    if arguments.plots:
        from cmo_bench.reporting.plots import PlotWriter

        log.info(f"Wrote {len(PlotWriter(table, arguments.plots).write_all_plots())} files to {arguments.plots}")
    if has_display_names and (unused_names := table.labels.find_unused_names()):
        log.warning(f"These names in --labels match nothing in the report: {format_truncated_list(unused_names, 10)}")
