"""Render the settings layout, which has a row per run group, as text, Markdown, CSV, LaTeX or JSON."""

import json
import re
from collections.abc import Sequence
from typing import Any

from tabulate import tabulate

from cmo_bench.metrics import format_percent
from cmo_bench.reporting.columns import format_value
from cmo_bench.reporting.escaping import escape_latex, escape_markdown
from cmo_bench.reporting.table import ResultsTable
from cmo_bench.reporting.table_metrics import DEFAULT_METRICS, METRIC_NAMES, OVERALL, Metric
from cmo_bench.storage import format_csv

Entry = dict[str, Any]


def render_table(table: ResultsTable, output_format: str = "text") -> str:
    if output_format == "json":
        return json.dumps({"split": table.split, "rows": table.build_entries(), "problems": table.errors}, indent=1)
    if not table.rows:
        return ""
    if output_format == "csv":
        return _render_csv(table.build_entries(), table.metrics or DEFAULT_METRICS)
    header, body = format_settings_cells(table)
    samples = f"the values of {table.rows[0].pooled_key}, from n runs" if table.rows[0].pooled_key else "n seeds"
    caption = f"Macro accuracy on the {table.split} set in percent, at the last epoch: mean ± sd over {samples}."
    if output_format == "markdown":
        header, *body = ([escape_markdown(cell) for cell in row] for row in (header, *body))
        return f"{tabulate(body, header, 'github', disable_numparse=True)}\n\n{caption}"
    if output_format == "latex":
        latex = tabulate(body, header, "latex_booktabs", disable_numparse=True)
        latex = latex.replace("|", r"\textbar{}")
        latex = "".join(char if char.isascii() else escape_latex(char) for char in latex)
        # A row's first [ or * would be read as an argument of the line break before it.
        latex = re.sub(r"(?m)^ (?=[\[*])", " {}", latex)
        return f"% {caption.replace('±', '+-')} Needs \\usepackage{{booktabs}}.\n{latex}"
    return f"{caption}\n\n{tabulate(body, header, 'simple', disable_numparse=True)}"


def format_settings_cells(table: ResultsTable) -> tuple[list[str], list[list[str]]]:
    """Return the header and the rows, without the empty columns."""
    metrics = table.metrics or DEFAULT_METRICS
    cell_rows = [_format_cells(entry, metrics, table.baselines is not None) for entry in table.build_entries()]
    header = [name for name in cell_rows[0] if any(row[name] for row in cell_rows)]
    return header, [[" ".join(row[name].split()) for name in header] for row in cell_rows]


def _format_cells(entry: Entry, metrics: Sequence[Metric], show_row_number: bool) -> dict[str, str]:
    def format_mean_std(value: dict[str, float] | None) -> str:
        if value is None:
            return "n/a"
        return format_percent(value["mean"]) + ("" if value["sd"] is None else f" ± {format_percent(value['sd'])}")

    def format_gain(gain: dict[str, Any] | None) -> str:
        interval = " ({:+.2f} to {:+.2f})".format(*gain["interval"]) if gain and gain["interval"] else ""
        return f"{gain['points']:+.2f}{interval}" if gain else ""

    gain, gains = entry["gain"], entry.get("gains", {OVERALL.key: entry["gain"]})
    names = {metric.key: "seconds" if metric.key == "seconds" else METRIC_NAMES[metric] for metric in metrics}
    return {
        "row": str(entry["row"]) if show_row_number else "",
        **({key: format_value(value) for key, value in entry["settings"].items()} or {"method": entry["method"]}),
        "n": str(entry["n"]),
        **({"pooled values": ",".join(entry["pooled_values"])} if "pooled_values" in entry else {}),
        **{name: format_mean_std(entry[key]) for key, name in names.items()},
        **{
            f"{names[key]} gain" if key != OVERALL.key else "gain (95% interval)": format_gain(metric_gain)
            for key, metric_gain in gains.items()
        },
        "over row": str(gain["over_row"]) if gain else "",
        "published top-1": format_value(entry["published"]),
        "notes": "; ".join(entry["notes"]),
    }


def _render_csv(entries: list[Entry], metrics: Sequence[Metric]) -> str:
    """Render one unrounded number per cell."""

    def flatten_gain(name: str, gain: dict[str, Any] | None) -> dict[str, object]:
        low, high = (gain or {}).get("interval") or (None, None)
        return {name: gain and gain["points"], f"{name}_low": low, f"{name}_high": high}

    def flatten_entry(entry: Entry) -> dict[str, object]:
        gain_cells = flatten_gain("gain", entry["gain"])
        for key, gain in entry.get("gains", {}).items():
            gain_cells |= flatten_gain(f"{key}_gain", gain) if key != OVERALL.key else {}
        return {
            "row": entry["row"],
            "method": entry["method"],
            **{
                # The column `method` holds the method directory's name.
                "method.kind" if key == "method" else key: value if type(value) in (int, float) else format_value(value)
                for key, value in entry["settings"].items()
            },
            "n": entry["n"],
            **({"pooled_values": ",".join(entry["pooled_values"])} if "pooled_values" in entry else {}),
            **{
                f"{metric.key}_{statistic}": (entry[metric.key] or {}).get(statistic)
                for metric in metrics
                for statistic in ("mean", "sd")
            },
            **gain_cells,
            "over_row": (entry["gain"] or {}).get("over_row"),
            "published_top1": entry["published"],
            "notes": "; ".join(entry["notes"]),
        }

    rows = [flatten_entry(entry) for entry in entries]
    return format_csv([list(rows[0]), *(list(row.values()) for row in rows)]).rstrip("\n")
