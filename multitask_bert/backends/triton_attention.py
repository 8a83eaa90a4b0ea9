"""FlashAttention (Dao, 2023) over packed tokens, with dropout.

A program handles a block of consecutive tokens, which may span several sequences. It visits the
keys from its first sequence's start to its last sequence's end. So short texts fill the tiles, and
the launch depends on the token count alone.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from bert import PackedSequences
from multitask_bert.backends.triton_dropout import compute_keep_mask, draw_seed

BLOCK = 64  # tokens per program
LOG2_E = tl.constexpr(1.4426950408889634)


@dataclass
class VarlenSequences(PackedSequences):
    bounds: Tensor  # [2, T], the start and end of each token's sequence

    @classmethod
    def from_packed(cls, tokens: PackedSequences, lengths: np.ndarray) -> Self:
        """`lengths` are those of the real sequences. Each padding token attends to itself."""
        tokens = tokens.append_padding(-len(tokens.ids) % BLOCK)
        lengths = np.append(lengths, np.ones(len(tokens.ids) - lengths.sum(), np.int64))
        ends = lengths.cumsum()
        bounds = np.stack([ends - lengths, ends]).astype(np.int32).repeat(lengths, axis=1)
        return cls(**vars(tokens), bounds=torch.from_numpy(bounds))

    def attend(self, qkv: Tensor, dropout: float, window: int | None = None) -> Tensor:
        return AttentionFunction.apply(qkv.contiguous(), self.get_bounds(window), dropout)

    def get_bounds(self, window: int | None) -> Tensor:
        """Return the range of keys that each token sees. Visibility stays symmetric."""
        if window is None:
            return self.bounds
        indices = torch.arange(len(self.ids), dtype=torch.int32, device=self.bounds.device)
        return self.bounds.clamp(indices - window, indices + (window + 1))


class AttentionFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, bounds: Tensor, dropout: float) -> Tensor:
        token_count, _, head_count, head_size = qkv.shape
        seed = draw_seed(dropout, qkv.device)
        context = qkv.new_empty(token_count, head_count, head_size)
        logsumexp = qkv.new_empty(head_count, token_count, dtype=torch.float32)
        ctx.constants = head_count, head_size, float(dropout), BLOCK
        attention_forward_kernel[token_count // BLOCK, head_count](
            qkv, bounds, seed, context, logsumexp, *ctx.constants, num_stages=2
        )
        ctx.save_for_backward(qkv, bounds, seed, context, logsumexp)
        return context

    @staticmethod
    def backward(ctx: Any, context_gradient: Tensor) -> tuple[Tensor, None, None]:
        saved = ctx.saved_tensors
        qkv = saved[0]
        qkv_gradient = torch.empty_like(qkv)
        attention_backward_kernel[len(qkv) // BLOCK, qkv.shape[2], 2](
            *saved, context_gradient.contiguous(), qkv_gradient, *ctx.constants, num_stages=2
        )
        return qkv_gradient, None, None


@triton.jit
def get_tile(
    base: tl.tensor, tokens: tl.tensor, STRIDE: tl.constexpr, D: tl.constexpr
) -> tl.tensor:
    """Return pointers to one head's [tokens, D] values."""
    return base + tokens[:, None] * STRIDE + tl.arange(0, D)[None, :]


