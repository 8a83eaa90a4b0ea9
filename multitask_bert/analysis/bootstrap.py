"""The paired bootstrap over dev examples."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

RESAMPLE_COUNT = 1000
MAX_BLOCK_COUNT = 10_000
Scorer = Callable[[np.ndarray], Any]  # from each block's count in a resample to the metric


def assign_blocks(example_count: int) -> np.ndarray:
    """Return each example's block index. Up to `MAX_BLOCK_COUNT` examples, each is its own block.

    Resampling random blocks estimates the same variance as resampling examples, at a cost that does
    not grow with `example_count`. The blocks depend only on `example_count`, so runs stay paired.
    """
    if example_count <= MAX_BLOCK_COUNT:
        return np.arange(example_count)
    return np.random.default_rng(0).permutation(example_count) % MAX_BLOCK_COUNT


def resample_scores(scorers: Sequence[Scorer], example_count: int, seed: int) -> np.ndarray:
    """Return scores [scorer_count, RESAMPLE_COUNT] on shared resamples. An undefined one is 0."""
    block_count = min(example_count, MAX_BLOCK_COUNT)
    rng = np.random.default_rng(seed)
    scores = []
    with np.errstate(all="ignore"):
        for _ in range(RESAMPLE_COUNT):
            counts = np.bincount(rng.integers(block_count, size=block_count), minlength=block_count)
            scores.append([scorer(counts) for scorer in scorers])
    return np.nan_to_num(np.array(scores, float).T, posinf=0, neginf=0)
