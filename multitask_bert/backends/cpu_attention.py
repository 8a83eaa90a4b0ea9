"""CPU implementations of dropout and of length-bucketed attention."""

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bert import PackedSequences, compute_distances
from multitask_bert.data.batching import argsort_by_length, round_up

TOKEN_COUNT_MULTIPLE = 32  # oneDNN compiles a kernel for each distinct shape
LENGTH_MULTIPLE = 8
BUCKET_COST = 3000  # the fixed overhead of one attention bucket, in query-key pairs
MASKED_SCORE = -3e4  # finite, because a window at a padding token may hold no real key
MIN_FLASH_LENGTH = 128  # from here on, torch's FlashAttention kernel is faster
MIN_BLOCKWISE_WINDOWS = 8  # local attention is blockwise in sequences of this many windows


def apply_dropout(x: Tensor, probability: float) -> Tensor:
    """Apply dropout with a mask from bulk random bytes, which torch's generator seeds."""
    if not probability:
        return x
    rng = np.random.SFC64(int(torch.randint(2**62, ())))
    random_values = rng.random_raw(x.numel() // 4 + 1).view(np.uint16)[: x.numel()]
    threshold = round(probability * 2**16)
    keep_mask = torch.from_numpy((random_values >= threshold).view(np.uint8)).view(x.shape)
    return x * keep_mask.to(x.dtype).mul_(1 / (1 - probability))


class CpuDropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        return apply_dropout(input, self.p if self.training else 0.0)


class GatherRows(torch.autograd.Function):
    """`x[index]`, whose backward pass is also a gather.

    `inverse` is the output index of each row of `x`. Rows where `mask` is 0 get a zero gradient.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, index: Tensor, inverse: Tensor, mask: Tensor | None) -> Tensor:
        ctx.inverse = inverse
        ctx.mask = mask
        return x.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        input_gradient = gradient.index_select(0, ctx.inverse)
        if ctx.mask is not None:
            input_gradient.mul_(ctx.mask)
        return input_gradient, None, None, None


@dataclass
class AttentionLayout:
    """The `GatherRows` arguments that map qkv's [T · 3 · A, D] rows to padded buckets, and back."""

    biases: list[Tensor]  # per bucket of n sequences, [n · A, 1, L]: -inf at padding
    gather: tuple[Tensor, Tensor, None]
    scatter: tuple[Tensor, Tensor, Tensor]


@dataclass
class LengthBucketedSequences(PackedSequences):
    """Attention as two batched matrix multiplications and a softmax per bucket of similar lengths.

    A batch can therefore mix lengths with little padding, and training can sample it at random.
    """

    lengths: np.ndarray = field(default_factory=lambda: np.empty(0))
    layout: AttentionLayout | None = None

    @classmethod
    def from_packed(cls, tokens: PackedSequences, lengths: np.ndarray) -> Self:
        # The padding tokens form one more sequence, whose outputs are ignored.
        padding_count = -len(tokens.ids) % TOKEN_COUNT_MULTIPLE
        padded = tokens.append_padding(padding_count)
        return cls(**vars(padded), lengths=np.append(lengths, padding_count))

    def attend(self, qkv: Tensor, dropout: float, window: int | None = None) -> Tensor:
        token_count, _, head_count, head_size = qkv.shape
        if self.layout is None:
            self.layout = build_attention_layout(self.lengths, head_count, qkv.dtype)
        layout = self.layout
        padded = GatherRows.apply(qkv.reshape(-1, head_size), *layout.gather)
        chunks = padded.split([bias.numel() for bias in layout.biases for _ in "qkv"])
        contexts = []
        for bucket_index, bias in enumerate(layout.biases):
            bucket_qkv = chunks[3 * bucket_index : 3 * bucket_index + 3]
            query, key, value = (chunk.view(len(bias), -1, head_size) for chunk in bucket_qkv)
            contexts.append(attend_bucket(query, key, value, bias, dropout, window).flatten(0, 1))
        context = GatherRows.apply(torch.cat(contexts), *layout.scatter)
        return context.view(token_count, head_count, head_size)


def attend_bucket(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor, dropout: float, window: int | None
) -> Tensor:
    """Attention over [n, L, D] tensors, with the keys' `bias` [n, 1, L]."""
    _, length, head_size = query.shape
    if window is not None and length >= MIN_BLOCKWISE_WINDOWS * window:
        return attend_blockwise(query, key, value, bias, dropout, window)
    if window is not None and length > window + 1:
        bias = bias.masked_fill(compute_distances(length, bias.device) > window, MASKED_SCORE)
    if length >= MIN_FLASH_LENGTH and not dropout:  # its memory is linear in the length
        return F.scaled_dot_product_attention(query[None], key[None], value[None], bias[None])[0]
    weights = torch.baddbmm(bias, query, key.mT, alpha=head_size**-0.5).softmax(-1)
    return apply_dropout(weights, dropout) @ value


def attend_blockwise(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor, dropout: float, window: int
) -> Tensor:
    """Local attention in linear time: each block of `window` queries sees three blocks of keys."""
    length = query.shape[1]
    padding = -length % window

    def to_key_blocks(x: Tensor, fill_value: float = 0.0) -> Tensor:
        """[n, L, D] to [n, blocks, 3 · window, D]."""
        padded = F.pad(x, (0, 0, window, window + padding), value=fill_value)
        return padded.unfold(1, 3 * window, window).mT

    is_distant = compute_distances(3 * window, bias.device)[window : 2 * window] > window
    block_bias = to_key_blocks(bias.mT, MASKED_SCORE).mT.masked_fill(is_distant, MASKED_SCORE)
    query_blocks = F.pad(query, (0, 0, 0, padding)).unflatten(1, (-1, window))
    context = F.scaled_dot_product_attention(
        query_blocks, to_key_blocks(key), to_key_blocks(value), block_bias, dropout
    )
    return context.flatten(1, 2)[:, :length]


def bucket_by_length(lengths: np.ndarray) -> list[np.ndarray]:
    """Return buckets of sequence indices, longest first, without the empty sequences.

    Dynamic programming minimizes the padded query-key pairs plus BUCKET_COST per bucket.
    """
    order = argsort_by_length(lengths)[: np.count_nonzero(lengths)]
    padded_lengths = -(-lengths[order] // LENGTH_MULTIPLE) * LENGTH_MULTIPLE
    pair_counts = padded_lengths**2
    candidate_ends = [*np.flatnonzero(np.diff(pair_counts)) + 1, len(order)]
    # Maps `end` to the minimum cost of order[:end], and the bucket ends that achieve it.
    best_partitions: dict[int, tuple[float, list[int]]] = {0: (0, [])}
    for end in candidate_ends:
        best_partitions[end] = min(
            (cost + BUCKET_COST + pair_counts[start] * (end - start), [*bucket_ends, end])
            for start, (cost, bucket_ends) in best_partitions.items()
        )
    _, bucket_ends = best_partitions[len(order)]
    return np.split(order, bucket_ends[:-1])


def build_attention_layout(
    lengths: np.ndarray, head_count: int, dtype: torch.dtype
) -> AttentionLayout:
    starts = lengths.cumsum() - lengths
    head_indices = np.arange(head_count)[:, None]
    projection_indices = np.arange(3)[:, None, None, None]  # query, key and value
    biases = []
    qkv_indices = []  # per bucket, [3, n, A, L]
    context_indices = []  # per bucket, [n, A, L]
    masks = []  # per bucket, [n, A, L]: false at padding
    for bucket in bucket_by_length(lengths):
        positions = np.arange(round_up(lengths[bucket[0]], LENGTH_MULTIPLE))
        mask = positions < lengths[bucket, None, None]  # [n, 1, L]
        token_indices = starts[bucket, None, None] + positions * mask
        qkv_indices.append((token_indices * 3 + projection_indices) * head_count + head_indices)
        context_indices.append(token_indices * head_count + head_indices)
        masks.append(mask.repeat(head_count, axis=1))
        bias = np.where(masks[-1], 0, -np.inf).reshape(-1, 1, len(positions))
        biases.append(torch.from_numpy(bias).to(dtype))
    qkv_index, qkv_inverse, _ = build_index_and_inverse(qkv_indices, masks)
    context_index, context_inverse, context_mask = build_index_and_inverse(context_indices, masks)
    return AttentionLayout(
        biases,
        gather=(qkv_index, qkv_inverse, None),
        scatter=(context_inverse, context_index, context_mask[:, None].to(dtype)),
    )


def build_index_and_inverse(
    bucket_indices: list[np.ndarray], bucket_masks: list[np.ndarray]
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the flattened index, its inverse over the unmasked entries, and the flattened mask."""
    index = np.concatenate(bucket_indices, axis=None)
    broadcast_masks = [
        np.broadcast_to(mask, indices.shape)
        for mask, indices in zip(bucket_masks, bucket_indices, strict=True)
    ]
    mask = np.concatenate(broadcast_masks, axis=None)
    inverse = np.empty(mask.sum(), np.int64)
    inverse[index[mask]] = np.flatnonzero(mask)
    return torch.from_numpy(index), torch.from_numpy(inverse), torch.from_numpy(mask)
