"""The base class of the kinds with one label per text or per pair of texts."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch

from base_bert import Checkpoint
from bert import Encoder
from datasets import Example, read_examples, read_lines
from multitask_bert.config import Settings
from multitask_bert.data.batching import (
    AnyBatch,
    Batch,
    ChunkedBatch,
    Items,
    PaddedBatch,
    batch_by_length,
    pack_sequences,
    to_padded_inputs,
)
from multitask_bert.data.tokenizer import Tokenizer
from multitask_bert.data.windows import build_window_weights, split_spans
from multitask_bert.errors import UserError
from multitask_bert.tasks.base import Head, Task
from multitask_bert.tasks.heads import BaselineHead, FrozenHead, StandardHead
from multitask_bert.tasks.labels import get_hf_labels
from multitask_bert.tasks.spec import TaskSpec


class SentenceTask(Task):
    """An item is one example. If `uses_windows`, `batch` splits a long one into several sequences."""

    architecture = "ForSequenceClassification"
    per_token = False
    use_standard_head = False  # use `StandardHead` even if the encoder is frozen
    problem_type: ClassVar[str]  # transformers' problem_type
    unlabeled_values: ClassVar[Sequence[str]] = "", "-"
    label_names: ClassVar[Sequence[str]]  # default names of the label column

    def __init__(
        self, spec: TaskSpec, settings: Settings, tokenizer: Tokenizer, model_max_length: int
    ) -> None:
        super().__init__(spec, settings, tokenizer, model_max_length)
        has_limit = (
            spec.max_length or settings.max_length or self.default_length != Task.default_length
        )
        # An overriding `batch` may assume one sequence per item.
        supports_windows = type(self).batch is SentenceTask.batch and not settings.baseline
        if settings.use_windows and supports_windows and not has_limit:
            self.max_length = model_max_length
            self.uses_windows = True

    def set_max_length(self, max_length: int) -> None:
        super().set_max_length(max_length)
        self.uses_windows = False

    @property
    @abstractmethod
    def outputs(self) -> int:
        """The size of the head's output, [B, outputs]."""

    @abstractmethod
    def parse_label(self, cell: Any) -> Any:
        """Parse a table cell into a label. Raise ValueError, with a hint, if it is invalid."""

    @abstractmethod
    def targets(self, labels: list[Any]) -> np.ndarray:
        """Convert parsed labels to targets [example_count, ...]."""

    @property
    def pair_encoding(self) -> str:
        return self.spec.pair_encoding or self.settings.pair_encoding

    @property
    def pooling(self) -> str:
        return self.spec.pooling or self.settings.pooling

    @property
    def two_towers(self) -> bool:
        return self.spec.texts == 2 and self.pair_encoding == "concat"

    @property
    def averages_pair_orders(self) -> bool:
        return self.spec.symmetric and self.spec.texts == 2 and self.settings.pair_orders == "both"

    def to_hf_config(self) -> dict[str, Any]:
        return {
            "id2label": dict(enumerate(self.spec.labels or [self.name])),
            "problem_type": self.problem_type,
        }

    def read(self, path: Path, labeled: bool = True) -> Iterator[Example]:
        if not labeled and path.suffix.lower() == ".txt" and self.spec.texts != 2:
            return read_lines(path, self.settings.encoding, self.spec)
        parse_label = self.parse_label if labeled else None
        return read_examples(
            path,
            self.spec,
            parse_label,
            self.label_names,
            self.settings.encoding,
            self.unlabeled_values,
        )

    def example(self, texts: Sequence[str]) -> Example:
        if len(texts) not in ([self.spec.texts] if self.spec.texts else [1, 2]):
            expected = {1: "one text", 2: "two texts", None: "one or two texts"}[self.spec.texts]
            raise UserError(f"task {self.name} takes {expected}, not {len(texts)}")
        return Example("0", tuple(texts))

    def fit(self, examples: Sequence[Example]) -> None:
        self.spec = replace(self.spec, texts=len(examples[0].texts))

    def encode(self, examples: Sequence[Example], training: bool = False) -> Items:
        self.check_text_counts(examples)
        ids, spans = self.tokenizer.encode([text for example in examples for text in example.texts])
        spans = spans.reshape(len(examples), -1, 2)
        items = Items(ids, spans) if self.uses_windows else self.truncate(ids, spans)
        if training:
            items.targets = self.targets([example.label for example in examples])
        return items

    def truncate(self, ids: np.ndarray, spans: np.ndarray) -> Items:
        texts_per_sequence = 1 if self.two_towers else spans.shape[1]
        max_content_length = self.max_length - self.tokenizer.count_special_tokens(
            texts_per_sequence
        )
        sequence_spans = spans.reshape(-1, texts_per_sequence, 2)
        kept_spans = truncate_spans(sequence_spans, max_content_length, self.averages_pair_orders)
        kept_spans = kept_spans.reshape(spans.shape)
        truncated_count = int((kept_spans != spans).any(axis=(1, 2)).sum())
        return Items(ids, kept_spans, truncated=truncated_count)

    def split_windows(self, spans: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the windows of `spans` and each item's window count, or None if every item fits."""
        if not self.uses_windows:
            return spans, None
        texts_per_sequence = 1 if self.two_towers else spans.shape[1]
        capacity = self.max_length - self.tokenizer.count_special_tokens(texts_per_sequence)
        lengths = (spans[..., 1] - spans[..., 0]).reshape(-1, texts_per_sequence)
        if lengths.sum(1).max(initial=0) <= capacity:
            return spans, None
        is_joint = texts_per_sequence == 2
        return split_spans(spans, get_pair_limits(lengths, capacity) if is_joint else capacity)

    def select_spans(
        self, items: Items, indices: np.ndarray, seeds: np.ndarray | None
    ) -> np.ndarray:
        """In training, a symmetric pair is swapped where its seed is odd."""
        spans = items.spans[indices]
        if seeds is not None and self.spec.symmetric and not self.settings.baseline:
            return np.where(seeds[:, None, None] % 2, spans[:, ::-1], spans)
        return spans

    def build_padded_batch(
        self, items: Items, indices: np.ndarray, seeds: np.ndarray | None
    ) -> PaddedBatch:
        # A frozen run keeps each pair's order, as it does with cached features.
        spans = self.select_spans(items, indices, None if self.settings.frozen else seeds)
        spans, window_counts = self.split_windows(spans)
        inputs: list[torch.Tensor] = []
        for text_spans in np.split(spans, spans.shape[1], axis=1):
            tokens = pack_sequences(items.ids, text_spans, self.tokenizer)
            inputs += to_padded_inputs(tokens, self.tokenizer)
        weights = None if window_counts is None else build_window_weights(window_counts)
        return PaddedBatch(inputs, items.get_targets(indices), window_weights=weights)

    def batch(self, items: Items, indices: np.ndarray, seeds: np.ndarray | None = None) -> Batch:
        spans, window_counts = self.split_windows(self.select_spans(items, indices, seeds))
        if self.two_towers:
            spans = spans.reshape(-1, 1, 2)
        tokens = pack_sequences(items.ids, spans, self.tokenizer)
        weights = None if window_counts is None else build_window_weights(window_counts)
        return Batch(tokens, items.get_targets(indices), window_weights=weights)

    def build_inference_batch(
        self,
        items: Items,
        indices: np.ndarray,
        build_batch: Callable[[Items, np.ndarray, None], Batch | PaddedBatch],
        max_token_count: int,
    ) -> AnyBatch:
        """Call `build_batch` on the items, or on chunks of `max_token_count` tokens of their windows."""
        spans, window_counts = self.split_windows(items.spans[indices])
        if window_counts is None:
            return build_batch(items, indices, None)
        windows = Items(items.ids, spans)
        weights = build_window_weights(window_counts)
        chunks = (
            replace(build_batch(windows, chunk, None), window_weights=weights[:, chunk])
            for chunk in batch_by_length(windows.lengths, max_token_count)
        )
        return ChunkedBatch(chunks, items.get_targets(indices))

    def count_windows(self, items: Items) -> int:
        return len(self.split_windows(items.spans)[0])

    def count_tokens(self, items: Items, indices: np.ndarray) -> int:
        spans, window_counts = self.split_windows(items.spans[indices])
        if window_counts is not None:
            items = Items(items.ids, spans)
            indices = np.arange(len(spans))
        extra_tokens_per_item = 2 - self.tokenizer.separator_count if self.two_towers else 0
        return super().count_tokens(items, indices) + extra_tokens_per_item * len(indices)

    def make_head(self, encoder: Encoder) -> Head:
        tower_count = 2 if self.two_towers else 1
        dropout = self.settings.hidden_dropout_prob
        if self.settings.baseline:
            if (self.pair_encoding, self.pooling) != ("concat", "cls"):
                raise UserError(
                    f"task {self.name}: --recipe baseline cannot have pair_encoding="
                    f"{self.pair_encoding!r} with pooling={self.pooling!r}; remove both keys"
                )
            return BaselineHead(encoder, self.outputs, tower_count, dropout)
        if self.settings.frozen and not self.use_standard_head:
            is_pair = self.spec.texts == 2
            return FrozenHead(encoder, self.outputs, tower_count, dropout, is_pair)
        return StandardHead(encoder, self.outputs, tower_count, dropout, self.pooling)


def get_hf_problem_type(checkpoint: Checkpoint) -> str | None:
    """Return transformers' `problem_type` of a sequence classification checkpoint, else None."""
    if not SentenceTask.matches_hf_architecture(checkpoint):
        return None
    default_type = (
        "regression" if len(get_hf_labels(checkpoint)) == 1 else "single_label_classification"
    )
    return checkpoint.hf_config.get("problem_type") or default_type


def get_pair_limits(lengths: np.ndarray, max_content_length: int) -> np.ndarray:
    """Return the tokens [N, 2] that each text of a pair may use: half, or all that the other leaves."""
    return np.maximum(max_content_length - lengths[:, ::-1], max_content_length // 2)


def truncate_spans(
    spans: np.ndarray, max_content_length: int, symmetric: bool = False
) -> np.ndarray:
    """Truncate `spans` [N, text_count, 2] to `max_content_length` tokens, the longer text first.

    If `max_content_length` is odd, the second text gets the extra token, unless `symmetric`.
    """
    lengths = spans[..., 1] - spans[..., 0]
    if spans.shape[1] == 1:
        kept_lengths = np.minimum(lengths, max_content_length)
    else:
        kept_lengths = np.minimum(lengths, get_pair_limits(lengths, max_content_length))
        if not symmetric:
            kept_lengths[:, 1] = np.minimum(lengths[:, 1], max_content_length - kept_lengths[:, 0])
    return np.stack([spans[..., 0], spans[..., 0] + kept_lengths], axis=2)
