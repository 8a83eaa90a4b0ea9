"""One implementation of search.py's jobs. Each job returns the pairs of indices that it finds."""

import json
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from worker import serve_requests

TOP_K = 10
MIN_COSINE = 0.9
BATCH_SIZES = {"cpu": (16, 32, 64, 128), "cuda": (128, 256, 512, 1024)}
Pairs = list[tuple[int, int]]


def build_our_job(
    job: dict[str, Any], queries: list[str], corpus: list[str]
) -> Callable[[], Pairs]:
    from multitask_bert import SearchIndex

    options = {"device": job["device"], "precision": job["precision"], "cache_gb": 0}
    index = SearchIndex(job["model"], corpus, **options)

    def run_job() -> Pairs:
        vars(index).pop("index", None)  # the cached property that holds the corpus's vectors
        if job["job"] == "search":
            results = enumerate(index.search(queries, TOP_K))
            return [(query, match["id"]) for query, matches in results for match in matches]
        if job["job"] == "duplicates":
            return [(pair["id1"], pair["id2"]) for pair in index.find_duplicates(TOP_K, MIN_COSINE)]
        index.embedder.sentences(corpus)
        return []

    return run_job


def build_peer_job(
    job: dict[str, Any], queries: list[str], corpus: list[str]
) -> Callable[[], Pairs]:
    from sentence_transformers import SentenceTransformer, util

    dtype = {"fp32": "float32", "fp16": "float16"}.get(job["precision"], "bfloat16")
    options = {"dtype": dtype, "attn_implementation": job["peer"]["attention"]}
    model = SentenceTransformer(job["model"], device=job["device"], model_kwargs=options)

    def time_batch_size(batch_size: int) -> float:
        start_time = time.perf_counter()
        model.encode(corpus[: 4 * max(batch_sizes)], batch_size=batch_size)
        return time.perf_counter() - start_time

    batch_sizes = BATCH_SIZES.get(model.device.type, BATCH_SIZES["cuda"])
    model.encode(corpus[:32])
    batch_size = min(batch_sizes, key=time_batch_size)

    def embed_texts(texts: list[str]) -> Any:
        return model.encode(texts, batch_size=batch_size, convert_to_tensor=True).float()

    def run_job() -> Pairs:
        vectors = embed_texts(corpus)
        if job["job"] == "search":
            results = enumerate(util.semantic_search(embed_texts(queries), vectors, top_k=TOP_K))
            return [(query, match["corpus_id"]) for query, matches in results for match in matches]
        if job["job"] == "duplicates":
            pairs = util.paraphrase_mining_embeddings(vectors, top_k=TOP_K)
            return [(min(pair), max(pair)) for score, *pair in pairs if score >= MIN_COSINE]
        vectors.cpu()
        return []

    return run_job


def main() -> None:
    job = json.loads(sys.argv[1])
    queries, corpus = json.loads(Path(job["path"]).read_bytes())
    run_job = (build_peer_job if job["peer"] else build_our_job)(job, queries, corpus)

    def iterate_steps() -> Iterator[int]:
        while True:
            run_job()
            yield len(corpus) + (len(queries) if job["job"] == "search" else 0)

    serve_requests(iterate_steps(), lambda: {"pairs": run_job()})


if __name__ == "__main__":
    main()
