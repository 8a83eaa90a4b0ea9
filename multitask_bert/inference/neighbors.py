"""Exact nearest neighbours by cosine, one block of scores at a time. All vectors have norm 1."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from multitask_bert.backends import cpu_linear

BLOCK_ROWS = {"cpu": 2048}  # the side of a block of scores, by device type
DEFAULT_BLOCK_ROWS = 8192
ROUNDING_TOLERANCE = 1e-6  # the fp32 cosine of a vector with itself may be below 1


@dataclass
class Neighbors:
    """Each query's best corpus rows so far, in descending order of cosine."""

    cosines: Tensor  # [query_count, top_k]; an unused slot has the minimum cosine
    indices: Tensor  # [query_count, top_k]; an unused slot has -1

    @classmethod
    def allocate(
        cls, query_count: int, top_k: int, min_cosine: float, device: torch.device | str = "cpu"
    ) -> Self:
        shape = query_count, top_k
        cosines = torch.full(shape, min_cosine - ROUNDING_TOLERANCE, device=device)
        return cls(cosines, torch.full(shape, -1, device=device))

    def merge(self, query_start: int, cosines: Tensor, corpus_indices: Tensor) -> None:
        """Merge the candidates of consecutive queries. `corpus_indices` broadcasts to `cosines`."""
        thresholds = self.cosines[query_start : query_start + len(cosines), -1]
        # A maximum costs a tenth of `topk`, and most blocks improve few queries' neighbours.
        rows = (cosines.amax(1) > thresholds).nonzero()[:, 0]
        top_k = self.cosines.shape[1]
        new_cosines, columns = cosines[rows].topk(min(top_k, cosines.shape[1]))
        new_indices = corpus_indices.expand_as(cosines)[rows[:, None], columns]
        rows = rows + query_start
        all_cosines = torch.cat([self.cosines[rows], new_cosines], dim=1)
        all_indices = torch.cat([self.indices[rows], new_indices], dim=1)
        order = all_cosines.argsort(dim=1, descending=True, stable=True)[:, :top_k]
        self.cosines[rows] = all_cosines.gather(1, order)
        self.indices[rows] = all_indices.gather(1, order)

    def list_matches(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the query index, the corpus index and the cosine of each used slot."""
        indices = self.indices.cpu().numpy()
        query_indices, slots = np.nonzero(indices >= 0)
        cosines = self.cosines.cpu().numpy()[query_indices, slots]
        return query_indices, indices[query_indices, slots], cosines.clip(-1, 1)


def compute_cosines(queries: Tensor, corpus: Tensor) -> Tensor:
    if queries.device.type == "cpu" and cpu_linear.USE_ONEDNN:
        return cpu_linear.run_onednn_linear(queries, corpus)
    return queries @ corpus.T


class ExactIndex:
    """`vectors` may be memory-mapped: only two blocks of them are on the device at a time."""

    def __init__(self, vectors: np.ndarray, device: torch.device) -> None:
        self.vectors = vectors
        self.device = device
        self.block_rows = BLOCK_ROWS.get(device.type, DEFAULT_BLOCK_ROWS)

    def load_block(self, start: int) -> tuple[Tensor, Tensor]:
        """Return the vectors of the block that begins at row `start`, and their indices."""
        block = torch.tensor(self.vectors[start : start + self.block_rows], device=self.device)
        return block, torch.arange(start, start + len(block), device=self.device)

    def search(self, queries: np.ndarray, top_k: int, min_cosine: float) -> Neighbors:
        neighbors = Neighbors.allocate(len(queries), top_k, min_cosine, self.device)
        query_vectors = torch.tensor(queries, device=self.device)
        for start in range(0, len(self.vectors), self.block_rows):
            block, indices = self.load_block(start)
            for query_start in range(0, len(queries), self.block_rows):
                query_block = query_vectors[query_start : query_start + self.block_rows]
                neighbors.merge(query_start, compute_cosines(query_block, block), indices)
        return neighbors

    def search_corpus(self, top_k: int, min_cosine: float) -> Neighbors:
        """Return each row's neighbours among the other rows. Each pair is multiplied once."""
        neighbors = Neighbors.allocate(len(self.vectors), top_k, min_cosine, self.device)
        starts = range(0, len(self.vectors), self.block_rows)
        block_count = len(starts) * (len(starts) + 1) // 2
        with tqdm(desc="comparing", total=block_count, disable=None, leave=False, delay=1) as bar:
            for block_index, query_start in enumerate(starts):
                query_block, query_indices = self.load_block(query_start)
                cosines = compute_cosines(query_block, query_block).fill_diagonal_(-torch.inf)
                neighbors.merge(query_start, cosines, query_indices)
                for start in starts[:block_index]:
                    block, indices = self.load_block(start)
                    cosines = compute_cosines(query_block, block)
                    neighbors.merge(query_start, cosines, indices)
                    neighbors.merge(start, cosines.T, query_indices)
                bar.update(block_index + 1)
        return neighbors
