"""One run's errors on one task's dev set: confusion counts, scatter points and top errors."""

import heapq
import logging
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from datasets import Example
from multitask_bert.analysis.grouping import RunResult
from multitask_bert.tasks.base import Prediction, Task

log = logging.getLogger(__name__)
MAX_ERROR_ROWS = 8
MAX_TEXT_LENGTH = 400  # characters in a row of errors
MAX_MATRIX_CLASSES = 20
MAX_SCATTER_EXAMPLES = 2000


@dataclass
class ConfusionMatrix:
    labels: list[str]
    counts: np.ndarray  # indexed by gold label, then by predicted label


@dataclass
class ErrorAnalysis:
    confusion_matrix: ConfusionMatrix | None
    scatter_points: list[tuple[float, float]]  # (gold, predicted)
    top_errors: list[list[Any]]  # the header, then the rows


def analyze_errors(
    result: RunResult, task: str, predictions: list[Prediction], examples: list[Example]
) -> ErrorAnalysis | None:
    """Return None for a custom kind whose report hooks are unknown or do not fit its predictions."""
    if not (task_class := result.get_task_class(task)):
        return None
    pairs = chain.from_iterable(map(task_class.get_confusion_pairs, predictions, examples))
    try:
        return ErrorAnalysis(
            build_confusion_matrix(Counter(pairs), result.specs[task].labels),
            sample_scatter_points(task_class, predictions, examples),
            find_top_errors(task_class, predictions, examples),
        )
    except KeyError as error:
        log.warning(
            f"{result.name}: the report omits the errors of task {task}, because its "
            f"predictions lack the key {error} that {task_class.__name__} reads"
        )
        return None


def build_confusion_matrix(
    pair_counts: Counter[tuple[str, str]], labels: Sequence[str]
) -> ConfusionMatrix | None:
    """Above `MAX_MATRIX_CLASSES`, the classes with the fewest errors share the last row and column."""
    if not pair_counts:
        return None
    # A dev example may have a class that the training data lacks.
    error_counts = dict.fromkeys(chain(labels, *pair_counts), 0)
    for (gold, predicted), count in pair_counts.items():
        if gold != predicted:
            error_counts[gold] += count
            error_counts[predicted] += count
    shown_labels = list(error_counts)
    merged_labels = []
    if len(shown_labels) > MAX_MATRIX_CLASSES:
        top_labels = heapq.nlargest(MAX_MATRIX_CLASSES - 1, shown_labels, error_counts.__getitem__)
        merged_labels = [f"({len(shown_labels) - len(top_labels):,} others)"]
        shown_labels = [label for label in shown_labels if label in top_labels]
    indices = {label: index for index, label in enumerate(shown_labels)}
    shown_labels += merged_labels
    counts = np.zeros((len(shown_labels), len(shown_labels)), int)
    for (gold, predicted), count in pair_counts.items():
        counts[indices.get(gold, -1), indices.get(predicted, -1)] += count
    return ConfusionMatrix(shown_labels, counts)


def sample_scatter_points(
    task_class: type[Task], predictions: list[Prediction], examples: list[Example]
) -> list[tuple[float, float]]:
    """Sample at random, because a dev file may be sorted by label."""
    indices = random.Random(0).sample(
        range(len(examples)), min(len(examples), MAX_SCATTER_EXAMPLES)
    )
    points = []
    for index in indices:
        points += task_class.get_scatter_points(predictions[index], examples[index])
    return points


def find_top_errors(
    task_class: type[Task], predictions: list[Prediction], examples: list[Example]
) -> list[list[Any]]:
    """Tabulate the `MAX_ERROR_ROWS` examples with the most severe errors. Empty if there are none."""
    example_errors = (
        (example, max(errors))
        for prediction, example in zip(predictions, examples, strict=True)
        if (errors := task_class.find_errors(prediction, example))
    )
    rows = []
    for example, error in heapq.nlargest(
        MAX_ERROR_ROWS, example_errors, lambda pair: pair[1].severity
    ):
        text = task_class.text_separator.join(example.texts)[:MAX_TEXT_LENGTH]
        rows.append([text, error.gold, error.predicted, f"{error.severity:.2f}"])
    return [["text", "gold", "predicted", task_class.severity_name], *rows] if rows else []
