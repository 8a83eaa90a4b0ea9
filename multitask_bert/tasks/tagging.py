"""Sequence tagging with one tag per word: parts of speech, or entities in BIO."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from base_bert import Checkpoint
from bert import Encoder
from datasets import Example
from evaluation import ClassMatches, compute_accuracy, compute_f1_statistics, extract_entities
from multitask_bert.data.batching import (
    AnyBatch,
    Batch,
    Items,
    concatenate_ranges,
    pack_sequences,
    pad_rows,
    pad_sequences,
    pad_targets,
)
from multitask_bert.data.conll import ENTITY_TAG_PATTERN, read_sentences, split_words
from multitask_bert.data.tokenizer import lengths_to_spans
from multitask_bert.errors import UserError
from multitask_bert.tasks.base import Head, Misprediction, Prediction, Scores, Task
from multitask_bert.tasks.heads import build_token_head
from multitask_bert.tasks.labels import fit_labels, get_hf_labels, mask_negative_targets
from multitask_bert.tasks.losses import compute_symmetric_kl, compute_task_loss

log = logging.getLogger(__name__)


class Tagging(Task):
    """Input: words. Label: a tag for each. Loss: cross-entropy at each word's first token."""

    keys = "label", "labels", "class_weights"
    target_type = "class"
    architecture = "ForTokenClassification"
    text_separator = " "

    @classmethod
    def infer_spec_from_hf(cls, checkpoint: Checkpoint) -> dict[str, Any] | None:
        if not cls.matches_hf_architecture(checkpoint):
            return None
        return {"labels": get_hf_labels(checkpoint)}

    @property
    def score(self) -> str:  # type: ignore[override]
        return "f1" if are_entity_tags(self.spec.labels) else "accuracy"

    @property
    def metric_names(self) -> Sequence[str]:
        names = ["macro_f1", "accuracy"]
        return ["f1", *names] if are_entity_tags(self.spec.labels) else names

    def read(self, path: Path, labeled: bool = True) -> Iterator[Example]:
        known_tags = set(self.spec.labels)
        tags_by_index = {str(index): tag for index, tag in enumerate(self.spec.labels)}
        accepts_indices = not any(map(str.isdigit, known_tags))
        for example in read_sentences(path, self.spec, labeled, self.settings.encoding):
            if accepts_indices and example.label and all(map(str.isdigit, example.label)):
                example.label = tuple(tags_by_index.get(tag, tag) for tag in example.label)
            if not labeled:
                example.label = None
            elif self.spec.labels and (unknown_tags := set(example.label or ()) - known_tags):
                if str(path) in self.spec.train:
                    raise UserError(
                        f"{path}, line {example.line}: add the tag {min(unknown_tags)!r} to `labels`"
                    )
                log.info(
                    f"{path}, line {example.line}: {', '.join(sorted(unknown_tags))} is not in train"
                )
                known_tags |= unknown_tags
            yield example

    @property
    def adds_prefix_space(self) -> bool:
        return self.tokenizer.byte_level

    def example(self, texts: Sequence[str]) -> Example:
        """Split a single text into words. Treat multiple `texts` as the words of one sentence."""
        if len(texts) > 1 and all(" " in text.strip() for text in texts):
            raise UserError(
                f"task {self.name} takes one sentence or its words, not {len(texts)} sentences; "
                "put them in a .txt file"
            )
        return Example("0", tuple(split_words(texts[0]) if len(texts) == 1 else texts))

    def fit(self, examples: Sequence[Example]) -> None:
        tags = {tag for example in examples for tag in example.label}
        if not self.spec.labels and len(tags) > 2 and all(map(str.isdigit, tags)):
            raise UserError(
                f"{self.spec.train[0]}: the tags are class indices, so entities cannot be scored; "
                'list their names in order, such as labels = ["O", "B-PER", "I-PER"]'
            )
        fit_labels(self, tags, fold_case=False)

    def encode(self, examples: Sequence[Example], training: bool = False) -> Items:
        """Return one item per window. `targets` has one entry per word, not per item."""
        ids, word_lengths = self.tokenize_words(examples)
        word_start_indices = np.append(0, word_lengths.cumsum())
        sentence_word_ranges = lengths_to_spans([len(example.texts) for example in examples])
        window_bounds = self.build_windows(word_start_indices[sentence_word_ranges])
        # A window tags the words whose first token is in its tagged range, and is dropped if none is.
        word_ranges = np.searchsorted(word_start_indices, window_bounds[:, 2:])
        has_words = word_ranges[:, 0] < word_ranges[:, 1]
        metadata = {"word_start_indices": word_start_indices, "word_ranges": word_ranges[has_words]}
        targets = self.encode_tags(examples) if training else None
        return Items(ids, window_bounds[has_words, None, :2], targets, metadata=metadata)

    def tokenize_words(self, examples: Sequence[Example]) -> tuple[np.ndarray, np.ndarray]:
        """Return the concatenated token ids of all words, and each word's token count.

        Each distinct word is tokenized once.
        """
        vocabulary: dict[str, int] = {}
        word_ids = [
            vocabulary.setdefault(word, len(vocabulary))
            for example in examples
            for word in example.texts
        ]
        prefix = " " if self.adds_prefix_space else ""
        vocabulary_ids, spans = self.tokenizer.encode([prefix + word for word in vocabulary])
        # A word with no tokens becomes [UNK], because its tag needs a position.
        unk_index = len(vocabulary_ids)
        vocabulary_ids = np.append(vocabulary_ids, self.tokenizer.unk_token_id)
        spans[spans[:, 0] == spans[:, 1]] = unk_index, unk_index + 1
        word_lengths = (spans[:, 1] - spans[:, 0])[word_ids]
        return vocabulary_ids[concatenate_ranges(spans[word_ids, 0], word_lengths)], word_lengths

    def build_windows(self, sentence_spans: np.ndarray) -> np.ndarray:
        """Return the bounds [window_count, 4] from `iterate_windows`, for all sentences."""
        max_content_length = self.max_length - self.tokenizer.count_special_tokens(1)
        window_bounds: list[tuple[int, int, int, int]] = []
        for start, end in sentence_spans.tolist():
            window_bounds += iterate_windows(start, end, max_content_length)
        return np.array(window_bounds, np.int64).reshape(-1, 4)

    def encode_tags(self, examples: Sequence[Example]) -> np.ndarray:
        """A dev tag that the task lacks has the index -1."""
        tag_indices = {tag: index for index, tag in enumerate(self.spec.labels)}
        return np.array(
            [tag_indices.get(tag, -1) for example in examples for tag in example.label], np.int64
        )

    def batch(self, items: Items, indices: np.ndarray, seeds: np.ndarray | None = None) -> Batch:
        tokens = pack_sequences(items.ids, items.spans[indices], self.tokenizer)
        word_starts, word_ends = items.metadata["word_ranges"][indices].T
        word_counts = word_ends - word_starts
        word_indices = self.get_target_indices(items, indices)
        # Each window's offset from an index in `items.ids` to one in `tokens.ids`; 1 skips [CLS].
        offsets = tokens.packed_indices[:, 0].numpy() + 1 - items.spans[indices, 0, 0]
        word_start_indices = items.metadata["word_start_indices"][word_indices]
        output_indices = torch.from_numpy(word_start_indices + np.repeat(offsets, word_counts))
        batch = Batch(tokens, items.get_targets(word_indices), output_indices, word_counts.tolist())
        return mask_negative_targets(batch)

    def get_target_indices(self, items: Items, indices: np.ndarray) -> np.ndarray:
        word_starts, word_ends = items.metadata["word_ranges"][indices].T
        return concatenate_ranges(word_starts, word_ends - word_starts)

    def pad_batch(self, batch: Any, slot_count: int) -> Any:
        token_count = len(batch.tokens.ids)
        padded = pad_targets(batch, token_count)
        padded.tokens = pad_sequences(batch.tokens, slot_count)
        padded.output_indices = pad_rows(batch.output_indices, token_count)
        return padded

    def make_head(self, encoder: Encoder) -> Head:
        return build_token_head(encoder, len(self.spec.labels), self.settings, "classifier")

    def loss(self, outputs: Tensor, batch: AnyBatch) -> tuple[Tensor, Tensor | int]:
        return compute_task_loss(self, outputs, batch.targets, batch.target_mask)

    def divergence(self, outputs: Tensor, other_outputs: Tensor) -> Tensor:
        return compute_symmetric_kl(outputs, other_outputs)

    def gauges(self, outputs: Tensor, batch: AnyBatch) -> dict[str, Tensor]:
        return {"accuracy": outputs.argmax(1) == batch.targets}

    def summarize(self, outputs: Tensor, batch: AnyBatch) -> Tensor:
        probability, tag = outputs.softmax(1).max(1)
        return torch.stack([tag.float(), probability], dim=1)

    def decode(
        self, examples: Sequence[Example], items: Items, results: list[np.ndarray]
    ) -> list[Prediction]:
        rows = np.concatenate([np.empty((0, 2)), *results])
        tags = [self.spec.labels[int(index)] for index in rows[:, 0]]
        probabilities = rows[:, 1].round(7).tolist()
        bounds = lengths_to_spans([len(example.texts) for example in examples]).tolist()
        return [
            {
                "words": list(example.texts),
                "tags": tags[start:end],
                "probabilities": probabilities[start:end],
            }
            for example, (start, end) in zip(examples, bounds, strict=True)
        ]

    def combine(self, predictions: Sequence[Prediction]) -> Prediction:
        votes_by_member = [
            zip(prediction["tags"], prediction["probabilities"], strict=True)
            for prediction in predictions
        ]
        results = [self.vote(word_votes) for word_votes in zip(*votes_by_member, strict=True)]
        return predictions[0] | {
            "tags": [tag for tag, _ in results],
            "probabilities": [probability for _, probability in results],
        }

    def metrics(self, predictions: Sequence[Prediction], examples: Sequence[Example]) -> Scores:
        predicted = [prediction["tags"] for prediction in predictions]
        gold = [example.label for example in examples]
        accuracy = compute_accuracy(
            list(chain.from_iterable(predicted)), list(chain.from_iterable(gold))
        )
        scores: Scores = {"accuracy": accuracy}
        counts = match_tags(predicted, gold, self.spec.labels).count_classes()
        if are_entity_tags(self.spec.labels):
            scores = {"f1": counts.compute_micro_f1()} | scores
        return scores | {
            "macro_f1": counts.compute_macro_f1(),
            "classes": counts.compute_class_scores(),
        }

    @staticmethod
    def parts(
        predictions: Sequence[Prediction], examples: Sequence[Example], metric_name: str
    ) -> np.ndarray:
        predicted = [prediction["tags"] for prediction in predictions]
        gold = [example.label for example in examples]
        if metric_name == "f1":
            return compute_f1_statistics(map(find_entities, predicted), map(find_entities, gold))
        statistics = [
            (compute_accuracy(predicted_tags, gold_tags) * len(gold_tags), len(gold_tags))
            for predicted_tags, gold_tags in zip(predicted, gold, strict=True)
        ]
        return np.array(statistics)

    @classmethod
    def build_resample_scorer(
        cls,
        predictions: Sequence[Prediction],
        examples: Sequence[Example],
        metric_name: str,
        block_indices: np.ndarray,
    ) -> Callable[[np.ndarray], Any]:
        if metric_name != "macro_f1":
            return super().build_resample_scorer(predictions, examples, metric_name, block_indices)
        predicted = [prediction["tags"] for prediction in predictions]
        gold = [example.label for example in examples]
        matches = match_tags(predicted, gold, sorted(set(chain(*predicted, *gold))), block_indices)
        return lambda block_counts: matches.count_classes(block_counts).compute_macro_f1()

    def trivial(self, train: Sequence[Example], dev: Sequence[Example]) -> Scores:
        """Predict each word's most frequent tag in `train`, or the overall one for an unseen word."""
        counts_by_word: dict[str, Counter[str]] = defaultdict(Counter)
        for example in train:
            for word, tag in zip(example.texts, example.label, strict=True):
                counts_by_word[word][tag] += 1
        total_counts = Counter(tag for example in train for tag in example.label)

        def predict_tag(word: str) -> str:
            return counts_by_word.get(word, total_counts).most_common(1)[0][0]

        predictions = [{"tags": list(map(predict_tag, example.texts))} for example in dev]
        return self.metrics(predictions, dev)

    @staticmethod
    def find_errors(prediction: Prediction, example: Example) -> list[Misprediction]:
        columns = example.texts, example.label, prediction["tags"], prediction["probabilities"]
        return [
            Misprediction(probability, f"{word}/{gold}", f"{word}/{predicted}")
            for word, gold, predicted, probability in zip(*columns, strict=True)
            if predicted != gold
        ]

    @staticmethod
    def get_confusion_pairs(prediction: Prediction, example: Example) -> list[tuple[str, str]]:
        return list(zip(example.label, prediction["tags"], strict=True))


