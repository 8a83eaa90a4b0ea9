"""The argument parser, and the flags and checks that several commands share."""

import argparse
import logging
import sys
from collections.abc import Callable, Sequence
from dataclasses import Field
from typing import Any, NoReturn, get_args

from multitask_bert import course
from multitask_bert.config import CUSTOM_SETTINGS, ByOption, get_setting_fields
from multitask_bert.errors import UserError
from multitask_bert.runs.flags import format_flag_hint, parse_flags, to_setting_values
from multitask_bert.validation import get_choices

log = logging.getLogger(__name__)


def get_program_name() -> str:
    """Return the command that started this process, for usage and --resume messages."""
    script = sys.argv[0]
    if script.endswith(".py") and "__main__" not in script:
        return f"python3 {script}"
    return "multitask-bert"


class HelpFormatter(argparse.RawDescriptionHelpFormatter):
    def _format_args(self, action: argparse.Action, default_metavar: str) -> str:
        """Show one value for the many flags that can make a grid."""
        if isinstance(action, GridAction):
            return str(action.metavar)
        return super()._format_args(action, default_metavar)


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, formatter_class=HelpFormatter, **options)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}; see --help")

    def parse_strictly(self, arguments: Sequence[str] | None) -> argparse.Namespace:
        args, unknown_arguments = self.parse_known_args(arguments)
        if unknown_arguments and unknown_arguments[0].startswith("--"):
            name = unknown_arguments[0].split("=")[0].lstrip("-")
            known_names = [flag.lstrip("-") for flag in self._option_string_actions]
            hint = format_flag_hint(name, known_names, "--") or "see --help"
            raise UserError(f"unknown flag {unknown_arguments[0]}; {hint}")
        if unknown_arguments:
            self.error(
                f"{unknown_arguments[0]!r} is not a command or a flag (--tasks takes commas, not spaces)"
            )
        return args


def build_parser(command: Callable[..., None], *settings: str) -> Parser:
    """Return the parser for a command module's `main`, with the flags of `settings`."""
    name = command.__module__.rpartition(".")[2]
    parser = Parser(prog=f"{get_program_name()} {name}", description=command.__doc__)
    for setting in settings:
        add_setting_flag(parser, get_setting_fields()[setting])
    return parser


def get_value_type(annotation: Any) -> Any:
    """Return the plain type inside `Annotated[...]` and `... | None`."""
    if get_choices(annotation):
        return str
    return get_value_type(get_args(annotation)[0]) if get_args(annotation) else annotation


class GridAction(argparse.Action):
    """Stores one value as itself, and several as a list."""

    def __call__(self, _: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        setattr(namespace, self.dest, values if len(values) > 1 else values[0])


def add_setting_flag(parser: Any, setting: Field[Any], allows_grid: bool = False) -> None:
    default = setting.metadata["default"]
    options: dict[str, Any] = {"default": argparse.SUPPRESS, "help": setting.metadata["help"]}
    if setting.type is bool:
        options["action"] = argparse.BooleanOptionalAction  # --no-NAME overrides --config
    else:
        options["type"] = get_value_type(setting.type)
        placeholder = {int: "N", float: "X", str: "TEXT"}[options["type"]]
        options["metavar"] = "|".join(get_choices(setting.type)) or placeholder
        if default == ():
            options["nargs"] = "+"
        elif allows_grid and setting.metadata["grid"]:
            options |= {"nargs": "+", "action": GridAction}
        if isinstance(default, ByOption):
            default = f"{default.pretrain} for pretrain, {default.finetune} for finetune"
        if default not in (None, ()) and "(default: " not in options["help"]:
            options["help"] += f" (default: {default})"
    parser.add_argument(f"--{setting.name}", **options)


def add_base_model_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model", dest="base_model", metavar="TEXT", help="a frozen run's encoder, if it has moved"
    )


def add_file_flags(parser: argparse.ArgumentParser, flags: Sequence[str]) -> None:
    group = parser.add_argument_group(
        "the course's files", "Inputs default to the course's names in --data_dir."
    )
    for flag in flags:
        group.add_argument(f"--{flag}", metavar="FILE", default=argparse.SUPPRESS)


def get_explicit_settings(args: argparse.Namespace) -> dict[str, Any]:
    """Return the Settings fields that `args` sets."""
    names = {*get_setting_fields(), *course.FILE_FLAGS} - CUSTOM_SETTINGS.keys()
    flags = {name: value for name, value in vars(args).items() if name in names}
    return to_setting_values(parse_flags(flags, "--"))
