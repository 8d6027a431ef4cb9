"""The options and the output of a sweep, for `cmo-bench -m` and the table scripts."""

import argparse
import logging
import shlex
from collections.abc import Sequence

from cmo_bench.call_arguments import format_overrides
from cmo_bench.commands.arguments import CommandParser
from cmo_bench.commands.report import build_results_table, print_report
from cmo_bench.config.overrides import Overrides
from cmo_bench.errors import UserError
from cmo_bench.launchers.base import Launcher
from cmo_bench.launchers.hydra_plugin import HydraPluginLauncher
from cmo_bench.launchers.local import LocalLauncher
from cmo_bench.reporting.gains import NoBaselineError
from cmo_bench.reporting.selection import UnknownSettingError
from cmo_bench.reporting.summary import DIVERGENCE_MESSAGE
from cmo_bench.runs import RunDirectory
from cmo_bench.sweep import list_sweep_jobs

log = logging.getLogger(__name__)


def add_sweep_options(parser: CommandParser) -> None:
    parser.add_override_arguments()
    parser.add_argument("--list", action="store_true", help="list the jobs and their status without training")
    parser.add_jobs_option()
    parser.add_reuse_option()
    parser.add_table_options()


def split_hydra_overrides(overrides: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return the overrides of the run's config, and those of Hydra's launcher."""
    hydra_overrides = [override for override in overrides if override.lstrip("+").startswith(("hydra.", "hydra/"))]
    return [override for override in overrides if override not in hydra_overrides], hydra_overrides


def create_launcher(hydra_overrides: Sequence[str], max_concurrent_jobs: int) -> Launcher:
    if not hydra_overrides:
        return LocalLauncher(max_concurrent_jobs)
    if not any("hydra/launcher=" in override for override in hydra_overrides):
        raise UserError(f"{hydra_overrides[0]} applies only with hydra/launcher=. For the output directory, use out=.")
    if max_concurrent_jobs > 1:
        raise UserError(f"--jobs {max_concurrent_jobs} and hydra/launcher both select a launcher. Remove one.")
    return HydraPluginLauncher(hydra_overrides)


def print_job_list(job_overrides: Sequence[Overrides], arguments: argparse.Namespace) -> None:
    """Print each distinct job as the overrides that train it, with its status."""
    for overrides, job in list_sweep_jobs(job_overrides, arguments.config_directory, arguments.trust):
        status = job.run.get_status() if job else "no data yet"
        if job and job.find_conflicting_digest():
            status += ", with other source code (needs --reuse)"
        print(f"{shlex.join(format_overrides(overrides))}  # {status}")


def print_sweep_summary(runs: Sequence[RunDirectory], arguments: argparse.Namespace) -> int:
    """Print the results table, log the unfinished and diverged runs, and return the exit status."""
    table = build_results_table(runs, arguments, pool_digests=arguments.reuse)
    # A sweep is used to select hyperparameters, which must not be done on the test set.
    if arguments.split is None and arguments.format == "text" and table.has_validation():
        table.split = "validation"
        log.info("The table shows the validation set. For the test set, add --split test or use report.")
    if arguments.columns:
        try:
            table.set_column_key(arguments.columns)
        except UnknownSettingError as error:  # print the metrics as columns
            log.info(error)
    if arguments.baseline:
        try:
            table.set_baseline(arguments.baseline)
        except NoBaselineError as error:  # print the table without gains
            log.info(error)
    print_report(table, arguments)

    unfinished_runs = [run for run in runs if not run.is_finished]
    for run in unfinished_runs:
        log.error(f"{run} {run.get_status()}")
    if unfinished_runs:
        log.error(f"{len(unfinished_runs)} of {len(runs)} runs have no result. The same command retries only those.")
    diverged_runs = [run for run in runs if run.has_diverged()]
    for run in diverged_runs:
        log.error(f"{run} diverged")
    if diverged_runs:
        log.error(f"error: {DIVERGENCE_MESSAGE}")
    return 1 if unfinished_runs or diverged_runs else 0
