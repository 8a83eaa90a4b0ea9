"""Load a task's train, dev and test splits as tokenized items."""

import hashlib
import logging
from collections.abc import Iterable, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

import numpy as np

from datasets import DataFormatError, Example
from multitask_bert.data.batching import Items
from multitask_bert.data.cache import FeatureFile
from multitask_bert.data.corpus import normalize_text
from multitask_bert.errors import UserError
from multitask_bert.tasks.base import Task
from multitask_bert.tasks.examples import (
    format_list,
    read_task_examples,
    read_train_files,
    subsample_examples,
)
from multitask_bert.tasks.labels import fit_class_weights
from multitask_bert.tasks.partition import read_held_out_examples, read_splits
from multitask_bert.tasks.spec import TaskSpec
from multitask_bert.tasks.unlabeled import read_unlabeled_examples

log = logging.getLogger(__name__)


@dataclass
class Split:
    examples: Sequence[Example]
    items: Items
    features: FeatureFile | None = None  # for a frozen sentence task

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for example in self.examples:
            digest.update(repr((example.texts, example.label)).encode())
        return digest.hexdigest()[:16]


@dataclass
class TaskData:
    task: Task
    train: Split
    dev: Split
    test: Split | None
    unlabeled: Sequence[Example] = ()  # for --teacher to label

    @property
    def splits(self) -> dict[str, Split]:
        return {"train": self.train, "dev": self.dev} | ({"test": self.test} if self.test else {})


def load_run_data(tasks: Sequence[Task], earlier_specs: Sequence[TaskSpec] = ()) -> list[TaskData]:
    """Load all tasks of a run. `earlier_specs` are those of the run that it continues."""
    for task in tasks:
        check_trainable(task)
    mapped_tasks = [task for task in tasks if is_memory_mapped(task)]
    example_tasks = [task for task in tasks if task not in mapped_tasks]
    train_files = {task.name: read_and_fit(task, earlier_specs) for task in example_tasks}
    task_splits, unseen_examples = read_splits(example_tasks, train_files)
    data = {task.name: load_memory_mapped_data(task, unseen_examples) for task in mapped_tasks}
    for task, examples in zip(example_tasks, task_splits, strict=True):
        settings = task.settings
        train_examples = subsample_examples(examples["train"], settings.max_train_examples)
        fit_class_weights(task, train_examples)
        dev_examples = subsample_examples(examples["dev"], settings.max_dev_examples)
        predicts_test = task.spec.test and not settings.max_dev_examples
        data[task.name] = TaskData(
            task,
            encode_split(task, train_examples, training=True),
            encode_dev_split(task, dev_examples),
            encode_split(task, examples["test"]) if predicts_test else None,
            read_unlabeled_examples(task, train_examples, unseen_examples),
        )
    for task in tasks:
        for split_name, split in data[task.name].splits.items():
            check_vocabulary(task, split.items)
            description = describe_split(task, split)
            if split_name == "dev" and not task.spec.dev:
                description += ", held out from train as there is no dev file"
            log.info(f"{task.name} {split_name}: {description}")
    return [data[task.name] for task in tasks]


def read_and_fit(task: Task, earlier_specs: Sequence[TaskSpec]) -> dict[str, list[Example]]:
    """Return the training examples by file. The task keeps the classes of its earlier stage."""
    spec = task.spec
    matches = (
        other for other in earlier_specs if (other.name, other.kind) == (spec.name, spec.kind)
    )
    earlier_spec = next(matches, spec)
    task.spec = replace(spec, labels=spec.labels or earlier_spec.labels)
    try:
        files = read_train_files(task)
    except (DataFormatError, UserError):
        if task.spec == spec:
            raise
        task.spec = spec  # the data has a new class
        files = read_train_files(task)
    task.fit(list(chain(*files.values())))
    task.inherit_label_statistics(earlier_spec.learned)
    check_metric(task)
    if task.spec.labels and not spec.labels:
        log.info(f"{task.name} labels: {format_list(task.spec.labels, max_count=50)}")
    return files


