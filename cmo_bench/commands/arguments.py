"""The options and argument types that several commands share."""

import argparse
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from cmo_bench.errors import UserError
from cmo_bench.reporting.table_metrics import METRIC_ALIASES, METRICS, Metric

if TYPE_CHECKING:
    from cmo_bench.config.compose import ConfigComposer
    from cmo_bench.config.overrides import Overrides
    from cmo_bench.reporting.display_names import Labels

FIGURE_SUFFIXES = (".png", ".pdf", ".svg", ".jpg")


class StoreOnce(argparse.Action):
    """Rejects a repeated option, of which argparse would silently keep the last."""

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, value: object, option: str | None = None
    ) -> None:
        if getattr(namespace, self.dest) not in (self.default, value):
            raise argparse.ArgumentError(self, "can be given only once")
        setattr(namespace, self.dest, value)


class CommandParser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str | None) -> None:
        super().__init__(f"cmo-bench {command}".strip(), description=description, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message[0].upper()}{message[1:]}. See {self.prog} --help.")

    def parse_run_arguments(self, argv: list[str]) -> argparse.Namespace:
        """Parse the options of `add_run_arguments`, accepting dataset.root=PATH as an alias of --root PATH."""
        return self.parse_intermixed_args([re.sub(r"^dataset\.root=", "--root=", argument) for argument in argv])

    def add_custom_code_options(self) -> None:
        self.add_argument(
            "--config-dir",
            "-cd",
            dest="config_directory",
            type=parse_config_directory,
            metavar="DIR",
            help="a directory of custom components",
        )
        self.add_argument("--trust", action="store_true", help="allow a stored run to import classes outside cmo_bench")

    def add_override_arguments(self) -> None:
        self.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="config overrides, as for training")
        self.add_custom_code_options()

    def add_device_option(self) -> None:
        self.add_argument("--device", default="auto", help="auto, cpu, cuda, cuda:N or mps")

    def add_run_arguments(self, device: bool = True) -> None:
        """Add RUN and the options that load and correct its model. Without `device`, the model runs on the CPU."""
        self.add_argument("run", metavar="RUN", help="the directory of a finished run")
        auto_help = "; auto selects it on validation data"
        self.add_argument(
            "--logit-adjust", type=parse_tau, metavar="TAU", help="subtract TAU·log(class prior)" + auto_help
        )
        self.add_argument(
            "--tau-norm", type=parse_tau, metavar="TAU", help="divide class vectors by norm^TAU" + auto_help
        )
        self.add_argument(
            "--root",
            type=parse_path,
            help="the run's moved data, or new test images; alias: dataset.root=PATH",
        )
        self.add_custom_code_options()
        if device:
            self.add_device_option()
        else:
            self.set_defaults(device="cpu")

    def add_jobs_option(self) -> None:
        self.add_argument("--jobs", type=parse_positive_int, default=1, metavar="N", help="run N jobs concurrently")

    def add_reuse_option(self) -> None:
        self.add_argument("--reuse", action="store_true", help="accept runs that other source code trained")

    def add_table_options(self) -> None:
        self.add_argument("--format", choices=["text", "markdown", "csv", "latex", "json", "html"], default="text")
        self.add_argument(
            "--columns", action=StoreOnce, metavar="KEY", help="methods as rows, and the values of KEY as columns"
        )
        self.add_argument(
            "--metrics",
            action=StoreOnce,
            type=parse_metrics,
            metavar="LIST",
            help=f"comma-separated, from {', '.join(METRICS)}",
        )
        self.add_argument(
            "--where",
            type=parse_condition,
            action="append",
            metavar="KEY=VALUE",
            help="keep the runs with this value, or one of VALUE,VALUE; can be repeated",
        )
        self.add_argument(
            "--pool", action=StoreOnce, metavar="KEY", help="average over the values of KEY, such as dataset.split_seed"
        )
        self.add_argument("--labels", type=parse_labels, metavar="FILE", help="a YAML file of NAME: LABEL lines")
        self.add_argument(
            "--layout",
            choices=["paper", "settings"],
            help="default: paper with --columns, --metrics or --labels; otherwise a column per differing setting",
        )
        self.add_argument("--baseline", help="show gains over the runs with these overrides, such as augmentation=none")
        self.add_argument("--split", choices=["test", "validation"], help="validation prints no test score")
        self.add_argument("--plots", type=parse_path, metavar="DIR", help="also save figures in this directory")


def parse_path(text: str) -> Path:
    return Path(text).expanduser()


def make_output_path_parser(*suffixes: str) -> Callable[[str], Path]:
    def parse_output_path(text: str) -> Path:
        if parse_path(text).suffix not in suffixes:
            raise argparse.ArgumentTypeError(f"{text} must end in {' or '.join(suffixes)}")
        return parse_path(text)

    return parse_output_path


def parse_config_directory(text: str) -> Path:
    directory = parse_path(text).resolve()
    if not directory.is_dir():
        raise argparse.ArgumentTypeError(f"{text} is not a directory")
    return directory


def parse_positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a positive integer")
    return int(text)


def parse_condition(text: str) -> tuple[str, str]:
    key, _, value = (part.strip() for part in text.partition("="))
    if not (key and value):
        raise argparse.ArgumentTypeError(f"{text} is not KEY=VALUE")
    return key, value


def parse_labels(text: str) -> "Labels":
    from cmo_bench.reporting.display_names import Labels

    try:
        return Labels.from_file(parse_path(text))
    except UserError as error:  # argparse would replace the message of a ValueError
        raise argparse.ArgumentTypeError(str(error).removesuffix(".")) from None


def parse_metrics(text: str) -> tuple[Metric, ...]:
    names = ["_".join(name.lower().split()) for name in text.split(",") if name.strip()] or [text]
    names = [METRIC_ALIASES.get(name, name) for name in names]
    if unknown_names := [name for name in names if name not in METRICS]:
        raise argparse.ArgumentTypeError(f"{unknown_names[0]!r} is not one of {', '.join(METRICS)}")
    return tuple(METRICS[name] for name in dict.fromkeys(names))


def parse_tau(text: str) -> float | str:
    if text != "auto" and not 0 <= float(text) <= 10:
        raise argparse.ArgumentTypeError(f"{text} is not auto or a number from 0 to 10")
    return text if text == "auto" else float(text)


def parse_single_run_overrides(arguments: argparse.Namespace) -> "tuple[Overrides, ConfigComposer]":
    """Return the overrides of one run, and a composer for them. Sweep syntax raises `UserError`."""
    from cmo_bench.config.compose import ConfigComposer
    from cmo_bench.config.overrides import expand_overrides

    (overrides,) = expand_overrides(arguments.overrides)
    return overrides, ConfigComposer(arguments.config_directory, arguments.trust)
