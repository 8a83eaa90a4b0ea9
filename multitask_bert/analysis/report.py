"""Comparisons as one self-contained HTML page. The markup is in `report.html.jinja`."""

from base64 import b64encode
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from multitask_bert.analysis.comparison import Comparison
from multitask_bert.analysis.figures import draw_figures, render_figure
from multitask_bert.analysis.tables import format_rows, iterate_footnotes


def render_page(comparisons: Sequence[Comparison]) -> str:
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("report.html.jinja").render(
        sections=list(map(build_section, comparisons)),
        footnotes=list(iterate_footnotes(comparisons)),
    )


def build_section(comparison: Comparison) -> dict[str, Any]:
    """Return the template's values for one table."""
    tasks: dict[str, Any] = {
        task: {"figures": {}, "error_tables": []} for task in comparison.metric_names
    }
    for task, name, figure in draw_figures(comparison):
        tasks[task]["figures"][name] = b64encode(render_figure(figure, "svg")).decode()
    for (result, task), errors in comparison.errors.items():
        if errors.top_errors:
            tasks[task]["error_tables"].append((result.name, errors.top_errors))
    rows = [list(map(prevent_interval_wrapping, row)) for row in format_rows(comparison)]
    return {"rows": rows, "tasks": tasks}


def prevent_interval_wrapping(cell: str) -> str:
    return cell.replace(", ", ",\N{NO-BREAK SPACE}")
