"""Selects the tasks that an input allows, when the user names none, and builds their examples."""

import logging
from collections.abc import Hashable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import NoReturn

from datasets import DataFormatError, Example
from multitask_bert.errors import UserError
from multitask_bert.tasks.base import Task
from multitask_bert.tasks.sentence import SentenceTask

log = logging.getLogger(__name__)
PROBE_SIZE = 20  # the examples that show whether a task can read a file
InputError = UserError | DataFormatError


@dataclass
class Reader:
    """The examples of a file, for the tasks that read it in the same way."""

    tasks: list[Task]
    first_examples: list[Example]
    remaining_examples: Iterator[Example]

    def __iter__(self) -> Iterator[Example]:
        return chain(self.first_examples, self.remaining_examples)

    @property
    def first_line_numbers(self) -> list[int]:
        return [example.line for example in self.first_examples]


def get_reader_key(task: Task) -> Hashable:
    """Tasks with equal keys make the same unlabeled examples from any input."""
    task_class = type(task)
    if (task_class.read, task_class.example) == (SentenceTask.read, SentenceTask.example):
        return task.spec.text, task.spec.texts
    return task.name


def group_by_reader(tasks: Sequence[Task]) -> list[list[Task]]:
    """Beside other tasks, a language model is an auxiliary objective, and is left out."""
    groups: dict[Hashable, list[Task]] = {}
    for task in [task for task in tasks if not task.self_supervised] or tasks:
        groups.setdefault(get_reader_key(task), []).append(task)
    return list(groups.values())


def join_names(tasks: Sequence[Task]) -> str:
    return ", ".join(task.name for task in tasks)


def raise_input_errors(errors: Mapping[str, InputError]) -> NoReturn:
    """`errors` has the reason why each group of tasks, by their names, rejects the input."""
    if len(set(map(str, errors.values()))) == 1:
        raise next(iter(errors.values()))
    raise UserError(f"no task accepts this input ({format_causes(errors)})")


def format_causes(errors: Mapping[str, InputError]) -> str:
    return "; ".join(f"{names}: {get_cause(error)}" for names, error in errors.items())


def log_skipped_tasks(errors: Mapping[str, InputError]) -> None:
    for names, error in errors.items():
        log.info(f"skipped {names}: {get_cause(error)}")


def get_cause(error: InputError) -> str:
    """Return the error's message without its advice."""
    return str(error).partition("; ")[0]


def build_examples(
    tasks: Sequence[Task], inputs: Sequence[Sequence[str]]
) -> dict[str, list[Example]]:
    """Return the examples of each task that accepts every one of `inputs`."""
    examples_by_task: dict[str, list[Example]] = {}
    errors: dict[str, InputError] = {}
    for group in group_by_reader(tasks):
        try:
            examples = list(map(group[0].example, inputs))
            examples_by_task |= {task.name: examples for task in group}
        except UserError as error:
            errors[join_names(group)] = error
    if not examples_by_task:
        raise_input_errors(errors)
    log_skipped_tasks(errors)
    return examples_by_task


def open_readers(tasks: Sequence[Task], path: Path) -> list[Reader]:
    """Return readers of `path` that yield one example each for the same rows."""
    readers = []
    errors: dict[str, InputError] = {}
    for group in group_by_reader(tasks):
        try:
            examples = iter(group[0].read(path, False))
            readers.append(Reader(group, list(islice(examples, PROBE_SIZE)), examples))
        except (UserError, DataFormatError) as error:
            errors[join_names(group)] = error
    if not readers:
        raise_input_errors(errors)
    # A reader that skips a header or joins CoNLL lines has recognized the file's layout.
    line_numbers = max(reader.first_line_numbers for reader in readers)
    for reader in readers:
        if reader.first_line_numbers != line_numbers:
            errors[join_names(reader.tasks)] = UserError(f"{path} has another layout")
    log_skipped_tasks(errors)
    return [reader for reader in readers if reader.first_line_numbers == line_numbers]


def iterate_chunks(
    readers: Sequence[Reader], path: Path, chunk_size: int
) -> Iterator[dict[str, list[Example]]]:
    """Yield each task's examples for the next `chunk_size` rows."""
    iterators = list(map(iter, readers))
    while any(chunks := [list(islice(iterator, chunk_size)) for iterator in iterators]):
        if len({tuple([example.line for example in chunk]) for chunk in chunks}) > 1:
            names = join_names([reader.tasks[0] for reader in readers])
            raise UserError(f"tasks {names} read different rows of {path}; name one with --task")
        yield {
            task.name: chunk
            for reader, chunk in zip(readers, chunks, strict=True)
            for task in reader.tasks
        }


def select_labeled_tasks(tasks: Sequence[Task], path: Path) -> list[Task]:
    """Return the tasks whose own label column is in `path`. A generic name such as `label` is not."""
    selected_tasks = []
    errors: dict[str, InputError] = {}
    for task in tasks:
        label = task.spec.label or task.spec.usual_label
        if not (label and isinstance(label, str)):
            continue
        reader = copy(task)
        reader.spec = replace(task.spec, label=label)
        try:
            if any(example.label not in (None, ()) for example in reader.read(path)):
                selected_tasks.append(task)
        except (UserError, DataFormatError) as error:
            errors[task.name] = error
    if not selected_tasks:
        causes = f" ({format_causes(errors)})" if errors else ""
        raise UserError(
            f"{path} has no task's own labels{causes}; name one of {join_names(tasks)} with --task"
        )
    log_skipped_tasks(errors)
    return selected_tasks