def check_trainable(task: Task) -> None:
    if not task.spec.train:
        raise UserError(f"task {task.name} has no training file; add `train`")
    if task.spec.dev_fraction and task.spec.dev:
        raise UserError(
            f"task {task.name} has the dev file {task.spec.dev[0]}, so nothing is held out; "
            f"remove dev_fraction={task.spec.dev_fraction}"
        )
    if is_memory_mapped(task):
        check_metric(task)
        if task.spec.dev_fraction or task.spec.group is not None:
            raise UserError(
                f"task {task.name}: kind={task.spec.kind!r} supports neither `dev_fraction` nor "
                "`group`; remove them, and add `dev` to choose the split"
            )
    if task.self_supervised and task.settings.frozen:
        raise UserError(
            f"task {task.name} trains the encoder, which --option pretrain freezes; use --option finetune"
        )
    if task.settings.smart and type(task).divergence is Task.divergence:
        raise UserError(
            f"--smart={task.settings.smart} is not supported for task {task.name} "
            f"(kind={task.spec.kind!r}); remove --smart or remove the task from --tasks"
        )


def check_metric(task: Task) -> None:
    """Call this after `Task.fit`, as the available metrics depend on the labels."""
    if task.spec.metric and task.spec.metric not in task.metric_names:
        raise UserError(
            f"task {task.name}: metric {task.spec.metric!r} is not available for it; "
            f"use one of {', '.join(task.metric_names)}"
        )


def is_memory_mapped(task: Task) -> bool:
    return type(task).load_memory_mapped_split is not Task.load_memory_mapped_split


def load_memory_mapped_data(task: Task, unseen_examples: Sequence[Example]) -> TaskData:
    """The training split leaves out the texts of the other tasks' `unseen_examples`."""
    spec = task.spec
    settings = task.settings
    reader = copy(task)
    if settings.exclude_overlap:
        texts = (
            text
            for example in unseen_examples
            for text in (*example.texts, " ".join(example.texts))
        )
        reader.excluded_texts = frozenset(map(normalize_text, texts))
    split_name = "all" if spec.dev else "train"
    train = reader.load_memory_mapped_split(spec.train, split_name, settings.max_train_examples)
    assert train
    dev = load_dev_split(task, spec.dev, settings.max_dev_examples)
    predicts_test = spec.test and not settings.max_dev_examples
    test = task.load_memory_mapped_split(spec.test, "all", None) if predicts_test else None
    return TaskData(task, Split(*train), dev, Split(*test) if test else None)


def load_dev_split(
    task: Task, files: Sequence[str], max_examples: int | None, run_tasks: Iterable[Task] = ()
) -> Split:
    """Load the examples in `files` or, if it is empty, those held out from the training files."""
    source_files = files or task.spec.train
    if not source_files:
        raise UserError(f"task {task.name} has no dev file; name one with --input")
    split_name = "all" if files else "dev"
    if mapped := task.load_memory_mapped_split(source_files, split_name, max_examples):
        return Split(*mapped)
    examples = read_task_examples(task, files) if files else read_held_out_examples(task, run_tasks)
    return encode_inputs(task, subsample_examples(examples, max_examples))


def encode_split(task: Task, examples: Sequence[Example], training: bool = False) -> Split:
    return Split(examples, task.encode(examples, training))


def encode_dev_split(task: Task, examples: Sequence[Example]) -> Split:
    """Encode `examples` for inference, with the targets of the dev loss."""
    split = encode_split(task, examples)
    split.items.targets = task.encode_dev_targets(examples, split.items)
    return split


def describe_split(task: Task, split: Split) -> str:
    items = split.items
    descriptions = [
        f"{len(split.examples):,} examples",
        f"{task.count_tokens(items, np.arange(len(items))):,} tokens",
    ]
    if (window_count := task.count_windows(items)) != len(split.examples):
        descriptions.append(f"{window_count:,} windows")
    if items.truncated:
        descriptions.append(f"{items.truncated:,} truncated to fit {task.max_length} tokens")
    return ", ".join(descriptions)


def check_vocabulary(task: Task, items: Items) -> None:
    # An English vocabulary has a few hundred Chinese characters, so 0.5 is too high a threshold.
    ids = items.ids[:1_000_000]
    if len(ids) >= 5 and (unk_fraction := np.mean(ids == task.tokenizer.unk_token_id)) > 0.4:
        raise UserError(
            f"task {task.name}: {unk_fraction:.0%} of the text is [UNK] to {task.settings.model}; "
            "use a model for its language, such as --model google-bert/bert-base-chinese or "
            "google-bert/bert-base-multilingual-cased"
        )


def encode_inputs(task: Task, examples: Sequence[Example]) -> Split:
    """Encode examples for inference, and log a warning if any is truncated."""
    split = encode_split(task, examples)
    check_vocabulary(task, split.items)
    if split.items.truncated:
        log.warning(
            f"{split.items.truncated:,} input(s) were truncated to fit {task.max_length} tokens"
        )
    return split
