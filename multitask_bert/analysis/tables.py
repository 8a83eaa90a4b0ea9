"""Comparison tables as terminal text, CSV, Markdown and LaTeX."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from typing import Any

from multitask_bert.analysis.comparison import Comparison, ScoreCell
from multitask_bert.files import escape_control_characters, escape_csv_formula
from multitask_bert.runs.summary import format_table

INTERVAL_FOOTNOTE = (
    "In brackets: the 95% interval of the difference from the first row, by a paired bootstrap over "
    "dev examples. It leaves out the variance between seeds, which ± gives."
)
LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "#$%&_{}"}
    | {character: f"{{{character}}}" for character in "[]*"}  # else arguments of the previous \\
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
    | {"±": r"$\pm$", "×": r"$\times$"}
)


def iterate_footnotes(comparisons: Sequence[Comparison]) -> Iterator[str]:
    if any(len(comparison.rows) > 1 for comparison in comparisons):
        yield INTERVAL_FOOTNOTE
    if len(comparisons) > 1:
        yield "Runs in different tables were scored on different data, so they cannot be ranked."


def format_interval(cell: ScoreCell | None) -> str:
    return "[{:+.3f}, {:+.3f}]".format(*cell.interval) if cell and cell.interval else ""


def format_cell(cell: ScoreCell | None, include_interval: bool) -> str:
    if cell is None:
        return "-"
    text = f"{cell.mean:.3f}"
    if cell.deviation is not None:
        text += f" ± {cell.deviation:.3f}"
    if include_interval and cell.interval:
        text += f" {format_interval(cell)}"
    return text


def format_rows(comparison: Comparison, include_intervals: bool = True) -> list[list[str]]:
    """Return the header and one row per group."""
    rows = [["run", *comparison.score_names, "training", "differs in"]]
    for row in comparison.rows:
        cells = [format_cell(cell, include_intervals) for cell in row.cells]
        seconds = row.group.train_seconds
        duration = f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.0f} min"
        rows.append([row.group.name, *cells, duration, row.differences])
    return rows


def format_text(comparisons: Sequence[Comparison]) -> str:
    tables = ["\n".join(format_table(format_rows(comparison))) for comparison in comparisons]
    return "\n\n".join([*tables, "\n".join(iterate_footnotes(comparisons))])


def format_csv(comparisons: Sequence[Comparison]) -> str:
    """Return the rows of all tables under one header, with one unrounded number per cell."""
    records = []
    for table_number, comparison in enumerate(comparisons, 1):
        for row in comparison.rows:
            record: dict[str, Any] = {
                "table": table_number,
                "run": escape_csv_formula(row.group.first_result.name),
                "seeds": len(row.group.results),
                "train_seconds": row.group.train_seconds,
                "differs_in": escape_csv_formula(row.differences),
            }
            for score_name, cell in zip(comparison.score_names, row.cells, strict=True):
                if cell:
                    column = escape_csv_formula(score_name.replace(" ", "_"))
                    low, high = cell.interval or (None, None)
                    record |= {column: cell.mean, f"{column}_std": cell.deviation}
                    record |= {f"{column}_diff_low": low, f"{column}_diff_high": high}
            records.append(record)
    output = io.StringIO()
    writer = csv.DictWriter(output, dict.fromkeys(key for record in records for key in record))
    writer.writeheader()
    writer.writerows(records)
    return output.getvalue()


def escape_markdown(text: str) -> str:
    """Leave an underscore between letters and an interval's brackets, which are never markup."""
    pattern = r"[\\`*<>|~$&]|\](?=[(\[])|(?<![^\W_])_|_(?![^\W_])"
    return re.sub(pattern, r"\\\g<0>", escape_control_characters(text))


def format_markdown(comparisons: Sequence[Comparison]) -> str:
    tables = []
    for comparison in comparisons:
        header, *rows = format_rows(comparison)
        rows = [header, ["---"] * len(header), *rows]
        tables.append("\n".join(f"| {' | '.join(map(escape_markdown, row))} |" for row in rows))
    return "\n\n".join([*tables, *iterate_footnotes(comparisons)]) + "\n"


def escape_latex(text: str) -> str:
    return escape_control_characters(text).translate(LATEX_ESCAPES)


def format_latex(comparisons: Sequence[Comparison]) -> str:
    """Return `tabular` environments for `\\input`. Intervals have their own line, to save width."""
    lines = [r"% Requires \usepackage{booktabs}."]
    lines += [f"% {footnote}" for footnote in iterate_footnotes(comparisons)]
    for comparison in comparisons:
        header, *rows = format_rows(comparison, include_intervals=False)
        score_columns = "c" * len(comparison.score_names)
        lines += ["", rf"\begin{{tabular}}{{l{score_columns}rl}}", r"\toprule"]
        lines += [" & ".join(map(escape_latex, header)) + r" \\", r"\midrule"]
        for texts, row in zip(rows, comparison.rows, strict=True):
            lines.append(" & ".join(map(escape_latex, texts)) + r" \\")
            intervals = list(map(format_interval, row.cells))
            if any(intervals):
                cells = [rf"\scriptsize ${interval}$" if interval else "" for interval in intervals]
                lines.append(" & ".join(["", *cells, "", ""]) + r" \\")
        lines += [r"\bottomrule", r"\end{tabular}"]
    return "\n".join(lines) + "\n"


TABLE_FORMATTERS = {".csv": format_csv, ".md": format_markdown, ".tex": format_latex}
TABLE_FILE_PATTERN = rb"table,run,|\| run \||% Requires \\usepackage\{booktabs\}"  # how they start
