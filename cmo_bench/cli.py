"""The entry point: dispatch on the first argument, and format --help."""

import importlib
import sys
import textwrap
from collections.abc import Sequence

from cmo_bench.commands.console import run_with_error_handling
from cmo_bench.errors import UserError, format_suggestion

COMMAND_DESCRIPTIONS = {
    "plan": "show what a run would do, without training",
    "check": "decode every image of the dataset; list the missing and corrupt ones",
    "preview": "draw the mixed images that the model would train on",
    "search": "search for the best settings on the validation split, with Optuna",
    "repeat": "train another seed of a run, from its directory",
    "report": "one table, and plots, from the runs under some paths",
    "evaluate": "score a run again, with logit adjustment or τ-normalization",
    "predict": "label image files or directories with a run's model",
    "export": "write a run's model as one .onnx or .pt2 file",
    "cam": "class activation maps, one column per run",
    "import": "convert a checkpoint of the official CMO code to a finished run",
}

HELP_TEMPLATE = """\
Long-tailed image classification with CMO, CutMix and their baselines.

usage: cmo-bench [-m] [KEY=VALUE ...]   train, resume, or print a finished run's result
       cmo-bench COMMAND ...            see cmo-bench COMMAND --help

commands:
{commands}

groups:
{groups}

other settings (cmo-bench --cfg job shows all):
  seed  out  source  dataset.root  dataset.imbalance_factor  sampler.r  sampler.level
  augmentation.prob  model.name  model.pretrained  optimizer.lr  optimizer.weight_decay
  trainer.epochs  trainer.batch_size  trainer.device  trainer.precision  trainer.compile
  trainer.kernels

options for training:
  -m, --multirun    sweep over comma-separated values
  --list            list the jobs and their status without training
  --jobs N          run N jobs concurrently, on this machine's GPUs or cores
  --baseline B      in a sweep's table, show gains over B, such as augmentation=none
  --split validation  print no test score, for hyperparameter selection
  --reuse           accept runs that other source code trained
  --config-dir DIR  a directory of custom components, such as a method, loss or model

examples:
  cmo-bench -m dataset=digitslt augmentation=none,cmo
  cmo-bench dataset=cifar100lt loss=bsce
  cmo-bench -m sampler.r=0.5,1,2 dataset.imbalance_factor=100,50,10 seed=0,1,2
  cmo-bench dataset=folder dataset.root=photos
  cmo-bench dataset=folder dataset.root=photos method=supervised
  torchrun --nproc-per-node 4 -m cmo_bench dataset=imagenetlt dataset.root=/data/imagenet
  cmo-bench search dataset=digitslt 'optimizer.lr=tag(log,interval(0.01,1))' --trials 20
  cmo-bench repeat runs/cifar100lt/METHOD/seed0 seed=1,2
  cmo-bench report runs --baseline augmentation=none --format latex"""


def main(argv: Sequence[str] | None = None) -> int:
    return run_with_error_handling(_dispatch_command, list(sys.argv[1:] if argv is None else argv))


def _dispatch_command(argv: list[str]) -> int:
    command = argv[0] if argv and argv[0] in COMMAND_DESCRIPTIONS else None
    if command:
        module_name = "import_checkpoint" if command == "import" else command
        return importlib.import_module(f"cmo_bench.commands.{module_name}").main(argv[1:])
    if argv[:1] == ["help"] or "-h" in argv or "--help" in argv:
        print(_format_help())
        return 0
    if argv[:1] == ["train"]:
        argv = argv[1:]
    elif argv and "=" not in argv[0] and not argv[0].startswith("-") and argv[1:2] != ["="]:
        raise UserError(f"There is no command {argv[0]}. {format_suggestion(argv[0], COMMAND_DESCRIPTIONS)}")
    return importlib.import_module("cmo_bench.commands.train").main(argv)


def _format_help() -> str:
    from cmo_bench.config.groups import GROUPS, list_group_options

    def format_entries(entries: dict[str, str]) -> str:
        return "\n".join(
            textwrap.fill(text, 100, initial_indent=f"  {name:<14}", subsequent_indent=" " * 16)
            for name, text in entries.items()
        )

    return HELP_TEMPLATE.format(
        commands=format_entries(COMMAND_DESCRIPTIONS),
        groups=format_entries({group: ", ".join(list_group_options(group)) for group in GROUPS}),
    )
