"""Search for the settings with the best macro accuracy on the validation split. Repeat the command to resume it.

A searched override is KEY=a,b or choice(a,b), range(1,9,2), interval(0,1), int(interval(1,8)) or
tag(log,interval(0.01,1)); quote it for the shell. seed=0,1 averages each trial over those seeds.
"""

import argparse
import collections
import logging
import shlex
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from cmo_bench.commands.arguments import CommandParser, parse_positive_int
from cmo_bench.errors import UserError

if TYPE_CHECKING:
    from cmo_bench.config.search_space import SearchSpace
    from cmo_bench.search.trials import Trial

log = logging.getLogger(__name__)

MAX_TABLE_ROWS = 10


def main(argv: list[str]) -> int:
    parser = CommandParser("search", __doc__)
    parser.add_override_arguments()
    parser.add_argument(
        "--trials", type=parse_positive_int, required=True, metavar="N", help="the total, including finished trials"
    )
    parser.add_argument(
        "--trials-per-batch",
        type=parse_positive_int,
        default=4,
        metavar="N",
        help="how many trials are sampled together and can run concurrently (default: 4)",
    )
    parser.add_jobs_option()
    parser.add_reuse_option()
    arguments = parser.parse_intermixed_args(argv)

    from cmo_bench.commands.sweep import create_launcher, split_hydra_overrides
    from cmo_bench.config.compose import ConfigComposer
    from cmo_bench.config.search_space import parse_search_space
    from cmo_bench.jobs import JobOptions
    from cmo_bench.search.loop import run_search

    config_overrides, hydra_overrides = split_hydra_overrides(arguments.overrides)
    space = parse_search_space(config_overrides)
    trials = run_search(
        space,
        create_launcher(hydra_overrides, arguments.jobs),
        ConfigComposer(arguments.config_directory, arguments.trust),
        JobOptions(allow_reuse=arguments.reuse, command_line=["cmo-bench", "search", *argv]),
        trial_count=arguments.trials,
        trials_per_batch=arguments.trials_per_batch,
    )
    best_trials = _rank_trials(trials)[:MAX_TABLE_ROWS]
    unfinished_runs = {job.run.path: job.run for trial in trials for job in trial.list_pending_jobs()}
    for run in unfinished_runs.values():
        log.error(f"{run} {run.get_status()}")
    if unfinished_runs:
        log.error(f"{len(unfinished_runs)} runs have no result. The same command retries them.")
    print(_format_table(best_trials, trials), end="\n\n")
    print("Best settings:", _format_command(space, best_trials[0], arguments), sep="\n")
    return 1 if unfinished_runs else 0


def _rank_trials(trials: Sequence["Trial"]) -> list["Trial"]:
    """Return the scored trials with distinct runs, best first. Of equal scores, the earlier trial is first."""
    scored_trials: dict[Path, tuple[float, Trial]] = {}
    for trial in trials:
        if (score := trial.compute_score()) is not None:
            scored_trials.setdefault(trial.jobs[0].run.path, (score, trial))
    if not scored_trials:
        trial = next((trial for trial in trials if not trial.error), trials[0])
        raise UserError(f"None of {len(trials)} trials has a score. Trial {trial.number}: {trial.get_status()}")
    return [trial for _, trial in sorted(scored_trials.values(), key=lambda entry: -entry[0])]


def _format_table(best_trials: Sequence["Trial"], trials: Sequence["Trial"]) -> str:
    from tabulate import tabulate

    from cmo_bench.call_arguments import format_overrides
    from cmo_bench.metrics import SUMMARY_METRICS, format_percent

    def format_scores(scores: Sequence[float]) -> str:
        deviation = f" ± {format_percent(statistics.stdev(scores))}" if len(scores) > 1 else ""
        return format_percent(statistics.fmean(scores) if scores else None) + deviation

    rows = [
        [
            trial.number,
            *(override.partition("=")[2] for override in format_overrides(trial.settings)),
            *(format_scores(trial.read_validation_scores(metric)) for metric in SUMMARY_METRICS),
        ]
        for trial in best_trials
    ]
    table = tabulate(rows, ["trial", *best_trials[0].settings, *SUMMARY_METRICS], disable_numparse=True)
    seed_count = len(best_trials[0].jobs)
    caption = "Macro accuracy on the validation set in percent"
    caption += f": mean ± sd over {seed_count} seeds." if seed_count > 1 else "."
    status_counts = collections.Counter(trial.get_status().partition(":")[0] for trial in trials)
    return f"{table}\n\n{caption}\nTrials: {', '.join(f'{count} {status}' for status, count in status_counts.items())}."


def _format_command(space: "SearchSpace", trial: "Trial", arguments: argparse.Namespace) -> str:
    """Return the shell command whose runs are those of `trial`."""
    from cmo_bench.call_arguments import format_command_line

    overrides = space.fixed_overrides | trial.settings
    command = format_command_line(overrides, arguments.config_directory, arguments.trust, arguments.reuse)
    if space.seeds:
        command.insert(1 + len(overrides), f"seed={','.join(map(str, space.seeds))}")
    if len(space.seeds) > 1:
        command.insert(1, "-m")
    return shlex.join(command)
