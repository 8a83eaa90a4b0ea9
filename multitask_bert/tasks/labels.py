"""A task's labels: class names from its data or a Hugging Face checkpoint, and class weights."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from base_bert import Checkpoint
from datasets import MISSING_VALUES, Example, fold_label, parse_class, parse_label_values
from multitask_bert.data.batching import Batch
from multitask_bert.errors import UserError, format_suggestion
from multitask_bert.tasks.base import Task

MAX_CLASSES = 10_000
# doccano joins classes with `#`, which is part of the name in `C#` and `#tag`.
SEPARATOR_PATTERNS = r"\|", ",", ";", r"(?<=[^\s|,;])#(?=\w)"
FLAG_VALUES = {"0": False, "1": True, "False": False, "True": True}


def get_hf_labels(checkpoint: Checkpoint) -> tuple[str, ...]:
    names = checkpoint.hf_config.get("id2label") or {"0": "0", "1": "1"}
    return tuple(str(names[key]).removeprefix("LABEL_") for key in sorted(names, key=int))


@lru_cache(maxsize=16)
def get_separator_pattern(classes: tuple[str, ...]) -> str:
    class_names = "\n".join(classes)  # a separator within a class name does not split
    return "|".join(
        pattern for pattern in SEPARATOR_PATTERNS if not re.search(pattern, class_names)
    )


def parse_class_set(cell: Any, classes: tuple[str, ...]) -> tuple[str, ...]:
    """Return the sorted classes in a list of names, or in a multi-hot vector over `classes`."""
    names = parse_label_values(cell, get_separator_pattern(classes))
    names = [name for name in names if name not in MISSING_VALUES or name in classes]
    if names and set(names) <= FLAG_VALUES.keys():
        if len(names) == len(classes):
            names = [name for name, flag in zip(classes, names, strict=True) if FLAG_VALUES[flag]]
        elif len(set(names)) < len(names):
            raise ValueError(
                f"the label is a multi-hot vector; name its {len(names)} classes in `labels`"
            )
    return tuple(sorted({parse_class(name, classes) for name in names}))


def fit_labels(task: Task, train_labels: Iterable[str], fold_case: bool = True) -> None:
    """Set `task.spec.labels`, sorted so that class indices do not depend on the order of rows.

    With `fold_case`, labels that differ only in case are merged under the most frequent spelling.
    """
    spec = task.spec
    counts = Counter(train_labels)
    by_frequency = sorted(counts, key=lambda name: (counts[name], name))
    spellings = {fold_label(name) if fold_case else name: name for name in by_frequency}.values()
    is_numeric = all(re.fullmatch(r"-?\d{1,18}", name) for name in spellings)
    labels = spec.labels or tuple(
        sorted(spellings, key=lambda name: (int(name) if is_numeric else name.casefold(), name))
    )
    if not 2 <= len(labels) <= MAX_CLASSES:
        raise UserError(
            f"{spec.train[0]} has {len(labels):,} different label(s), but 2 to {MAX_CLASSES:,} are "
            "required; check `label` and `kind`"
        )
    weighted_classes = spec.class_weights if isinstance(spec.class_weights, dict) else {}
    for name in weighted_classes.keys() - set(labels):
        raise UserError(
            f"task {spec.name}: class_weights has the unknown label {name!r}; "
            f"{format_suggestion(name, labels)}"
        )
    task.spec = replace(spec, labels=labels)


def fit_class_weights(task: Task, train_examples: Sequence[Example]) -> None:
    """Store the weights of `class_weights = "balanced"` in `task.spec.learned`.

    Single labels give every class the same total weight. For sets of labels, each class's positive
    examples have the total weight of its negative ones. A class without an example has 1.
    """
    if task.spec.class_weights != "balanced":
        return
    counts: Counter[str] = Counter()
    for example in train_examples:
        counts.update([example.label] if isinstance(example.label, str) else example.label)
    if task.target_type == "class_set":
        weights = {name: (len(train_examples) - count) / count for name, count in counts.items()}
    else:
        mean_count = counts.total() / len(counts)
        weights = {name: mean_count / count for name, count in counts.items()}
    # A class in every example has no negative ones, and the weight 0 would leave it untrained.
    task.update_label_statistics(
        class_weights={name: weights.get(name) or 1.0 for name in task.spec.labels}
    )


def mask_negative_targets(batch: Batch) -> Batch:
    """Leave the targets of -1 out of the loss. They are dev labels that the head cannot predict."""
    if batch.targets is not None and (batch.targets < 0).any():
        batch.target_mask = (batch.targets >= 0).reshape(len(batch.targets), -1).all(1)
        batch.targets = batch.targets.clamp(min=0)
    return batch
