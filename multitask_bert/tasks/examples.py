"""Read a task's files into checked examples, and subsample them."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from datasets import Example
from multitask_bert.errors import UserError
from multitask_bert.tasks.base import Task

log = logging.getLogger(__name__)

DATA_SEED = 0  # not --seed, so that runs with different seeds see the same examples

FileExamples = Mapping[str, Sequence[Example]]  # one task's examples, by file


def read_train_files(task: Task) -> dict[str, list[Example]]:
    """Return the training examples by absolute path."""
    examples_by_file: dict[str, list[Example]] = {}
    for file in task.spec.train:
        examples = read_task_examples(task, [file])
        examples_by_file.setdefault(os.path.realpath(file), []).extend(examples)
    return examples_by_file


def read_task_examples(
    task: Task, files: Iterable[str], require_labels: bool = True
) -> list[Example]:
    all_examples: list[Example] = []
    for file in files:
        examples = list(task.read(Path(file)))
        if not examples:
            raise UserError(f"{file} has no examples; use a file with at least one")
        for text_index in (0, -1):
            if not any(example.texts[text_index] for example in examples if example.texts):
                raise UserError(
                    f"{file}: a text column is empty in every row; fill it or set `text` to another"
                )
        if all(example.label in (None, ()) for example in examples):  # the label column is empty
            for example in examples:
                example.label = None
        all_examples += (
            drop_unlabeled_examples(task, examples, file) if require_labels else examples
        )
    return all_examples


def drop_unlabeled_examples(task: Task, examples: list[Example], file: str) -> list[Example]:
    unlabeled_lines = [example.line for example in examples if example.label is None]
    if not unlabeled_lines:
        return examples
    if len(unlabeled_lines) == len(examples):
        column_name = task.spec.label or task.spec.usual_label
        column = f"a column {column_name!r}" if column_name else "a label column"
        raise UserError(
            f"{file}, line 1: no labels found; add {column}, or set `label` in a task file"
        )
    log.info(
        f"{file}: skipped {len(unlabeled_lines):,} example(s) without a text or a label, "
        f"at line {format_list(unlabeled_lines, max_count=10)}"
    )
    return [example for example in examples if example.label is not None]


def iterate_rows(files: FileExamples) -> Iterator[tuple[str, Example]]:
    return ((file, example) for file, examples in files.items() for example in examples)


def subsample_examples(examples: list[Example], max_examples: int | None) -> list[Example]:
    if not max_examples or max_examples >= len(examples):
        return examples
    indices = np.random.default_rng(DATA_SEED).permutation(len(examples))[:max_examples]
    return [examples[index] for index in np.sort(indices)]


def format_list(values: Sequence[object], max_count: int) -> str:
    text = ", ".join(map(str, values[:max_count]))
    return f"{text}, ..." if len(values) > max_count else text
