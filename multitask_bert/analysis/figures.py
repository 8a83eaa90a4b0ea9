"""Learning curves, confusion matrices and scatter plots, drawn with matplotlib."""

import io
import logging
import textwrap
import unicodedata
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.text import Text
from matplotlib.ticker import EngFormatter, MaxNLocator

from multitask_bert.analysis.comparison import Comparison, Row
from multitask_bert.analysis.curves import get_dev_curve, read_loss_curves
from multitask_bert.analysis.error_analysis import ConfusionMatrix
from multitask_bert.analysis.fonts import find_fallback_fonts
from multitask_bert.analysis.grouping import RunResult
from multitask_bert.files import escape_control_characters, write_atomically

log = logging.getLogger(__name__)
COLORS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555"]
LINE_STYLES = ["-", "--", ":", "-."]
MAX_LABEL_LENGTH = 28  # characters of a class name
MAX_LEGEND_LENGTH = 110
STYLE: dict[Any, Any] = {
    "font.size": 9,
    "axes.titlesize": 9,
    "lines.linewidth": 1.1,
    "lines.markersize": 4,
    "axes.spines.top": False,
    "axes.spines.right": False,
    # Names and labels are plain text, whatever the user's matplotlibrc says.
    "text.parse_math": False,
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
    "svg.fonttype": "none",  # the browser draws the text, with its own fallback fonts
    "svg.hashsalt": "multitask-bert",  # the same ids in every process
}
UNDATED_METADATA: dict[str, dict[str, None]] = {
    "pdf": {"CreationDate": None},
    "svg": {"Date": None},
}


class NamedFigure(NamedTuple):
    task: str
    name: str  # such as "curves" or "confusion-2", where 2 is the row's number in the table
    figure: Figure


def draw_figures(comparison: Comparison) -> Iterator[NamedFigure]:
    results = [result for row in comparison.rows for result in row.group.results]
    loss_curves = {result: read_loss_curves(result) for result in results}
    for task in comparison.metric_names:
        yield NamedFigure(task, "curves", draw_curves(comparison, task, loss_curves))
        for row_index, row in enumerate(comparison.rows):
            result = row.group.first_result
            if not (errors := comparison.errors.get((result, task))):
                continue
            title = f"{task}: {result.name}, seed {result.settings.seed}"
            color = get_line_style(row_index)["color"]
            if errors.confusion_matrix:
                figure = draw_confusion_matrix(errors.confusion_matrix, title, color)
                yield NamedFigure(task, f"confusion-{row_index + 1}", figure)
            if errors.scatter_points:
                figure = draw_scatter_plot(errors.scatter_points, title, color)
                yield NamedFigure(task, f"scatter-{row_index + 1}", figure)


def get_line_style(row_index: int) -> dict[str, Any]:
    cycle_index, color_index = divmod(row_index, len(COLORS))
    return {"color": COLORS[color_index], "linestyle": LINE_STYLES[cycle_index % len(LINE_STYLES)]}


def shorten_text(text: str, max_length: int) -> str:
    """Elide the middle of `text`, because similar names tend to differ at either end."""
    text = escape_control_characters(text)
    if any(unicodedata.east_asian_width(character) == "W" for character in text):
        max_length //= 2
    if len(text) <= max_length:
        return text
    return f"{text[: max_length // 2]}…{text[1 - max_length // 2 :]}"


def format_title(title: str) -> str:
    return textwrap.fill(shorten_text(title, 108), 36)


def format_legend_label(row: Row) -> str:
    return shorten_text(f"{row.group.name}  {row.differences}".strip(), MAX_LEGEND_LENGTH)


