"""Convert a checkpoint of the official CMO code into a finished run. Pass the settings that it was trained with."""

import logging

from cmo_bench.commands.arguments import CommandParser, parse_path, parse_single_run_overrides
from cmo_bench.config.components import add_import_path
from cmo_bench.errors import UserError
from cmo_bench.jobs import JobOptions
from cmo_bench.reporting.summary import describe_run

log = logging.getLogger(__name__)


def main(argv: list[str]) -> int:
    parser = CommandParser("import", __doc__)
    parser.add_argument("checkpoint", type=parse_path, metavar="CHECKPOINT")
    parser.add_override_arguments()
    parser.add_reuse_option()
    arguments = parser.parse_intermixed_args(argv)
    if not arguments.checkpoint.is_file():
        raise UserError(f"There is no checkpoint at {arguments.checkpoint}.")
    overrides, composer = parse_single_run_overrides(arguments)

    from cmo_bench.checkpoint_import import import_checkpoint

    options = JobOptions(arguments.reuse, command_line=["cmo-bench", "import", *argv])
    with add_import_path(arguments.config_directory):
        run = import_checkpoint(arguments.checkpoint, overrides, composer, options)
    log.info("If this is the official code's best checkpoint and not its last, it was chosen on the test set.")
    print(describe_run(run), f"run: {run.path}", sep="\n")
    return 0
