"""Label image files, or all images under directories. Writes CSV with the columns path, label and probability."""

import argparse
import contextlib
import logging
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from tqdm import tqdm

from cmo_bench.commands.arguments import CommandParser, make_output_path_parser, parse_path, parse_positive_int
from cmo_bench.commands.model_options import load_corrected_model
from cmo_bench.errors import UserError
from cmo_bench.image_files import find_images
from cmo_bench.storage import replace_atomically, write_csv

log = logging.getLogger(__name__)


def main(argv: list[str]) -> int:
    parser = CommandParser("predict", __doc__)
    parser.add_run_arguments()
    parser.add_argument("paths", nargs="+", type=parse_path, metavar="PATH")
    parser.add_argument(
        "--top", type=parse_positive_int, default=1, metavar="K", help="write rows for the K most probable labels"
    )
    parser.add_argument(
        "--min-probability", type=_parse_probability, default=0.0, metavar="P", help="leave a label empty below P"
    )
    parser.add_argument(
        "--output", type=make_output_path_parser(".csv"), metavar="FILE.csv", help="default: standard output"
    )
    arguments = parser.parse_run_arguments(argv)
    image_count, error_count, unlabeled_count = sum(1 for _ in find_images(arguments.paths)), 0, 0
    model, _ = load_corrected_model(arguments)
    if arguments.output and str(arguments.output.resolve()) == os.path.realpath(model.config.dataset.root or ""):
        raise UserError(f"{arguments.output} is the run's dataset. Choose another --output.")

    with (
        model.activate(),
        _open_output(arguments.output) as file,
        tqdm(total=image_count, unit="image", leave=False, disable=True if file.isatty() else None) as progress_bar,
    ):
        write_csv(file, [("path", "label", "probability")])
        for predictions, errors in model.iter_file_predictions(
            find_images(arguments.paths), image_count, arguments.top, arguments.min_probability
        ):
            rows = (
                (prediction.path, label, round(probability, 6))
                for prediction in predictions
                for label, probability in zip(prediction.labels, prediction.probabilities, strict=True)
            )
            write_csv(file, rows)
            for error_message in errors:
                log.error(f"error: Cannot read {error_message}")
            error_count += len(errors)
            unlabeled_count += sum(prediction.label is None for prediction in predictions)
            progress_bar.update(len(predictions) + len(errors))
    if arguments.output or error_count:
        destination = f" in {arguments.output}" if arguments.output else ""
        log.info(f"Labeled {image_count - error_count - unlabeled_count:,} of {image_count:,} images{destination}")
    if unlabeled_count:
        log.info(f"Images below --min-probability {arguments.min_probability:g}: {unlabeled_count:,}")
    return 1 if error_count else 0


def _parse_probability(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) <= 1:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text} is not a number from 0 to 1")


@contextlib.contextmanager
def _open_output(output_path: Path | None) -> Iterator[IO[str]]:
    if output_path is None:
        yield sys.stdout
    else:
        with (
            replace_atomically(output_path) as temporary_path,
            temporary_path.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file,
        ):
            yield file
