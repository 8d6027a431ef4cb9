"""Draw the mixed images that the model would train on, with their label fractions."""

import collections
from collections.abc import Sequence
from typing import TYPE_CHECKING

from cmo_bench.commands.arguments import (
    FIGURE_SUFFIXES,
    CommandParser,
    make_output_path_parser,
    parse_positive_int,
    parse_single_run_overrides,
)
from cmo_bench.config.components import add_import_path
from cmo_bench.errors import UserError
from cmo_bench.jobs import read_dataset, resolve_transform_config

if TYPE_CHECKING:
    from cmo_bench.engine.preview import MixedSample

MAX_COLUMN_COUNT = 6
MAX_IMAGE_COUNT = 120


def main(argv: list[str]) -> int:
    parser = CommandParser("preview", __doc__)
    parser.add_override_arguments()
    parser.add_argument("--output", required=True, type=make_output_path_parser(*FIGURE_SUFFIXES), metavar="FILE.png")
    parser.add_argument(
        "--count", type=parse_positive_int, default=18, metavar="N", help="the number of images (default: 18)"
    )
    arguments = parser.parse_intermixed_args(argv)
    if arguments.count > MAX_IMAGE_COUNT:
        raise UserError(f"--count can be at most {MAX_IMAGE_COUNT}, got {arguments.count}.")
    overrides, composer = parse_single_run_overrides(arguments)
    with add_import_path(composer.config_directory):
        config = composer(overrides)
        if config.is_probe:  # it trains on no mixed images, so show those of fine-tuning with CMO
            config = composer({"augmentation": "cmo"} | overrides | {"method": "supervised"})
        dataset = read_dataset(config.dataset)

        from cmo_bench import build
        from cmo_bench.reporting.image_grid import Tile, draw_image_grid

        tiles = [
            Tile(sample.image.permute(1, 2, 0).numpy(), _format_caption(sample, dataset.class_names))
            for sample in build.iter_preview_samples(
                resolve_transform_config(config, dataset), dataset, arguments.count
            )
        ]
    draw_image_grid(tiles, min(MAX_COLUMN_COUNT, len(tiles)), arguments.output)
    print(f"Wrote {arguments.output}")
    return 0


def _format_caption(sample: "MixedSample", class_names: Sequence[str]) -> str:
    fractions_by_class: dict[str, float] = collections.defaultdict(float)
    for label, fraction in zip(sample.labels, sample.label_fractions, strict=True):
        fractions_by_class[class_names[label]] += fraction
    return "\n".join(f"{name}: {fraction:.0%}" for name, fraction in fractions_by_class.items() if fraction)
