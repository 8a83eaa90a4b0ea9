"""The evaluation metrics. Scores are fractions, not percentages, or None where undefined."""

import re
import string
from collections import Counter
from collections.abc import Callable, Iterable, Sequence, Set
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from datasets import CHINESE_RANGE

SQUAD_PUNCTUATION = str.maketrans("", "", string.punctuation)
CMRC_PUNCTUATION = str.maketrans("", "", "-:_*^/\\~`+=，。：？！“”；’《》·、「」（）－～『』")
CMRC_TOKEN_PATTERN = re.compile(
    rf"[{CHINESE_RANGE}]|(?:[^\W{CHINESE_RANGE}]|(?<=\w)[.,](?=\d))+|\S"
)


@torch.no_grad()
def model_eval_multitask(
    sentiment_dataloader: Iterable[dict[str, Any]],
    paraphrase_dataloader: Iterable[dict[str, Any]],
    sts_dataloader: Iterable[dict[str, Any]],
    model: Any,
    device: torch.device | str,
) -> tuple[Any, ...]:
    """Evaluate the model's three `predict_*` methods, on batches from `model.collate_examples`.

    Returns:
        Nine values: the score, the predictions and the ids of sentiment, then of paraphrase, then
        of similarity. The scores are accuracy, accuracy and Pearson, or None without labels.
    """
    was_training = model.training
    model.eval()
    try:
        logits, labels, ids = predict_batches(model.predict_sentiment, sentiment_dataloader, device)
        predictions = [int(np.argmax(row)) for row in logits]
        accuracy = compute_accuracy(predictions, labels) if labels else None
        sentiment_results = accuracy, predictions, ids

        logits, labels, ids = predict_batches(
            model.predict_paraphrase, paraphrase_dataloader, device
        )
        predictions = [int(logit > 0) for (logit,) in logits]
        accuracy = compute_accuracy(predictions, labels) if labels else None
        paraphrase_results = accuracy, predictions, ids

        outputs, labels, ids = predict_batches(model.predict_similarity, sts_dataloader, device)
        scores = [score for (score,) in outputs]
        correlation = compute_pearson(scores, labels) if labels else None
        return *sentiment_results, *paraphrase_results, correlation, scores, ids
    finally:
        model.train(was_training)


def predict_batches(
    predict: Callable[..., torch.Tensor],
    batches: Iterable[dict[str, Any]],
    device: torch.device | str,
) -> tuple[list[list[float]], list[Any], list[str]]:
    """Return every example's outputs, label and id."""
    outputs: list[list[float]] = []
    labels: list[Any] = []
    ids: list[str] = []
    for batch in batches:
        suffixes = [""] if "token_ids" in batch else ["_1", "_2"]
        keys = [name + suffix for suffix in suffixes for name in ("token_ids", "attention_mask")]
        batch_outputs = predict(*(batch[key].to(device) for key in keys))
        outputs += batch_outputs.reshape(len(batch["sent_ids"]), -1).tolist()
        if "labels" in batch:
            labels += batch["labels"].flatten().tolist()
        ids += batch["sent_ids"]
    return outputs, labels, ids


def compute_accuracy(predicted: Sequence[Any], gold: Sequence[Any]) -> float:
    pairs = zip(predicted, gold, strict=True)
    return sum(prediction == label for prediction, label in pairs) / len(gold)


def compute_f_measure(correct_count: float, predicted_count: float, gold_count: float) -> float:
    """Return the harmonic mean of precision (correct / predicted) and recall (correct / gold)."""
    return 2 * correct_count / (predicted_count + gold_count) if correct_count else 0.0


def compute_f1_statistics(predicted: Iterable[set[Any]], gold: Iterable[set[Any]]) -> np.ndarray:
    """Return each example's terms of micro F1's numerator and denominator, [example_count, 2]."""
    statistics = [
        (2 * len(predicted_set & gold_set), len(predicted_set) + len(gold_set))
        for predicted_set, gold_set in zip(predicted, gold, strict=True)
    ]
    return np.array(statistics, dtype=np.float64)


