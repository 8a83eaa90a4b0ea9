"""The `predict` command."""

import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import median

from tqdm import tqdm

from multitask_bert.cli.arguments import get_explicit_settings
from multitask_bert.cli.predictor_arguments import (
    build_predictor_parser,
    list_data_files,
    open_predictor,
)
from multitask_bert.cli.rows import ROW_SUFFIXES, Row, write_rows
from multitask_bert.config import Settings
from multitask_bert.course_model import CourseModel
from multitask_bert.errors import UserError
from multitask_bert.log import configure_logging
from multitask_bert.runs.outputs import check_output_path
from multitask_bert.tasks.base import Prediction

# The names of flattened columns, each after an optional task name.
MODEL_COLUMN_PATTERN = re.compile(  # these do not occur in labeled data
    r"([^.]+\.)?(probabilities(\..*)?|top_probabilities|probability|fillers|next_sentence)", re.S
)
LABEL_COLUMN_PATTERN = re.compile(  # these may
    r"([^.]+\.)?(id|labels?|score|words|tags|answer|start|end|embedding)"
)
MAX_LABEL_LENGTH = 6  # characters in a score such as -2.667, where a predicted one has seven digits


def main(arguments: Sequence[str], model_class: type[CourseModel]) -> None:
    """Predict for a file's examples, or for one text, pair, or question and passage."""
    parser = build_predictor_parser(main)
    input_group = parser.add_mutually_exclusive_group(required=True)
    input_group.add_argument(
        "--input",
        type=Path,
        metavar="FILE",
        help="in the format of the task's data, or a .txt with one text per line",
    )
    input_group.add_argument(
        "--text", action="append", help="twice for a pair, or for a question and then its passage"
    )
    parser.add_argument(
        "--columns",
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME",
        help="columns of --input to copy to the output, besides the ids",
    )
    parser.add_argument(
        "--output", type=Path, metavar="FILE", help=".csv or .jsonl (default: print JSON Lines)"
    )
    args = parser.parse_strictly(arguments)
    if args.columns and args.text:
        raise UserError("--columns requires --input FILE, but got --text; remove --columns")
    with configure_logging(sys.stderr):
        predictor = open_predictor(args, Settings(**get_explicit_settings(args)), model_class)
        check_output_path(args.output, ROW_SUFFIXES, [args.input, *list_data_files(predictor)])
        rows: Iterable[Prediction]
        if args.text:
            rows = predictor.predict([args.text], args.task)
        else:
            rows = predictor.predict_file(args.input, args.task, args.columns)
        if args.output:
            rows = tqdm(rows, unit=" examples", disable=None, leave=False)
        write_rows(args.output, rows, is_prediction_file)


def is_prediction_file(existing_rows: list[Row], new_row: Row) -> bool:
    """Return whether a file has a model's outputs, and no column that replacing it would lose."""
    names = existing_rows[0].keys()
    model_names = set(filter(MODEL_COLUMN_PATTERN.fullmatch, names))
    label_names = set(filter(LABEL_COLUMN_PATTERN.fullmatch, names))
    if names - model_names - label_names - new_row.keys():
        return False
    if model_names:
        return True
    if score_names := [name for name in label_names if name.endswith("score")]:
        scores = [str(row.get(name)) for row in existing_rows for name in score_names]
        return median(map(len, scores)) > MAX_LABEL_LENGTH
    return names == new_row.keys()  # the outputs of a custom kind
