"""Approximate nearest neighbours: faiss proposes candidates, and their exact cosines rank them."""

import math
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import trange

from multitask_bert.errors import UserError
from multitask_bert.files import write_atomically
from multitask_bert.inference.neighbors import Neighbors

MIN_ROWS = 10_000  # a smaller corpus is searched exactly, as training the index would take longer
TRAINING_ROWS_PER_LIST = 40  # faiss's k-means asks for at least 39
PROBED_FRACTION = 1 / 10  # of the inverted lists, for each query
MIN_PROBED_LISTS = 64
CANDIDATE_FACTOR = 4  # candidates per requested neighbour
ADD_BLOCK_ROWS = 65536
MAX_CANDIDATE_ROWS = 32768  # the candidates' vectors that are in memory together


def import_faiss() -> Any:
    try:
        import faiss
    except ImportError:
        raise UserError("--approximate requires faiss; run `pip install faiss-cpu`") from None
    return faiss


def build_faiss_index(vectors: np.ndarray) -> Any:
    """Return an inverted file of 4-bit product codes, which takes 2 bits per dimension.

    Its metric is the Euclidean distance, which orders unit vectors as the cosine does.
    """
    row_count, vector_size = vectors.shape
    list_count = math.isqrt(row_count)
    code_count = vector_size if vector_size % 2 else vector_size // 2
    index = import_faiss().index_factory(vector_size, f"IVF{list_count},PQ{code_count}x4fs")
    sample_size = min(row_count, TRAINING_ROWS_PER_LIST * list_count)
    sample_indices = np.random.default_rng(0).choice(row_count, sample_size, replace=False)
    index.train(vectors[np.sort(sample_indices)])
    for start in range(0, row_count, ADD_BLOCK_ROWS):
        index.add(vectors[start : start + ADD_BLOCK_ROWS])
    return index


def load_faiss_index(vectors: np.ndarray, cache_path: Path | None) -> Any:
    """Read the index from `cache_path`, or build it and write it there."""
    faiss = import_faiss()
    if cache_path is None:
        return build_faiss_index(vectors)
    with suppress(OSError, RuntimeError):  # the file is missing or corrupt
        os.utime(cache_path)  # mark as recently used for trim_cache
        return faiss.read_index(str(cache_path))
    index = build_faiss_index(vectors)
    # A failed cache write is not an error.
    with suppress(UserError, RuntimeError), write_atomically(cache_path) as temporary_path:
        faiss.write_index(index, str(temporary_path))
    return index


class ApproximateIndex:
    """The methods of `ExactIndex`. A neighbour may be missed, but every cosine is exact."""

    def __init__(self, vectors: np.ndarray, cache_path: Path | None = None) -> None:
        self.vectors = vectors
        self.index = load_faiss_index(vectors, cache_path)
        self.index.nprobe = max(MIN_PROBED_LISTS, math.ceil(self.index.nlist * PROBED_FRACTION))

    def search(
        self, queries: np.ndarray, top_k: int, min_cosine: float, exclude_self: bool = False
    ) -> Neighbors:
        """With `exclude_self`, query i does not match corpus row i."""
        neighbors = Neighbors.allocate(len(queries), top_k, min_cosine)
        candidate_count = CANDIDATE_FACTOR * max(top_k, 10)
        block_rows = max(1, MAX_CANDIDATE_ROWS // candidate_count)
        for start in trange(
            0, len(queries), block_rows, desc="comparing", disable=None, leave=False, delay=1
        ):
            block = queries[start : start + block_rows]
            _, indices = self.index.search(block, candidate_count)
            cosines = np.einsum("qcd,qd->qc", self.vectors[indices], block)
            cosines[indices < 0] = -np.inf  # the probed lists had too few rows
            if exclude_self:
                cosines[indices == np.arange(start, start + len(block))[:, None]] = -np.inf
            neighbors.merge(start, torch.from_numpy(cosines), torch.from_numpy(indices))
        return neighbors

    def search_corpus(self, top_k: int, min_cosine: float) -> Neighbors:
        return self.search(self.vectors, top_k, min_cosine, exclude_self=True)
