"""The training flags as a dict, from the command line, a --config file or keyword arguments."""

import difflib
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, StrictStr

from multitask_bert import course
from multitask_bert.config import (
    COLUMN_FLAGS,
    CUSTOM_SETTINGS,
    FINE_TUNE_MODES,
    Settings,
    get_setting_fields,
)
from multitask_bert.errors import UserError
from multitask_bert.tasks.task_file import KEY_TYPES, OneOrMore
from multitask_bert.validation import validate_value

Flags = dict[str, Any]  # a list is a grid axis; the several values of any other flag are a tuple
Strings = Annotated[
    tuple[StrictStr, ...], Field(min_length=1, description="one or more strings"), OneOrMore
]
TaskEntries = Annotated[
    tuple[StrictStr, ...],
    Field(min_length=1, description="task names, paths, a pandas DataFrame or a list of dicts"),
    OneOrMore,
]


@dataclass(frozen=True)
class TaskTables:
    """A value of the flag `tasks`: the [tasks.NAME] tables of the file `path`."""

    path: Path
    tables: Mapping[str, Any]


def get_flag_types() -> dict[str, Any]:
    types: dict[str, Any] = {name: field.type for name, field in get_setting_fields().items()}
    types |= dict.fromkeys([*course.FILE_FLAGS, "config", "resume"], str)
    types |= dict.fromkeys([*COLUMN_FLAGS, "teacher"], Strings)
    types["tasks"] = TaskEntries
    return types | {"fine_tune_mode": Literal[tuple(FINE_TUNE_MODES)]}


def format_flag_hint(name: str, known_names: Collection[str], prefix: str = "") -> str | None:
    """Return the likely correction of the unknown flag `name`. The names have no leading dashes."""
    matches = [known_name for known_name in known_names if known_name.startswith(f"{name}_")]
    if not matches and name in KEY_TYPES:
        return f"set `{name}` in a task file's [tasks.NAME] table"
    matches = matches or difflib.get_close_matches(name, known_names, n=1)
    return f"did you mean {prefix + min(matches, key=len)!r}?" if matches else None


def parse_flags(values: Mapping[str, Any], prefix: str) -> Flags:
    """Validate `values`, and drop those that are None. In errors, `prefix` precedes a flag's name."""
    types = get_flag_types()
    axes = {name for name, field in get_setting_fields().items() if field.metadata["grid"]}
    flags: Flags = {}
    for key, raw_value in values.items():
        name = key.replace("-", "_")
        if name not in types:
            hint = format_flag_hint(name.strip("_"), types) or f"choose from {', '.join(types)}"
            raise UserError(f"{prefix}{key} is not a setting; {hint}")
        value = to_plain_value(raw_value)
        if name == "tasks" and isinstance(raw_value, str) and not Path(raw_value).is_file():
            value = [entry.strip() for entry in value.split(",")]
        if name in course.FILE_FLAGS and value == "":
            continue
        if isinstance(value, TaskTables):
            flags[name] = value
        elif name in axes and isinstance(value, list) and value:
            axis = [validate_value(prefix + key, item, types[name]) for item in value]
            axis = list(dict.fromkeys(axis))
            flags[name] = axis if len(axis) > 1 else axis[0]
        elif value is not None:
            flags[name] = validate_value(prefix + key, value, types[name])
    if mode := flags.pop("fine_tune_mode", None):
        option = flags.setdefault("option", FINE_TUNE_MODES[mode])
        if option != FINE_TUNE_MODES[mode]:
            raise UserError(
                f"--option {option} and --fine-tune-mode {mode} disagree; pass only one"
            )
    return flags


def to_plain_value(value: Any) -> Any:
    """Convert paths to strings, and tuples, ranges and NumPy values to lists and scalars."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, list | tuple | range):
        return [to_plain_value(item) for item in value]
    if isinstance(value, Mapping):
        return {str(key): to_plain_value(item) for key, item in value.items()}
    return value.tolist() if hasattr(value, "tolist") else value


def to_setting_values(flags: Flags) -> dict[str, Any]:
    """Return the fields of `Settings` that `flags` sets."""
    names = get_setting_fields().keys() - CUSTOM_SETTINGS.keys()
    values = {name: value for name, value in flags.items() if name in names}
    if tasks := values.get("tasks"):
        values["tasks"] = ",".join(tasks.tables if isinstance(tasks, TaskTables) else tasks)
    for group, group_names in (("files", course.FILE_FLAGS), ("custom", CUSTOM_SETTINGS)):
        if group_values := {name: flags[name] for name in flags if name in group_names}:
            values[group] = group_values
    return values


def find_unused_flags(settings: Settings) -> dict[str, str]:
    """Return each flag that has no effect, and the flag that disables it."""
    unused_flags: dict[str, str] = {}
    if settings.frozen:
        names = "pooling", "layer_decay", "frozen_layers"
        unused_flags |= dict.fromkeys(names, "option")
    if settings.lora_rank:
        unused_flags |= dict.fromkeys(("layer_decay", "frozen_layers"), "lora_rank")
    if settings.pcgrad:
        unused_flags["sampling"] = "pcgrad"
    if settings.max_dev_examples:
        unused_flags |= {f"{task}_test_out": "max_dev_examples" for task in course.TASKS}
    return unused_flags
