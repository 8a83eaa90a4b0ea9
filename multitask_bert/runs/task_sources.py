"""The task specifications that the training flags describe."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from multitask_bert.config import COLUMN_FLAGS, Settings
from multitask_bert.errors import UserError
from multitask_bert.runs.flags import Flags, TaskTables
from multitask_bert.tasks.column_tasks import infer_task_tables
from multitask_bert.tasks.spec import BUILT_IN, SPLITS, TaskSpec
from multitask_bert.tasks.task_file import load_task_specs, parse_task


def load_flag_specs(flags: Flags) -> tuple[list[TaskSpec], bool]:
    """Return the tasks in `flags`, and whether some were inferred from a data file's columns."""
    tasks = flags.get("tasks", Settings.tasks.split(","))
    column_flags = {name: flags[name] for name in COLUMN_FLAGS if name in flags}
    data_files = [] if isinstance(tasks, TaskTables) else list(filter(is_data_file, tasks))
    if column_flags and not data_files:
        raise UserError(
            f"--{next(iter(column_flags))} needs a data file in --tasks, such as --tasks train.csv"
        )
    if len(data_files) > 1:
        raise UserError(
            f"--tasks has the data files {', '.join(data_files)}, but takes one; use --dev and "
            "--test for other splits, or a task file for more"
        )
    if isinstance(tasks, TaskTables):
        return parse_tables(tasks), False
    if not data_files:
        return load_task_specs(",".join(tasks)), False
    other_entries = ",".join(entry for entry in tasks if entry and entry not in data_files)
    specs = load_task_specs(other_entries) if other_entries else []
    reserved_names = [*BUILT_IN, *(spec.name for spec in specs)]
    path = Path(data_files[0]).expanduser()
    tables = infer_task_tables(path, column_flags, flags.get("encoding"), reserved_names)
    return specs + parse_tables(TaskTables(Path("--tasks"), tables)), True


def is_data_file(entry: str) -> bool:
    path = Path(entry)
    is_file_name = bool(path.suffix) or path.is_file()
    return is_file_name and entry not in BUILT_IN and path.suffix.lower() != ".toml"


def parse_tables(tasks: TaskTables) -> list[TaskSpec]:
    names = list(tasks.tables)
    if not names or len(set(map(str.casefold, names))) < len(names):
        raise UserError(f"{tasks.path} must have one or more tasks, each once, but has {names}")
    return [parse_task(tasks.path, name, table) for name, table in tasks.tables.items()]


def describe_tasks(specs: Sequence[TaskSpec]) -> list[Any]:
    """Return what identifies `specs` both before and after a run has fitted or moved them."""
    descriptions = []
    for spec in specs:
        file_names = [[Path(file).name for file in getattr(spec, split)] for split in SPLITS]
        descriptions.append([spec.name, spec.kind, spec.text, spec.label, file_names])
    return descriptions
