"""The input columns that `predict` copies to its output: the ids, and those that the user names."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from datasets import (
    ID_COLUMN_NAMES,
    DataFormatError,
    Example,
    Row,
    find_column,
    normalize_column_name,
    read_raw_table,
)
from multitask_bert.errors import UserError, format_suggestion
from multitask_bert.tasks.base import Task

ID_NAME_PATTERN = re.compile(r"(?i:(.*[\s_.-])?(id|uuid|guid))|.*[a-z](Id|ID)")


class PassedColumns:
    """Reads columns of `path` in step with the examples that `task` reads from it."""

    def __init__(
        self, path: Path, column_names: Sequence[str], task: Task, first_example: Example
    ) -> None:
        self.indices: dict[str, int] = {}  # by output name
        self.rows: Iterator[Row] = iter(())
        encoding = task.settings.encoding
        if any(isinstance(column, int) for column in task.spec.text):
            self.open_without_header(path, column_names, encoding)
        else:
            self.open_with_header(path, column_names, encoding, first_example.line)

    def open_without_header(
        self, path: Path, column_names: Sequence[str], encoding: str | None
    ) -> None:
        for name in column_names:
            if not name.isdecimal():
                raise UserError(f"{path} has no header, so --columns takes indices, not {name!r}")
            self.indices[name] = int(name)
        if column_names:
            _, self.rows = read_raw_table(path, None, encoding)

    def open_with_header(
        self, path: Path, column_names: Sequence[str], encoding: str | None, first_line_number: int
    ) -> None:
        def check_header(header: list[str]) -> None:
            if column_names:
                is_match = set(map(normalize_column_name, column_names)) <= set(header)
            else:
                is_match = any(name != "id" and name.endswith("id") for name in header)
            if not is_match:
                raise LookupError("")

        try:
            names, rows = read_raw_table(path, check_header, encoding)
            first_row = next((row for row in rows if row[1]), (0, ()))
        except DataFormatError:
            if not column_names:
                return
            names, rows = read_raw_table(path, lambda _: None, encoding)
            first_row = next((row for row in rows if row[1]), (0, ()))
        if first_row[0] != first_line_number:
            if column_names:
                raise UserError(f"{path} is not a table with a header; remove --columns")
            return
        self.rows = chain([first_row], rows)
        header = list(map(normalize_column_name, names))
        example_id_index = find_column(header, ID_COLUMN_NAMES)
        for index, name in enumerate(names):
            if index != example_id_index and ID_NAME_PATTERN.fullmatch(name):
                self.indices[name] = index
        for name in column_names:
            if (column_index := find_column(header, [name])) is None:
                suggestion = format_suggestion(name, names)
                raise UserError(f"{path} has no column {name!r}; {suggestion:.200}")
            if names[column_index] != "id":
                self.indices[names[column_index]] = column_index

    def read_cells(self, example: Example) -> dict[str, str]:
        """Return the example's id and passed cells. Examples must come in file order."""
        cells = {"id": example.id}
        if self.indices:
            row = next(row for line_number, row in self.rows if row and line_number >= example.line)
            for name, index in self.indices.items():
                cells[name] = format_cell(row[index]) if index < len(row) else ""
        return cells


def format_cell(cell: Any) -> str:
    if isinstance(cell, str):
        return cell
    if isinstance(cell, list | dict):
        return json.dumps(cell, ensure_ascii=False, default=str)
    return "" if cell is None or cell != cell else str(cell)


def merge_cells(cells: dict[str, str], prediction: dict[str, Any]) -> dict[str, Any]:
    """Return one output row. A column with the name of a prediction's key becomes input.NAME."""
    row = cells | prediction
    if len(row) == len(cells) + len(prediction):
        return row
    names = [f"input.{name}" if name in prediction else name for name in cells]
    return dict(zip(names, cells.values(), strict=True)) | prediction
