"""Multi-class, binary and multi-label classification of a text or a pair."""

import operator
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from base_bert import Checkpoint
from datasets import Example, fold_label, parse_class
from evaluation import ClassCounts, ClassMatches, compute_accuracy, compute_f1_statistics
from multitask_bert.data.batching import AnyBatch, Items
from multitask_bert.errors import UserError
from multitask_bert.tasks.base import Misprediction, Prediction, Scores
from multitask_bert.tasks.labels import fit_labels, get_hf_labels, parse_class_set
from multitask_bert.tasks.losses import compute_symmetric_kl, compute_task_loss
from multitask_bert.tasks.sentence import SentenceTask, get_hf_problem_type

# With more classes, a prediction has only its `TOP_CLASS_COUNT` highest probabilities, so that memory
# does not grow with the product of the example count and the class count.
MAX_LISTED_CLASSES = 256
TOP_CLASS_COUNT = 100


def get_probabilities(prediction: Prediction) -> dict[str, float]:
    return prediction.get("top_probabilities") or prediction["probabilities"]


def match_labels(
    predictions: Sequence[Prediction],
    examples: Sequence[Example],
    classes: Sequence[str],
    block_indices: np.ndarray | None = None,
) -> ClassMatches:
    predicted = ({prediction["label"]} for prediction in predictions)
    return ClassMatches(
        predicted, ({example.label} for example in examples), classes, block_indices
    )


def list_label_sets(
    predictions: Sequence[Prediction], examples: Sequence[Example]
) -> tuple[list[set[str]], list[set[str]]]:
    """Return the predicted and the gold classes of each example of a multi-label task."""
    predicted = [set(prediction["labels"]) for prediction in predictions]
    return predicted, [set(example.label) for example in examples]


def compute_multi_label_scores(counts: ClassCounts, accuracy: float) -> Scores:
    return {
        "f1": counts.compute_micro_f1(),
        "macro_f1": counts.compute_macro_f1(),
        "accuracy": accuracy,
        "classes": counts.compute_class_scores(),
    }


class MultiHotTargets:
    """An [example_count, class_count] array of 0s and 1s, whose rows are built when indexed."""

    def __init__(self, class_indices: list[list[int]], class_count: int) -> None:
        self.class_indices = class_indices
        self.class_count = class_count

    def __getitem__(self, indices: np.ndarray) -> np.ndarray:
        rows = np.zeros((len(indices), self.class_count), np.float32)
        for row, index in zip(rows, indices, strict=True):
            row[self.class_indices[index]] = 1
        return rows


