"""Train a run, resume it, or print its result if it is finished. With -m, do so for every job of a sweep."""

import argparse
from collections.abc import Sequence

from cmo_bench.commands.arguments import CommandParser
from cmo_bench.commands.sweep import (
    add_sweep_options,
    create_launcher,
    print_job_list,
    print_sweep_summary,
    split_hydra_overrides,
)
from cmo_bench.config.components import add_import_path
from cmo_bench.config.compose import ConfigComposer
from cmo_bench.config.overrides import expand_overrides
from cmo_bench.config.serialization import to_yaml
from cmo_bench.errors import UserError
from cmo_bench.jobs import JobOptions
from cmo_bench.ranks import is_main_rank
from cmo_bench.reporting.summary import DIVERGENCE_MESSAGE, describe_run
from cmo_bench.runs import RunDirectory
from cmo_bench.sweep import run_sweep
from cmo_bench.training import train_from_overrides

SWEEP_ONLY_OPTIONS = ("jobs", "baseline", "format", "plots", "columns", "metrics", "where", "pool", "labels", "layout")


def main(argv: list[str]) -> int:
    parser = CommandParser("", __doc__)
    add_sweep_options(parser)
    parser.add_argument("-m", "--multirun", action="store_true")
    parser.add_argument("--cfg", "-c", choices=["job"])
    arguments = parser.parse_intermixed_args(argv)
    config_overrides, hydra_overrides = split_hydra_overrides(arguments.overrides)
    job_overrides = expand_overrides(config_overrides, arguments.multirun)
    composer = ConfigComposer(arguments.config_directory, arguments.trust)
    command_line = ["cmo-bench", *argv]

    if arguments.cfg:
        with add_import_path(arguments.config_directory):
            print("---\n".join(to_yaml(composer(overrides)) for overrides in job_overrides), end="")
        return 0
    launcher = create_launcher(hydra_overrides, arguments.jobs) if arguments.multirun or arguments.list else None
    if arguments.list:
        print_job_list(job_overrides, arguments)
        return 0
    if launcher:
        runs = run_sweep(
            job_overrides,
            launcher,
            config_directory=arguments.config_directory,
            trust=arguments.trust,
            reuse=arguments.reuse,
            command_line=command_line,
        )
        return print_sweep_summary(runs, arguments)
    _reject_sweep_options(parser, arguments, hydra_overrides)
    options = JobOptions(allow_reuse=arguments.reuse, command_line=command_line)
    print_run_results([train_from_overrides(job_overrides[0], composer, options)], arguments.split)
    return 0


def print_run_results(runs: Sequence[RunDirectory], split: str | None) -> None:
    """On rank 0, print each run's scores and path, and then raise `UserError` if any run diverged."""
    if not is_main_rank():
        return
    for run in runs:
        print(describe_run(run, split), f"run: {run}", sep="\n")
    if any(run.has_diverged() for run in runs):
        raise UserError(DIVERGENCE_MESSAGE)


def _reject_sweep_options(parser: CommandParser, arguments: argparse.Namespace, hydra_overrides: list[str]) -> None:
    options = [f"--{name}" for name in SWEEP_ONLY_OPTIONS if getattr(arguments, name) != parser.get_default(name)]
    if invalid_arguments := options + hydra_overrides:
        raise UserError(f"{invalid_arguments[0]} is for sweeps. Add -m.")
