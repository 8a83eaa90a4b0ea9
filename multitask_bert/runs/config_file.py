"""Reads a --config file, and formats the one that reproduces a run."""

import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tomli_w

from multitask_bert import course
from multitask_bert.config import Settings, get_setting_fields, select_settings
from multitask_bert.errors import UserError
from multitask_bert.runs.flags import Flags, TaskTables, find_unused_flags, parse_flags
from multitask_bert.tasks.spec import BUILT_IN, SPLITS, TaskSpec
from multitask_bert.tasks.task_file import KEY_TYPES

PATH_FLAGS = {"data_dir", "dev", "test", "teacher", "run_dir", "resume", *course.FILE_FLAGS}


def read_config(path: Path) -> Flags:
    """Return the file's flags. As in a task file, its paths are relative to the file."""
    if path.suffix.lower() != ".toml":
        raise UserError(f"--config {path} must be a .toml file, such as a run's config.toml")
    try:
        document = tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise UserError(f"--config {path}: {error.strerror}; check the path") from None
    except UnicodeError:
        raise UserError(f"--config {path} is not UTF-8 text; save it as UTF-8") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UserError(
            f"--config {path} is not valid TOML: {error}; write each flag as name = value, with "
            "strings in quotes"
        ) from None
    if isinstance(document.get("tasks"), dict):
        document["tasks"] = TaskTables(path, document["tasks"])
    for key, value in document.items():
        if isinstance(value, dict) or key == "config":
            raise UserError(
                f"{path} cannot have `{key}`; it holds other flags as name = value, and then "
                "[tasks.NAME] tables"
            )
    flags = parse_flags(document, f"{path}: ")
    return {name: resolve_flag(name, value, path.parent) for name, value in flags.items()}


def resolve_flag(name: str, value: Any, directory: Path) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(resolve_flag(name, item, directory) for item in value)
    if not isinstance(value, str) or not (name in PATH_FLAGS or name in ("tasks", "model")):
        return value
    path = directory / Path(value).expanduser()
    if name == "model":
        return str(path) if path.is_dir() else value
    return value if name == "tasks" and not path.suffix else str(path)


def format_config(settings: Settings, specs: Sequence[TaskSpec]) -> str:
    """Return a run's resolved settings and its tasks, without the flags that name its outputs."""
    explicit_names = select_settings(affects_scores=True) | {"seed"}
    omitted_names = {"tasks", "run_dir", "name", *find_unused_flags(settings)}
    flags: Flags = {}
    for name, field in get_setting_fields().items():
        value = getattr(settings, name, None)
        is_needed = name in explicit_names or value != field.metadata["default"]
        if is_needed and name not in omitted_names and value not in (None, ()):
            flags[name] = value
    flags |= {flag: file for flag, file in settings.files.items() if not flag.endswith("_out")}
    for name in flags.keys() & {"model", "data_dir", *course.FILE_FLAGS}:
        if Path(flags[name]).exists():
            flags[name] = str(Path(flags[name]).resolve())
    return tomli_w.dumps(flags | settings.custom) + "\n" + format_task_file(specs)


def format_task_file(specs: Sequence[TaskSpec]) -> str:
    tables = []
    for spec in specs:
        header = tomli_w.dumps({"tasks": {spec.name: {}}})
        lines = [f"{key} = {format_value(value)}\n" for key, value in to_task_table(spec).items()]
        tables.append(header + "".join(lines))
    return "\n".join(tables)


def format_value(value: Any) -> str:
    """Format arrays and tables inline; tomli_w spreads them over several lines."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(format_value, value))}]"
    if isinstance(value, dict):
        pairs = [f"{format_value(key)} = {format_value(item)}" for key, item in value.items()]
        return f"{{ {', '.join(pairs)} }}"
    return tomli_w.dumps({"value": value}).removeprefix("value = ").rstrip("\n")


def to_task_table(spec: TaskSpec) -> dict[str, Any]:
    """Return the keys from which `parse_task` builds `spec`."""
    base = BUILT_IN.get(spec.name)
    if not base or (spec.texts, spec.usual_label) != (base.texts, base.usual_label):
        base = TaskSpec(name=spec.name, kind="")
    keys = [key for key in KEY_TYPES if getattr(spec, key) != getattr(base, key)]
    table = {key: getattr(spec, key) for key in keys}
    for key in table.keys() & {*SPLITS, "text"}:
        if len(table[key]) == 1:
            table[key] = table[key][0]
    return table | spec.options
