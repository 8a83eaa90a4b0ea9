"""Splits long texts into windows that fit the encoder, and pools the windows' features."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from multitask_bert.data.batching import concatenate_ranges


def split_spans(spans: np.ndarray, limits: np.ndarray | int) -> tuple[np.ndarray, np.ndarray]:
    """Return the windows' spans [W, text_count, 2] in item order, and each item's window count.

    Each text of `spans` [B, text_count, 2] is cut into the fewest equal parts of at most `limits`
    [B, text_count] tokens. In a pair, the text with fewer parts repeats them, in order, so the
    number of windows is linear in the length.
    """
    lengths = spans[..., 1] - spans[..., 0]
    part_counts = np.maximum(-(-lengths // limits), 1)
    window_counts = part_counts.max(1)
    item_indices = np.repeat(np.arange(len(spans)), window_counts)
    window_indices = concatenate_ranges(np.zeros_like(window_counts), window_counts)
    part_counts = part_counts[item_indices]
    part_indices = window_indices[:, None] * part_counts // window_counts[item_indices, None]
    part_bounds = np.stack([part_indices, part_indices + 1], axis=2)
    offsets = part_bounds * lengths[item_indices, :, None] // part_counts[..., None]
    return spans[item_indices, :, :1] + offsets, window_counts


def build_window_weights(window_counts: np.ndarray) -> Tensor:
    """Return the [B, W] matrix whose product with [W, k] averages each item's windows."""
    weights = np.diag(1 / window_counts).repeat(window_counts, axis=1)
    return torch.from_numpy(weights.astype(np.float32))


def forward_windows(
    chunks: Iterable[Any],
    extract_features: Callable[[Any], Any],
    apply_head: Callable[[Any], Any] = lambda features: features,
) -> Any:
    """Return `apply_head` of each item's mean features, from the batches that hold its windows.

    Features that are not one vector per window cannot be averaged, so the outputs are averaged.
    A batch without `window_weights` must be the only one, and is not pooled.
    """
    total: Any = 0
    for chunk in chunks:
        values = extract_features(chunk)
        if (weights := chunk.window_weights) is None:
            return apply_head(values)
        are_vectors = isinstance(values, Tensor) and values.shape[:-1] == weights.shape[1:]
        if not are_vectors:
            values = apply_head(values)
        total = total + weights @ values.float()
    return apply_head(total) if are_vectors else total
