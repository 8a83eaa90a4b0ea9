"""Sampling for masked language modeling: mask spans, replacement tokens and sentence pairs."""

import numpy as np

from multitask_bert.data.corpus import SENTENCE_START_FLAG, WORD_START, Corpus
from multitask_bert.data.tokenizer import Tokenizer

MASK_PROBABILITY = 0.15
# SpanBERT's span lengths, in words, follow a truncated geometric distribution.
SPAN_GEOMETRIC_P = 0.2
MAX_SPAN_LENGTH = 10
SPAN_LENGTH_WEIGHTS = (1 - SPAN_GEOMETRIC_P) ** np.arange(MAX_SPAN_LENGTH)
SPAN_LENGTH_PROBABILITIES = SPAN_LENGTH_WEIGHTS / SPAN_LENGTH_WEIGHTS.sum()


def sample_mask_spans(
    is_maskable: np.ndarray, is_word_start: np.ndarray, masking: str, rng: np.random.Generator
) -> np.ndarray:
    """Return sorted token spans [N, 2] that cover 15% of the maskable tokens, and at least one.

    Depending on `masking`, a span is a token, a word or consecutive words. A phrase is one word.
    """
    maskable_indices = np.flatnonzero(is_maskable)
    remaining_count = max(1, int(MASK_PROBABILITY * len(maskable_indices) + rng.random()))
    if masking == "token" or not len(maskable_indices):
        indices = np.sort(rng.permutation(maskable_indices)[:remaining_count])
        return np.stack([indices, indices + 1], axis=1)
    word_starts, word_ends = find_word_bounds(is_maskable, is_word_start)
    word_count = len(word_starts)
    if masking == "span":
        span_lengths = rng.choice(MAX_SPAN_LENGTH, word_count, p=SPAN_LENGTH_PROBABILITIES) + 1
    else:
        span_lengths = np.ones_like(word_starts)
    is_available = is_maskable.copy()
    spans: list[tuple[int, int]] = []
    for word_index in rng.permutation(word_count).tolist():
        start = word_starts[word_index]
        end = word_ends[min(word_index + span_lengths[len(spans)], word_count) - 1]
        if not is_available[start:end].all():
            continue
        token_count = end - start
        # A span that exceeds `remaining_count` is kept at random, to avoid a bias against long spans.
        fits = token_count <= remaining_count
        if fits or not spans or rng.random() < remaining_count / token_count:
            spans.append((start, end))
            is_available[start:end] = False
            if masking == "span":  # the two boundary tokens stay unmasked
                is_available[max(start - 1, 0) : end + 1] = False
        remaining_count -= token_count
        if remaining_count <= 0:
            break
    return np.array(sorted(spans), np.int64)


def find_word_bounds(
    is_maskable: np.ndarray, is_word_start: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each word's start and exclusive end. An unmaskable token also ends a word."""
    follows_maskable = np.append(False, is_maskable[:-1])
    is_first_token = is_maskable & (is_word_start | ~follows_maskable)
    is_last_token = is_maskable & np.append(is_first_token[1:] | ~is_maskable[1:], True)
    return np.flatnonzero(is_first_token), np.flatnonzero(is_last_token) + 1


def apply_masking(
    ids: np.ndarray, spans: np.ndarray, tokenizer: Tokenizer, rng: np.random.Generator
) -> None:
    """Modify `ids` in place: 80% of `spans` become [MASK], 10% random tokens, and 10% are kept."""
    for (start, end), draw in zip(spans.tolist(), rng.random(len(spans)).tolist(), strict=True):
        if draw < 0.8:
            ids[start:end] = tokenizer.mask_token_id
        elif draw < 0.9:
            random_ids = rng.integers(tokenizer.vocab_size, size=end - start)
            is_special = np.isin(random_ids, tokenizer.special_token_ids)
            ids[start:end] = np.where(is_special, tokenizer.mask_token_id, random_ids)


def sample_split_index(corpus: Corpus, start: int, end: int, rng: np.random.Generator) -> int:
    """Sample an index in [start, end): a sentence start, else a word start, else any token."""
    boundary_flags = corpus.tokens["boundary_flags"][start:end]
    candidates = np.flatnonzero(boundary_flags & SENTENCE_START_FLAG)
    if not len(candidates):
        candidates = np.flatnonzero(boundary_flags & WORD_START)
    if not len(candidates):
        candidates = np.arange(max(end - start, 1))
    return start + int(rng.choice(candidates))


def sample_sentence_pair(
    corpus: Corpus, start: int, end: int, rng: np.random.Generator
) -> tuple[list[list[int]], bool]:
    """Split the window [start, end) into two spans, and return them and the `not_next` label.

    With probability 0.5, the second span is replaced with one from another document.
    """
    split_index = sample_split_index(corpus, start + 1, end, rng)
    if rng.random() < 0.5:
        return [[start, split_index], [split_index, end]], False
    document_count = len(corpus.ends)
    document_index = int(np.searchsorted(corpus.ends, start, "right"))
    other_index = (document_index + 1 + int(rng.integers(document_count - 1))) % document_count
    other_start = int(corpus.ends[other_index - 1]) if other_index else 0
    other_end = int(corpus.ends[other_index]) - 1
    # Match the length of the replaced span, so that the length does not leak the label.
    length = min(end - split_index, other_end - other_start)
    max_start = int(rng.integers(other_start, other_end - length + 1))
    second_start = sample_split_index(corpus, max(other_start, max_start - 128), max_start + 1, rng)
    return [[start, split_index], [second_start, second_start + length]], True
