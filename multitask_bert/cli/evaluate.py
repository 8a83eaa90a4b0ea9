"""The `evaluate` command."""

import argparse
import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from multitask_bert import course
from multitask_bert.cli.arguments import add_file_flags, get_explicit_settings
from multitask_bert.cli.predictor_arguments import (
    build_predictor_parser,
    list_data_files,
    open_predictor,
)
from multitask_bert.config import Settings
from multitask_bert.course_model import CourseModel
from multitask_bert.errors import UserError
from multitask_bert.files import resolve_paths, write_json
from multitask_bert.inference.predictor import Predictor
from multitask_bert.log import configure_logging
from multitask_bert.runs.outputs import check_output_path, is_replaceable, raise_unknown_file_error
from multitask_bert.runs.summary import format_class_report, format_course_lines, format_scores
from multitask_bert.tasks.base import Task
from multitask_bert.tasks.spec import TaskSpec
from multitask_bert.tasks.task_file import load_task_specs

log = logging.getLogger(__name__)
SCORES_FILE_PATTERN = rb'\{\s*"dev":\s*\{\s*"[^"]*":\s*\{'


def main(arguments: Sequence[str], model_class: type[CourseModel]) -> None:
    """Evaluate a model on its own dev data, or on the files that the flags name."""
    parser = build_predictor_parser(main, "max_dev_examples")
    parser.add_argument("--input", metavar="FILE", help="a labeled file")
    parser.add_argument(
        "--tasks",
        metavar="TEXT",
        help="some of the model's tasks, or a .toml file with their `dev`",
    )
    parser.add_argument("--data_dir", metavar="DIR", help="directory with the course's file names")
    parser.add_argument("--output", type=Path, metavar="FILE.json", help="write the scores there")
    add_file_flags(parser, [f"{task}_dev" for task in course.TASKS])
    args = parser.parse_strictly(arguments)
    settings = Settings(**get_explicit_settings(args))
    with configure_logging():
        predictor = open_predictor(args, settings, model_class)
        run_files = list_data_files(predictor)  # before select_tasks replaces them
        tasks = select_tasks(predictor, args, settings)
        dev_files = [file for task in tasks for file in task.spec.train + task.spec.dev]
        check_output_path(args.output, [".json"], [args.input, *run_files, *dev_files])
        if args.output and not is_replaceable(args.output, SCORES_FILE_PATTERN):
            raise_unknown_file_error(args.output)
        dev_scores = {
            task.name: predictor.evaluate(args.input, task.name, settings.max_dev_examples)
            for task in tasks
        }
        for name, scores in dev_scores.items():
            log.info(f"{name}: {format_scores(scores)} on {scores['examples']:,} examples")
            for line in format_class_report(name, scores):
                log.info(line)
        for line in format_course_lines(tasks, dev_scores):
            log.info(line)
    if args.output:
        write_json(args.output, {"dev": dev_scores})


def select_tasks(predictor: Predictor, args: argparse.Namespace, settings: Settings) -> list[Task]:
    """Return the tasks that `args` selects, with their dev files replaced as `args` specifies."""
    if args.task and args.tasks:
        raise UserError(f"--task {args.task} conflicts with --tasks {args.tasks}; pass only one")
    if args.tasks and ".toml" in args.tasks.lower():
        tasks = [apply_task_spec(predictor, spec) for spec in load_task_specs(args.tasks)]
    elif args.tasks:
        tasks = [predictor.get_task(name.strip()) for name in args.tasks.split(",")]
    elif args.task:
        tasks = [predictor.get_task(args.task)]
    elif args.input and len(predictor.tasks) > 1:
        tasks = predictor.find_labeled_tasks(Path(args.input))
    else:
        tasks = list(predictor.tasks.values())
    if args.input and args.tasks and len(tasks) > 1:
        raise UserError(
            f"--input {args.input} is for one task, but --tasks selects {len(tasks)}; use --task"
        )
    for flag in settings.files:
        if predictor.get_task(flag.removesuffix("_dev")) not in tasks:
            raise UserError(f"--{flag} is for a task that is not scored; remove the flag")
    for task in tasks:
        if file := settings.files.get(f"{task.name}_dev"):
            task.spec = replace(task.spec, dev=(file,))
        elif args.data_dir and task.name in course.TASKS:
            path = Path(args.data_dir, course.get_file_name(task.name, "dev"))
            task.spec = replace(task.spec, dev=(str(path),))
    return tasks


def apply_task_spec(predictor: Predictor, spec: TaskSpec) -> Task:
    """Return the predictor's task for `spec`, updated with its files, columns and max_length."""
    if spec.name not in predictor.tasks and spec.kind in predictor.tasks:
        # A Hugging Face checkpoint's task is named after its kind.
        predictor.copy_task(spec.kind, spec.name)
    task = predictor.get_task(spec.name)
    if spec.train or spec.dev:
        if resolve_paths(spec.train) != resolve_paths(task.spec.train):
            task.held_out_file = None
        keys = ("train", "dev", "text", "label", "options", "dev_fraction", "group")
        task.spec = replace(task.spec, **{key: getattr(spec, key) for key in keys})
    for model in predictor.models:
        if spec.max_length and task.name in model.tasks:
            model.tasks[task.name].set_max_length(spec.max_length)
    return task