@matplotlib.rc_context(STYLE)
def draw_curves(
    comparison: Comparison, task: str, loss_curves: dict[RunResult, dict[str, np.ndarray]]
) -> Figure:
    """Plot every run's losses and dev score, with one style per row. A dot is the saved checkpoint."""
    metric_name = comparison.metric_names[task]
    legend_lines = []
    styles: dict[RunResult, dict[str, Any]] = {}
    for row_index, row in enumerate(comparison.rows):
        if task in row.group.first_result.specs:
            style = get_line_style(row_index)
            legend_lines.append(Line2D([], [], label=format_legend_label(row), **style))
            styles |= dict.fromkeys(row.group.results, style)
    panels = {"training loss": [loss_curves[result][task] for result in styles]}
    for name in ("loss", metric_name):
        curves = [get_dev_curve(result, task, name) for result in styles]
        if name == metric_name or any(map(len, curves)):
            panels[f"dev {name}"] = curves
    figure = Figure((2.6 * len(panels), 1.9))
    grid = {"left": 0, "right": 1, "bottom": 0, "top": 1, "wspace": 0.28}
    all_axes = figure.subplots(1, len(panels), sharex=True, gridspec_kw=grid)
    for axes, (title, curves) in zip(all_axes, panels.items(), strict=True):
        for (result, style), points in zip(styles.items(), curves, strict=True):
            is_saved = points[:, 0] == result.get_best_step(task)
            is_marked = is_saved if title.startswith("dev") else [len(points) == 1] * len(points)
            marked_indices = np.flatnonzero(is_marked).tolist()
            axes.plot(*points.T, marker="o", markevery=marked_indices, **style)
        axes.set(title=format_title(f"{task}: {title}"), xlabel="step")
        axes.xaxis.set_major_locator(
            MaxNLocator(4, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1)
        )
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.ticklabel_format(axis="y", useOffset=False)
        axes.grid(axis="y", color="0.9")
    longest_label = max(len(str(line.get_label())) for line in legend_lines)
    figure.legend(
        handles=legend_lines,
        loc="upper center",
        bbox_to_anchor=(0.5, -0.22),
        ncols=max(1, 40 * len(panels) // (longest_label + 10)),
        frameon=False,
    )
    return figure


@matplotlib.rc_context(STYLE)
def draw_confusion_matrix(matrix: ConfusionMatrix, title: str, color: str) -> Figure:
    """Print each cell's count, and shade it by its share of the gold class."""
    class_count = len(matrix.labels)
    cell_inches = max(0.26, 0.075 * len(str(matrix.counts.max())) + 0.06, 1.9 / class_count)
    figure = Figure((cell_inches * class_count,) * 2)
    axes = figure.add_axes((0, 0, 1, 1))
    shares = matrix.counts / matrix.counts.sum(1, keepdims=True).clip(1)
    colormap = LinearSegmentedColormap.from_list("shares", ["white", color])
    edges = np.arange(class_count + 1) - 0.5
    axes.pcolormesh(edges, edges, shares, cmap=colormap, vmin=0, vmax=1.4)  # black stays legible
    axes.invert_yaxis()
    for gold, predicted in np.argwhere(matrix.counts):
        count = str(matrix.counts[gold, predicted])
        axes.text(predicted, gold, count, ha="center", va="center", size=8, in_layout=False)
    labels = [shorten_text(str(label), MAX_LABEL_LENGTH) for label in matrix.labels]
    rotation: dict[str, Any] = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    is_narrow = max(len(label.encode()) for label in labels) * 0.08 < cell_inches
    axes.set_xticks(range(class_count), labels, **({} if is_narrow else rotation))
    axes.set_yticks(range(class_count), labels)
    axes.set(title=format_title(title), xlabel="predicted", ylabel="gold")
    axes.spines[:].set(visible=True, color="0.8")
    axes.tick_params(length=0)
    return figure


@matplotlib.rc_context(STYLE)
def draw_scatter_plot(points: Sequence[tuple[float, float]], title: str, color: str) -> Figure:
    figure = Figure((1.9, 1.9))
    axes = figure.add_axes((0, 0, 1, 1))
    gold, predicted = np.transpose(points)
    value_range = np.nanmin(points), np.nanmax(points)
    axes.plot(value_range, value_range, color="0.7", linewidth=0.8, zorder=0)
    axes.scatter(gold, predicted, s=6, color=color, alpha=0.4, linewidths=0)
    axes.set(title=format_title(title), xlabel="gold", ylabel="predicted")
    return figure


def get_characters(figure: Figure) -> frozenset[str]:
    return frozenset("".join(text.get_text() for text in figure.findobj(Text))) - {"\n"}


@matplotlib.rc_context(STYLE)
def render_figure(figure: Figure, file_format: str) -> bytes:
    """Return `figure` as a file in `file_format`: "pdf", "png" or "svg"."""
    fallback_families, _ = find_fallback_fonts(get_characters(figure))
    for text in figure.findobj(Text):
        text.set_fontfamily([*matplotlib.rcParams["font.family"], *fallback_families])
    # Publishers require TrueType (42) fonts, but only Type 3 embeds every kind of fallback font.
    matplotlib.rcParams["pdf.fonttype"] = 3 if fallback_families else 42
    output = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        metadata = UNDATED_METADATA.get(file_format)
        figure.savefig(output, format=file_format, dpi=200, bbox_inches="tight", metadata=metadata)
    return output.getvalue()


def write_figures(comparisons: Sequence[Comparison], base_paths: Sequence[Path]) -> None:
    """Write each figure once per base path, with its task and name appended to that path's stem."""
    characters: frozenset[str] = frozenset()
    for table_number, comparison in enumerate(comparisons, 1):
        table_name = f"-table{table_number}" if len(comparisons) > 1 else ""
        for task, name, figure in draw_figures(comparison):
            for base_path in base_paths:
                path = base_path.with_stem(f"{base_path.stem}{table_name}-{task}-{name}")
                content = render_figure(figure, path.suffix[1:].lower())
                with write_atomically(path) as temporary_path:
                    temporary_path.write_bytes(content)
                log.info(f"wrote {path}")
            characters |= get_characters(figure)
    _, missing_characters = find_fallback_fonts(characters)
    if missing_characters:
        log.warning(
            f"warning: no installed font has {''.join(sorted(missing_characters)[:10])!r}, so the "
            "figures show boxes; install one, such as Noto Sans CJK for Chinese"
        )
