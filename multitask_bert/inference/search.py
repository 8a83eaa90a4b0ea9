"""Semantic search in a corpus, and its near-duplicate pairs."""

import logging
import os
from collections.abc import Iterable, Iterator
from functools import cached_property
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import numpy as np
import torch

from multitask_bert.config import Precision, Settings
from multitask_bert.course_model import CourseModel
from multitask_bert.data.cache import get_cache_directory, trim_cache
from multitask_bert.data.records import is_records
from multitask_bert.errors import UserError, translate_input_errors
from multitask_bert.inference.approximate import MIN_ROWS, ApproximateIndex, import_faiss
from multitask_bert.inference.corpus_cache import (
    compute_corpus_key,
    compute_unit_vectors,
    load_corpus_vectors,
)
from multitask_bert.inference.embedder import Embedder, check_texts, open_embedding_source
from multitask_bert.inference.inputs import check_signature, open_as_file
from multitask_bert.inference.neighbors import ExactIndex
from multitask_bert.inference.predictor import Predictor
from multitask_bert.inference.reranker import Reranker
from multitask_bert.inference.text_input import read_texts
from multitask_bert.runs.loading import hash_state_dict

log = logging.getLogger(__name__)
Match = dict[str, Any]  # JSON-serializable
DEFAULT_TOP_K = 10
DUPLICATE_MIN_COSINE = 0.9
RERANKED_CANDIDATES = 50  # the minimum number per query
MAX_CHUNK_MATCHES = 1 << 16  # the matches of the queries that are processed together


def check_limits(top_k: int, min_cosine: float) -> None:
    if not isinstance(top_k, Integral) or top_k < 1:
        raise UserError(f"--top_k must be a positive integer, got {top_k!r}")
    if not isinstance(min_cosine, Real) or not -1 <= min_cosine <= 1:
        raise UserError(f"--min_cosine must be from -1 to 1, got {min_cosine!r}")


