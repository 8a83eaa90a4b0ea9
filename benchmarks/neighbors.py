"""Time exact search against `--approximate`, with the recall and the memory of each.

    python3 benchmarks/neighbors.py --questions data/quora-train.csv --sizes 100000 1000000

The queries and the first --real_count rows are Quora's questions, whose vectors the corpus cache
keeps. Each further row is the normalized sum of three of those rows, drawn at random.
"""

import argparse
import multiprocessing
import re
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from search import DEFAULT_MODEL, read_questions
from worker import get_peak_rss_bytes

from multitask_bert import SearchIndex
from multitask_bert.backends.cpu_memory import configure_allocator
from multitask_bert.inference.approximate import ApproximateIndex
from multitask_bert.inference.neighbors import ExactIndex

TOP_K = 10
BLOCK_ROWS = 50_000
SINGLE_QUERY_COUNT = 5


def write_inputs(args: argparse.Namespace, directory: Path) -> None:
    questions = read_questions(args.questions, args.real_count + args.query_count)
    vectors = SearchIndex(args.model, questions, device="cpu").index.vectors
    vectors = vectors[np.random.default_rng(0).permutation(len(vectors))]
    queries, real_vectors = np.split(vectors, [args.query_count])
    np.save(directory / "queries.npy", queries)
    shape = max(*args.sizes, len(real_vectors)), vectors.shape[1]
    corpus = np.lib.format.open_memmap(directory / "corpus.npy", "w+", np.float32, shape)
    corpus[: len(real_vectors)] = real_vectors
    generator = np.random.default_rng(1)
    for start in range(len(real_vectors), len(corpus), BLOCK_ROWS):
        block = corpus[start : start + BLOCK_ROWS]
        indices = generator.integers(len(real_vectors), size=(len(block), 3))
        sums = real_vectors[indices].sum(1)
        block[:] = sums / np.linalg.norm(sums, axis=1, keepdims=True)
    corpus.flush()


def measure_index(directory: Path, size: int, is_approximate: bool) -> dict[str, Any]:
    configure_allocator()  # as loading a model does; the heap then stays at its peak size
    vectors = np.asarray(np.load(directory / "corpus.npy", mmap_mode="r")[:size])
    queries = np.load(directory / "queries.npy")
    start_time = time.perf_counter()
    index = (
        ApproximateIndex(vectors) if is_approximate else ExactIndex(vectors, torch.device("cpu"))
    )
    build_time = time.perf_counter()
    neighbors = index.search(queries, TOP_K, -1.0)
    batch_time = time.perf_counter()
    for query in queries[:SINGLE_QUERY_COUNT]:
        index.search(query[None], TOP_K, -1.0)
    single_seconds = (time.perf_counter() - batch_time) / SINGLE_QUERY_COUNT
    peak_bytes = get_peak_rss_bytes(resource.getrusage(resource.RUSAGE_SELF))
    description = (
        f"build {build_time - start_time:5.1f} s  {len(queries) / (batch_time - build_time):7,.0f} "
        f"queries/s  one query {single_seconds * 1e3:6.1f} ms  {peak_bytes / 1e9:.2f} GB resident"
    )
    if (status_path := Path("/proc/self/status")).exists():
        kibibytes = int(re.findall(r"RssAnon:\s*(\d+)", status_path.read_text())[0])
        description += f", {kibibytes * 1024 / 1e9:.2f} GB without mapped files"
    return {"description": description, "indices": neighbors.indices.numpy()}


def run_in_new_process(function: Any, *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--questions", type=Path, required=True, help="a file of Quora pairs")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--sizes", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--real_count", type=int, default=100_000)
    parser.add_argument("--query_count", type=int, default=1000)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        run_in_new_process(write_inputs, args, Path(directory))
        for size in args.sizes:
            exact, approximate = (
                run_in_new_process(measure_index, Path(directory), size, is_approximate)
                for is_approximate in (False, True)
            )
            is_found = (exact["indices"][:, :, None] == approximate["indices"][:, None]).any(2)
            print(f"{size:,} vectors")
            print(f"  exact        {exact['description']}")
            print(f"  approximate  {approximate['description']}")
            recalls = f"{is_found[:, 0].mean():.3f} at 1, {is_found.mean():.3f} at {TOP_K}"
            print(f"  recall       {recalls}", flush=True)


if __name__ == "__main__":
    main()
