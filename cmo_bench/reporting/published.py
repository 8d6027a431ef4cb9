"""Published top-1 accuracies, each with the recipe and the training set that it was measured with."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from cmo_bench.metrics import SUMMARY_METRICS
from cmo_bench.reporting.columns import get_setting
from cmo_bench.reporting.run_groups import RunGroup

Benchmark = tuple[str, int]  # the dataset, and its training image count
Accuracies = float | tuple[float, float, float, float]  # overall, or overall, many, medium and few

CIFAR_100, CIFAR_50, CIFAR_10 = (("cifar100lt", image_count) for image_count in (10_847, 12_608, 19_573))
IMAGENET, INATURALIST = ("imagenetlt", 115_846), ("inat2018", 437_513)
SELECTION_KEYS = ("method", "loss", "reweight", "augmentation", "experiment")
# The image count determines the imbalance factor, and the precision depends on the hardware.
ALLOWED_OVERRIDE_KEYS = {"dataset.imbalance_factor", "trainer.precision"}


class Publication(NamedTuple):
    citation: str
    selection: str  # the options of SELECTION_KEYS
    accuracies: Mapping[Benchmark, Accuracies]
    overrides: Mapping[str, Any] = {}  # the run must have these, and no others


class PublishedScores(NamedTuple):
    citation: str
    accuracies: dict[str, float]  # by metric key


# The CMO paper's figures are those that its authors' README and later papers quote. BCL's on CIFAR are quoted by
# arXiv 2603.21217. The others are from the authors' READMEs.
CMO, BCL, PROCO, GLMC = "Park et al., 2022", "Zhu et al., 2022", "Du et al., 2024", "Du et al., 2023"
RESNEXT = {"model": "resnext50"}
PUBLICATIONS = (
    Publication(
        CMO,
        "supervised ce none none none",
        {CIFAR_100: 38.6, IMAGENET: (41.6, 64.0, 33.8, 5.8), INATURALIST: (61.0, 73.9, 63.5, 55.5)},
    ),
    Publication(
        CMO,
        "supervised ce none cmo none",
        {CIFAR_100: 43.9, CIFAR_50: 48.3, IMAGENET: (49.1, 67.0, 42.3, 20.5), INATURALIST: (68.9, 76.9, 69.3, 66.6)},
    ),
    Publication(CMO, "supervised ce drw cmo none", {INATURALIST: 70.9}),
    Publication(
        CMO,
        "supervised bsce none cmo none",
        {CIFAR_100: 46.6, CIFAR_50: 51.4, IMAGENET: (52.3, 62.0, 49.1, 36.7), INATURALIST: (70.9, 68.8, 70.0, 72.3)},
    ),
    Publication(CMO, "supervised bsce none cmo long", {IMAGENET: 58.0, INATURALIST: 74.0}),
    Publication(CMO, "supervised ldam drw cmo none", {CIFAR_100: 47.2, CIFAR_50: 51.7, CIFAR_10: 58.4}),
    Publication(CMO, "supervised ride drw none none", {CIFAR_100: 48.6, CIFAR_50: 51.4, CIFAR_10: 59.8}),
    Publication(
        CMO,
        "supervised ride drw cmo none",
        {CIFAR_100: 50.0, CIFAR_50: 53.0, CIFAR_10: 60.2}
        | {IMAGENET: (56.2, 66.4, 53.9, 35.6), INATURALIST: (72.8, 68.7, 72.6, 73.1)},
    ),
    Publication(BCL, "bcl bsce none none none", {CIFAR_100: 51.9, CIFAR_50: 56.6, CIFAR_10: 64.9}),
    Publication(BCL, "bcl bsce none none none", {IMAGENET: 57.2}, RESNEXT),
    Publication(
        PROCO,
        "proco bsce none none none",
        {CIFAR_100: 52.8, CIFAR_50: 57.1, CIFAR_10: 65.5, IMAGENET: 57.3, INATURALIST: 73.5},
    ),
    Publication(PROCO, "proco bsce none none none", {IMAGENET: 58.0}, RESNEXT),
    Publication(
        PROCO,
        "proco bsce none none long",
        {CIFAR_100: 54.2},
        {"transform": "autoaugment", "schedule.milestones": [0.9, 0.95]},
    ),
    Publication(
        GLMC,
        "glmc ce none none none",
        {CIFAR_100: 57.97, CIFAR_50: 63.78, CIFAR_10: 73.40},
        {"model.width": 64, "dataset.split_seed": 3407},
    ),
    Publication(GLMC, "glmc ce none none none", {IMAGENET: 56.3, INATURALIST: 72.21}, RESNEXT),
    # Without Places-LT, where the published recipe reinitializes the last block.
    Publication(
        "Zhong et al., 2021",
        "supervised las none ros mislas after mislas_stage1",
        {CIFAR_100: 47.0, CIFAR_50: 52.3, CIFAR_10: 63.2, IMAGENET: 52.7, INATURALIST: 71.6},
    ),
    Publication(
        "Rangwani et al., 2022",
        "supervised ldam drw none sam",
        {CIFAR_100: 45.4, IMAGENET: 53.1, INATURALIST: 70.1},
    ),
)
MISLAS_SOURCE_SELECTION = "supervised ce none mixup mislas_stage1"


def find_published_scores(group: RunGroup) -> PublishedScores | None:
    """Return the published test accuracies for the recipe, network and training set of `group`, or None."""
    if group.members:
        return find_published_scores(*group.members.values()) if len(group.members) == 1 else None
    if not group.finished_runs:
        return None
    selection, overrides = _get_selection(group), _get_overrides(group)
    source = group.source
    if source and _get_selection(source) == MISLAS_SOURCE_SELECTION and not _get_overrides(source):
        selection += " after mislas_stage1"
        overrides.pop("source", None)
    benchmark = (group.metadata.recipe["dataset"], sum(group.results[0]["class_counts"]))
    for publication in PUBLICATIONS:
        accuracies = publication.accuracies.get(benchmark)
        if accuracies and (publication.selection, publication.overrides) == (selection, overrides):
            values = accuracies if isinstance(accuracies, tuple) else (accuracies,)
            return PublishedScores(publication.citation, dict(zip(SUMMARY_METRICS, values, strict=False)))
    return None


def _get_selection(group: RunGroup) -> str:
    return " ".join(str(get_setting(group, key)) for key in SELECTION_KEYS)


def _get_overrides(group: RunGroup) -> dict[str, Any]:
    keys = [*group.metadata.departures, *group.metadata.recipe.keys() & {"optimizer"}]
    return {key: get_setting(group, key) for key in keys if key not in ALLOWED_OVERRIDE_KEYS}
