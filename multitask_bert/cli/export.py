"""The `export` command."""

import argparse
import logging
from collections.abc import Sequence
from pathlib import Path

from multitask_bert import course
from multitask_bert.cli.arguments import add_base_model_flag, build_parser
from multitask_bert.course_model import CourseModel
from multitask_bert.errors import UserError
from multitask_bert.export.huggingface import write_huggingface
from multitask_bert.export.onnx import write_onnx
from multitask_bert.export.sentence_transformers import write_sentence_transformers
from multitask_bert.files import write_atomically
from multitask_bert.inference.predictor import select_task
from multitask_bert.log import configure_logging
from multitask_bert.runs.loading import load_model
from multitask_bert.runs.outputs import check_output_path

log = logging.getLogger(__name__)


def main(arguments: Sequence[str], model_class: type[CourseModel]) -> None:
    """Export a run as a model that loads without this package."""
    parser = build_parser(main)
    parser.add_argument("run", metavar="RUN")
    parser.add_argument(
        "--format", choices=["huggingface", "onnx", "sentence-transformers"], required=True
    )
    parser.add_argument(
        "--output", type=Path, metavar="DIR", required=True, help="a new or empty directory"
    )
    parser.add_argument("--task", help="one task of several (default for onnx: all)")
    parser.add_argument("--int8", action="store_true", help="quantize an ONNX model's weights")
    add_base_model_flag(parser)
    args = parser.parse_strictly(arguments)
    check_output_path(args.output)
    output_directory = args.output.resolve()
    if args.int8 and args.format != "onnx":
        raise UserError(f"--int8 requires --format onnx, got --format {args.format}")
    if args.task and args.format == "sentence-transformers":
        raise UserError(f"--format {args.format} exports no head; remove --task {args.task}")
    if output_directory.is_file() or (
        output_directory.exists() and any(output_directory.iterdir())
    ):
        raise UserError(f"{args.output} is not an empty directory; choose another --output")
    with configure_logging():
        with write_atomically(output_directory) as temporary_directory:
            temporary_directory.mkdir()
            if args.format == "sentence-transformers":
                write_sentence_transformers(args.run, temporary_directory, args.base_model)
            else:
                write_tasks(args, model_class, temporary_directory)
            if output_directory.exists():
                output_directory.rmdir()
        log.info(f"Wrote {args.output}")


def write_tasks(args: argparse.Namespace, model_class: type[CourseModel], directory: Path) -> None:
    """Write the encoder and its heads in one of the formats that have heads."""
    model = load_model(args.run, model_class, base_model=args.base_model)
    if args.format == "onnx" and args.task is None:
        tasks = list(model.tasks.values())
    else:
        tasks = [select_task(model.tasks, args.task)]
    if not model.bert.is_transformer:
        raise UserError(
            f"{args.run} has an ELMo encoder, which cannot be exported; use `embed` or `predict`"
        )
    padded_tasks = [task.name for task in tasks if task.name in model.padded_tasks]
    if padded_tasks and args.format == "onnx":
        raise UserError(
            f"task {padded_tasks[0]} uses the edited {', '.join(model.output_edits)}, which "
            "--format onnx cannot export; --format huggingface exports the encoder"
        )
    if any(course.is_sample(task.spec) for task in tasks):
        log.info(course.SAMPLE_NOTICE)
    if any(task.averages_pair_orders for task in tasks):
        log.info(
            "The exported model scores a pair in the order given, as `predict --pair_orders one` "
            "does. For the run's own predictions, average its results on both orders."
        )
    if args.format == "onnx":
        write_onnx(model, tasks, directory, args.int8)
    else:
        write_huggingface(model, tasks[0], directory)
