"""Read text files and tables into validated examples, including the SST, Quora and STS files.

Reading has three stages: bytes to text (`open_text`), text to rows (`read_table`), and rows to
examples (`read_examples`).
"""

import ast
import codecs
import csv
import json
import logging
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, Literal, TextIO

from pydantic_core import from_json

log = logging.getLogger("multitask_bert.datasets")
ENCODING_SAMPLE_LINES = 2000  # the number of non-ASCII lines that detect_encoding reads
MAX_FIELD_LENGTH = 1_000_000  # the maximum length of a cell, in characters
CHINESE_RANGE = "\u4e00-\u9fff"  # the CJK Unified Ideographs, for a regex character class
ENCODINGS = [  # what editors and Excel write
    *(f"cp{code_page}" for code_page in (874, 932, 949, *range(1250, 1257))),
    *("gb18030", "big5", "euc-jp", "koi8-r"),
]
WINDOWS_1252_WEIGHT = 2  # `£20` alone scores as high in Windows-1250, as `Ł20`
SINGLE_TEXT_COLUMN_NAMES = ["sentence", "text", "review", "content"]
PAIR_COLUMN_NAMES = [
    ("sentence1", "sentence2"),
    ("question1", "question2"),
    ("premise", "hypothesis"),
    ("sentence_a", "sentence_b"),
    ("text1", "text2"),
    ("text_a", "text_b"),
    ("question", "sentence"),
    ("#1 String", "#2 String"),
]
ID_COLUMN_NAMES = ["id", "pair_id", "test_id", "idx", "index"]
FALLBACK_LABEL_COLUMN_NAMES = ["labels", "quality"]  # used if no other label column exists
NESTED_RECORD_KEYS = {"paragraphs", "qas", "annotations"}  # see `flatten_record`
# What R, pandas, Excel and databases write for a missing value.
MISSING_VALUES = {"NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", r"\N"}
# A string or number in a Python literal, and the whitespace with which NumPy separates two.
LITERAL_ITEM_PATTERN = re.compile(
    r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[\w.+-]++)(\s+(?=['"\w.-]))?"""
)

Column = str | int  # a name, or a zero-based index in a file without a header
Row = tuple[int, Sequence[Any]]  # a line number and its cells; an empty row has no cells
Table = tuple[list[str], Iterator[Row]]  # the column names and the rows
Record = tuple[int, Any]  # a line number, or a one-based index in a JSON document, and an object
HeaderCheck = Callable[[list[str]], object]  # raises LookupError with the missing column's name


class DataFormatError(Exception):
    """A data file is missing or malformed. The message names the file, the line and the fix."""


@dataclass(slots=True)
class Example:
    id: str
    texts: tuple[str, ...]
    label: Any = None
    line: int = 0
    group: str = ""  # a passage or document, whose examples must all be in the same split


@dataclass(frozen=True)
class Schema:
    """A table's text and label columns, and the valid label values."""

    text: tuple[Column, ...] = ()  # if empty, search for the default column names
    label: Column | None = None
    usual_label: str = ""  # the preferred label column if `label` is None
    texts: int | None = None  # the number of text columns to search for
    labels: tuple[str, ...] = ()  # the classes; if empty, those of the training file
    range: tuple[float, ...] = ()  # the minimum and maximum score


SST = Schema(texts=1, usual_label="sentiment", labels=("0", "1", "2", "3", "4"))
QUORA = Schema(texts=2, usual_label="is_duplicate", labels=("0", "1"))
STS = Schema(texts=2, usual_label="similarity", range=(0.0, 5.0))


def load_multitask_data(
    sentiment_filename: str | Path,
    paraphrase_filename: str | Path,
    similarity_filename: str | Path,
    split: str = "train",
) -> tuple[list[Example], list[Example], list[Example]]:
    """Return the SST, Quora and STS examples. Those of the `test` split have no labels."""
    return (
        load_sentiment_data(sentiment_filename, split),
        load_paraphrase_data(paraphrase_filename, split),
        load_similarity_data(similarity_filename, split),
    )


def load_sentiment_data(filename: str | Path, split: str = "train") -> list[Example]:
    """Return examples of one text, with a label from 0 to 4."""
    return load_examples(filename, split, SST, lambda cell: int(parse_class(cell, SST.labels)))


def load_paraphrase_data(filename: str | Path, split: str = "train") -> list[Example]:
    """Return examples of two texts, with the label 0 or 1."""
    return load_examples(filename, split, QUORA, lambda cell: int(parse_class(cell, QUORA.labels)))


def load_similarity_data(filename: str | Path, split: str = "train") -> list[Example]:
    """Return examples of two texts, with a score from 0 to 5."""
    return load_examples(filename, split, STS, lambda cell: parse_score(cell, STS.range))


def load_examples(
    filename: str | Path, split: str, schema: Schema, parse_label: Callable[[Any], Any]
) -> list[Example]:
    """Return the file's examples. Unless `split` is `test`, rows without a label are skipped."""
    if split not in ("train", "dev", "test"):
        raise ValueError(f"split cannot be {split!r}; use 'train', 'dev' or 'test'")
    if split == "test":
        return list(read_examples(Path(filename), schema, None))
    examples = read_examples(Path(filename), schema, parse_label, ["label"])
    if labeled_examples := [example for example in examples if example.label is not None]:
        return labeled_examples
    raise DataFormatError(f"{filename} has no labels in a column {schema.usual_label!r}; add them")


# Stage 1: bytes to text.


@lru_cache
def detect_encoding(path: Path, _mtime_ns: int, _file_size: int) -> str:
    """Return the file's most likely encoding. The other parameters are only the cache key."""
    with path.open("rb") as file:
        if (prefix := file.read(4)) in (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE):
            return "utf-32"
        if prefix[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
            return "utf-16"
        file.seek(0)
        lines = iter(partial(file.readline, 1 << 16), b"")
        non_ascii_lines = (line for line in lines if not line.isascii())
        sample = b"".join(islice(non_ascii_lines, ENCODING_SAMPLE_LINES))
    # UTF-8 with a few invalid bytes must fail to decode. Another encoding would corrupt every row.
    valid_bytes = sample.decode("utf-8", "ignore").encode()
    invalid_count = len(sample) - len(valid_bytes)
    valid_count = len(valid_bytes.decode()) - len(valid_bytes.decode("ascii", "ignore"))
    if valid_count >= invalid_count:
        return "utf-8"
    import chardet

    results = chardet.detect_all(
        sample, max_bytes=len(sample), ignore_threshold=True, include_encodings=ENCODINGS
    )
    weights = {"Windows-1252": WINDOWS_1252_WEIGHT}
    best = max(
        results, key=lambda result: result["confidence"] * weights.get(result["encoding"] or "", 1)
    )
    encoding = best["encoding"] or "utf-8"
    log.info(f"{path}: read as {encoding}; if that is wrong, set --encoding")
    return encoding


@contextmanager
def open_text(path: Path, encoding: str | None = None) -> Iterator[TextIO]:
    """Open a text file in `encoding`, or else in the detected one, regardless of the locale."""
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".docx", ".zip", ".gz"):
        raise DataFormatError(
            f"{path} is not a text file; extract it, or save it as CSV or plain text"
        )
    try:
        encoding = encoding or detect_encoding(path, path.stat().st_mtime_ns, path.stat().st_size)
        is_utf8 = codecs.lookup(encoding).name == "utf-8"
        with path.open(encoding="utf-8-sig" if is_utf8 else encoding, newline="") as file:
            yield file
    except UnicodeError:
        raise DataFormatError(
            f"{path}, line {find_undecodable_line(path, str(encoding))} cannot be decoded as "
            f"{encoding}; correct it, or set --encoding"
        ) from None
    except OSError as error:
        raise DataFormatError(f"{path}: {error.strerror}; check the path") from None


def find_undecodable_line(path: Path, encoding: str) -> int:
    with suppress(UnicodeError), path.open(encoding=encoding, errors="replace") as file:
        return next((number for number, line in enumerate(file, 1) if "\ufffd" in line), 1)
    return 1  # UTF-16 without a byte-order mark


def read_first_lines(path: Path, encoding: str | None) -> list[tuple[int, str]]:
    """Return the first 30 lines that hold more than separators, each with its line number."""
    with open_text(path, encoding) as file:
        lines = ((number, line) for number, line in enumerate(file, 1) if line.strip(",;\t\r\n "))
        return list(islice(lines, 30))


# Stage 2: text to rows.


def detect_format(path: Path, encoding: str | None) -> Literal["parquet", "json", "text"]:
    """Return the file's format, from its content. `json` includes JSON Lines."""
    with open_text(path, "latin-1") as file:
        if file.read(5) == "PAR1\x15":  # the magic number and the start of the first page header
            return "parquet"
    with open_text(path, encoding) as file:
        prefix = file.read(4096).lstrip()
    if path.suffix.lower() not in (".json", ".jsonl"):
        with suppress(ValueError, RecursionError):
            _, end_index = json.JSONDecoder().raw_decode(prefix)
            if re.match(r"[ \t,]*[^\s,{]", prefix[end_index:]):
                return "text"  # the first line continues after a JSON value
    return "json" if re.match(r'(\[\s*)?\{\s*["}]', prefix) else "text"


def read_table(path: Path, check_header: HeaderCheck | None, encoding: str | None = None) -> Table:
    """Return `read_raw_table`'s table, with normalized column names."""
    names, rows = read_raw_table(path, check_header, encoding)
    return list(map(normalize_column_name, names)), rows


def read_raw_table(
    path: Path, check_header: HeaderCheck | None, encoding: str | None = None
) -> Table:
    """Return the table in a delimited, JSON, JSON Lines or Parquet file.

    The header is the first line that passes `check_header`. If `check_header` is None, a delimited
    file has no header.
    """
    file_format = detect_format(path, encoding)
    try:
        if file_format == "parquet":
            header, rows = read_parquet(path)
        elif file_format == "json":
            header, rows = read_json_table(path, encoding)
        else:
            header, rows = read_delimited(path, check_header, encoding)
        if check_header:
            check_header(list(map(normalize_column_name, header)))
    except LookupError as error:
        raise DataFormatError(
            f"{path}, line 1: no column {error.args[0]}; rename the column, "
            "or train with a task file that sets `text`"
        ) from None
    return header, rows


def read_parquet(path: Path) -> Table:
    try:
        from pyarrow.parquet import ParquetFile

        file = ParquetFile(path)
    except ImportError:
        raise DataFormatError(
            f"{path}: reading Parquet requires pyarrow; run `pip install pyarrow`"
        ) from None
    except (OSError, ValueError):
        raise DataFormatError(f"{path} is not valid Parquet; write it again") from None
    rows = (list(row.values()) for batch in file.iter_batches() for row in batch.to_pylist())
    return file.schema_arrow.names, enumerate(rows, 1)


def parse_json(text: str, path: Path, line_number: int = 1) -> Any:
    try:
        return from_json(text)  # several times as fast
    except (TypeError, ValueError):  # json accepts more, such as lone surrogates, or names the line
        pass
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise DataFormatError(
            f"{path}, line {line_number + error.lineno - 1}: invalid JSON ({error.msg})"
        ) from None
    except (RecursionError, ValueError):
        raise DataFormatError(
            f"{path}, line {line_number}: JSON is nested too deeply or has a number with too many digits"
        ) from None


def read_json_records(path: Path, encoding: str | None) -> Iterator[Record]:
    """Yield the objects of a JSON Lines file or of a JSON document."""
    with open_text(path, encoding) as file:
        lines = ((number, line) for number, line in enumerate(file, 1) if line.strip())
        first_lines = list(islice(lines, 2))
        if len(first_lines) == 2 and re.fullmatch(r"\s*\{.*\}\s*", first_lines[0][1]):
            for number, line in chain(first_lines, lines):
                record = parse_json(line.strip().lstrip("\ufeff"), path, number)
                if isinstance(record, dict) and NESTED_RECORD_KEYS.isdisjoint(record):
                    yield number, record
                else:
                    yield from ((number, flat_record) for flat_record in flatten_record(record))
            return
        file.seek(0)
        document = parse_json(file.read(), path)
    records = chain.from_iterable(map(flatten_record, list_document_records(document)))
    yield from enumerate(records, 1)


def list_document_records(document: Any) -> list[Any]:
    """Return the records of an array, of a `data` array, or of a layout of pandas' `to_json`."""
    if isinstance(document, list):
        return document
    if isinstance(rows := document.get("data"), list):
        if isinstance(columns := document.get("columns"), list):  # orient="split"
            return [
                dict(zip(columns, row, strict=False)) if isinstance(row, list) else row
                for row in rows
            ]
        return rows
    if not document or not all(isinstance(value, dict) for value in document.values()):
        return [document]
    if all(map(str.isdigit, document)):  # orient="index"
        return list(document.values())
    row_keys = dict.fromkeys(chain.from_iterable(document.values()))  # orient="columns"
    return [{name: cells.get(key) for name, cells in document.items()} for key in row_keys]


def flatten_record(record: Any) -> Iterator[Any]:
    """Yield the flat records in a SQuAD article or paragraph or a Label Studio task, or `record`."""
    match record:
        case {"paragraphs": [{"qas": _}, *_]} | {"paragraphs": [], "title": _}:
            yield from chain.from_iterable(map(flatten_record, record["paragraphs"]))
        case {"qas": list(questions)}:
            defaults = {"answers": None, "is_impossible": None}
            defaults["context"] = record.get("context_text", record.get("context"))
            yield from (defaults | item if isinstance(item, dict) else item for item in questions)
        case {"data": dict(columns), "annotations": list(annotations)}:
            cells = {"id": record["id"]} if "id" in record else {}
            for annotation in annotations:  # the last annotation takes precedence
                match annotation:
                    case {"result": list(results)} if not annotation.get("was_cancelled"):
                        cells |= dict(filter(None, map(parse_label_studio_result, results)))
            yield columns | cells
        case _:
            yield record


def parse_label_studio_result(result: Any) -> tuple[str, Any] | None:
    """Return the column name and the cell of a choice, rating or number."""
    match result:
        case {"from_name": str(name), "type": str(result_type), "value": dict(value)}:
            return None if "start" in value else (name, value.get(result_type))
    return None


def read_json_table(path: Path, encoding: str | None) -> Table:
    """Return JSON objects as a table, whose columns are the keys of all the objects."""
    keys: dict[Any, Any] = {}
    for line_number, record in read_json_records(path, encoding):
        if not isinstance(record, dict):
            raise DataFormatError(
                f"{path}, line {line_number}: {type(record).__name__} is not a JSON object; "
                "use one object per example"
            )
        keys |= record
    spellings: dict[str, str] = {}  # the first of each normalized name
    for key in keys:
        spellings.setdefault(normalize_column_name(key), str(key))

    def iterate_rows() -> Iterator[Row]:
        has_one_spelling = len(spellings) == len(keys)
        for line_number, record in read_json_records(path, encoding):
            if has_one_spelling:
                yield line_number, list(map(record.get, keys))
                continue
            cells = {normalize_column_name(key): value for key, value in record.items()}
            yield line_number, list(map(cells.get, spellings))

    return list(spellings.values()), iterate_rows()


def read_delimited(path: Path, check_header: HeaderCheck | None, encoding: str | None) -> Table:
    first_lines = read_first_lines(path, encoding)
    if not first_lines:
        raise DataFormatError(f"{path} is empty; use a file with examples")
    csv.field_size_limit(MAX_FIELD_LENGTH)
    for line_number, line in first_lines:
        if len(line) > 10 * MAX_FIELD_LENGTH:
            raise DataFormatError(
                f"{path}, line {line_number}: a field is longer than {MAX_FIELD_LENGTH:,} "
                "characters; split it"
            )
    if check_header:
        header_line_number, separator, names = find_header(first_lines, check_header)
        column_count = len(names)
    else:
        header_line_number, names = 0, []
        separator, column_count = find_separator([line for _, line in first_lines], path.suffix)
    header = list(map(normalize_column_name, names))
    header_line = dict(first_lines).get(header_line_number, "")
    header_names = {name.strip().lower() for name in names} if column_count > 1 else set()

    def iterate_rows(quoted: bool) -> Iterator[Row]:
        with open_text(path, encoding) as file:
            reader = csv.reader(
                islice(file, header_line_number, None),
                delimiter=separator if column_count > 1 else "\x1f",  # one column is never split
                quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
                skipinitialspace=f"{separator} " in header_line,  # otherwise a space is text
                strict=True,
            )
            line_number = header_line_number + 1
            try:
                for cells in reader:
                    if len(cells) > column_count and "".join(cells[column_count:]).strip():
                        raise csv.Error(f"{len(cells)} fields where {column_count} are expected")
                    if any(map(str.strip, cells)):
                        last_cell = cells[-1].strip().lower()
                        is_header = last_cell in header_names and repeats_header(cells)
                        yield line_number, () if is_header else cells
                    elif len(cells) > 1 or column_count == 1:  # otherwise it is a blank line
                        yield line_number, ()
                    line_number = header_line_number + reader.line_num + 1
            except csv.Error as error:
                raise DataFormatError(
                    f"{path}, line {line_number}: {error}; check its quotes and separators"
                ) from None

    def repeats_header(cells: list[str]) -> bool:
        row_names = list(map(normalize_column_name, cells))
        if row_names != header and sorted(row_names) == sorted(header):
            raise csv.Error("the header is repeated with its columns in another order")
        return row_names == header

    def count_rows(quoted: bool) -> int:
        """Return the number of non-empty rows, or -1 if one is invalid."""
        row_count = 0
        try:
            for _, cells in iterate_rows(quoted):
                if not quoted and 0 < len(cells) < column_count:
                    return -1
                row_count += bool(cells)
        except DataFormatError:
            return -1
        return row_count

    def is_quoted() -> bool:
        """Return whether quotes enclose fields. In an unquoted file, as in GLUE, they are text."""
        has_quote = has_escaped_quote = False
        with open_text(path, encoding) as file:
            while block := file.read(1 << 20):
                has_quote |= '"' in block
                has_escaped_quote |= '""' in block
        if not has_quote:
            return True
        quoted_row_count = count_rows(quoted=True)
        # In unquoted TSV, a pair of quotes on different lines is valid CSV that merges rows.
        may_merge_rows = separator == "\t" and column_count > 1 and not has_escaped_quote
        if quoted_row_count < 0:
            return count_rows(quoted=False) < 0
        if may_merge_rows and count_rows(quoted=False) > quoted_row_count:
            return has_multiline_fields()
        return True

    def has_multiline_fields() -> bool:
        """Return whether a TSV file that is valid both quoted and unquoted is from `csv.writer`."""
        with open_text(path, encoding) as file:
            text = "".join(islice(file, header_line_number, None))
        unquoted_text = re.sub(r'(?<![^\t\r\n])"[^"]*"', "\t", text)
        if '"' in unquoted_text:
            return False  # `csv.writer` encloses every field that contains a quote
        if set(re.findall(r"\r\n?|\n", text)) > set(re.findall(r"\r\n?|\n", unquoted_text)):
            return True  # a field has a line break that is not the row terminator
        line_number = next(
            number for number, cells in iterate_rows(True) if re.search("[\r\n]", "".join(cells))
        )
        raise DataFormatError(
            f"{path}, line {line_number}: a quote may be text or start a multi-line field; "
            "write the file with every field quoted, or as JSON Lines"
        )

    return names, iterate_rows(quoted='"' in header_line or is_quoted())


def find_header(
    first_lines: list[tuple[int, str]], check_header: HeaderCheck
) -> tuple[int, str, list[str]]:
    """Return the header's last line number, the separator and the names, skipping title lines."""
    last_error = LookupError()
    for index, (_, line) in enumerate(first_lines):
        for separator in sorted("\t,;|", key=line.count, reverse=True):
            names, line_count = split_header([text for _, text in first_lines[index:]], separator)
            try:
                check_header(list(map(normalize_column_name, names)))
                return first_lines[index + line_count - 1][0], separator, names
            except LookupError as error:
                last_error = error
    raise last_error


def split_header(lines: list[str], separator: str) -> tuple[list[str], int]:
    """Return the cells of the first row in `lines`, and the number of lines that it spans."""
    if '"' not in lines[0] or len(lines[0]) >= MAX_FIELD_LENGTH:
        return [name.strip() for name in lines[0].split(separator)], 1
    with suppress(csv.Error):
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
        return next(reader), reader.line_num
    return next(csv.reader(lines[:1], delimiter=separator, skipinitialspace=True)), 1


def find_separator(lines: list[str], suffix: str) -> tuple[str, int]:
    """Return the separator and the column count of a file without a header."""
    column_counts = {}
    for separator in "\t;,":
        counts = set()
        reader = csv.reader(lines, delimiter=separator, strict=True)
        try:
            for cells in reader:
                counts.add(len(cells))
        except csv.Error as error:
            if "end of data" not in str(error):  # a field may continue after `lines`
                counts = {line.count(separator) + 1 for line in lines if separator == "\t"}
        if len(counts) == 1 and min(counts) > 1:
            column_counts[separator] = min(counts)
    has_decimal_commas = all(re.search(r"(^|;)-?\d+,\d+\s*(;|$)", line) for line in lines)
    is_tie = column_counts.get(";") == column_counts.get(",")
    if is_tie and suffix.lower() == ".csv" and not has_decimal_commas:
        column_counts.pop(";", None)
    if column_counts:
        return next(iter(column_counts.items()))
    separator = next((mark for mark in "\t;" if all(mark in line for line in lines)), ",")
    return separator, lines[0].count(separator) + 1


# Stage 3: rows to examples.


def read_examples(
    path: Path,
    schema: Schema,
    parse_label: Callable[[Any], Any] | None,
    label_names: Sequence[str] = (),
    encoding: str | None = None,
    unlabeled_values: Sequence[str] = ("", "-"),
) -> Iterator[Example]:
    """Yield a table's examples in order. A row with a missing label or text has the label None.

    `parse_label` raises ValueError for an invalid cell; if it is None, labels are not read. The
    label column is the schema's, or else the one among `label_names`.
    """
    if any(isinstance(column, int) for column in schema.text):
        header, rows = read_table(path, None, encoding)
        text_columns = [[int(column)] for column in schema.text]
    else:
        header, rows = read_table(path, partial(find_text_columns, schema=schema), encoding)
        text_columns = find_text_columns(header, schema)
    label_index = find_label_column(path, header, schema, label_names) if parse_label else None
    id_index = find_column(header, ID_COLUMN_NAMES)
    min_column_count = max([*chain(*text_columns), label_index or 0, id_index or 0]) + 1

    def parse_label_cell(cell: Any) -> Any:
        if not parse_label or is_missing_label(cell, schema, unlabeled_values):
            return None
        return parse_label(cell)

    parse_label_text = lru_cache(maxsize=10_000)(parse_label_cell)
    for row_index, (line_number, cells) in enumerate(rows):
        if not cells:
            continue  # it keeps its index, so that the ids match the file's rows
        try:
            check_row_length(cells, min_column_count)
            text_cells = [join_cells(cells, indices) for indices in text_columns]
            texts = tuple(map(to_text, text_cells))
            example_id = str(row_index) if id_index is None else to_text(cells[id_index])
            example = Example(example_id, texts, None, line_number)
            has_text = all(texts) or (any(texts) and None not in text_cells)
            if label_index is not None and has_text:
                cell = cells[label_index]
                parse = parse_label_text if isinstance(cell, str) else parse_label_cell
                example.label = parse(cell)
        except ValueError as error:
            raise DataFormatError(f"{path}, line {line_number}: {error}") from None
        yield example


def join_cells(cells: Sequence[Any], indices: list[int]) -> Any:
    """Return the only cell at `indices`, or else their non-empty texts, one per line."""
    if len(indices) == 1:
        return cells[indices[0]]
    return "\n".join(filter(None, [to_text(cells[index]) for index in indices]))


def check_row_length(cells: Sequence[Any], min_column_count: int) -> None:
    if len(cells) < min_column_count:
        raise ValueError(
            f"{len(cells)} columns where {min_column_count} are required; complete the row"
        )


def read_lines(path: Path, encoding: str | None, schema: Schema | None = None) -> Iterator[Example]:
    """Yield one example per non-blank line, with its zero-based line index as the id.

    A table with the text columns of `schema` is read as a table instead.
    """
    if schema and is_table(path, schema, encoding):
        yield from read_examples(path, schema, None, encoding=encoding)
        return
    with open_text(path, encoding) as file:
        for line_number, line in enumerate(file, 1):
            if len(text := line.strip()) > MAX_FIELD_LENGTH:
                raise DataFormatError(
                    f"{path}, line {line_number}: {len(text):,} characters exceed the limit of "
                    f"{MAX_FIELD_LENGTH:,}; split the line"
                )
            if text:
                yield Example(str(line_number - 1), (text,), line=line_number)


def is_table(path: Path, schema: Schema, encoding: str | None) -> bool:
    """Return whether a file is a table, as opposed to prose that may contain a column's name."""
    if detect_format(path, encoding) != "text":
        return True
    lines = read_first_lines(path, encoding)
    try:
        _, separator, names = find_header(lines[:1], partial(find_text_columns, schema=schema))
    except LookupError:
        return False
    if len(names) == 1:
        return names[0].islower() or names[0] in schema.text
    if separator == "\t" or f"{separator} " not in lines[0][1]:
        return True
    is_prose = any(" " in name for name in names)
    return not is_prose and all(line.count(separator) >= len(names) - 1 for _, line in lines)


def to_text(cell: Any) -> str:
    """Return a cell as stripped text, which is empty for null and NaN."""
    text = "" if cell is None or cell != cell else str(cell).strip()
    if len(text) > MAX_FIELD_LENGTH:
        raise ValueError(
            f"a field has {len(text):,} characters, but the limit is {MAX_FIELD_LENGTH:,}; split it"
        )
    return text


class LiteralNormalizer(ast.NodeTransformer):
    """Replaces a call such as `array([1], dtype=int32)` with its argument, and `nan` with NaN."""

    def visit_Name(self, node: ast.Name) -> Any:
        return ast.Constant(math.nan) if node.id == "nan" else node

    def visit_Call(self, node: ast.Call) -> Any:
        return self.visit(node.args[0]) if node.args else node


def parse_container(cell: Any) -> Any:
    """Return the list or dict that `cell` serializes as JSON, Python or NumPy, or else `cell`."""
    if not isinstance(cell, str) or not (text := to_text(cell)).startswith(("[", "(", "{")):
        return cell
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    source = LITERAL_ITEM_PATTERN.sub(lambda item: f"{item[1]}," if item[2] else item[1], text)
    with suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        value = ast.literal_eval(LiteralNormalizer().visit(ast.parse(source, mode="eval")))
        if isinstance(value, list | tuple | set | dict):
            return value if isinstance(value, dict) else list(value)
    return cell


def parse_label_values(cell: Any, separator_pattern: str = "") -> list[str]:
    """Return the values in a label cell: a list's items, or text split at `separator_pattern`."""
    match parse_container(cell):
        case {"choices": list(values)} | list(values):  # Label Studio writes `choices`
            pass
        case "set()":
            values = []
        case str(text) if separator_pattern:
            is_enclosed = re.fullmatch(r"\[.*\]|\([^()]*\)|\{.*\}", text := text.strip())
            parts = re.split(separator_pattern, text[1:-1] if is_enclosed else text)
            values = [part.strip().strip("'\"") for part in parts]
        case value:
            values = [value]
    if any(isinstance(value, list | tuple | dict) for value in values):
        raise ValueError(f"label {str(cell)[:60]} is nested; use a value or a flat list of values")
    return [name for name in map(normalize_label, values) if name]


def parse_label_value(cell: Any) -> str:
    """Return the only value in a label cell."""
    values = parse_label_values(cell)
    if len(values) != 1:
        raise ValueError(
            f"label {str(cell)[:60]} has {len(values)} values, but this task takes one; "
            'correct it, or use kind = "multi_label"'
        )
    return values[0]


def is_missing_label(cell: Any, schema: Schema, unlabeled_values: Sequence[str]) -> bool:
    """Return whether `cell` marks a row as unlabeled. A name in `schema.labels` never does."""
    if cell is None or cell != cell:  # null or NaN
        return True
    try:
        name, *other_names = parse_label_values(cell) or [""]
    except ValueError:
        return False  # the task's own parser accepts or rejects a nested label
    if other_names or name in schema.labels:
        return False
    if name == "-1":  # the `datasets` library's marker, unless it can be a valid label
        return bool(schema.labels or (schema.range and schema.range[0] > -1))
    return name in unlabeled_values or name in MISSING_VALUES


def normalize_label(cell: Any) -> str:
    """Return a class name in its stored form: `1.0` and `1,0` become `1`."""
    name = to_text(cell)
    integer_match = re.fullmatch(r"(-?\d+)[.,]0{1,2}", name)
    return integer_match[1] if integer_match else name


def fold_label(name: str) -> str:
    """Return what the spellings of one class share, in any letter case or Unicode composition."""
    return unicodedata.normalize("NFC", name).casefold()


def parse_class(cell: Any, classes: Sequence[str]) -> str:
    """Return the class that matches `cell`, ignoring case. Empty `classes` accepts any name."""
    name = cell if cell in classes else parse_label_value(cell)
    if not classes or name in classes:
        return name
    for class_name in classes:
        if fold_label(class_name) == fold_label(name):
            return class_name
    raise ValueError(f"label {name[:40]!r} is unknown; use one of {', '.join(classes[:20])}")


def parse_score(cell: Any, bounds: Sequence[float], value_name: str = "score") -> float:
    text = parse_label_value(cell) if isinstance(parse_container(cell), list) else to_text(cell)
    minimum, maximum = bounds or (-math.inf, math.inf)
    if re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", text) and maximum >= 1000:
        raise ValueError(
            f"the comma in {text!r} may separate decimals or thousands; use a decimal point or no separator"
        )
    try:
        score = float(text.replace(",", "."))
    except ValueError:
        score = math.nan
    if not math.isfinite(score):
        raise ValueError(
            f"{value_name} {text[:40]!r} is not a number; correct it or leave it empty"
        )
    if not minimum <= score <= maximum:
        raise ValueError(f"score {text} is out of range; use {minimum:g} to {maximum:g}")
    return score


@lru_cache(maxsize=1024)
def normalize_column_name(name: Any) -> str:
    """Case-fold a column name, and remove its whitespace, underscores, hyphens and quotes."""
    return re.sub(r'[\s\ufeff"_-]', "", str(name)).casefold()


def find_column(header: list[str], names: Iterable[Any]) -> int | None:
    """Return the index of the first of `names` that is in the normalized `header`, or None."""
    for name in map(normalize_column_name, names):
        if name in header:
            return header.index(name)
    return None


def find_text_columns(header: list[str], schema: Schema) -> list[list[int]]:
    """Return each text's column indices, or raise LookupError with the expected names."""

    def split_name(name: Column) -> list[Column]:
        """`subject+body` joins two columns, unless one column has that name."""
        return [name] if normalize_column_name(name) in header else [*str(name).split("+")]

    candidates: list[tuple[Column, ...]]
    if schema.text:
        candidates = [schema.text]
    else:
        defaults = [*PAIR_COLUMN_NAMES, *((name,) for name in SINGLE_TEXT_COLUMN_NAMES)]
        candidates = [names for names in defaults if schema.texts in (None, len(names))]
    for names in candidates:
        groups = [list(map(normalize_column_name, split_name(name))) for name in names]
        if all(part and part in header for part in chain(*groups)):
            return [list(map(header.index, group)) for group in groups]
    expected_names = candidates[0] if schema.text or schema.texts else ("text",)
    raise LookupError(" and ".join(map(repr, expected_names)))


def find_label_column(
    path: Path, header: list[str], schema: Schema, label_names: Sequence[str]
) -> int | None:
    if isinstance(schema.label, int):
        return schema.label
    fallback_names = [] if schema.label else FALLBACK_LABEL_COLUMN_NAMES
    if schema.label or (schema.usual_label and normalize_column_name(schema.usual_label) in header):
        label_names = [schema.label or schema.usual_label]
    matches = [name for name in label_names if normalize_column_name(name) in header]
    if len(matches) > 1:
        raise DataFormatError(
            f"{path}: {' and '.join(matches)} could each be the label; set `label` to one of them"
        )
    return find_column(header, matches or fallback_names)
