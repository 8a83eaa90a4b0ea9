"""The training command: its flags, and the comparison that follows a grid."""

import argparse
import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from multitask_bert import course
from multitask_bert.cli import load_command
from multitask_bert.cli.arguments import Parser, add_file_flags, add_setting_flag, get_program_name
from multitask_bert.config import COLUMN_FLAGS, FINE_TUNE_MODES, get_setting_fields
from multitask_bert.course_model import CourseModel
from multitask_bert.distributed import get_rank
from multitask_bert.errors import UserError, translate_input_errors
from multitask_bert.runs.flags import Flags, get_flag_types, parse_flags
from multitask_bert.runs.manifest import hash_source_code
from multitask_bert.training.experiment import train_experiment
from multitask_bert.training.metrics_logger import Callback
from multitask_bert.training.run import RunRequest

GRID_HELP = "Several values for a flag, as in --lr 5e-5 1e-4, make a grid of runs."


def parse_arguments(arguments: Sequence[str] | None, description: str | None) -> argparse.Namespace:
    parser = Parser(
        prog=get_program_name(),
        usage="%(prog)s [COMMAND] [flags]",
        description=f"{description or ''}\n{GRID_HELP}",
    )
    groups: dict[str, Any] = {}
    for setting_field in get_setting_fields().values():
        group_name = setting_field.metadata["group"]
        if group_name not in groups:
            groups[group_name] = parser.add_argument_group(group_name)
        add_setting_flag(groups[group_name], setting_field, allows_grid=True)
    groups["model"].add_argument(
        "--fine-tune-mode", choices=FINE_TUNE_MODES, help="the 2024 course's --option"
    )
    for name, (metavar, help_text) in COLUMN_FLAGS.items():
        groups["data"].add_argument(
            f"--{name}", nargs="+", metavar=metavar, help=help_text, default=argparse.SUPPRESS
        )
    groups["run"].add_argument(
        "--config",
        metavar="FILE",
        default=argparse.SUPPRESS,
        help="a .toml file of flags, such as a run's config.toml; the command line overrides it",
    )
    groups["run"].add_argument(
        "--resume", metavar="RUN", help="continue a stopped run, with its settings"
    )
    add_file_flags(parser, course.FILE_FLAGS)
    return parser.parse_strictly(arguments)


def train(
    args: argparse.Namespace, model_class: type[CourseModel], callback: Callback | None = None
) -> None:
    """Train the run or the grid that `args` describes, and set `args.run_dir` to its directory."""
    flag_names = get_flag_types()
    values = {name: value for name, value in vars(args).items() if name in flag_names}
    flags = parse_flags(values, "--")
    directories = train_flags(flags, model_class, callback, program_name=get_program_name())
    args.run_dir = str(directories[0].parent if len(directories) > 1 else directories[0])


def is_valid_callback(callback: Callback) -> bool:
    try:
        inspect.signature(callback).bind({}, 0)
    except TypeError:
        return False
    except ValueError:  # some built-in functions have no signature
        pass
    return True


@translate_input_errors()
def train_flags(
    flags: Flags, model_class: type[CourseModel], callback: Callback | None, **request_fields: Any
) -> list[Path]:
    """Return the directory of each finished run."""
    if callback is not None and not is_valid_callback(callback):
        raise UserError(f"callback cannot be {callback!r:.60}; pass a function of (metrics, step)")
    if not (isinstance(model_class, type) and issubclass(model_class, CourseModel)):
        raise UserError(
            f"model_class cannot be {model_class!r:.60}; pass a subclass of MultitaskBERT"
        )
    source_hash = hash_source_code(model_class)  # now, as the files may be edited during a run
    request = RunRequest(model_class, source_hash, callback, **request_fields)
    directories = train_experiment(flags, request)
    if len(directories) > 1 and get_rank() == 0:
        load_command("compare").main(list(map(str, directories)), model_class)
    return directories
