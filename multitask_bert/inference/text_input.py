"""Reads one text per row of a file, for `embed` and `search`."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from datasets import (
    ID_COLUMN_NAMES,
    Column,
    DataFormatError,
    Example,
    Row,
    Schema,
    find_column,
    find_text_columns,
    is_table,
    normalize_column_name,
    read_examples,
    read_lines,
    read_raw_table,
)
from multitask_bert.errors import UserError
from multitask_bert.inference.columns import ID_NAME_PATTERN, format_cell

USUAL_SCHEMA = Schema(texts=1)  # a column with a usual name, such as `text`


def read_texts(
    path: Path,
    column: str | None,
    specs: Sequence[Schema],
    encoding: str | None,
    flag: str = "--text_column",
) -> list[Example]:
    """Read `column`. The default is a column that the tasks `specs` read, or else a usual one.

    A column that is an index applies to a file without a header. Errors suggest `flag`.
    """
    columns: list[Column]
    if column is None:
        columns = list(dict.fromkeys(name for spec in specs for name in spec.text))
    else:
        columns = [column, int(column)] if column.isdecimal() else [column]
    schemas = [Schema(text=(name,), texts=1) for name in columns if isinstance(name, str)]
    indices = [index for index in columns if isinstance(index, int)]
    fallback = USUAL_SCHEMA if column is None else schemas[0]
    may_be_prose = path.suffix.lower() == ".txt" and column is None
    if may_be_prose and not any(
        is_table(path, option, encoding) for option in [*schemas, fallback]
    ):
        return list(read_lines(path, encoding))
    matches: dict[tuple[int, ...], Schema] = {}  # by the indices of their columns

    def check_header(header: list[str]) -> None:
        for schema in schemas:
            with suppress(LookupError):
                matches.setdefault(tuple(find_text_columns(header, schema)[0]), schema)
        if not matches:
            find_text_columns(header, fallback)

    try:
        names, rows = read_raw_table(path, check_header, encoding)
    except DataFormatError as error:
        if not isinstance(error.__context__, LookupError):
            raise
        if len(indices) == 1:
            return list(read_examples(path, Schema(text=(indices[0],)), None, encoding=encoding))
        expected = " or ".join(repr(schema.text[0]) for schema in schemas) or "'text'"
        raise UserError(f"{path} has no column {expected}; name one with {flag}") from None
    if len(matches) > 1:
        found = " and ".join(repr(schema.text[0]) for schema in matches.values())
        raise UserError(f"{path} has the run's columns {found}; choose one with {flag}")
    schema = next(iter(matches.values()), fallback)
    examples = list(read_examples(path, schema, None, encoding=encoding))
    for example, example_id in zip(examples, read_custom_ids(names, rows), strict=False):
        example.id = example_id
    return examples


def read_custom_ids(names: list[str], rows: Iterable[Row]) -> list[str]:
    """Return the first column such as `ticket_id` that has no duplicates, if `id` is not a column."""
    indices = [index for index, name in enumerate(names) if ID_NAME_PATTERN.fullmatch(name)]
    header = list(map(normalize_column_name, names))
    if not indices or find_column(header, ID_COLUMN_NAMES) is not None:
        return []
    id_rows = [
        [format_cell(cells[index]) if index < len(cells) else "" for index in indices]
        for _, cells in rows
        if cells
    ]
    return next((list(ids) for ids in zip(*id_rows, strict=True) if len(set(ids)) == len(ids)), [])
