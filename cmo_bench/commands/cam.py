"""Draw class activation maps, one column per run. With --mix, mix the images in pairs and map both classes."""

import itertools

from cmo_bench.commands.arguments import FIGURE_SUFFIXES, CommandParser, make_output_path_parser, parse_path
from cmo_bench.errors import UserError
from cmo_bench.image_files import find_images
from cmo_bench.reporting.columns import format_row_labels
from cmo_bench.reporting.run_groups import RunGroup
from cmo_bench.runs import RunDirectory

MAX_IMAGE_COUNT = 24


def main(argv: list[str]) -> int:
    parser = CommandParser("cam", __doc__)
    parser.add_argument("runs", nargs="+", metavar="RUN")
    parser.add_argument("--images", required=True, nargs="+", type=parse_path, metavar="PATH")
    parser.add_argument("--output", required=True, type=make_output_path_parser(*FIGURE_SUFFIXES), metavar="FILE.png")
    parser.add_argument("--classes", nargs="+", metavar="NAME", help="default: the first run's predictions")
    parser.add_argument(
        "--mix",
        nargs="?",
        const="own",
        choices=["own", "paste", "blend", "cutout"],
        help="default: own, each run's training operation",
    )
    parser.add_custom_code_options()
    parser.add_device_option()
    arguments = parser.parse_args(argv)
    runs = [RunDirectory.open_finished(path) for path in arguments.runs]
    paths = list(itertools.islice(find_images(arguments.images), MAX_IMAGE_COUNT + 1))
    if len(paths) > MAX_IMAGE_COUNT:
        raise UserError(f"A figure holds at most {MAX_IMAGE_COUNT} images.")
    if arguments.mix and len(paths) % 2:
        raise UserError(f"--mix takes the images in pairs (background, foreground), got {len(paths)} images.")
    if any(arguments.output.resolve() == parse_path(path).resolve() for path in paths):
        raise UserError(f"{arguments.output} is one of the images. Choose another --output.")

    from cmo_bench.inference.cam import build_cam_tiles
    from cmo_bench.inference.trained_model import load_run
    from cmo_bench.reporting.image_grid import draw_image_grid

    models = [
        load_run(run, device=arguments.device, trust=arguments.trust, config_directory=arguments.config_directory)
        for run in runs
    ]
    tiles = build_cam_tiles(models, paths, arguments.classes, arguments.mix)
    headings = format_row_labels([RunGroup(run.read_metadata()) for run in runs])
    draw_image_grid(tiles, len(models), arguments.output, headings)
    print(f"Wrote {arguments.output}")
    return 0
