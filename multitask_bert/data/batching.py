"""Tokenized examples, the batch types, and packing and padding their sequences."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from bert import PackedSequences
from multitask_bert.data.tokenizer import Tokenizer


@dataclass
class Items:
    """A tokenized split. An item is an example, or one window of a long example."""

    ids: np.ndarray  # the concatenated token ids of all texts
    spans: np.ndarray  # [N, text_count, 2], the start and end in `ids` of each item's 1 or 2 texts
    targets: np.ndarray | None = None
    truncated: int = 0  # the number of truncated inputs
    metadata: dict[str, Any] = field(default_factory=dict)  # data specific to the task kind
    teacher_outputs: np.ndarray | None = None  # with --teacher, one row per target

    def __len__(self) -> int:
        return len(self.spans)

    @property
    def lengths(self) -> np.ndarray:
        """Each item's approximate token count, for batch planning."""
        return self.get_lengths_at(slice(None))

    def get_targets(self, indices: np.ndarray) -> Tensor | None:
        return None if self.targets is None else torch.from_numpy(self.targets[indices])

    def get_lengths_at(self, indices: np.ndarray | slice) -> np.ndarray:
        return (np.diff(self.spans[indices])[..., 0] + 1).sum(axis=1) + 1


@dataclass
class Batch:
    tokens: PackedSequences
    targets: Any = None  # a tensor, when the examples have labels
    output_indices: Tensor | None = None  # the packed tokens that a token-level head reads
    output_counts: list[int] | None = None  # the number of outputs per item; None means one each
    extras: dict[str, Tensor] = field(default_factory=dict)
    target_mask: Tensor | None = None  # false at the targets that `Task.pad_batch` added
    window_weights: Tensor | None = None  # [B, windows], if an item's text has several windows
    teacher_outputs: Tensor | None = None  # with --teacher, one row per target


@dataclass
class FeatureBatch:
    """A frozen sentence task's batch of cached features."""

    features: Tensor
    targets: Any = None
    output_counts: None = None
    target_mask: Tensor | None = None
    teacher_outputs: Tensor | None = None


@dataclass
class PaddedBatch:
    """A batch for the script's edited `predict_*` methods."""

    inputs: list[Tensor]  # each text's ids and attention mask, [B, L]
    targets: Any = None
    output_counts: None = None
    target_mask: None = None
    window_weights: Tensor | None = None
    teacher_outputs: Tensor | None = None


@dataclass
class ChunkedBatch:
    """Long texts in inference. Their windows are encoded one chunk at a time, to bound memory."""

    chunks: Iterable[Batch | PaddedBatch]  # built on the host when read; each has `window_weights`
    targets: Any = None
    output_counts: None = None
    target_mask: None = None
    teacher_outputs: None = None


AnyBatch = Batch | FeatureBatch | PaddedBatch | ChunkedBatch


@dataclass
class MixedBatch:
    """Several tasks' batches, with their sequences merged for one encoder pass."""

    batches: dict[str, AnyBatch]  # by task; each indexes its own tokens
    tokens: PackedSequences | None = None  # None if every task has cached features
    state_indices: Tensor | None = None  # the packed tokens that the heads read, ordered by task
    state_counts: dict[str, int] = field(default_factory=dict)  # the number of those per task


@dataclass
class StaticSequences(PackedSequences):
    """Sequences whose shapes are rounded up for a CUDA graph."""

    @classmethod
    def from_packed(cls, tokens: PackedSequences, token_count: int, length: int) -> Self:
        tokens = tokens.append_padding(token_count - len(tokens.ids))
        old_length = tokens.mask.shape[1]
        sequence_indices = tokens.padded_indices // old_length
        tokens.padded_indices = sequence_indices * length + tokens.padded_indices % old_length
        tokens.mask = F.pad(tokens.mask, (0, length - old_length))
        tokens.packed_indices = F.pad(tokens.packed_indices, (0, length - old_length))
        return cls(**vars(tokens))

    def sum_sequences(self, x: Tensor) -> Tensor:
        """Multiply by the [B, T] membership matrix, as most of [B, L, H] would be padding."""
        membership = x.new_zeros(len(self.packed_indices), len(x))
        return membership.scatter_add_(1, self.packed_indices, self.mask.to(x.dtype)) @ x


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def round_up_to_bucket(size: int) -> int:
    """Round up to a multiple of 128, and above 4,096 to one of 16 sizes per doubling."""
    return round_up(max(size, 1), max(128, 1 << max(size.bit_length() - 5, 0)))


def pad_rows(tensor: Tensor, row_count: int) -> Tensor:
    """Extend the first axis to `row_count` by repeating rows, so that every added value is valid."""
    return torch.from_numpy(np.resize(tensor.numpy(), (row_count, *tensor.shape[1:])))


