"""Writes in-memory tables as JSON Lines, so that every task kind's file reader applies to them."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from multitask_bert.errors import UserError


def is_data_frame(value: Any) -> bool:
    return hasattr(value, "columns") and hasattr(value, "to_json")


def is_records(value: Any) -> bool:
    """Return whether `value` is a pandas DataFrame, or a sequence that starts with a dict."""
    if is_data_frame(value):
        return True
    return isinstance(value, Sequence) and len(value) > 0 and isinstance(value[0], Mapping)


def write_records(records: Any, path: Path) -> None:
    """Write one line for each row of a DataFrame or a list of dicts, in order.

    A named index becomes a column.
    """
    if len(records) == 0:
        raise UserError(f"the {type(records).__name__} has no rows; pass at least one example")
    try:
        with path.open("w", encoding="ascii") as file:
            if is_data_frame(records):
                if levels := [name for name in records.index.names if name and name not in records]:
                    records = records.reset_index(levels)
                options = {"double_precision": 15, "date_format": "iso", "default_handler": str}
                records.to_json(file, orient="records", lines=True, **options)
            else:
                file.writelines(format_rows(records))
    except (TypeError, ValueError, OverflowError) as error:
        raise UserError(f"the rows cannot be converted to JSON: {error}") from None


def format_rows(rows: Iterable[Any]) -> Iterable[str]:
    encoder = json.JSONEncoder(default=to_json_value)
    for index, row in enumerate(rows):
        if not isinstance(row, Mapping):
            raise UserError(f"row {index} is {row!r:.60}; expected a dict of cells by column name")
        yield encoder.encode(row) + "\n"


def to_json_value(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    if type(value).__name__ in ("NAType", "NaTType"):  # pandas' missing values
        return None
    return value.tolist() if hasattr(value, "tolist") else str(value)
