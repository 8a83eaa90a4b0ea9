"""A corpus's unit vectors: computed once, memory-mapped, and reused by later searches."""

import hashlib
import inspect
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm

from multitask_bert.data.cache import FeatureFile
from multitask_bert.errors import UserError
from multitask_bert.inference.embedder import Embedder
from multitask_bert.tasks import pooling, sentence_pooling

CACHE_VERSION = 1  # increment when a change to batching, a backend or the index changes a file
CHUNK_SIZE = 16384  # texts that are sorted by length and held in memory together


def compute_corpus_key(embedder: Embedder, encoder_hash: str, texts: Sequence[str]) -> str:
    """Hash every input of the vectors. The code that users edit is one of them."""
    runtime = embedder.model.runtime
    tokenizer = embedder.task.tokenizer
    modules = sys.modules[type(embedder.model.bert).__module__], pooling, sentence_pooling
    key_fields = [
        CACHE_VERSION,
        encoder_hash,
        *map(inspect.getsource, modules),
        embedder.model.bert.config,
        embedder.vector_config,
        runtime.device.type,
        runtime.precision,
        torch.__version__,
        tokenizer.special_token_ids,
        tokenizer.compute_cache_key(texts),
    ]
    return hashlib.sha256(repr(key_fields).encode()).hexdigest()[:32]


def compute_unit_vectors(embedder: Embedder, texts: Sequence[str]) -> np.ndarray:
    vectors = embedder.sentences(texts)
    if not np.isfinite(vectors).all():
        raise UserError(
            f"{embedder.task.settings.model} gives vectors that are not finite in "
            f"{embedder.model.runtime.precision}; use --precision fp32 or another model"
        )
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-12)


def iterate_chunks(
    embedder: Embedder, texts: Sequence[str], skip_count: int = 0
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the indices and vectors of each chunk that is not within the first `skip_count` texts."""
    first_start = skip_count - skip_count % CHUNK_SIZE
    with tqdm(
        desc="embedding", total=len(texts), initial=first_start, disable=None, leave=False
    ) as bar:
        for start in range(first_start, len(texts), CHUNK_SIZE):
            vectors = compute_unit_vectors(embedder, texts[start : start + CHUNK_SIZE])
            yield np.arange(start, start + len(vectors)), vectors
            bar.update(len(vectors))


def load_corpus_vectors(
    embedder: Embedder, texts: Sequence[str], cache_path: Path | None
) -> np.ndarray:
    """Return [texts, vector_size]. An interrupted call continues from its last complete chunk."""
    if cache_path is None:
        vectors = np.empty((len(texts), embedder.vector_size), np.float32)
        for indices, chunk_vectors in iterate_chunks(embedder, texts):
            vectors[indices] = chunk_vectors
        return vectors
    vector_file = FeatureFile(cache_path, np.arange(len(texts)))
    if vector_file.written_row_count < len(texts):
        vector_file.write(iterate_chunks(embedder, texts, vector_file.written_row_count))
    vector_file.open()
    return np.asarray(vector_file.rows)
