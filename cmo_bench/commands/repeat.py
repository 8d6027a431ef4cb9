"""Train another seed of a run, with the config and the custom code that its directory holds."""

from cmo_bench.commands.arguments import CommandParser
from cmo_bench.commands.train import print_run_results
from cmo_bench.config.overrides import expand_overrides
from cmo_bench.errors import UserError
from cmo_bench.jobs import JobOptions
from cmo_bench.repeat import repeat_run
from cmo_bench.runs import RunDirectory


def main(argv: list[str]) -> int:
    parser = CommandParser("repeat", __doc__)
    parser.add_argument("run", metavar="RUN", help="the directory of a finished run")
    parser.add_argument(
        "overrides",
        nargs="*",
        default=[],
        metavar="KEY=VALUE",
        help="seed=N or seed=1,2 (default: the next unused seed), and keys outside the hash, such as out, "
        "dataset.root and trainer.device",
    )
    parser.add_argument("--trust", action="store_true", help="import custom components from RUN/code")
    parser.add_argument("--split", choices=["test", "validation"], help="validation prints no test score")
    parser.add_reuse_option()
    arguments = parser.parse_intermixed_args(argv)
    job_overrides = expand_overrides(arguments.overrides, multirun=True)
    seeds = [overrides.pop("seed") for overrides in job_overrides if "seed" in overrides]
    for key, value in job_overrides[0].items():
        if any(overrides[key] != value for overrides in job_overrides):
            raise UserError(f"{key} has several values, but repeat can sweep only seed.")
    options = JobOptions(allow_reuse=arguments.reuse, command_line=["cmo-bench", "repeat", *argv])
    run = RunDirectory.open_finished(arguments.run)
    print_run_results(repeat_run(run, seeds, job_overrides[0], trust=arguments.trust, options=options), arguments.split)
    return 0
