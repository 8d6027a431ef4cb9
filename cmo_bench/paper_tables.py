"""The shared entry point of the scripts for the paper's tables: run a list of sweeps, and print one table."""

import argparse
import functools
import sys
from collections.abc import Sequence
from typing import NamedTuple

from cmo_bench.commands.arguments import CommandParser
from cmo_bench.commands.console import run_with_error_handling
from cmo_bench.commands.sweep import (
    add_sweep_options,
    create_launcher,
    print_job_list,
    print_sweep_summary,
    split_hydra_overrides,
)
from cmo_bench.config.overrides import Overrides, expand_overrides
from cmo_bench.runs import RunDirectory
from cmo_bench.sweep import run_sweep

CE, CE_DRW, LDAM_DRW, BALANCED_SOFTMAX, RIDE = (
    "loss=ce",
    "loss=ce reweight=drw",
    "loss=ldam reweight=drw",
    "loss=bsce",
    "loss=ride",
)
PAIRED_LOSSES = (CE, CE_DRW, LDAM_DRW, BALANCED_SOFTMAX, RIDE)
ABLATION_LOSSES = (CE, LDAM_DRW)
# A second stage takes its data, model and seed from the source run, and its recipe from the experiment.
SECOND_STAGE_KEYS = ("out", *(f"trainer.{key}" for key in ("device", "precision", "compile", "kernels", "workers")))


class SecondStages(NamedTuple):
    experiments: str  # as in experiment=crt,lws
    source_settings: str  # space-separated settings of the runs that they start from


DECOUPLED_STAGES = SecondStages("crt,lws", "loss=ce reweight=none augmentation=none")
MISLAS_STAGE = SecondStages("mislas", "experiment=mislas_stage1")


def run_table(
    title: str | None,
    sweeps: Sequence[str],
    *,
    baseline: str,
    columns: str | None = None,
    seeds: str = "0,1,2",
    second_stages: SecondStages | None = None,
) -> None:
    """Train the unfinished runs of `sweeps`, print their table, and exit.

    Args:
        title: The description in `--help`.
        sweeps: Space-separated overrides, as after `-m`. Overrides on the command line take precedence.
        baseline: The default of `--baseline`.
        columns: The default of `--columns`.
        seeds: The default value of `seed`.
        second_stages: The experiments to train afterward, and their source runs.
    """

    def run_command(argv: list[str]) -> int:
        parser = CommandParser("", title)
        parser.prog = sys.argv[0]
        add_sweep_options(parser)
        parser.set_defaults(baseline=baseline, columns=columns, layout="paper", split="test")
        arguments = parser.parse_intermixed_args(argv)
        return _run_sweeps([[*sweep.split(), f"seed={seeds}"] for sweep in sweeps], arguments, second_stages)

    sys.exit(run_with_error_handling(run_command, sys.argv[1:]))


def _run_sweeps(sweeps: Sequence[list[str]], arguments: argparse.Namespace, second_stages: SecondStages | None) -> int:
    config_overrides, hydra_overrides = split_hydra_overrides(arguments.overrides)
    run_jobs = functools.partial(
        run_sweep,
        launcher=create_launcher(hydra_overrides, arguments.jobs),
        config_directory=arguments.config_directory,
        reuse=arguments.reuse,
        command_line=["python", *sys.argv],
    )
    job_overrides = [
        overrides for sweep in sweeps for overrides in expand_overrides([*sweep, *config_overrides], multirun=True)
    ]
    if arguments.list:
        print_job_list(job_overrides, arguments)
        if second_stages:
            print(f"then experiment={second_stages.experiments}, from each run of {second_stages.source_settings}")
        return 0
    runs = run_jobs(job_overrides, trust=arguments.trust)
    if second_stages:  # trusted, since this command composed the source runs' configs
        runs += run_jobs(_build_second_stage_overrides(second_stages, runs, config_overrides), trust=True)
    return print_sweep_summary(runs, arguments)


def _build_second_stage_overrides(
    second_stages: SecondStages, runs: Sequence[RunDirectory], config_overrides: Sequence[str]
) -> list[Overrides]:
    inherited_overrides = [
        override for override in config_overrides if override.lstrip("+").partition("=")[0] in SECOND_STAGE_KEYS
    ]
    stages = expand_overrides([*inherited_overrides, f"experiment={second_stages.experiments}"], multirun=True)
    source_runs = [
        run for run in runs if run.get_status() == "finished" and _has_settings(run, second_stages.source_settings)
    ]
    return [overrides | {"source": str(run)} for run in source_runs for overrides in stages]


def _has_settings(run: RunDirectory, settings: str) -> bool:
    metadata = run.read_metadata()
    values = metadata.recipe | {"experiment": metadata.experiment}
    return all(values.get(key) == value for key, _, value in (setting.partition("=") for setting in settings.split()))
