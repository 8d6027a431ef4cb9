"""Runs with real metadata and given scores, for the tests of reports."""

import dataclasses
import json
import re
from pathlib import Path

import numpy as np
from support import CUSTOM_DIRECTORY, compose_config, run_cli

from cmo_bench.config.compose import ConfigComposer
from cmo_bench.datasets.dataset import Dataset, InMemorySplit
from cmo_bench.datasets.longtail import compute_class_counts
from cmo_bench.jobs import make_job
from cmo_bench.reporting.plots import iter_plots
from cmo_bench.reporting.run_groups import find_runs
from cmo_bench.reporting.table import ResultsTable


def write_fake_runs(overrides, *macro_accuracies, class_counts=None, **environment):
    """Write one run per seed with `overrides` and that macro accuracy. None leaves a run unfinished.

    The calibration error is a quarter of the accuracy, and the duration in minutes equals the accuracy.
    """
    config = compose_config(*(re.split(r" (?=[\w.]+=)", overrides) if overrides else []))
    factor, profile = config.dataset.imbalance_factor, config.dataset.imbalance_profile
    labels = np.repeat(range(100), class_counts or compute_class_counts(500, 100, factor, profile))
    split = InMemorySplit(labels, np.array([config.dataset.split_seed or 0], np.int32).view(np.uint8))
    dataset = Dataset(class_names=list(map(str, range(100))), train=split, test=split)
    first_job = make_job(config, dataset, ConfigComposer(CUSTOM_DIRECTORY))
    for seed, macro in enumerate(macro_accuracies, start=config.seed):
        job = dataclasses.replace(
            first_job,
            config=dataclasses.replace(first_job.config, seed=seed),
            metadata=dataclasses.replace(first_job.metadata, seed=seed),
        )
        job.write_metadata()
        if macro is not None:
            per_class = (macro + np.linspace(10, -10, 100)).tolist()
            test = {"macro": macro, "many": 60, "medium": 40, "few": None, "ece": macro / 4, "per_class": per_class}
            run_info = {
                "parameters": 470_004,
                "seconds": 60 * macro,
                "environment": {"precision": "float32", "world_size": 1} | environment,
            }
            class_info = {"class_counts": dataset.class_counts.tolist(), "class_names": dataset.class_names}
            job.run.write_result({"test": test, "validation": None, **class_info, **run_info})
            job.run.checkpoint_file.write_text(str(job.run))  # a second stage hashes it
    return job.run


def build_figures(baseline=None):
    table = ResultsTable.from_runs(find_runs([Path("runs")]), sort=True)
    if baseline:
        table.set_baseline(baseline)
    return {plot.name: plot.draw() for plot in iter_plots(table)}


def get_report_rows(*options):
    return json.loads(run_cli("report", "runs", "--format", "json", *options).stdout)["rows"]
