"""Regression on a text or a pair."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from base_bert import Checkpoint
from bert import Encoder
from datasets import Example, parse_score
from evaluation import build_spearman_scorer, compute_pearson, compute_spearman
from multitask_bert.data.batching import AnyBatch, Items
from multitask_bert.tasks.base import Head, Misprediction, Prediction, Scores
from multitask_bert.tasks.heads import ScaledLinear
from multitask_bert.tasks.losses import compute_task_loss
from multitask_bert.tasks.sentence import SentenceTask, get_hf_problem_type


class Regression(SentenceTask):
    """Input: a text or a pair. Label: a number, such as 4.6. Loss: squared error over the variance.

    The head learns standardized scores, so one learning rate works for labels of any scale.
    """

    score = "pearson"
    target_type = "score"
    keys = "label", "range", "symmetric"
    outputs = 1
    label_names = ("label", "score", "similarity", "relatedness_score", "rating", "target")
    problem_type = "regression"
    severity_name = "error"

    @classmethod
    def infer_spec_from_hf(cls, checkpoint: Checkpoint) -> dict[str, Any] | None:
        return {} if get_hf_problem_type(checkpoint) == cls.problem_type else None

    def parse_label(self, cell: Any) -> float:
        return parse_score(cell, self.spec.range)

    def fit(self, examples: Sequence[Example]) -> None:
        super().fit(examples)
        if not self.settings.baseline:
            scores = [example.label for example in examples]
            self.update_label_statistics(
                mean=float(np.mean(scores)), deviation=float(np.std(scores)) or 1.0
            )

    def targets(self, labels: list[Any]) -> np.ndarray:
        return np.array(labels, dtype=np.float32)

    def make_head(self, encoder: Encoder) -> Head:
        head = super().make_head(encoder)
        if self.spec.learned and isinstance(head.output, ScaledLinear):
            head.output.scale.fill_(self.spec.learned["deviation"])
            head.output.shift.fill_(self.spec.learned["mean"])
        return head

    def loss(self, outputs: Tensor, batch: AnyBatch) -> tuple[Tensor, Tensor | int]:
        deviation = self.spec.learned.get("deviation", 1.0)
        scores = outputs[:, 0] / deviation
        targets = batch.targets / deviation
        return compute_task_loss(self, scores, targets, batch.target_mask)

    def divergence(self, outputs: Tensor, other_outputs: Tensor) -> Tensor:
        return ((outputs - other_outputs) / self.spec.learned.get("deviation", 1.0)).square().sum()

    def decode(
        self, examples: Sequence[Example], items: Items, results: list[np.ndarray]
    ) -> list[Prediction]:
        return [
            {"score": float(f"{score:.7g}")} for score in np.concatenate(results)[:, 0].tolist()
        ]

    def combine(self, predictions: Sequence[Prediction]) -> Prediction:
        return {"score": sum(prediction["score"] for prediction in predictions) / len(predictions)}

    @property
    def metric_names(self) -> Sequence[str]:
        return "pearson", "spearman"

    def metrics(self, predictions: Sequence[Prediction], examples: Sequence[Example]) -> Scores:
        predicted = [prediction["score"] for prediction in predictions]
        gold = [example.label for example in examples]
        return {
            "pearson": compute_pearson(predicted, gold),
            "spearman": compute_spearman(predicted, gold),
        }

    @staticmethod
    def parts(
        predictions: Sequence[Prediction], examples: Sequence[Example], metric_name: str
    ) -> np.ndarray:
        predicted = np.array([prediction["score"] for prediction in predictions])
        gold = np.array([example.label for example in examples])
        x = predicted - predicted.mean()
        y = gold - gold.mean()
        return np.stack([np.ones_like(x), x, y, x * x, y * y, x * y], axis=1)

    @staticmethod
    def compute_metric_from_statistics(sums: np.ndarray) -> np.ndarray:
        n, x, y, xx, yy, xy = sums
        return (n * xy - x * y) / np.sqrt((n * xx - x * x) * (n * yy - y * y))

    @classmethod
    def build_resample_scorer(
        cls,
        predictions: Sequence[Prediction],
        examples: Sequence[Example],
        metric_name: str,
        block_indices: np.ndarray,
    ) -> Callable[[np.ndarray], Any]:
        if metric_name != "spearman":
            return super().build_resample_scorer(predictions, examples, metric_name, block_indices)
        predicted = [prediction["score"] for prediction in predictions]
        return build_spearman_scorer(
            predicted, [example.label for example in examples], block_indices
        )

    def trivial(self, train: Sequence[Example], dev: Sequence[Example]) -> Scores:
        return {"pearson": 0.0, "spearman": 0.0}  # expected of any input-independent predictor

    @staticmethod
    def find_errors(prediction: Prediction, example: Example) -> list[Misprediction]:
        score = prediction["score"]
        return [Misprediction(abs(score - example.label), example.label, round(score, 2))]

    @staticmethod
    def get_scatter_points(prediction: Prediction, example: Example) -> list[tuple[float, float]]:
        return [(example.label, prediction["score"])]
