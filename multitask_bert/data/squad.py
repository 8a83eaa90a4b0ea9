"""Read questions from SQuAD's JSON, CMRC 2018's original JSON, or a table."""

import logging
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from datasets import (
    ID_COLUMN_NAMES,
    MAX_FIELD_LENGTH,
    Example,
    Schema,
    check_row_length,
    find_column,
    normalize_label,
    parse_container,
    parse_score,
    read_table,
    to_text,
)
from multitask_bert.errors import UserError

log = logging.getLogger(__name__)
DEFAULT_COLUMN_NAMES = {
    "question": ("question_text", "question", "query", "query_text"),
    "passage": ("context", "passage", "text"),
    "id": (*ID_COLUMN_NAMES, "question_id", "query_id"),
    "answer": ("answers", "answer_text", "answer"),
    "start": ("index_start", "answer_start"),
    "end": ("index_end", "answer_end"),
    "is_impossible": ("is_impossible",),
}
RawAnswers = list[tuple[Any, int | None]] | None  # the file's (answer, start offset) pairs


def has_questions(path: Path, encoding: str | None) -> bool:
    """Return whether a JSON or Parquet file has a question column and a `context` column."""
    header, _ = read_table(path, None, encoding)
    return "context" in header and find_column(header, DEFAULT_COLUMN_NAMES["question"]) is not None


def read_questions(
    path: Path, schema: Schema, labeled: bool, encoding: str | None
) -> Iterator[Example]:
    relocated_count = 0
    unlocated_ids = []
    for example in read_answer_table(path, schema, labeled, encoding):
        if max(map(len, example.texts)) > MAX_FIELD_LENGTH:
            raise UserError(
                f"{path}: question {example.id} has over {MAX_FIELD_LENGTH:,} characters; split its passage"
            )
        raw_answers: RawAnswers = example.label
        passage = example.texts[1]
        example.group = passage
        example.label = None
        if raw_answers is not None:
            example.label = tuple(
                locate_answer(text, start, passage) for text, start in raw_answers
            )
            for (_, raw_start), (_, start) in zip(raw_answers, example.label, strict=True):
                if start < 0:
                    unlocated_ids.append(example.id)
                elif raw_start not in (None, start):
                    relocated_count += 1
        yield example
    if relocated_count:
        log.info(
            f"{path}: {relocated_count:,} answer(s) did not match their offsets and were found elsewhere"
        )
    if unlocated_ids:
        unique_ids = list(dict.fromkeys(unlocated_ids))
        listed_ids = ", ".join(unique_ids[:10])
        if len(unique_ids) > 10:
            listed_ids += ", ..."
        log.info(
            f"{path}: {len(unlocated_ids):,} answer(s) have no unique match in their passage, so they are "
            f"used in evaluation but not in training: {listed_ids}"
        )


def locate_answer(answer: Any, start: int | None, passage: str) -> tuple[str, int]:
    """Return the answer's text and its offset in `passage`, or -1 if it is absent or ambiguous.

    If `start` is None, the offset is that of the first occurrence.
    """
    text = str(answer)
    if not isinstance(answer, str) and text not in passage:
        text = normalize_label(answer)  # a number that was saved as 147.0
    if start is not None and start >= 0 and passage.startswith(text, start):
        return text, start
    is_unambiguous = start is None or passage.find(text) == passage.rfind(text)
    return text, passage.find(text) if is_unambiguous else -1


def parse_offset(cell: Any) -> int | None:
    offset = parse_score(cell, (), "offset") if to_text(cell) else None
    if offset is not None and not offset.is_integer():
        raise ValueError(f"offset {cell} is not an integer; correct it")
    return None if offset is None else int(offset)


def read_answer_table(
    path: Path, schema: Schema, labeled: bool, encoding: str | None
) -> Iterator[Example]:
    column_names = dict(DEFAULT_COLUMN_NAMES)
    for role, name in zip(DEFAULT_COLUMN_NAMES, schema.text, strict=False):
        column_names[role] = (str(name),)
    if schema.label:
        column_names["answer"] = (str(schema.label),)

    def find_columns(header: list[str]) -> dict[str, int]:
        indices = {}
        for role, names in column_names.items():
            if (index := find_column(header, names)) is not None:
                indices[role] = index
            elif role in ("question", "passage"):
                raise LookupError(" or ".join(map(repr, names)))
        return indices

    header, rows = read_table(path, find_columns, encoding)
    column_indices = find_columns(header)
    has_answers = "answer" in column_indices or {"start", "end"} <= column_indices.keys()
    min_column_count = max(column_indices.values()) + 1
    # Without SQuAD's `answers`, a question is unlabeled. In other columns, null means no answer.
    is_null_unlabeled = "answer" in column_indices and header[column_indices["answer"]] == "answers"
    for row_index, (line_number, cells) in enumerate(rows):
        if not cells:
            continue
        try:
            check_row_length(cells, min_column_count)
            row = {role: cells[index] for role, index in column_indices.items()}
            for role in ("question", "passage"):
                if not isinstance(row[role], str | int):
                    raise ValueError(f"the {role} is {row[role]!r:.40}; use a string")
            question = to_text(row["question"])
            passage = str(row["passage"])  # not stripped: offsets count from its first character
            answers: RawAnswers
            if not (labeled and has_answers):
                answers = None
            elif normalize_label(row.get("is_impossible")).lower() in ("true", "1"):
                answers = []
            elif is_null_unlabeled and row["answer"] is None:
                answers = None
            else:
                answers = parse_answers(row, passage)
        except ValueError as error:
            raise UserError(f"{path}, line {line_number}: {error}") from None
        if answers and "answer" not in column_indices and row_index < 3:
            log.info(f"{path}, line {line_number}: the offsets give the answer {answers[0][0]!r}")
        example_id = to_text(row.get("id")) or str(row_index)
        yield Example(example_id, (question, passage), answers, line_number)


def parse_answer_cell(cell: Any, start: Any) -> list[tuple[Any, int | None]]:
    """Return the answers in a text, in a SQuAD answer object, or in a list of either."""
    match cell:
        case {"text": text}:  # the `datasets` library has a list under each key
            return parse_answer_cell(text, cell.get("answer_start"))
        case dict():
            raise ValueError(f"answer {cell!r:.60} has no key 'text'; use SQuAD's format")
        case list():
            starts = start if isinstance(start, list) else [None] * len(cell)
            if len(starts) != len(cell):
                raise ValueError(
                    f"{len(cell)} answer(s) have {len(starts)} offset(s); correct them"
                )
            return list(chain.from_iterable(map(parse_answer_cell, cell, starts)))
    return [(cell, parse_offset(start))] if to_text(cell) else []


def parse_answers(row: dict[str, Any], passage: str) -> RawAnswers:
    if "answer" in row:
        answer = row["answer"]
        if isinstance(answer, str):  # an answer such as `[1]` can be a span of the passage
            answer = answer.strip()
            if answer == "[]" or answer not in passage:
                answer = parse_container(answer)
        return parse_answer_cell(answer, parse_container(row.get("start")))
    start, end = parse_offset(row.get("start")), parse_offset(row.get("end"))
    if start is None or end is None:
        return None
    if start == end or max(start, end) < 0:
        return []
    if not 0 <= start < end <= len(passage):
        raise ValueError(
            f"offsets {start} to {end} are not a valid range in a passage of {len(passage)} "
            "characters; correct them"
        )
    return [(passage[start:end], start)]
