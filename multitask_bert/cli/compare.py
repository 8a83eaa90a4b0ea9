"""The `compare` command."""

import logging
import sys
from collections.abc import Sequence
from pathlib import Path

from multitask_bert.analysis.comparison import compare_groups
from multitask_bert.analysis.grouping import group_runs
from multitask_bert.analysis.tables import TABLE_FILE_PATTERN, TABLE_FORMATTERS, format_text
from multitask_bert.cli.arguments import build_parser
from multitask_bert.course_model import CourseModel
from multitask_bert.files import escape_control_characters, write_text
from multitask_bert.log import configure_logging
from multitask_bert.runs.directory import MANIFEST, RunDirectory
from multitask_bert.runs.outputs import check_output_path, is_replaceable, raise_unknown_file_error

log = logging.getLogger(__name__)
FIGURE_SUFFIXES = (".pdf", ".png")


def main(arguments: Sequence[str], _model_class: type[CourseModel]) -> None:
    """Compare finished runs in a table, each against the first."""
    parser = build_parser(main)
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run, or a directory of runs")
    parser.add_argument(
        "--output",
        type=Path,
        nargs="+",
        action="extend",
        default=[],
        metavar="FILE",
        help="write the table as .csv, .md or .tex, or the figures as .pdf or .png: fig.pdf gives "
        "fig-TASK-curves.pdf and fig-TASK-confusion-ROW.pdf",
    )
    parser.add_argument(
        "--html",
        type=Path,
        metavar="FILE",
        help="write a page with the table, the figures and the most confident mistakes",
    )
    args = parser.parse_strictly(arguments)
    runs = [RunDirectory.open(directory) for directory in find_run_directories(args.runs)]
    data_files = [file for run in runs for spec in run.specs for file in spec.files]
    check_output_path(args.html, [".html", ".htm"], data_files)
    for path in args.output:
        check_output_path(path, [*TABLE_FORMATTERS, *FIGURE_SUFFIXES], data_files)
        if path.suffix.lower() in TABLE_FORMATTERS and not is_replaceable(path, TABLE_FILE_PATTERN):
            raise_unknown_file_error(path)
    finished_runs = [run for run in runs if run.is_finished] or runs
    for run in runs:
        if run not in finished_runs:
            print(escape_control_characters(f"{run.path} has not finished, and is skipped."))
    figure_paths = [path for path in args.output if path.suffix.lower() in FIGURE_SUFFIXES]
    include_errors = bool(args.html or figure_paths)
    with configure_logging(sys.stderr):
        comparisons = [
            compare_groups(groups, include_errors) for groups in group_runs(finished_runs)
        ]
        print(f"\n{format_text(comparisons)}")
        for path in args.output:
            if format_tables := TABLE_FORMATTERS.get(path.suffix.lower()):
                write_text(path, format_tables(comparisons))
                log.info(f"wrote {path}")
        if figure_paths:
            from multitask_bert.analysis.figures import (
                write_figures,
            )  # matplotlib is slow to import

            write_figures(comparisons, figure_paths)
        if args.html:
            from multitask_bert.analysis.report import render_page

            write_text(args.html, render_page(comparisons))
            log.info(f"wrote {args.html}")


def find_run_directories(paths: Sequence[str]) -> list[Path]:
    """Return each run under `paths` once, in order of first occurrence."""
    directories = {}
    for path in map(Path, paths):
        matches = [file.parent for file in sorted(path.rglob(MANIFEST))]
        for directory in matches or [path]:
            directories[directory.resolve()] = directory
    return list(directories.values())
