"""Show what a run would do, without training or downloading. For a sweep, use cmo-bench -m --list instead."""

import functools
import logging
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
from tabulate import tabulate

from cmo_bench.commands.arguments import CommandParser, parse_single_run_overrides
from cmo_bench.config.components import add_import_path
from cmo_bench.config.diagnostics import collect_config_warnings
from cmo_bench.config.schema import Config
from cmo_bench.datasets.dataset import Dataset
from cmo_bench.datasets.duplicates import remove_cross_split_duplicates
from cmo_bench.errors import MissingDataError, format_truncated_list
from cmo_bench.jobs import build_shot_groups, list_dataset, make_job, read_dataset, resolve_source_dataset

if TYPE_CHECKING:
    from cmo_bench.methods import Method

log = logging.getLogger(__name__)

PLACEHOLDER_CLASS_COUNTS = np.ones(2, np.int64)  # for validating the components when the dataset is missing


def main(argv: list[str]) -> int:
    parser = CommandParser("plan", __doc__)
    parser.add_override_arguments()
    overrides, composer = parse_single_run_overrides(parser.parse_intermixed_args(argv))
    with add_import_path(composer.config_directory):
        config, method_summary, notes = composer.compose(overrides)
        dataset = None
        try:
            config = resolve_source_dataset(config, functools.partial(read_dataset, download=False), composer.trust)
            dataset = remove_cross_split_duplicates(list_dataset(config.dataset, download=False))
            dataset.require_files()
            run = make_job(config, dataset, composer).run
            run_line = f"run: {run} ({run.get_status()})"
        except MissingDataError as error:
            run_line = f"The rest needs the data. {error}"

        from cmo_bench import build

        class_counts = dataset.class_counts if dataset else PLACEHOLDER_CLASS_COUNTS
        method = build.validate_components(config, class_counts, load_weights=False, model_cache={})
        dataset_lines = [*dataset.notes, *_format_dataset_summary(config, dataset, method)] if dataset else []
    has_predefined_splits = bool(dataset and dataset.has_predefined_splits)
    for note in (*notes, *collect_config_warnings(overrides, config, has_predefined_splits)):
        log.info(note)
    print(method_summary)
    recipe_lines = (
        [_format_probe(config)] if config.is_probe else [_format_recipe(config), _format_timeline(config, method)]
    )
    print(*recipe_lines, *dataset_lines, run_line, sep="\n\n")
    return 0


def _format_probe(config: Config) -> str:
    return (
        f"dataset={config.dataset.kind} method.head_type={config.method['head_type']} "
        f"method.regularization={config.method['regularization']}\n"
        f"The frozen backbone extracts features at {config.transform.size} pixels, and a linear head is fit to them."
    )


def _format_recipe(config: Config) -> str:
    optimizer, trainer = config.optimizer, config.trainer
    sampler = f"sampler={config.sampler.kind} " if config.augmentation.uses_sampler else ""
    return (
        f"dataset={config.dataset.kind} loss={config.loss['kind']} reweight={config.reweight.kind} "
        f"augmentation={config.augmentation.kind} {sampler}transform={config.transform.kind} "
        f"optimizer={optimizer.kind}\n"
        f"{trainer.epochs} epochs, global batch {trainer.batch_size}, lr {optimizer.lr:g}, "
        f"weight decay {optimizer.weight_decay:g}"
    ) + "".join(f"; lr × {group.lr_scale:g} for {group.pattern}" for group in optimizer.parameter_groups)


def _format_timeline(config: Config, method: "Method") -> str:
    schedule, augmentation, optimizer = config.schedule, config.augmentation, config.optimizer
    sam_radii = [[0, optimizer.sam_radius], *optimizer.sam_later_radii] if optimizer.sam_radius else []
    events: list[tuple[float | None, str]] = [
        (0, f"warm-up in {schedule.warmup_stairs} increments" if schedule.warmup else "start"),
        (schedule.warmup or None, "warm-up over"),
        (schedule.warmup if schedule.kind == "cosine" else None, "cosine decay to 0"),
        *((fraction, f"lr × {schedule.gamma:g}") for fraction in schedule.milestones if schedule.kind == "step"),
        (schedule.late_start if schedule.late_factor != 1 else None, f"lr × {schedule.late_factor:g}"),
        (config.loss.get("start"), f"the {config.loss['kind']} loss takes over"),
        (augmentation.start, f"mixing on, with probability {augmentation.prob}"),
        (augmentation.stop, "mixing off"),
        (0 if method.foreground_spec else None, f"method={config.method['kind']} mixes every step"),
        (config.reweight.start, "re-weighting on"),
        *((start, f"SAM radius {radius:g}") for start, radius in sam_radii),
    ]
    fractions = sorted({fraction for fraction, _ in events if fraction is not None and fraction < 1})
    learning_rates = optimizer.lr * schedule.compute_lr_factors(np.array(fractions, float))
    rows = [
        (
            f"{fraction * config.trainer.epochs:.5g}",
            f"{lr:.3g}",
            "; ".join(text for start, text in events if start == fraction),
        )
        for fraction, lr in zip(fractions, learning_rates, strict=True)
    ]
    return tabulate(rows, ("from epoch", "lr", "what changes"), disable_numparse=True)


def _format_dataset_summary(config: Config, dataset: Dataset, method: "Method") -> Iterator[str]:
    from cmo_bench import build

    class_counts, planner = dataset.class_counts, build.build_planner(config, dataset.train.labels, method)
    split_sizes = ", ".join(f"{len(split.labels):,} {name}" for name, split in dataset.splits.items())
    steps = "" if config.is_probe else f"; {planner.steps_per_epoch:,} steps per epoch"
    sorted_counts = sorted(class_counts.tolist(), reverse=True)
    yield (
        f"{len(class_counts):,} classes: {format_truncated_list(dataset.class_names, 6)}\n"
        f"images: {split_sizes}{steps}\n"
        f"class sizes, from {sorted_counts[0]:,} to {sorted_counts[-1]:,}: {format_truncated_list(sorted_counts, 12)}"
    )
    class_frequencies = class_counts / class_counts.sum()
    weighted_probabilities = planner.sampler.class_probabilities
    sampling_modes = {"backgrounds": planner.background, "foregrounds": planner.foreground}
    probabilities_by_role = {
        role: weighted_probabilities if mode == "weighted" else class_frequencies
        for role, mode in sampling_modes.items()
        if mode != "none" and not config.is_probe
    }
    rows = [
        (
            group,
            mask.sum(),
            f"{class_counts[mask].sum():,}",
            *(f"{probabilities[mask].sum():.1%}" for probabilities in probabilities_by_role.values()),
        )
        for group, mask in build_shot_groups(config, dataset).compute_masks().items()
    ]
    header = ("group", "classes", "images", *(f"share of {role}" for role in probabilities_by_role))
    yield tabulate(rows, header, disable_numparse=True)
