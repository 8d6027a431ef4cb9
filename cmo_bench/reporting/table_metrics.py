"""The metrics that `--metrics` can select."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Metric:
    key: str  # in result.json, CSV and JSON
    title: str
    description: str  # for the caption
    is_lower_better: bool = False
    is_per_split: bool = True

    def get_value(self, result: Mapping[str, Any], split: str) -> float | None:
        """Return None if the metric is undefined, or if `result` has no scores for `split`."""
        return (result[split] if self.is_per_split else result).get(self.key) if result[split] else None


ACCURACY_DESCRIPTION = "macro accuracy (%)"
METRICS = {
    "overall": Metric("macro", "Overall", ACCURACY_DESCRIPTION),
    "many": Metric("many", "Many", ACCURACY_DESCRIPTION),
    "medium": Metric("medium", "Medium", ACCURACY_DESCRIPTION),
    "few": Metric("few", "Few", ACCURACY_DESCRIPTION),
    "top1": Metric("top1", "Top-1", "top-1 accuracy (%)"),
    "top5": Metric("top5", "Top-5", "top-5 accuracy (%)"),
    "ece": Metric("ece", "ECE", "expected calibration error (ECE, %)", is_lower_better=True),
    "parameters": Metric("parameters", "Params", "parameter count", is_lower_better=True, is_per_split=False),
    "time": Metric("seconds", "Time", "training time", is_lower_better=True, is_per_split=False),
}
METRIC_NAMES = {metric: name for name, metric in METRICS.items()}
METRIC_ALIASES = {"macro": "overall", "calibration": "ece", "calibration_error": "ece", "params": "parameters"}
OVERALL = METRICS["overall"]
DEFAULT_METRICS = tuple(METRICS[name] for name in ("overall", "many", "medium", "few"))