@triton.jit
def attention_forward_kernel(
    qkv: tl.tensor,
    bounds: tl.tensor,
    seed_pointer: tl.tensor,
    context: tl.tensor,
    logsumexp: tl.tensor,
    A: tl.constexpr,
    D: tl.constexpr,
    DROPOUT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token_count = tl.num_programs(0) * BLOCK
    head = tl.program_id(1)
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    starts = tl.load(bounds + rows)
    ends = tl.load(bounds + token_count + rows)
    seed = tl.load(seed_pointer)
    qkv += head * D
    query = tl.load(get_tile(qkv, rows, 3 * A * D, D))
    maximum = tl.full([BLOCK], -1e30, tl.float32)
    denominator = tl.zeros([BLOCK], tl.float32)
    numerator = tl.zeros([BLOCK, D], tl.float32)
    for offset in range(tl.min(starts), tl.max(ends), BLOCK):
        columns = offset + tl.arange(0, BLOCK)
        clamped = tl.minimum(columns, token_count - 1)
        key = tl.load(get_tile(qkv + A * D, clamped, 3 * A * D, D))
        value = tl.load(get_tile(qkv + 2 * A * D, clamped, 3 * A * D, D))
        visible = (columns[None, :] >= starts[:, None]) & (columns[None, :] < ends[:, None])
        scores = tl.where(visible, tl.dot(query, tl.trans(key)) * (LOG2_E / D**0.5), -float("inf"))
        new_maximum = tl.maximum(maximum, tl.max(scores, 1))
        correction = tl.exp2(maximum - new_maximum)
        weights = tl.exp2(scores - new_maximum[:, None])
        denominator = denominator * correction + tl.sum(weights, 1)
        if DROPOUT > 0:
            keep = compute_keep_mask(seed, rows[:, None] * A + head, columns[None, :], DROPOUT)
            weights = tl.where(keep, weights, 0.0)
        numerator = tl.dot(weights.to(value.dtype), value, numerator * correction[:, None])
        maximum = new_maximum
    result = numerator * (1 / (denominator * (1 - DROPOUT)))[:, None]
    tl.store(get_tile(context + head * D, rows, A * D, D), result)
    tl.store(logsumexp + head * token_count + rows, maximum + tl.log2(denominator))


@triton.jit
def attention_backward_kernel(
    qkv: tl.tensor,
    bounds: tl.tensor,
    seed_pointer: tl.tensor,
    context: tl.tensor,
    logsumexp: tl.tensor,
    context_gradient: tl.tensor,
    qkv_gradient: tl.tensor,
    A: tl.constexpr,
    D: tl.constexpr,
    DROPOUT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Program axis 2 selects the block's key and value gradients (0) or its query gradient (1).

    Each output has one writer, so the result is deterministic.
    """
    token_count = tl.num_programs(0) * BLOCK
    head = tl.program_id(1)
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    starts = tl.load(bounds + rows)
    ends = tl.load(bounds + token_count + rows)
    seed = tl.load(seed_pointer)
    qkv += head * D
    qkv_gradient += head * D
    context += head * D
    context_gradient += head * D
    logsumexp += head * token_count
    if tl.program_id(2) == 0:  # tiles are [keys, queries]
        key = tl.load(get_tile(qkv + A * D, rows, 3 * A * D, D))
        value = tl.load(get_tile(qkv + 2 * A * D, rows, 3 * A * D, D))
        key_gradient = tl.zeros([BLOCK, D], tl.float32)
        value_gradient = tl.zeros([BLOCK, D], tl.float32)
        for offset in range(tl.min(starts), tl.max(ends), BLOCK):
            columns = offset + tl.arange(0, BLOCK)
            clamped = tl.minimum(columns, token_count - 1)
            query = tl.load(get_tile(qkv, clamped, 3 * A * D, D))
            upstream = tl.load(get_tile(context_gradient, clamped, A * D, D))
            output = tl.load(get_tile(context, clamped, A * D, D))
            delta = tl.sum(upstream.to(tl.float32) * output.to(tl.float32), 1)
            visible = (columns[None, :] >= starts[:, None]) & (columns[None, :] < ends[:, None])
            scores = tl.dot(key, tl.trans(query)) * (LOG2_E / D**0.5)
            weights = tl.where(
                visible, tl.exp2(scores - tl.load(logsumexp + clamped)[None, :]), 0.0
            )
            kept = weights
            if DROPOUT > 0:
                keep = compute_keep_mask(seed, columns[None, :] * A + head, rows[:, None], DROPOUT)
                kept = tl.where(keep, weights * (1 / (1 - DROPOUT)), 0.0)
            value_gradient = tl.dot(kept.to(value.dtype), upstream, value_gradient)
            score_gradient = kept * tl.dot(value, tl.trans(upstream)) - weights * delta[None, :]
            key_gradient = tl.dot(score_gradient.to(key.dtype), query, key_gradient)
        tl.store(get_tile(qkv_gradient + A * D, rows, 3 * A * D, D), key_gradient * D**-0.5)
        tl.store(get_tile(qkv_gradient + 2 * A * D, rows, 3 * A * D, D), value_gradient)
    else:  # tiles are [queries, keys]
        query = tl.load(get_tile(qkv, rows, 3 * A * D, D))
        upstream = tl.load(get_tile(context_gradient, rows, A * D, D))
        output = tl.load(get_tile(context, rows, A * D, D))
        delta = tl.sum(upstream.to(tl.float32) * output.to(tl.float32), 1)
        normalizer = tl.load(logsumexp + rows)
        query_gradient = tl.zeros([BLOCK, D], tl.float32)
        for offset in range(tl.min(starts), tl.max(ends), BLOCK):
            columns = offset + tl.arange(0, BLOCK)
            clamped = tl.minimum(columns, token_count - 1)
            key = tl.load(get_tile(qkv + A * D, clamped, 3 * A * D, D))
            value = tl.load(get_tile(qkv + 2 * A * D, clamped, 3 * A * D, D))
            visible = (columns[None, :] >= starts[:, None]) & (columns[None, :] < ends[:, None])
            scores = tl.dot(query, tl.trans(key)) * (LOG2_E / D**0.5)
            weights = tl.where(visible, tl.exp2(scores - normalizer[:, None]), 0.0)
            weight_gradient = tl.dot(upstream, tl.trans(value))
            if DROPOUT > 0:
                keep = compute_keep_mask(seed, rows[:, None] * A + head, columns[None, :], DROPOUT)
                weight_gradient = tl.where(keep, weight_gradient * (1 / (1 - DROPOUT)), 0.0)
            score_gradient = weights * (weight_gradient - delta[:, None])
            query_gradient = tl.dot(score_gradient.to(key.dtype), key, query_gradient)
        tl.store(get_tile(qkv_gradient, rows, 3 * A * D, D), query_gradient * D**-0.5)