def are_entity_tags(tags: Iterable[str]) -> bool:
    return all(map(ENTITY_TAG_PATTERN.fullmatch, tags))


def match_tags(
    predicted: Sequence[Sequence[str]],
    gold: Sequence[Sequence[str]],
    labels: Sequence[str],
    block_indices: np.ndarray | None = None,
) -> ClassMatches:
    """Match whole entities by type if `labels` are entity tags, and else words by tag."""
    if are_entity_tags(labels):
        types = sorted({tag.partition("-")[2] for tag in labels if tag != "O"})
        entity_sets = map(find_entities, predicted), map(find_entities, gold)
        return ClassMatches(*entity_sets, types, block_indices)
    return ClassMatches(map(index_tags, predicted), map(index_tags, gold), labels, block_indices)


def index_tags(tags: Sequence[str]) -> set[tuple[str, int]]:
    return {(tag, index) for index, tag in enumerate(tags)}


def find_entities(tags: Sequence[str]) -> set[tuple[str, int, int]]:
    """Return the entities of `extract_entities`, where BMES's `M` is equivalent to `I`."""
    return extract_entities([f"I{tag[1:]}" if tag[0] == "M" else tag for tag in tags])


def iterate_windows(
    start: int, end: int, max_content_length: int
) -> Iterator[tuple[int, int, int, int]]:
    """Yield (input start, input end, tagged start, tagged end) for the tokens [start, end).

    The tagged ranges partition the sentence. Each input range adds context on both sides.
    """
    if end - start <= max_content_length:
        yield start, end, start, end
        return
    margin = max_content_length // 8
    stride = max_content_length - 2 * margin
    for tagged_start in range(start, end, stride):
        tagged_end = min(tagged_start + stride, end)
        input_start = max(tagged_start - margin, start)
        input_end = min(tagged_end + margin, end)
        yield input_start, input_end, tagged_start, tagged_end
