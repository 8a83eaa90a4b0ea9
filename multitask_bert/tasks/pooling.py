"""Parameter-free features: token states to one vector per text or pair.

Editing this file invalidates the feature cache. Editing a `forward` in `heads.py` does not.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from bert import PackedSequences

CLS_WEIGHT = 1 / 16  # in `mean_cls`
DEPTHS = (1 / 6, 2 / 6, 3 / 6, 4 / 6, 5 / 6, 1.0)  # the layers that a frozen head reads
SIMILARITY_FEATURE_COUNT = 5 * len(DEPTHS)  # the last columns of `extract_pair_features`


def compute_weighted_mean(padded: Tensor, weights: Tensor) -> Tensor:
    """Average `padded` [B, L, H] with `weights` [B, L]. Return [B, H]."""
    weights = weights.to(padded.dtype)
    return (weights[:, None] @ padded)[:, 0] / weights.sum(1, keepdim=True).clamp(min=1e-9)


def mean(states: Tensor, tokens: PackedSequences) -> Tensor:
    return tokens.sum_sequences(states) / tokens.mask.sum(1, keepdim=True).clamp(min=1)


def mean_cls(states: Tensor, tokens: PackedSequences) -> Tensor:
    """The mean, plus a little of [CLS], normalized.

    A BERT layer with uniform attention computes this at [CLS], so transformers can load it.
    """
    cls_states = states.index_select(0, tokens.packed_indices[:, 0])
    return F.layer_norm(mean(states, tokens) + CLS_WEIGHT * cls_states, states.shape[1:], eps=1e-12)


def combine_pair_embeddings(vectors: Tensor) -> Tensor:
    """Convert two towers' interleaved `vectors` [2B, H] to (u, v, |u - v|, u * v), [B, 4H]."""
    u, v = vectors.unflatten(0, (-1, 2)).unbind(1)
    return torch.cat([u, v, (u - v).abs(), u * v], dim=1)


def extract_text_features(layers: list[Tensor], tokens: PackedSequences) -> Tensor:
    """Concatenate the means of the top three depths and [CLS] of the top two: [B, 5H]."""
    means = [mean(states, tokens) for states in layers[-3:]]
    cls_states = [states[tokens.packed_indices[:, 0]] for states in layers[-2:]]
    return torch.cat(means + cls_states, dim=1)


def extract_tower_features(layers: list[Tensor], tokens: PackedSequences) -> Tensor:
    """Combine the means of two separately encoded texts at two depths: [B, 8H]."""
    return combine_pair_embeddings(
        torch.cat([mean(layers[1], tokens), mean(layers[-1], tokens)], dim=1)
    )


def extract_pair_features(layers: list[Tensor], tokens: PackedSequences) -> Tensor:
    """Return features of `[CLS] a [SEP] b [SEP]`: [B, 7H + SIMILARITY_FEATURE_COUNT].

    Each token is matched with the most similar token of the other text. The cosine similarities
    measure how much the texts differ, and the mean of the poorly matched states encodes how.
    """
    text_ids = (tokens.pad(tokens.token_type_ids) + 1) * tokens.mask  # 1 in a, 2 in b, 0 in padding
    text_ids = text_ids * (text_ids == F.pad(text_ids[:, 1:], (0, 1)))  # exclude each [SEP]
    text_ids = F.pad(text_ids[:, 1:], (1, 0))  # exclude [CLS]
    mask_a = text_ids == 1
    mask_b = text_ids == 2
    text_masks = mask_a, mask_b
    is_cross_text = text_ids[:, :, None] + text_ids[:, None, :] == 3  # [B, L, L]
    vectors = [layers[-1][tokens.packed_indices[:, 0]]]
    similarities = []
    for layer_index, states in enumerate(layers):
        padded = tokens.pad(states)
        normalized = F.normalize(padded, dim=2)
        max_similarity = (normalized @ normalized.mT).masked_fill(~is_cross_text, -1).amax(2)
        mean_a, mean_b = [compute_weighted_mean(padded, mask) for mask in text_masks]
        similarities.append(F.cosine_similarity(mean_a, mean_b))
        mean_similarity = [
            compute_weighted_mean(max_similarity[..., None], mask)[:, 0] for mask in text_masks
        ]
        min_similarity = [max_similarity.masked_fill(~mask, 1).amin(1) for mask in text_masks]
        for value_a, value_b in (mean_similarity, min_similarity):
            similarities += [torch.minimum(value_a, value_b), torch.maximum(value_a, value_b)]
        if layer_index % 2 == 0:
            mismatch_weights = (mask_a | mask_b) * (1 - max_similarity).clamp(min=1e-3) ** 2
            vectors.append(compute_weighted_mean(padded, mismatch_weights))
        if layer_index >= len(layers) - 3:
            vectors.append(compute_weighted_mean(padded, tokens.mask))
    return torch.cat([*vectors, torch.stack(similarities, dim=1)], dim=1)
