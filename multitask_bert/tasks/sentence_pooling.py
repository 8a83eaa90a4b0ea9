"""sentence-transformers' pooling modes, on packed tokens. None of them reads from the device."""

from collections.abc import Callable

import torch
from torch import Tensor

from bert import PackedSequences
from multitask_bert.tasks import pooling


def pool_first_token(states: Tensor, tokens: PackedSequences) -> Tensor:
    return states.index_select(0, tokens.packed_indices[:, 0])


def pool_last_token(states: Tensor, tokens: PackedSequences) -> Tensor:
    return states.index_select(0, (tokens.packed_indices * tokens.mask).amax(1))


def pool_maximum(states: Tensor, tokens: PackedSequences) -> Tensor:
    return tokens.pad(states).masked_fill(~tokens.mask[..., None], -torch.inf).amax(1)


def pool_scaled_sum(states: Tensor, tokens: PackedSequences) -> Tensor:
    return tokens.sum_sequences(states) / tokens.mask.sum(1, keepdim=True).sqrt()


def pool_position_weighted_mean(states: Tensor, tokens: PackedSequences) -> Tensor:
    return pooling.compute_weighted_mean(tokens.pad(states), tokens.mask.cumsum(1) * tokens.mask)


POOLING_MODES: dict[str, Callable[[Tensor, PackedSequences], Tensor]] = {
    "cls": pool_first_token,
    "max": pool_maximum,
    "mean": pooling.mean,
    "mean_sqrt_len_tokens": pool_scaled_sum,
    "weightedmean": pool_position_weighted_mean,
    "lasttoken": pool_last_token,
}


def pool_sentences(states: Tensor, tokens: PackedSequences, mode: str) -> Tensor:
    """Pool the states of all tokens, [T, H], to [B, H]. The mode `cls+mean` concatenates two."""
    return torch.cat([POOLING_MODES[name](states, tokens) for name in mode.split("+")], dim=1)
