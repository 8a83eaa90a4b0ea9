"""Infers the task-file tables for a data file in --tasks, one for each label column."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from datasets import (
    DataFormatError,
    Row,
    Schema,
    Table,
    find_column,
    find_text_columns,
    is_missing_label,
    normalize_column_name,
    parse_container,
    parse_label_values,
    parse_score,
    read_raw_table,
)
from multitask_bert.errors import UserError, format_suggestion
from multitask_bert.tasks import KINDS
from multitask_bert.tasks.labels import MAX_CLASSES, get_separator_pattern

MAX_INTEGER_CLASSES = 10  # more distinct integers may be class ids or quantities


class AmbiguousKindError(Exception):
    """Its arguments are a description of the labels, and the two kinds that they may have."""


def infer_task_tables(
    path: Path,
    column_flags: Mapping[str, Sequence[str]],
    encoding: str | None,
    reserved_names: Collection[str],
) -> dict[str, dict[str, Any]]:
    """Return the tables by task name. `column_flags` has the given flags of `COLUMN_FLAGS`."""
    text_columns = tuple(column_flags.get("text_column", ()))
    if len(text_columns) > 2:
        raise UserError(
            f"--text_column takes one text or a pair, not {len(text_columns)}; to read the columns "
            f"as one text, use --text_column {'+'.join(text_columns)}"
        )
    schema = Schema(text=text_columns)
    names, rows = open_table(path, schema, encoding)
    header = list(map(normalize_column_name, names))
    text_indices = {index for group in find_text_columns(header, schema) for index in group}
    labels = column_flags.get("label_column") or [find_default_label_column(path, names)]
    kinds: dict[str, str | None] = {}
    label_indices: dict[str, int] = {}
    for label in labels:
        column, kind = split_kind(label, header)
        if (index := find_column(header, [column])) is None:
            hint = format_column_suggestion(column, names)
            raise UserError(f"--label_column: {path} has no column {column!r}; {hint}")
        if index in text_indices or index in label_indices.values():
            raise UserError(f"--label_column: {column!r} is already a text or label column")
        kinds[column] = kind
        label_indices[column] = index

    distinct_cells = read_distinct_cells(
        rows, {column: index for column, index in label_indices.items() if not kinds[column]}
    )
    tables: dict[str, dict[str, Any]] = {}
    for column, kind in kinds.items():
        table: dict[str, Any] = {
            "kind": kind or infer_column_kind(path, column, distinct_cells[column]),
            "train": str(path),
        }
        table |= {
            split: [*column_flags[split]] for split in ("dev", "test") if split in column_flags
        }
        if text_columns:
            table["text"] = list(text_columns)
        tables[make_task_name(column, [*tables, *reserved_names])] = table | {"label": column}
    return tables


def read_distinct_cells(rows: Iterable[Row], indices: Mapping[str, int]) -> dict[str, set[str]]:
    """Return each column's values, up to as many as there can be classes."""
    distinct_cells: dict[str, set[str]] = {column: set() for column in indices}
    for _, cells in rows if indices else ():
        for column, index in indices.items():
            values = distinct_cells[column]
            if index < len(cells) and cells[index] is not None and len(values) <= MAX_CLASSES:
                values.add(str(cells[index]))
    return distinct_cells


def open_table(path: Path, schema: Schema, encoding: str | None) -> Table:
    """Return the column names and the rows, or raise an error that lists the file's columns."""
    try:
        return read_raw_table(path, partial(find_text_columns, schema=schema), encoding)
    except DataFormatError:
        names, _ = read_raw_table(path, lambda _: None, encoding)  # raises any other error again
    header = list(map(normalize_column_name, names))
    for column in schema.text:
        for part in str(column).split("+"):
            if find_column(header, [column, part]) is None:
                hint = format_column_suggestion(part, names)
                raise UserError(f"--text_column: {path} has no column {part!r}; {hint}")
    raise UserError(f"name the text column of {path} with --text_column: {', '.join(names):.200}")


def format_column_suggestion(column: str, names: Sequence[str]) -> str:
    if "," in column:
        return "separate several columns with spaces"
    return f"{format_suggestion(column, names):.200}"


