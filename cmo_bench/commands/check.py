"""List the dataset's missing and corrupt images, and its identical images that have different labels."""

import logging

from tqdm import tqdm

from cmo_bench.commands.arguments import CommandParser, parse_single_run_overrides
from cmo_bench.config.components import add_import_path
from cmo_bench.datasets.duplicates import remove_cross_split_duplicates
from cmo_bench.jobs import list_dataset

log = logging.getLogger(__name__)


def main(argv: list[str]) -> int:
    parser = CommandParser("check", __doc__)
    parser.add_override_arguments()
    overrides, composer = parse_single_run_overrides(parser.parse_intermixed_args(argv))
    with add_import_path(composer.config_directory):
        config = composer(overrides)
        listed_dataset = list_dataset(config.dataset)

        from cmo_bench.image_check import find_label_conflicts, iter_decoding_errors

        # Before duplicates are removed, which would hide the conflicts between splits.
        for images in find_label_conflicts(listed_dataset):
            print("Identical images with different labels:")
            for image in images:
                print(f"  {image.name} ({image.split}): {image.class_name}")
        dataset = remove_cross_split_duplicates(listed_dataset)
        for note in dataset.notes:
            log.info(note)
        error_count = 0
        for error_message in iter_decoding_errors(config, dataset):
            tqdm.write(error_message)
            error_count += 1
    image_count = sum(len(split.labels) for split in dataset.splits.values())
    if error_count:
        print(f"{error_count:,} of {image_count:,} images are missing or damaged.")
        return 1
    print(f"All {image_count:,} images can be read.")
    return 0