@dataclass
class ClassCounts:
    """How often each of `classes` is predicted correctly, is predicted, and is a gold label."""

    classes: Sequence[Any]
    correct: np.ndarray  # each is [class_count]
    predicted: np.ndarray
    gold: np.ndarray

    def compute_class_f1(self) -> np.ndarray:
        return 2 * self.correct / np.maximum(self.predicted + self.gold, 1)

    def compute_micro_f1(self) -> float:
        return float(compute_f_measure(self.correct.sum(), self.predicted.sum(), self.gold.sum()))

    def compute_macro_f1(self) -> float:
        """Return the mean F1 of the classes that are predicted or are a gold label."""
        class_count = np.count_nonzero(self.predicted + self.gold)
        return float(self.compute_class_f1().sum() / max(class_count, 1))

    def compute_mcc(self) -> float:
        """Return Matthews' correlation of single labels, or 0 if either side is constant."""
        total = self.gold.sum()
        covariance = self.correct.sum() * total - self.predicted @ self.gold
        predicted_variance = total**2 - self.predicted @ self.predicted
        gold_variance = total**2 - self.gold @ self.gold
        if not (predicted_variance and gold_variance):
            return 0.0
        return float(covariance / np.sqrt(predicted_variance * gold_variance))

    def compute_class_scores(self) -> dict[Any, dict[str, Any]]:
        """Return each class's precision, recall, F1, gold count (`support`) and predicted count."""
        columns = self.correct, self.predicted, self.gold, self.compute_class_f1()
        rows = zip(self.classes, *(column.tolist() for column in columns), strict=True)
        return {
            name: {
                "precision": correct / predicted if predicted else None,
                "recall": correct / gold if gold else None,
                "f1": f1 if predicted or gold else None,
                "support": int(gold),
                "predicted": int(predicted),
            }
            for name, correct, predicted, gold, f1 in rows
        }


class ClassMatches:
    """Compares each example's predicted and gold set, and counts the members by class.

    A member is a class, or a tuple that starts with its class, such as an entity. Classes that
    are not in `classes` follow those. `block_indices` [example_count] assigns each example to a
    block, for the bootstrap; by default there is one block.
    """

    def __init__(
        self,
        predicted: Iterable[Set[Any]],
        gold: Iterable[Set[Any]],
        classes: Sequence[Any] = (),
        block_indices: np.ndarray | None = None,
    ) -> None:
        from scipy.sparse import csr_array

        class_names: tuple[list[Any], ...] = [], [], []  # correct, predicted and gold
        set_sizes: tuple[list[int], ...] = [], [], []
        for predicted_set, gold_set in zip(predicted, gold, strict=True):
            for index, members in enumerate((predicted_set & gold_set, predicted_set, gold_set)):
                class_names[index].extend(members)
                set_sizes[index].append(len(members))
        for names in class_names:
            names[:] = [name[0] if isinstance(name, tuple) else name for name in names]
        self.classes = [*classes, *sorted(set(chain(*class_names)) - set(classes))]
        class_indices = {name: index for index, name in enumerate(self.classes)}
        if block_indices is None:
            block_indices = np.zeros(len(set_sizes[0]), int)
        self.block_count = int(block_indices.max()) + 1
        self.matrices = []  # each is [class_count, block_count]
        for names, sizes in zip(class_names, set_sizes, strict=True):
            rows = np.array([class_indices[name] for name in names], int)
            entries = np.ones(len(rows)), (rows, block_indices.repeat(sizes))
            self.matrices.append(csr_array(entries, (len(self.classes), self.block_count)))

    def count_classes(self, block_counts: np.ndarray | None = None) -> ClassCounts:
        """Return the counts of a resample that has each block `block_counts` times, or once."""
        weights = np.ones(self.block_count) if block_counts is None else block_counts
        return ClassCounts(self.classes, *(matrix @ weights for matrix in self.matrices))


def compute_pearson(predicted: ArrayLike, gold: ArrayLike) -> float | None:
    from scipy.stats import pearsonr

    return compute_correlation(pearsonr, predicted, gold)


def compute_spearman(predicted: ArrayLike, gold: ArrayLike) -> float | None:
    from scipy.stats import spearmanr

    return compute_correlation(spearmanr, predicted, gold)