class SearchIndex:
    """A corpus and the model that embeds it. The corpus is embedded by the first search.

    Args:
        corpus: A file, a DataFrame, a list of dicts, or a list of texts, whose ids are their
            indices. Empty texts are left out.
        text_column: The file's column, by default the run's.
        task: A pair task of the run, which reranks the results.
        label: The class of `task` that means a match, unless it is 1, true or yes.
        approximate: Use a faiss index, which may miss a neighbour.
        cache_gb: The size of the cache directory. With 0, the vectors stay in memory.

    The other arguments are those of `Embedder` and `Predictor`.
    """

    @check_signature
    @translate_input_errors()
    def __init__(
        self,
        model: str | Path,
        corpus: Any,
        *,
        model_class: type[CourseModel],
        text_column: str | None = None,
        task: str | None = None,
        label: str | None = None,
        approximate: bool = False,
        pooling: str | None = None,
        cache_gb: float = Settings().cache_gb,
        device: str = "auto",
        precision: Precision = "auto",
        encoding: str | None = None,
        base_model: str | Path | None = None,
    ) -> None:
        self.settings = Settings(cache_gb=cache_gb, encoding=encoding)
        self.approximate = approximate
        if approximate:
            import_faiss()
        if label is not None and task is None:
            raise UserError(f"--label {label} requires --task")
        with torch.inference_mode(False):  # inference tensors have no version counter
            source = open_embedding_source(model, base_model)
        self.encoder_hash = hash_state_dict(source.encoder)  # before the weights are prepacked
        self.embedder = Embedder(source, device, precision, encoding, pooling=pooling)
        self.embedder.vector_config.check_supported(str(model))
        if isinstance(corpus, str | os.PathLike) or is_records(corpus):
            with open_as_file(corpus) as path:
                self.ids, self.texts = self.read_file(path, text_column)
        else:
            texts = check_texts(corpus, "corpus")
            self.ids = [index for index, text in enumerate(texts) if text.strip()]
            self.texts = [texts[index] for index in self.ids]
            if not self.texts:
                raise UserError("the corpus is empty; pass at least one text")
        self.reranker = None
        if task is not None:
            predictor = Predictor(
                model, model_class=model_class, device=device, precision=precision, model=base_model
            )
            self.reranker = Reranker(predictor, task, label)

    @translate_input_errors()
    def read_file(
        self, path: Path, column: str | None, flag: str = "--text_column"
    ) -> tuple[list[Any], list[str]]:
        """Return the ids and the texts of the rows that have a text."""
        examples = read_texts(path, column, self.embedder.specs, self.settings.encoding, flag)
        kept_examples = [example for example in examples if example.texts[0]]
        if not kept_examples:
            raise UserError(f"{path} is empty; use a file with at least one text")
        if skipped_count := len(examples) - len(kept_examples):
            log.warning(f"{path}: left out {skipped_count:,} row(s) without a text")
        ids = [example.id for example in kept_examples]
        return ids, [example.texts[0] for example in kept_examples]

    @cached_property
    def index(self) -> ExactIndex | ApproximateIndex:
        vector_path = index_path = None
        if self.settings.cache_gb:
            key = compute_corpus_key(self.embedder, self.encoder_hash, self.texts)
            vector_path = get_cache_directory() / f"{key}.npy"
            index_path = vector_path.with_suffix(".faiss")
        vectors = load_corpus_vectors(self.embedder, self.texts, vector_path)
        index: ExactIndex | ApproximateIndex
        if self.approximate and len(vectors) >= MIN_ROWS:
            index = ApproximateIndex(vectors, index_path)
        else:
            index = ExactIndex(vectors, self.embedder.model.runtime.device)
        if self.settings.cache_gb:
            trim_cache(self.settings.cache_gb * 1e9)
        return index

    @check_signature
    def search(
        self, queries: Iterable[str], top_k: int = DEFAULT_TOP_K, min_cosine: float = -1.0
    ) -> list[list[Match]]:
        """Return each query's `top_k` matches, the best first, as `id`, `text` and `score`."""
        return list(self.iterate_matches(queries, top_k, min_cosine))

    def iterate_matches(
        self, queries: Iterable[str], top_k: int = DEFAULT_TOP_K, min_cosine: float = -1.0
    ) -> Iterator[list[Match]]:
        """Yield the items of `search`, in memory that does not grow with the number of queries."""
        check_limits(top_k, min_cosine)
        queries = check_texts(queries, "queries")
        for index, query in enumerate(queries):
            if not query.strip():
                raise UserError(f"query {index} is empty; remove it")
        candidate_count = max(top_k, RERANKED_CANDIDATES) if self.reranker else top_k
        candidate_count = min(candidate_count, len(self.texts))
        chunk_size = max(1, MAX_CHUNK_MATCHES // candidate_count)
        for start in range(0, len(queries), chunk_size):
            chunk = queries[start : start + chunk_size]
            vectors = compute_unit_vectors(self.embedder, chunk)
            neighbors = self.index.search(vectors, candidate_count, min_cosine)
            matches: list[list[Match]] = [[] for _ in chunk]
            for query_index, row, scores in self.rank_pairs(chunk, *neighbors.list_matches()):
                if len(matches[query_index]) < top_k:
                    match = {"id": self.ids[row], "text": self.texts[row]}
                    matches[query_index].append(match | scores)
            yield from matches

    @check_signature
    def find_duplicates(
        self, top_k: int = DEFAULT_TOP_K, min_cosine: float = DUPLICATE_MIN_COSINE
    ) -> list[Match]:
        """Return the pairs of rows in which one is among the other's `top_k` nearest, the best first."""
        return list(self.iterate_duplicates(top_k, min_cosine))

    def iterate_duplicates(
        self, top_k: int = DEFAULT_TOP_K, min_cosine: float = DUPLICATE_MIN_COSINE
    ) -> Iterator[Match]:
        check_limits(top_k, min_cosine)
        row_count = len(self.texts)
        neighbors = self.index.search_corpus(min(top_k, row_count), min_cosine)
        full_row_count = int((neighbors.indices[:, -1] >= 0).sum())
        if full_row_count and top_k < row_count - 1:
            log.warning(
                f"{full_row_count:,} row(s) reached --top_k {top_k}, so pairs above --min_cosine "
                f"{min_cosine} may be missing; raise --top_k to list them"
            )
        rows, other_rows, cosines = neighbors.list_matches()
        pair_keys = np.minimum(rows, other_rows) * row_count + np.maximum(rows, other_rows)
        pair_keys, positions = np.unique(pair_keys, return_index=True)
        first_rows, second_rows = np.divmod(pair_keys, row_count)
        for first, second, scores in self.rank_pairs(
            self.texts, first_rows, second_rows, cosines[positions]
        ):
            yield {
                "id1": self.ids[first],
                "id2": self.ids[second],
                "text1": self.texts[first],
                "text2": self.texts[second],
            } | scores

    def rank_pairs(
        self, queries: list[str], query_indices: np.ndarray, rows: np.ndarray, cosines: np.ndarray
    ) -> Iterator[tuple[int, int, dict[str, float]]]:
        """Yield each pair's query index, corpus row and scores, by descending score and then by row."""
        columns = {"score": cosines.astype(np.float64).round(6)}
        if self.reranker:
            pairs = (
                (queries[query_index], self.texts[row])
                for query_index, row in zip(query_indices, rows, strict=True)
            )
            columns = {"score": self.reranker.score_pairs(pairs), "cosine": columns["score"]}
        for position in np.lexsort((rows, query_indices, -columns["score"])):
            scores = {name: values.item(position) for name, values in columns.items()}
            yield query_indices.item(position), rows.item(position), scores
