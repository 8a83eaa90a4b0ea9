"""Scores the pairs that a search proposes with a run's pair head."""

from collections.abc import Iterable

import numpy as np

from multitask_bert.errors import UserError, format_suggestion
from multitask_bert.inference.predictor import Predictor
from multitask_bert.tasks.sentence import SentenceTask

POSITIVE_LABELS = {"1", "true", "yes"}


class Reranker:
    """A pair's score is a regression head's prediction, or the probability of `label`."""

    def __init__(self, predictor: Predictor, task_name: str, label: str | None) -> None:
        task = predictor.get_task(task_name)
        if not isinstance(task, SentenceTask) or task.spec.texts == 1:
            raise UserError(
                f"task {task_name} does not score pairs of texts, so it cannot rerank; name a pair "
                "task, or leave out --task"
            )
        labels = task.spec.labels
        if label is None and len(labels) == 2:
            label = next((name for name in labels if name.casefold() in POSITIVE_LABELS), None)
        if label is None and labels:
            raise UserError(
                f"task {task_name} has the classes {', '.join(labels[:20])}; name the one that "
                "means a match with --label"
            )
        if label is not None and label not in labels:
            hint = format_suggestion(str(label), labels) if labels else "leave out --label"
            raise UserError(f"task {task_name} has no class {label!r}; {hint}")
        self.predictor = predictor
        self.task_name = task_name
        self.label = label

    def score_pairs(self, pairs: Iterable[tuple[str, str]]) -> np.ndarray:
        predictions = self.predictor.predict(pairs, self.task_name)
        if self.label is None:
            return np.array([prediction["score"] for prediction in predictions])
        # With many classes, a prediction lists only the most probable ones.
        tables = (row.get("probabilities") or row["top_probabilities"] for row in predictions)
        return np.array([probabilities.get(self.label, 0.0) for probabilities in tables])