class Classification(SentenceTask):
    """Input: a text or a pair. Label: one class name, such as `entailment`. Loss: cross-entropy."""

    score = "accuracy"
    target_type = "class"
    keys = "label", "labels", "class_weights", "symmetric"
    label_names: ClassVar[Sequence[str]] = (
        *("label", "gold_label", "sentiment", "is_duplicate"),
        *("entailment_judgment", "class", "category", "target"),
    )

    problem_type = "single_label_classification"

    @classmethod
    def infer_spec_from_hf(cls, checkpoint: Checkpoint) -> dict[str, Any] | None:
        is_match = get_hf_problem_type(checkpoint) == cls.problem_type
        return {"labels": get_hf_labels(checkpoint)} if is_match else None

    @property
    def outputs(self) -> int:
        return len(self.spec.labels)

    def parse_label(self, cell: Any) -> Any:
        return parse_class(cell, self.spec.labels)

    def fit(self, examples: Sequence[Example]) -> None:
        super().fit(examples)
        counts = Counter(example.label for example in examples)
        if not self.spec.labels and len(examples) >= 20:
            if len(counts) > 0.9 * len(examples):
                raise UserError(
                    f"{self.spec.train[0]}: nearly every label is different ({len(counts):,} in "
                    f"{len(examples):,} examples); check `label` and `kind`"
                )
            if isinstance(self.spec.label, int) and counts[examples[0].label] == 1:
                raise UserError(
                    f"{self.spec.train[0]}, line {examples[0].line} looks like a header, because no "
                    f"other row has the label {examples[0].label!r}; select the columns by name, "
                    "or list the classes in `labels`"
                )
        is_signed_scale = counts.keys() <= {"-1", "0", "1"} or "-2" in counts
        if not self.spec.labels and "-1" in counts and not is_signed_scale:
            line_number = next(example.line for example in examples if example.label == "-1")
            raise UserError(
                f"{self.spec.train[0]}, line {line_number}: -1 may be a class or mark an unlabeled "
                "row; list the classes in `labels`, without -1 to skip such rows"
            )
        fit_labels(self, counts.elements())
        classes = set(self.spec.labels)
        for example in examples:
            if example.label not in classes:  # it differs only in case
                example.label = self.parse_label(example.label)

    def targets(self, labels: list[Any]) -> np.ndarray:
        label_indices = {name: index for index, name in enumerate(self.spec.labels)}
        return np.array([label_indices[label] for label in labels], dtype=np.int64)

    def loss(self, outputs: Tensor, batch: AnyBatch) -> tuple[Tensor, Tensor | int]:
        return compute_task_loss(self, self.to_logits(outputs), batch.targets, batch.target_mask)

    def divergence(self, outputs: Tensor, other_outputs: Tensor) -> Tensor:
        return compute_symmetric_kl(self.to_logits(outputs), self.to_logits(other_outputs))

    def gauges(self, outputs: Tensor, batch: AnyBatch) -> dict[str, Tensor]:
        return {"accuracy": self.to_logits(outputs).argmax(1) == batch.targets}

    @property
    def lists_all_classes(self) -> bool:
        return len(self.spec.labels) <= MAX_LISTED_CLASSES

    def to_probabilities(self, outputs: Tensor) -> Tensor:
        return self.to_logits(outputs).softmax(1)

    def summarize(self, outputs: Tensor, batch: AnyBatch) -> Tensor:
        """Return all probabilities, or else the highest ones and then their class indices."""
        probabilities = self.to_probabilities(outputs)
        if self.lists_all_classes:
            return probabilities
        top_probabilities, class_indices = probabilities.topk(TOP_CLASS_COUNT)
        return torch.cat([top_probabilities.float(), class_indices.float()], 1)

    def average_pair_orders(self, original: np.ndarray, swapped: np.ndarray) -> np.ndarray:
        if self.lists_all_classes:
            return super().average_pair_orders(original, swapped)
        return np.concatenate([original, swapped], axis=1)  # `decode` averages an item's rows

    def decode(
        self, examples: Sequence[Example], items: Items, results: list[np.ndarray]
    ) -> list[Prediction]:
        labels = self.spec.labels
        if self.lists_all_classes:
            rows = np.concatenate(results).astype(np.float64).round(7).tolist()
            return [self.make_prediction(dict(zip(labels, row, strict=True))) for row in rows]
        predictions = []
        for result in results:
            members = []
            for row in result:
                names = [labels[index] for index in row[TOP_CLASS_COUNT:].astype(int).tolist()]
                members.append(dict(zip(names, row[:TOP_CLASS_COUNT].tolist(), strict=True)))
            predictions.append(self.make_mean_prediction(members))
        return predictions

    def make_prediction(self, probabilities: dict[str, float]) -> Prediction:
        return {
            "label": max(probabilities, key=probabilities.__getitem__),
            "probabilities": probabilities,
        }

    def make_mean_prediction(self, members: Sequence[dict[str, float]]) -> Prediction:
        """A class that is not among a member's top classes counts as 0 there."""
        totals = dict(members[0])
        for probabilities in members[1:]:
            for name, probability in probabilities.items():
                totals[name] = totals.get(name, 0) + probability
        pairs = (
            totals.items()
            if self.lists_all_classes
            else Counter(totals).most_common(TOP_CLASS_COUNT)
        )
        prediction = self.make_prediction(
            {name: round(total / len(members), 7) for name, total in pairs}
        )
        if not self.lists_all_classes:
            prediction["top_probabilities"] = prediction.pop("probabilities")
        return prediction

    def combine(self, predictions: Sequence[Prediction]) -> Prediction:
        return self.make_mean_prediction(list(map(get_probabilities, predictions)))

    @property
    def metric_names(self) -> Sequence[str]:
        names = ["accuracy", "macro_f1", "mcc"]
        return [*names, "f1"] if len(self.spec.labels) == 2 else names

    def metrics(self, predictions: Sequence[Prediction], examples: Sequence[Example]) -> Scores:
        labels = self.spec.labels
        counts = match_labels(predictions, examples, labels).count_classes()
        scores: Scores = {"accuracy": float(counts.correct.sum()) / len(examples)}
        if len(labels) == 2:
            scores |= {"f1": float(counts.compute_class_f1()[1]), "f1_class": labels[1]}
        return scores | {
            "macro_f1": counts.compute_macro_f1(),
            "mcc": counts.compute_mcc(),
            "classes": counts.compute_class_scores(),
        }

    @staticmethod
    def parts(
        predictions: Sequence[Prediction], examples: Sequence[Example], metric_name: str
    ) -> np.ndarray:
        pairs = zip(predictions, examples, strict=True)
        return np.array(
            [(prediction["label"] == example.label, 1) for prediction, example in pairs], float
        )

    @classmethod
    def build_resample_scorer(
        cls,
        predictions: Sequence[Prediction],
        examples: Sequence[Example],
        metric_name: str,
        block_indices: np.ndarray,
    ) -> Callable[[np.ndarray], Any]:
        has_own_parts = cls.parts is not Classification.parts and metric_name == cls.score
        if has_own_parts or metric_name not in ("macro_f1", "mcc", "f1"):
            return super().build_resample_scorer(predictions, examples, metric_name, block_indices)
        labels = list(get_probabilities(predictions[0]))  # with two classes, in `spec.labels` order
        matches = match_labels(predictions, examples, labels, block_indices)
        compute_metric = {
            "macro_f1": ClassCounts.compute_macro_f1,
            "mcc": ClassCounts.compute_mcc,
            "f1": lambda counts: counts.compute_class_f1()[1],
        }[metric_name]
        return lambda block_counts: compute_metric(matches.count_classes(block_counts))

    def trivial(self, train: Sequence[Example], dev: Sequence[Example]) -> Scores:
        majority_label = Counter(example.label for example in train).most_common(1)[0][0]
        return self.metrics([{"label": majority_label}] * len(dev), dev)

    @staticmethod
    def find_errors(prediction: Prediction, example: Example) -> list[Misprediction]:
        label = prediction["label"]
        if label == example.label:
            return []
        return [Misprediction(get_probabilities(prediction)[label], example.label, label)]

    @staticmethod
    def get_confusion_pairs(prediction: Prediction, example: Example) -> list[tuple[str, str]]:
        return [(example.label, prediction["label"])]