def find_default_label_column(path: Path, names: list[str]) -> str:
    usual_names = {name for kind in KINDS.values() for name in getattr(kind, "label_names", ())}
    header = list(map(normalize_column_name, names))
    matches = [name for name in usual_names if normalize_column_name(name) in header]
    if len(matches) != 1:
        raise UserError(
            f"name the label column of {path} with --label_column: {', '.join(names):.200}"
        )
    return matches[0]


def split_kind(label: str, header: list[str]) -> tuple[str, str | None]:
    """Split `COLUMN:KIND`, unless a column has that whole name."""
    column, _, kind = label.rpartition(":")
    if not column or find_column(header, [label]) is not None:
        return label, None
    if kind not in KINDS:
        raise UserError(
            f"--label_column {label}: kind {kind!r} is unknown; {format_suggestion(kind, KINDS)}"
        )
    return column, kind


def make_task_name(column: str, reserved_names: Collection[str]) -> str:
    name = re.sub(r"[^\w-]+", "_", column).strip("_")[:48] or "label"
    while name.casefold() in map(str.casefold, reserved_names):
        name += "_"
    return name


def infer_column_kind(path: Path, column: str, cells: Collection[str]) -> str:
    labels = sorted(cell for cell in cells if not is_missing_label(cell, Schema(), ("", "-")))
    if not labels:
        raise UserError(f"--label_column: {column!r} is empty in every row of {path}")
    try:
        return infer_kind(labels)
    except AmbiguousKindError as error:
        description, first_kind, second_kind = error.args
        raise UserError(
            f"{path}: the kind of column {column!r} is ambiguous, as it has {description}; use "
            f"--label_column {column}:{first_kind} or {column}:{second_kind}"
        ) from None
    except ValueError as error:
        raise UserError(f"{path}, column {column!r}: {error}") from None


def infer_kind(labels: Sequence[str]) -> str:
    """Return the kind of a column with these distinct `labels`."""
    numbers = {}
    for label in labels:
        with suppress(ValueError):
            numbers[label] = parse_score(label, ())
    if any(isinstance(parse_container(label), list | dict) for label in labels):
        return infer_list_kind(labels)
    distinct_numbers = set(numbers.values())
    has_many_numbers = len(distinct_numbers) > MAX_INTEGER_CLASSES
    has_fractions = not all(number.is_integer() for number in distinct_numbers)
    if len(numbers) < len(labels):
        kind = infer_name_kind(labels)
        are_mostly_scores = (has_many_numbers or has_fractions) and len(numbers) > len(labels) / 2
        if kind == "classification" and are_mostly_scores:
            name = next(label for label in labels if label not in numbers)
            description = f"both numbers and text such as {name!r:.40}"
            raise AmbiguousKindError(description, "classification", "regression")
        return kind
    comma_parts = {part for label in labels if "," in label for part in label.split(",")}
    if has_fractions and comma_parts and comma_parts <= numbers.keys():
        description = "commas that may separate classes or decimals"
        raise AmbiguousKindError(description, "multi_label", "regression")
    if has_fractions:
        return "regression"
    if has_many_numbers:
        description = f"{len(distinct_numbers):,} different integers"
        raise AmbiguousKindError(description, "classification", "regression")
    return "classification"


def infer_list_kind(labels: Sequence[str]) -> str:
    name_lists = list(map(parse_label_values, labels))
    for label, names in zip(labels, name_lists, strict=True):
        if len(set(names)) < len(names):
            description = f"lists with repeated values, such as {label:.40}"
            raise AmbiguousKindError(description, "tagging", "multi_label")
    return "classification" if all(len(names) == 1 for names in name_lists) else "multi_label"


def infer_name_kind(labels: Sequence[str]) -> str:
    """A separator splits classes if all parts of some label are also labels on their own."""
    pattern = get_separator_pattern(())
    name_lists = {label: parse_label_values(label, pattern) for label in labels}
    single_names = {names[0] for names in name_lists.values() if len(names) == 1}
    compounds = {label: names for label, names in name_lists.items() if len(names) > 1}
    if any(single_names.issuperset(names) for names in compounds.values()):
        return "multi_label"
    counts = Counter(name for names in name_lists.values() for name in set(names))
    for label, names in compounds.items():
        if any(counts[name] > 1 for name in names):
            description = f"labels such as {label!r:.40}, which may be one class or several"
            raise AmbiguousKindError(description, "classification", "multi_label")
    return "classification"