def pad_sequences(tokens: PackedSequences, sequence_count: int) -> PackedSequences:
    """Pad to `sequence_count` with views of existing sequences, which add no encoder work."""
    mask = pad_rows(tokens.mask, sequence_count)
    packed_indices = pad_rows(tokens.packed_indices, sequence_count)
    return replace(tokens, mask=mask, packed_indices=packed_indices)


def pad_targets(batch: Any, target_count: int) -> Any:
    """Return the `Batch` or `FeatureBatch` with `target_count` targets and their `target_mask`."""
    mask = torch.arange(target_count) < len(batch.targets)
    targets = pad_rows(batch.targets, target_count)
    padded = replace(batch, targets=targets, target_mask=mask, output_counts=None)
    if batch.teacher_outputs is not None:
        padded.teacher_outputs = pad_rows(batch.teacher_outputs, target_count)
    return padded


def concatenate_ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return the concatenation of the ranges [start, start + length)."""
    return np.arange(lengths.sum()) + np.repeat(starts - (lengths.cumsum() - lengths), lengths)


def pack_sequences(ids: np.ndarray, spans: np.ndarray, tokenizer: Tokenizer) -> PackedSequences:
    """Concatenate `[CLS] a [SEP]` or `[CLS] a [SEP] b [SEP]` for `spans` of [B, text_count, 2]."""
    text_count = spans.shape[1]
    text_lengths = spans[..., 1] - spans[..., 0]
    lengths = text_lengths.sum(axis=1) + tokenizer.count_special_tokens(text_count)
    starts = lengths.cumsum() - lengths
    packed_ids = np.full(lengths.sum(), tokenizer.sep_token_id, dtype=np.int64)
    packed_ids[starts] = tokenizer.cls_token_id
    text_starts = starts + 1
    for text_index in range(text_count):
        token_counts = text_lengths[:, text_index]
        source_indices = concatenate_ranges(spans[:, text_index, 0], token_counts)
        packed_ids[concatenate_ranges(text_starts, token_counts)] = ids[source_indices]
        text_starts = text_starts + token_counts + tokenizer.separator_count
    positions = concatenate_ranges(np.zeros_like(starts), lengths)
    token_type_ids = (positions >= np.repeat(text_lengths[:, 0] + 2, lengths)).astype(np.int64)
    return PackedSequences(
        torch.from_numpy(packed_ids),
        torch.from_numpy(token_type_ids),
        torch.from_numpy(positions),
        *build_padded_view(lengths),
    )


def to_padded_inputs(tokens: PackedSequences, tokenizer: Tokenizer) -> tuple[Tensor, Tensor]:
    """Return `input_ids` and `attention_mask`, each [B, L]."""
    input_ids = tokens.pad(tokens.ids).masked_fill(~tokens.mask, tokenizer.pad_token_id)
    return input_ids, tokens.mask.long()


def build_padded_view(lengths: np.ndarray) -> tuple[Tensor, Tensor, Tensor]:
    """Return the `mask`, `packed_indices` and `padded_indices` of `PackedSequences`."""
    positions = np.arange(lengths.max())
    mask = positions < lengths[:, None]
    packed_indices = (lengths.cumsum() - lengths)[:, None] + positions * mask
    padded_indices = np.flatnonzero(mask)
    return (
        torch.from_numpy(mask),
        torch.from_numpy(packed_indices),
        torch.from_numpy(padded_indices),
    )


def get_lengths(tokens: PackedSequences) -> np.ndarray:
    """Return the length of each sequence of a batch that is on the host."""
    return tokens.mask.numpy().sum(axis=1)


def concatenate_sequences(batches: Sequence[PackedSequences]) -> PackedSequences:
    if len(batches) == 1:
        return batches[0]
    return PackedSequences(
        torch.cat([tokens.ids for tokens in batches]),
        torch.cat([tokens.token_type_ids for tokens in batches]),
        torch.cat([tokens.positions for tokens in batches]),
        *build_padded_view(np.concatenate([get_lengths(tokens) for tokens in batches])),
    )


def argsort_by_length(lengths: np.ndarray) -> np.ndarray:
    return np.argsort(-lengths, kind="stable")


def batch_by_length(
    lengths: np.ndarray, max_batch_tokens: int, skip_count: int = 0
) -> Iterator[np.ndarray]:
    """Yield batches of item indices, longest first, of about `max_batch_tokens` padded tokens.

    Batches that lie entirely within the first `skip_count` sorted items are omitted.
    """
    order = argsort_by_length(lengths)
    start = 0
    while start < len(order):
        end = start + max(1, max_batch_tokens // int(lengths[order[start]]))
        if min(end, len(order)) > skip_count:
            yield order[start:end]
        start = end
