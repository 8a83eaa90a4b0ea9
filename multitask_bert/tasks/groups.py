"""Read the `group` columns of a run. A group's rows must all be on one side of the split."""

import logging
import os
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from datasets import (
    MISSING_VALUES,
    Column,
    DataFormatError,
    Example,
    normalize_column_name,
    normalize_label,
    read_table,
)
from multitask_bert.errors import UserError
from multitask_bert.tasks.base import Task

log = logging.getLogger(__name__)


class RowGroups:
    """The groups of the rows of a run's files. They apply to every task that reads such a file."""

    def __init__(self, tasks: Iterable[Task] = ()) -> None:
        # By absolute path, column and line number.
        self.keys: dict[str, dict[Column, dict[int, str]]] = {}
        for task in tasks:
            if task.spec.group is not None:
                for file in task.spec.train + task.spec.dev + task.spec.test:
                    self.add_file(task, file, task.spec.group)

    def add_file(self, task: Task, file: str, column: Column) -> None:
        keys_by_column = self.keys.setdefault(os.path.realpath(file), {})
        if column in keys_by_column:
            return
        if keys_by_line := read_group_keys(Path(file), column, task.settings.encoding):
            keys_by_column[column] = keys_by_line
            return
        problem = f"{file} has no values in a column {column!r}, the `group` of task {task.name}"
        if file in task.spec.train:
            raise UserError(f"{problem}; set `group` to a column of that table")
        log.info(f"warning: {problem}, so its groups may also be in train")

    def get_keys(self, file: str, example: Example) -> list[str]:
        """Return the groups of `example`, a row of the absolute path `file`."""
        if file not in self.keys:
            return []
        keys = (keys_by_line.get(example.line) for keys_by_line in self.keys[file].values())
        return [key for key in keys if key]


def read_group_keys(path: Path, column: Column, encoding: str | None) -> dict[int, str]:
    """Return each row's group by line number. Rows with a missing value have none.

    The result is empty if the file is not a table with `column`.
    """
    column_name = normalize_column_name(column)

    def check_header(header: list[str]) -> None:
        if column_name not in header:
            raise LookupError(column)

    @cache  # the rows of a group share one string
    def make_key(text: str) -> str:
        value = normalize_label(text)
        return f"{column_name}\0{value}" if value and value not in MISSING_VALUES else ""

    try:
        header, rows = read_table(path, check_header if isinstance(column, str) else None, encoding)
    except DataFormatError:
        return {}
    index = header.index(column_name) if isinstance(column, str) else column
    keys_by_line = {}
    for line_number, cells in rows:
        if index < len(cells) and cells[index] is not None and (key := make_key(str(cells[index]))):
            keys_by_line[line_number] = key
    return keys_by_line
