"""Format one run's result as text."""

import collections
import csv
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cmo_bench.errors import format_truncated_list
from cmo_bench.metrics import compute_macro_interval, format_percent, format_summary_metrics
from cmo_bench.runs import RunDirectory

MAX_SUMMARY_ROWS = 10
DIVERGENCE_MESSAGE = (
    "Training diverged: the loss exploded and did not recover. Lower optimizer.lr, or raise schedule.warmup."
)


def describe_run(run: RunDirectory, split: str | None = None) -> str:
    """Format a finished run's result. If result.json lacks the test interval, compute it from predictions.csv."""
    result = run.read_result()
    if "macro_intervals" not in result and run.predictions_file.is_file():
        result |= _compute_stored_test_interval(run, result)
    return describe_result(result, split)


def _compute_stored_test_interval(run: RunDirectory, result: Mapping[str, Any]) -> dict[str, Any]:
    with run.predictions_file.open(encoding="utf-8", errors="surrogateescape", newline="") as file:
        label_counts = collections.Counter(row.get("label") for row in csv.DictReader(file))
    # A class name that starts like a spreadsheet formula was written with a leading apostrophe.
    image_counts = [label_counts[name] or label_counts[f"'{name}"] for name in result["class_names"]]
    accuracies = result["test"]["per_class"]
    if [accuracy is not None for accuracy in accuracies] != [count > 0 for count in image_counts]:
        return {}  # predictions.csv was edited
    return {
        "image_counts": {"test": sum(image_counts)},
        "macro_intervals": {"test": compute_macro_interval(accuracies, image_counts)},
    }


def describe_result(result: Mapping[str, Any], split: str | None = None) -> str:
    """Format the summary metrics of `result`. With `split="validation"`, omit the test scores."""
    split_titles = {"validation": "validation:", "test": "training:" if result.get("trained_on_test") else "test:"}
    if split == "validation":
        del split_titles["test"]
    lines = [
        f"{'' if index else title:<12}{line}"
        for name, title in split_titles.items()
        if result[name]
        for index, line in enumerate(_iter_split_lines(result, name))
    ]
    if split == "validation" and not lines:
        lines.append("This data has no validation set.")
    elif split != "validation" and not result["test"]:
        lines.append("This run has no test set. To score it on other images, use evaluate RUN --root PATH.")
    lines += ["This run diverged."] if result.get("diverged") else []
    lines += result.get("caveats", [])
    corrections = format_corrections(result)
    heading = "Macro accuracy in percent" + (f", with {corrections}" if corrections else "")
    return "\n".join([heading, *lines] if result["test"] or result["validation"] else lines)


def _iter_split_lines(result: Mapping[str, Any], split: str) -> Iterator[str]:
    scores = result[split]
    yield (
        f"{format_summary_metrics(scores)}  "
        f"(top-1 {format_percent(scores['top1'])}, top-5 {format_percent(scores['top5'])})"
    )
    if interval := result.get("macro_intervals", {}).get(split):
        (low, high), image_count = map(format_percent, interval), result["image_counts"][split]
        yield f"95% interval {low} to {high}, from {image_count:,} {'image' if image_count == 1 else 'images'}"
    if class_names := format_zero_recall_classes(result, split):
        yield f"zero recall: {class_names}"


def format_zero_recall_classes(result: Mapping[str, Any], split: str) -> str:
    accuracies = zip(result["class_names"], result[split]["per_class"], strict=True)
    return format_truncated_list([name for name, accuracy in accuracies if accuracy == 0], MAX_SUMMARY_ROWS)


def format_corrections(result: Mapping[str, Any]) -> str:
    """Format the corrections of an evaluation as command-line options."""
    corrections = result.get("corrections", {})
    return " ".join(f"--{name.replace('_', '-')} {tau:g}" for name, tau in corrections.items() if tau is not None)


def format_misclassifications(
    result: Mapping[str, Any], labels: NDArray[np.int64], predicted_labels: NDArray[np.int64]
) -> str:
    """Tabulate the least accurate classes and the most frequent confusions on the test set."""
    from tabulate import tabulate

    class_names = result["class_names"]
    accuracies = [(value, label) for label, value in enumerate(result["test"]["per_class"]) if value is not None]
    worst_classes = [
        (class_names[label], format_percent(value), result["class_counts"][label])
        for value, label in sorted(accuracies)
    ]
    is_misclassified = labels != predicted_labels
    confusion_counts = collections.Counter(
        zip(labels[is_misclassified].tolist(), predicted_labels[is_misclassified].tolist(), strict=True)
    )
    confusions = [
        (class_names[label], class_names[prediction], count)
        for (label, prediction), count in confusion_counts.most_common(MAX_SUMMARY_ROWS)
    ]
    tables = [
        (worst_classes[:MAX_SUMMARY_ROWS], ("worst classes", "accuracy", "training images")),
        (confusions, ("most confused", "taken for", "images")),
    ]
    return "\n\n".join(tabulate(rows, header, disable_numparse=True) for rows, header in tables if rows)