def build_spearman_scorer(
    predicted: ArrayLike, gold: ArrayLike, block_indices: np.ndarray
) -> Callable[[np.ndarray], float]:
    """Return the function from a resample's count of each block to its Spearman correlation.

    Ranks are those within the resample. The result is NaN where the correlation is undefined.
    """
    dense_ranks = [np.unique(values, return_inverse=True)[1] for values in (predicted, gold)]

    def compute_centered_ranks(value_indices: np.ndarray, counts: np.ndarray) -> np.ndarray:
        tie_counts = np.bincount(value_indices, counts)
        return (tie_counts.cumsum() - (tie_counts + tie_counts.sum()) / 2)[value_indices]

    def score_resample(block_counts: np.ndarray) -> float:
        counts = block_counts.astype(np.float64)[block_indices]
        x, y = (compute_centered_ranks(value_indices, counts) for value_indices in dense_ranks)
        weighted_x = counts * x
        return float(weighted_x @ y / np.sqrt((weighted_x @ x) * ((counts * y) @ y)))

    return score_resample


def compute_correlation(
    correlation_fn: Callable[..., Any], predicted: ArrayLike, gold: ArrayLike
) -> float | None:
    """Return None if `predicted` or `gold` is constant or has a non-finite value."""
    values = np.array([predicted, gold], dtype=np.float64)
    if not np.isfinite(values).all() or not np.ptp(values, axis=1).all():
        return None
    return float(correlation_fn(*values).statistic)


def score_answer(answer: str, references: Sequence[str], passage: str) -> tuple[float, float]:
    """Return exact match and F1, each the maximum over `references`.

    A Chinese `passage` selects CMRC's metric, and any other SQuAD's. Without references, only the
    empty answer is correct.
    """
    is_chinese = len(re.findall(f"[{CHINESE_RANGE}]", passage)) > 0.1 * len(passage)
    if is_chinese:
        scores = [score_cmrc_answer(answer, reference) for reference in references]
    else:
        # SQuAD 2.0 skips references such as ".", which normalize to the empty string.
        nonempty_references = filter(split_squad_words, references)
        scores = [score_squad_answer(answer, reference) for reference in nonempty_references]
    if not scores:
        return score_squad_answer(answer, "")
    exact_matches, f1_scores = zip(*scores, strict=True)
    return max(exact_matches), max(f1_scores)


def split_squad_words(text: str) -> list[str]:
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(SQUAD_PUNCTUATION)).split()


def score_squad_answer(answer: str, reference: str) -> tuple[float, float]:
    """Return exact match and word-overlap F1, ignoring case, punctuation and articles."""
    answer_words = split_squad_words(answer)
    reference_words = split_squad_words(reference)
    if answer_words == reference_words:
        return 1.0, 1.0
    overlap_count = (Counter(answer_words) & Counter(reference_words)).total()
    return 0.0, compute_f_measure(overlap_count, len(answer_words), len(reference_words))


def score_cmrc_answer(answer: str, reference: str) -> tuple[float, float]:
    """Return exact match, and F1 of the longest common span of Chinese characters and words."""
    answer = answer.lower().strip().translate(CMRC_PUNCTUATION)
    reference = reference.lower().strip().translate(CMRC_PUNCTUATION)
    answer_tokens = CMRC_TOKEN_PATTERN.findall(answer)
    reference_tokens = CMRC_TOKEN_PATTERN.findall(reference)
    matcher = SequenceMatcher(None, answer_tokens, reference_tokens, autojunk=False)
    overlap_count = matcher.find_longest_match().size
    f1 = compute_f_measure(overlap_count, len(answer_tokens), len(reference_tokens))
    return float(answer == reference), f1


def extract_entities(tags: Sequence[str]) -> set[tuple[str, int, int]]:
    """Return each entity's (type, first word index, last word index).

    As in CoNLL's scorer, an I- tag that continues no entity starts one.
    """
    entities: list[tuple[str, int, int]] = []
    is_entity_open = False
    for index, tag in enumerate(tags):
        prefix, _, entity_type = tag.partition("-")
        if prefix in ("I", "E", "L") and is_entity_open and entities[-1][0] == entity_type:
            entities[-1] = entity_type, entities[-1][1], index
        elif prefix != "O":
            entities.append((entity_type, index, index))
        is_entity_open = prefix in ("B", "I")
    return set(entities)
