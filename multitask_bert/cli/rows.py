"""Writes a command's result rows as JSON Lines or CSV, and never replaces a data file with them."""

import csv
import json
import sys
from collections.abc import Callable, Iterable
from itertools import chain, islice
from pathlib import Path
from typing import Any

from multitask_bert.files import escape_csv_formula, format_json_line, write_atomically
from multitask_bert.runs.outputs import raise_unknown_file_error

Row = dict[str, Any]
# Receives the first rows of the existing file, and the first new row. All of them are flattened.
OutputTest = Callable[[list[Row], Row], bool]
ROW_SUFFIXES = (".csv", ".jsonl")
UNFLATTENED_KEY = "top_probabilities"  # its keys vary by row
SAMPLE_ROW_COUNT = 20  # the rows of an existing file that an `OutputTest` receives


def has_same_columns(existing_rows: list[Row], new_row: Row) -> bool:
    return existing_rows[0].keys() == new_row.keys()


def write_rows(
    path: Path | None, rows: Iterable[Row], is_earlier_output: OutputTest = has_same_columns
) -> None:
    """Stream `rows` to a .csv or .jsonl file, or as JSON Lines to stdout if `path` is None.

    An existing file is replaced only if it is empty or passes `is_earlier_output`.
    """
    if path is None:
        sys.stdout.writelines(map(format_json_line, rows))
        return
    rows = iter(rows)
    first_rows = list(islice(rows, 1))
    first_cells = flatten_row(first_rows[0]) if first_rows else {}
    if path.is_file() and path.stat().st_size:
        existing_rows = read_first_rows(path)
        if not existing_rows or not is_earlier_output(existing_rows, first_cells):
            raise_unknown_file_error(path)
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        if path.suffix.lower() == ".jsonl":
            file.writelines(map(format_json_line, chain(first_rows, rows)))
        elif first_rows:
            writer = csv.writer(file)
            writer.writerow(map(escape_csv_formula, first_cells))
            writer.writerows(map(list_csv_cells, chain(first_rows, rows)))


def read_first_rows(path: Path) -> list[Row]:
    """Return the first flattened rows of a file in the format of `write_rows`, or else none."""
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            if path.suffix.lower() == ".jsonl":
                return [flatten_row(json.loads(line)) for line in islice(file, SAMPLE_ROW_COUNT)]
            header, *rows = islice(csv.reader(file), SAMPLE_ROW_COUNT + 1)
            names = [name.removeprefix("'") for name in header]
            return [dict(zip(names, cells, strict=True)) for cells in rows]
    except (OSError, ValueError, AttributeError, RecursionError, csv.Error):
        return []


def flatten_row(row: Row, prefix: str = "") -> Row:
    """Expand each nested dict to one column per key, such as probabilities.positive."""
    cells: Row = {}
    for key, value in row.items():
        if isinstance(value, dict) and key != UNFLATTENED_KEY:
            cells |= flatten_row(value, f"{prefix}{key}.")
        else:
            cells[prefix + key] = value
    return cells


def list_csv_cells(row: Row) -> list[str | float]:
    """Return the values of `flatten_row` as CSV cells, without the cost of building their names."""
    cells: list[str | float] = []
    for key, value in row.items():
        if isinstance(value, float):
            cells.append(value)
        elif isinstance(value, str):
            cells.append(escape_csv_formula(value))
        elif isinstance(value, dict) and key != UNFLATTENED_KEY:
            cells += list_csv_cells(value)
        else:
            cells.append(json.dumps(value, ensure_ascii=False))
    return cells
