"""The flags that configure a Predictor, shared by `evaluate` and `predict`."""

import argparse
import logging
from collections.abc import Callable

from multitask_bert import course
from multitask_bert.cli.arguments import Parser, add_base_model_flag, build_parser
from multitask_bert.config import Settings
from multitask_bert.course_model import CourseModel
from multitask_bert.inference.predictor import Predictor

log = logging.getLogger(__name__)


def build_predictor_parser(command: Callable[..., None], *settings: str) -> Parser:
    parser = build_parser(command, "device", "precision", "encoding", *settings)
    parser.add_argument(
        "runs",
        nargs="+",
        metavar="RUN",
        help="a run, a Hugging Face checkpoint or an ONNX export; several, or a "
        "grid's directory, form an ensemble",
    )
    add_base_model_flag(parser)
    parser.add_argument("--task", help="default: every task that the input allows")
    parser.add_argument(
        "--pair_orders",
        dest="predictor_pair_orders",
        choices=("one", "both"),
        help="score a symmetric pair as given, or as the mean over both orders (default: the run's)",
    )
    return parser


def open_predictor(
    args: argparse.Namespace, settings: Settings, model_class: type[CourseModel]
) -> Predictor:
    predictor = Predictor(
        *args.runs,
        model_class=model_class,
        device=settings.device,
        precision=settings.precision,
        encoding=settings.encoding,
        pair_orders=args.predictor_pair_orders,
        model=args.base_model,
    )
    if any(course.is_sample(task.spec) for task in predictor.tasks.values()):
        log.info(course.SAMPLE_NOTICE)
    for name in predictor.tasks:
        run_count = sum(name in model.tasks for model in predictor.models)
        if run_count < len(predictor.models):
            log.info(f"{name}: only {run_count} of the {len(predictor.models)} runs have this task")
    return predictor


def list_data_files(predictor: Predictor) -> list[str]:
    return [file for task in predictor.tasks.values() for file in task.spec.files]
