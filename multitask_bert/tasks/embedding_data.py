"""An embedding task's data: its four layouts, their reader, and the texts that a loss compares.

An example has one text or two. Its label is a score, or else `True` for a plain sentence or a
positive pair, or else `(negative,)` for a positive pair with a hard negative.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import datasets
from datasets import Column, Example
from multitask_bert.data.corpus import normalize_text
from multitask_bert.errors import UserError
from multitask_bert.tasks.spec import TaskSpec

log = logging.getLogger(__name__)
Layout = Literal["scored pairs", "0/1 pairs", "positive pairs", "plain sentences"]
POSITIVE_COLUMN_NAMES = [  # of positive pairs and triplets
    ("anchor", "positive", "negative"),
    ("query", "positive", "negative"),
    ("sent0", "sent1", "hard_neg"),
    ("anchor", "positive"),
    ("query", "positive"),
    ("query", "passage"),
    ("query", "answer"),
    ("question", "answer"),
]
LABEL_COLUMN_NAMES = (
    *("label", "score", "similarity", "relatedness_score"),
    *("is_duplicate", "gold_label"),
)
NAMED_LABELS = {"true": 1.0, "false": 0.0, "entailment": 1.0, "contradiction": 0.0, "neutral": None}


def find_text_columns(header: list[str], spec: TaskSpec) -> tuple[Column, ...]:
    """Return the names of the text columns, or raise LookupError with the expected ones.

    Once the task is fitted, a file need not have the `text` columns of the training files.
    """
    candidates: list[tuple[Column, ...]] = [spec.text] if spec.text else []
    if spec.learned or not spec.text:
        candidates += [*POSITIVE_COLUMN_NAMES, *datasets.PAIR_COLUMN_NAMES]
        candidates += [(name,) for name in datasets.SINGLE_TEXT_COLUMN_NAMES]
    for names in candidates:
        with suppress(LookupError):
            datasets.find_text_columns(header, datasets.Schema(text=names))
            return names
    raise LookupError(" and ".join(map(repr, spec.text or ("anchor", "positive"))))


def read_header(
    path: Path, spec: TaskSpec, encoding: str | None
) -> tuple[list[str], tuple[Column, ...]]:
    """Return the header and the text columns. A .txt file of plain sentences has neither."""
    if any(isinstance(column, int) for column in spec.text):
        return [], spec.text
    may_be_plain = path.suffix.lower() == ".txt" and len(spec.text) < 2
    try:
        header, _ = datasets.read_table(path, partial(find_text_columns, spec=spec), encoding)
    except datasets.DataFormatError:
        if may_be_plain:
            return [], ()
        raise
    columns = find_text_columns(header, spec)
    if may_be_plain and not datasets.is_table(path, datasets.Schema(text=columns), encoding):
        return [], ()
    return header, columns


def read_embedding_examples(
    path: Path, spec: TaskSpec, labeled: bool, encoding: str | None
) -> Iterator[Example]:
    """Yield the examples of a table, or of a .txt file with one sentence per line."""
    header, columns = read_header(path, spec, encoding)
    schema = replace(spec, text=columns)
    reads_labels = False
    if labeled and len(columns) == 2:
        label_index = datasets.find_label_column(path, header, schema, LABEL_COLUMN_NAMES)
        reads_labels = label_index is not None or spec.label is not None
        if not reads_labels and columns not in POSITIVE_COLUMN_NAMES:
            # Training pairs are then positives, also when a resumed run reads them after `fit`.
            # Other pairs are unlabeled if the task's pairs have labels.
            is_train_file = path in map(Path, spec.train)
            reads_labels = not is_train_file and bool(spec.learned.get("score_range"))
            if is_train_file and not spec.learned:
                warn_about_unused_columns(path, header, columns)
    if columns:
        parse = partial(parse_label, bounds=spec.range) if reads_labels else None
        examples = datasets.read_examples(path, schema, parse, LABEL_COLUMN_NAMES, encoding)
    else:
        examples = datasets.read_lines(path, encoding)
    for example in examples:
        reject_text_lists(path, example)
        negatives = tuple(filter(None, example.texts[2:]))
        example.texts = example.texts[:2]
        if not all(example.texts):
            example.label = None
        elif labeled and not reads_labels:
            example.label = negatives or True
        yield example


def reject_text_lists(path: Path, example: Example) -> None:
    """A cell with a list of positives or negatives would be read as the list's `repr`."""
    for text in example.texts[1:]:
        match datasets.parse_container(text):
            case [str(), *_]:
                raise datasets.DataFormatError(
                    f"{path}, line {example.line}: {text[:60]} is a list of texts; write one row "
                    "for each positive or negative"
                )


