"""Render paper tables as text, Markdown or LaTeX."""

import itertools
from collections.abc import Callable, Sequence

from tabulate import SEPARATING_LINE, tabulate

from cmo_bench.reporting.escaping import escape_latex, escape_markdown
from cmo_bench.reporting.paper_layout import MISSING_TEXT, Cell, Heading, PaperTable, Row

MAX_SINGLE_COLUMN_CHARACTERS = 68  # a wider table spans both columns of a two-column page


def render_paper_tables(tables: Sequence[PaperTable], output_format: str) -> str:
    render = {"text": _render_text, "markdown": _render_markdown, "latex": _render_latex}[output_format]
    preamble = "% Needs \\usepackage{booktabs,graphicx}.\n" if output_format == "latex" else ""
    return preamble + "\n\n".join(map(render, tables))


def _expand_headings(table: PaperTable) -> list[tuple[str, ...]]:
    """Return the headings above each column of cells, from top to bottom."""
    expanded_rows = ([text for text, span in headings for _ in range(span)] for headings in table.header_rows)
    return list(zip(*expanded_rows, strict=True))


def _format_row(row: Row, best_template: str, escape: Callable[[str], str] = str) -> list[str]:
    def format_cell(cell: Cell) -> str:
        return f"{best_template.format(cell.text) if cell.is_best else cell.text} {cell.detail}".strip()

    return [escape(row.label), *map(format_cell, row.cells)]


def _render_text(table: PaperTable) -> str:
    *upper_rows, _ = table.header_rows
    label_lines = [upper_rows[0][0].text, *[""] * (len(upper_rows) - 1)] if upper_rows else [table.label_heading]
    header = ["\n".join(label_lines), *("\n".join(texts[bool(upper_rows) :]) for texts in _expand_headings(table))]
    body: list[list[str] | str] = [_format_row(row, "{}*") for row in table.rows]
    if table.published_rows:
        body += [SEPARATING_LINE, *(_format_row(row, "") for row in table.published_rows)]
    notes = ["* Best in its column."] * any(cell.is_best for row in table.rows for cell in row.cells) + table.notes
    sections = [table.caption, tabulate(body, header, "simple", disable_numparse=True), "\n".join(notes)]
    return "\n\n".join(filter(None, sections))


def _render_markdown(table: PaperTable) -> str:
    # Markdown has one header row, so the key's title moves to the first cell.
    has_key = len(table.header_rows) > 1
    label_heading = table.label_heading + (f" / {table.header_rows[0][0].text}" if has_key else "")
    header = map(escape_markdown, [label_heading, *(": ".join(texts[has_key:]) for texts in _expand_headings(table))])
    body = [_format_row(row, "**{}**", escape_markdown) for row in (*table.rows, *table.published_rows)]
    paragraphs = [escape_markdown(text, starts_line=True) for text in (table.caption, *table.notes)]
    return "\n\n".join([tabulate(body, list(header), "github", disable_numparse=True), *paragraphs])


def _render_latex(table: PaperTable) -> str:
    header = [table.label_heading, *(heading.text for heading in table.header_rows[-1])]
    text_rows = [header, *(_format_row(row, "{}") for row in table.rows)]
    widths = [max(map(len, texts)) + 2 for texts in zip(*text_rows, strict=True)]
    environment = "table*" if sum(widths) > MAX_SINGLE_COLUMN_CHARACTERS else "table"
    lines = [
        rf"\begin{{{environment}}}[t]",
        r"\centering\small",
        rf"\caption{{{escape_latex(table.caption)}}}\smallskip",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{l{'c' * len(table.header_rows[-1])}}}",
        r"\toprule",
    ]
    for headings in table.header_rows[:-1]:
        lines += [" & ".join(["", *map(_format_latex_heading, headings)]) + r" \\", _format_latex_rules(headings)]
    lines.append(" & ".join([table.label_heading, *map(_format_latex_heading, table.header_rows[-1])]) + r" \\")
    for rows in filter(None, (table.rows, table.published_rows)):
        lines += [r"\midrule", *map(_format_latex_row, rows)]
    lines += [r"\bottomrule", r"\end{tabular}}"]
    if table.notes:
        lines.append(rf"\par\smallskip{{\footnotesize {escape_latex(' '.join(table.notes))}\par}}")
    return "\n".join([*lines, rf"\end{{{environment}}}"])


def _format_latex_heading(heading: Heading) -> str:
    text = escape_latex(heading.text)
    return text if heading.span == 1 else rf"\multicolumn{{{heading.span}}}{{c}}{{{text}}}"


def _format_latex_rules(headings: Sequence[Heading]) -> str:
    starts = itertools.accumulate((heading.span for heading in headings), initial=2)
    return "".join(rf"\cmidrule(lr){{{start}-{stop - 1}}}" for start, stop in itertools.pairwise(starts))


def _format_latex_row(row: Row) -> str:
    def format_numbers(text: str) -> str:
        return text.replace("-", "$-$").replace("+", "$+$").replace(MISSING_TEXT, "--")

    def format_cell(cell: Cell) -> str:
        text = rf"\textbf{{{cell.text}}}" if cell.is_best else format_numbers(cell.text)
        detail = format_numbers(cell.detail).replace("± ", r"$\pm$\,")
        return rf"{text}\,{{\scriptsize {detail}}}" if detail else text

    return " & ".join([escape_latex(row.label), *map(format_cell, row.cells)]) + r" \\"
