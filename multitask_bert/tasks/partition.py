"""Partition the examples of a run's tasks into train, dev and test splits that do not overlap."""

import logging
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, compress

import numpy as np

from datasets import Example
from multitask_bert.data.corpus import normalize_text
from multitask_bert.errors import UserError
from multitask_bert.tasks.base import Task
from multitask_bert.tasks.examples import (
    FileExamples,
    iterate_rows,
    read_task_examples,
    read_train_files,
)
from multitask_bert.tasks.groups import RowGroups
from multitask_bert.tasks.holdout import (
    DEV_FRACTION,
    draw_dev_masks,
    draw_format_1_dev_mask,
    match_saved_examples,
)
from multitask_bert.tasks.overlap import build_overlap_test, get_row_key

log = logging.getLogger(__name__)


def read_splits(
    tasks: Sequence[Task], train_files: Mapping[str, FileExamples]
) -> tuple[list[dict[str, list[Example]]], list[Example]]:
    """Return each task's examples by split, and the dev and test examples that no task trains on.

    Those are all, except in a file that the same task names for training: its overlap is intended.
    """
    row_groups = RowGroups(tasks)
    masks = draw_held_out_masks(tasks, train_files, row_groups)
    task_splits = []
    unseen_rows: list[tuple[str, Example]] = []
    unseen_examples: list[Example] = []
    held_out_rows = set()
    for task in tasks:
        first_row_index = len(unseen_rows)
        splits: dict[str, list[Example]] = {"dev": [], "test": []}
        for split_name, examples in splits.items():
            for file in getattr(task.spec, split_name):
                file_examples = read_task_examples(task, [file], split_name == "dev")
                examples += file_examples
                if (path := os.path.realpath(file)) not in train_files[task.name]:
                    unseen_rows += [(path, example) for example in file_examples]
        for file, example in compress(
            iterate_rows(train_files[task.name]), masks.get(task.name, ())
        ):
            splits["dev"].append(example)
            unseen_rows.append((file, example))
            if example.line:
                held_out_rows.add(get_row_key(file, example))
        task_splits.append(splits)
        task_examples = [example for _, example in unseen_rows[first_row_index:]]
        unseen_examples += task_examples + task.list_implied_examples(task_examples)

    unseen_groups = {key for row in unseen_rows for key in row_groups.get_keys(*row)}
    unseen_texts = {normalize_text(text) for example in unseen_examples for text in example.texts}
    is_overlap = build_overlap_test(unseen_examples)
    # Tasks that read other columns of an overlapping row leave it out too.
    task_counts = Counter(chain(*train_files.values()))
    for file, example in chain(*map(iterate_rows, train_files.values())):
        if task_counts[file] > 1 and example.line and is_overlap(example):
            held_out_rows.add(get_row_key(file, example))

    def find_exclusion_reason(task: Task, file: str, example: Example) -> str | None:
        if not task.settings.exclude_overlap:
            return None
        is_held_out_row = held_out_rows and get_row_key(file, example) in held_out_rows
        if is_held_out_row or is_overlap(example) or task.has_unseen_text(example, unseen_texts):
            return "that are also in dev or test data"
        if unseen_groups and not unseen_groups.isdisjoint(row_groups.get_keys(file, example)):
            return "whose `group` is also in dev or test data"
        return None

    for task, splits in zip(tasks, task_splits, strict=True):
        rows = iterate_rows(train_files[task.name])
        if task.name in masks:
            rows = compress(rows, ~masks[task.name])
        splits["train"] = []
        exclusion_counts: Counter[str] = Counter()
        for file, example in rows:
            if reason := find_exclusion_reason(task, file, example):
                exclusion_counts[reason] += 1
            else:
                splits["train"].append(example)
        if not splits["train"]:
            subject = "every example or `group`" if unseen_groups else "every example"
            raise UserError(
                f"{subject} of {task.spec.train[0]} is also in a dev or test file; use other "
                "files, and score training data with `evaluate --input` or `predict`"
            )
        for reason, count in exclusion_counts.items():
            log.info(f"{task.name} train: left out {count:,} example(s) {reason}")
    return task_splits, unseen_examples


def draw_held_out_masks(
    tasks: Sequence[Task], train_files: Mapping[str, FileExamples], row_groups: RowGroups
) -> dict[str, np.ndarray]:
    """Return which training examples are held out, for each task without a dev file."""
    tasks = [task for task in tasks if not task.spec.dev]
    files = {task.name: train_files[task.name] for task in tasks}
    if files and tasks[0].settings.dev_split == "per_run":
        masks = draw_dev_masks(files, resolve_dev_fractions(tasks, files), row_groups)
    else:
        masks = {name: draw_format_1_dev_mask(task_files) for name, task_files in files.items()}
    for task in tasks:
        if (saved_mask := read_saved_mask(task, files[task.name])) is not None:
            if task.spec.dev_fraction and not np.array_equal(saved_mask, masks[task.name]):
                log.info(
                    f"{task.name}: keeping the dev split in {task.held_out_file} instead of "
                    f"dev_fraction={task.spec.dev_fraction}, as that run trained on the other rows"
                )
            masks[task.name] = saved_mask
        if not masks[task.name].any():
            unit = "`group`" if row_groups.keys else "text, passage or document"
            raise UserError(
                f"{task.spec.train[0]} is a single {unit}, so none can be held out; add `dev`"
            )
    return masks


def resolve_dev_fractions(
    tasks: Sequence[Task], train_files: Mapping[str, FileExamples]
) -> dict[str, float]:
    """Tasks that share a file hold out the same rows, so each gets their largest `dev_fraction`."""
    fractions = {}
    for task in tasks:
        candidates = [
            other.spec.dev_fraction
            for other in tasks
            if other.spec.dev_fraction and train_files[other.name].keys() & train_files[task.name]
        ]
        fractions[task.name] = max(candidates, default=DEV_FRACTION)
    return fractions


def read_saved_mask(task: Task, files: FileExamples) -> np.ndarray | None:
    """Return which examples an earlier run held out, or None if the files have other data now."""
    if not task.held_out_file:
        return None
    mask = match_saved_examples(list(chain(*files.values())), task.held_out_file)
    min_fraction = min(task.spec.dev_fraction or DEV_FRACTION, DEV_FRACTION) / 4
    return mask if mask.mean() > min_fraction else None


def read_held_out_examples(task: Task, run_tasks: Iterable[Task]) -> list[Example]:
    """Return the dev examples of a finished run's `task`, which has no dev file.

    Without a saved split, they are drawn again with the `run_tasks` of the same run.
    """
    train_files = {task.name: read_train_files(task)}
    if (mask := read_saved_mask(task, train_files[task.name])) is None:
        tasks = [task]
        for other_task in run_tasks:
            spec = other_task.spec
            if spec.train and not other_task.self_supervised and other_task.name != task.name:
                tasks.append(other_task)
                if not spec.dev:
                    train_files[other_task.name] = read_train_files(other_task)
        mask = draw_held_out_masks(tasks, train_files, RowGroups(tasks))[task.name]
    return list(compress(chain(*train_files[task.name].values()), mask))