def warn_about_unused_columns(path: Path, header: list[str], columns: Sequence[Column]) -> None:
    """A label column with an unusual name would turn every negative pair into a positive."""
    used_names = map(datasets.normalize_column_name, [*columns, *datasets.ID_COLUMN_NAMES, ""])
    if set(header) - set(used_names):
        log.warning(
            f"warning: {path} has no label column with a usual name, so every pair is a positive; "
            "if another column has the labels, name it with `label`"
        )


def parse_label(cell: Any, bounds: Sequence[float]) -> float | None:
    name = datasets.to_text(cell).casefold()
    return NAMED_LABELS[name] if name in NAMED_LABELS else datasets.parse_score(cell, bounds)


def list_scores(examples: Sequence[Example]) -> list[float]:
    return [example.label for example in examples if isinstance(example.label, float)]


def is_positive(example: Example) -> bool:
    return example.label is not None and example.label != 0


def detect_layout(examples: Sequence[Example], task_name: str) -> Layout:
    """Return the layout of labeled `examples`, which all have the same number of texts."""
    scores = list_scores(examples)
    if not scores:
        return "positive pairs" if len(examples[0].texts) == 2 else "plain sentences"
    if set(scores) <= {0, 1}:
        return "0/1 pairs"
    if len(scores) < len(examples):
        raise UserError(
            f"task {task_name} has both scored pairs and pairs without a score; "
            "give each file its own task"
        )
    return "scored pairs"


def list_training_rows(examples: Sequence[Example]) -> list[tuple[str, ...]]:
    """Return each example's two texts and its hard negative, if any. A sentence is its own pair."""
    return [(example.texts[0], example.texts[-1], *get_negatives(example)) for example in examples]


def get_negatives(example: Example) -> tuple[str, ...]:
    return example.label if isinstance(example.label, tuple) else ()


def list_triplet_rows(examples: Sequence[Example]) -> list[tuple[str, ...]]:
    """Return the training rows, with each pair labeled 0 as (anchor, positive, hard negative).

    The anchor is a text of that pair that has a positive in another pair. If neither has one, the
    first is its own positive, as in SimCSE.
    """
    positives = {}
    for example in filter(is_positive, examples):
        first, second = example.texts[0], example.texts[-1]
        positives[normalize_text(first)] = second
        positives[normalize_text(second)] = first
    rows = list_training_rows(examples)
    for index, example in enumerate(examples):
        if not is_positive(example):
            anchor, negative = example.texts
            if normalize_text(anchor) not in positives and normalize_text(negative) in positives:
                anchor, negative = negative, anchor
            rows[index] = anchor, positives.get(normalize_text(anchor), anchor), negative
    return rows


def list_inference_rows(examples: Sequence[Example]) -> list[tuple[str, ...]]:
    """Return each example's texts and hard negative. To score a sentence, its halves are a pair."""
    if len(examples[0].texts) == 1 and any(example.label for example in examples):
        return [split_in_half(example.texts[0]) for example in examples]
    return [(*example.texts, *get_negatives(example)) for example in examples]


def split_in_half(text: str) -> tuple[str, str]:
    """Split between words or, in a text without spaces, between characters."""
    separator = " " if " " in text else ""
    parts = text.split() if separator else list(text)
    middle = (len(parts) + 1) // 2
    return separator.join(parts[:middle]), separator.join(parts[middle:])


def assign_text_ids(rows: Sequence[tuple[str, ...]]) -> list[list[int]]:
    """Number the texts, ignoring case and spacing. Rows are padded with 0, the empty text's id."""
    ids = {"": 0}
    return [
        [ids.setdefault(normalize_text(text), len(ids)) for text in row]
        for row in pad_text_rows(rows)
    ]


def pad_text_rows(rows: Sequence[tuple[str, ...]]) -> list[tuple[str, ...]]:
    """Add an empty text to each row without a hard negative, if another row has one."""
    text_count = max(map(len, rows))
    return [row + ("",) * (text_count - len(row)) for row in rows]