class Binary(Classification):
    """Two-class classification with a single logit for the second class, as the course requires."""

    outputs = 1

    @classmethod
    def infer_spec_from_hf(cls, checkpoint: Checkpoint) -> None:
        """Match no checkpoint: the export has two logits, so it loads as `Classification`."""

    def fit(self, examples: Sequence[Example]) -> None:
        super().fit(examples)
        if len(self.spec.labels) != 2:
            raise UserError(
                f"task {self.name} has {len(self.spec.labels)} labels, but a binary task has two; "
                'use kind = "classification"'
            )

    def to_logits(self, outputs: Tensor) -> Tensor:
        return F.pad(outputs, (1, 0))  # softmax over (0, z) is the sigmoid of z


class MultiLabel(Classification):
    """Label: any number of class names, such as `billing|delivery`. Loss: binary cross-entropy."""

    score = "f1"
    target_type = "class_set"
    unlabeled_values = ("-",)  # an empty cell means that no class applies
    problem_type = "multi_label_classification"
    label_names = ("labels", "label", "tags", "categories")

    def parse_label(self, cell: Any) -> Any:
        return parse_class_set(cell, self.spec.labels)

    def fit(self, examples: Sequence[Example]) -> None:
        SentenceTask.fit(self, examples)
        # `[1, 0]` and `[0, 1]` are valid lists of class names, unless no row has another label.
        if not self.spec.labels and all(example.label == ("0", "1") for example in examples):
            raise UserError(
                f"{self.spec.train[0]}, line {examples[0].line}: the label is a multi-hot vector; "
                "name its 2 classes in `labels`"
            )
        fit_labels(self, (name for example in examples for name in example.label))
        spellings = {fold_label(name): name for name in self.spec.labels}
        for example in examples:
            example.label = tuple(sorted({spellings[fold_label(name)] for name in example.label}))

    def targets(self, labels: list[Any]) -> Any:
        label_indices = {name: index for index, name in enumerate(self.spec.labels)}
        class_indices = [[label_indices[name] for name in names] for names in labels]
        return MultiHotTargets(class_indices, len(label_indices))

    def divergence(self, outputs: Tensor, other_outputs: Tensor) -> Tensor:
        return ((outputs.sigmoid() - other_outputs.sigmoid()) * (outputs - other_outputs)).sum()

    def gauges(self, outputs: Tensor, batch: AnyBatch) -> dict[str, Tensor]:
        return {"accuracy": ((outputs > 0) == batch.targets.bool()).all(1)}

    def to_probabilities(self, outputs: Tensor) -> Tensor:
        return outputs.sigmoid()

    def make_prediction(self, probabilities: dict[str, float]) -> Prediction:
        labels = [name for name, probability in probabilities.items() if probability > 0.5]
        return {"labels": labels, "probabilities": probabilities}

    @property
    def metric_names(self) -> Sequence[str]:
        return "f1", "macro_f1", "accuracy"

    def metrics(self, predictions: Sequence[Prediction], examples: Sequence[Example]) -> Scores:
        predicted, gold = list_label_sets(predictions, examples)
        counts = ClassMatches(predicted, gold, self.spec.labels).count_classes()
        return compute_multi_label_scores(counts, compute_accuracy(predicted, gold))

    def trivial(self, train: Sequence[Example], dev: Sequence[Example]) -> Scores:
        """Predict every class, without a set of all classes for each example."""
        gold = [set(example.label) for example in dev]
        counts = ClassMatches(gold, gold, self.spec.labels).count_classes()
        counts.predicted[:] = len(dev)
        accuracy = compute_accuracy([set(self.spec.labels)] * len(dev), gold)
        return compute_multi_label_scores(counts, accuracy)

    @staticmethod
    def parts(
        predictions: Sequence[Prediction], examples: Sequence[Example], metric_name: str
    ) -> np.ndarray:
        predicted, gold = list_label_sets(predictions, examples)
        if metric_name == "accuracy":
            return np.array(
                [(is_equal, 1) for is_equal in map(operator.eq, predicted, gold)], float
            )
        return compute_f1_statistics(predicted, gold)

    @classmethod
    def build_resample_scorer(
        cls,
        predictions: Sequence[Prediction],
        examples: Sequence[Example],
        metric_name: str,
        block_indices: np.ndarray,
    ) -> Callable[[np.ndarray], Any]:
        if metric_name != "macro_f1":  # skip the single-label metrics of `Classification`
            build_scorer = super(Classification, cls).build_resample_scorer
            return build_scorer(predictions, examples, metric_name, block_indices)
        matches = ClassMatches(*list_label_sets(predictions, examples), (), block_indices)
        return lambda block_counts: matches.count_classes(block_counts).compute_macro_f1()

    @staticmethod
    def find_errors(prediction: Prediction, example: Example) -> list[Misprediction]:
        gold = ", ".join(example.label)
        predicted = ", ".join(prediction["labels"])
        errors = []
        for name in set(prediction["labels"]) ^ set(example.label):
            probability = get_probabilities(prediction).get(name, 0.0)
            errors.append(Misprediction(max(probability, 1 - probability), gold, predicted))
        return errors

    @staticmethod
    def get_confusion_pairs(prediction: Prediction, example: Example) -> list[tuple[str, str]]:
        return []  # a confusion matrix is not defined for sets of labels
