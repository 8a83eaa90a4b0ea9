"""Reads a task's `unlabeled` files, without any text of the dev and test data."""

import logging
from collections.abc import Iterable, Sequence
from pathlib import Path

from datasets import Example
from multitask_bert.data.corpus import normalize_text
from multitask_bert.errors import UserError
from multitask_bert.tasks.base import Task
from multitask_bert.tasks.examples import subsample_examples
from multitask_bert.tasks.overlap import build_overlap_test

log = logging.getLogger(__name__)


def read_unlabeled_examples(
    task: Task, train_examples: Sequence[Example], unseen_examples: Sequence[Example]
) -> list[Example]:
    """Return the examples for --teacher to label. None shares a text with `unseen_examples`."""
    if not task.spec.unlabeled:
        return []
    if not task.settings.teacher:
        log.info(f"{task.name}: `unlabeled` is not used without --teacher")
        return []
    examples = [
        example
        for file in task.spec.unlabeled
        for example in task.read(Path(file), False)
        if example.texts and all(example.texts)
    ]
    unseen_keys = {key for example in unseen_examples for key in list_keys(example.texts)}
    is_labeled = build_overlap_test(train_examples)
    has_words = task.text_separator == " "  # `texts` are the words of one sentence

    def is_new(example: Example) -> bool:
        texts = [" ".join(example.texts)] if has_words else example.texts
        return unseen_keys.isdisjoint(list_keys(texts)) and not is_labeled(example)

    new_examples = list(filter(is_new, examples))
    if not new_examples:
        raise UserError(
            f"task {task.name}: {task.spec.unlabeled[0]} has no text outside the train, dev and "
            "test data; name other `unlabeled` files"
        )
    if overlap_count := len(examples) - len(new_examples):
        log.info(
            f"{task.name} unlabeled: left out {overlap_count:,} example(s) that are also in train, "
            "dev or test data"
        )
    return subsample_examples(new_examples, task.settings.max_train_examples)


def list_keys(texts: Iterable[str]) -> list[str]:
    """Return each text and their concatenation, without the spaces that word splitting adds."""
    keys = [normalize_text(text).replace(" ", "") for text in texts]
    return [*keys, "".join(keys)]
