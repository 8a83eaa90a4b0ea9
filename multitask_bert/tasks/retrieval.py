"""Retrieval metrics: the rank of each pair's second text, when its first text is the query."""

from collections import defaultdict

import numpy as np

MAX_BLOCK_ELEMENTS = 1 << 24  # similarities in memory at once
TIE_TOLERANCE = 1e-6  # the rounding error of a cosine
RETRIEVAL_METRICS = {  # each maps ranks to the terms of a mean
    "mrr": lambda ranks: 1 / ranks,
    "recall@1": lambda ranks: ranks <= 1,
    "recall@10": lambda ranks: ranks <= 10,
}


def compute_ranks(vectors: np.ndarray, text_ids: np.ndarray, is_positive: np.ndarray) -> np.ndarray:
    """Return the rank, from 1, of the second text of each row where `is_positive` [N] is true.

    The candidates are the distinct texts after each row's first. The query itself and its other
    positives are left out. A tie counts against the positive, so constant vectors rank it last.

    Args:
        vectors: [N, text_count, H], of unit length.
        text_ids: [N, text_count], equal for equal texts, and 0 for a missing one.
    """
    candidate_ids, first_indices = np.unique(text_ids[:, 1:], return_index=True)
    row_indices, text_indices = np.unravel_index(first_indices, text_ids[:, 1:].shape)
    candidates = vectors[row_indices, 1 + text_indices]
    columns = {text_id: column for column, text_id in enumerate(candidate_ids.tolist())}
    query_indices = np.flatnonzero(is_positive)
    pairs = text_ids[query_indices, :2].tolist()
    related_ids: dict[int, set[int]] = defaultdict(set)
    for query_id, positive_id in pairs:
        related_ids[query_id] |= {0, query_id, positive_id}
        related_ids[positive_id].add(query_id)

    ranks = np.empty(len(pairs), np.int64)
    block_size = max(1, MAX_BLOCK_ELEMENTS // len(candidates))
    for start in range(0, len(pairs), block_size):
        similarities = vectors[query_indices[start : start + block_size], 0] @ candidates.T
        for index, row in enumerate(similarities, start):
            query_id, positive_id = pairs[index]
            is_above = ~(row < row[columns[positive_id]] - TIE_TOLERANCE)  # true for NaN too
            is_above[[columns[key] for key in related_ids[query_id] if key in columns]] = False
            ranks[index] = 1 + is_above.sum()
    return ranks


def compute_retrieval_scores(ranks: np.ndarray) -> dict[str, float | None]:
    return {
        name: float(compute_terms(ranks).mean()) if len(ranks) else None
        for name, compute_terms in RETRIEVAL_METRICS.items()
    }


def compute_chance_scores(candidate_count: int) -> dict[str, float | None]:
    """Return the expected scores of a random order of the candidates."""
    return compute_retrieval_scores(np.arange(1, candidate_count + 1))
