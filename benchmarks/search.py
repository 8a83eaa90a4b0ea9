"""Time `embed` and `search` on Quora's questions beside sentence-transformers, and compare results.

    python3 benchmarks/search.py --questions data/quora-train.csv

Every round embeds all of its texts: the corpus cache is off, and no text occurs twice. Each peer
first selects its fastest batch size.
"""

import argparse
import tempfile
from pathlib import Path

from race import Worker, print_report, run_interleaved

from datasets import load_paraphrase_data

JOBS = {
    "embed": "embed the corpus",
    "search": "embed the corpus and the queries, and find 10 neighbours for each query",
    "duplicates": "embed the corpus, and find its pairs with a cosine of at least 0.9",
}
DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def read_questions(path: Path, count: int) -> list[str]:
    """Return the first `count` different questions of a file of pairs."""
    examples = load_paraphrase_data(path, "test")
    return list(dict.fromkeys(text for row in examples for text in row.texts if text))[:count]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--questions", type=Path, required=True, help="a file of Quora pairs")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--peers", nargs="+", default=["tuned", "tuned+"])
    parser.add_argument("--corpus_size", type=int, default=2000)
    parser.add_argument("--query_count", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precision", default="auto", help="of every implementation")
    args = parser.parse_args()
    from multitask_bert.backends.device import Runtime
    from multitask_bert.config import Settings
    from multitask_bert.files import write_json

    runtime = Runtime.from_settings(Settings(device=args.device, precision=args.precision))
    questions = read_questions(args.questions, args.query_count + args.corpus_size)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "questions.json")
        write_json(path, [questions[: args.query_count], questions[args.query_count :]])
        options = {"model": args.model, "device": args.device, "precision": runtime.precision}
        for job in args.jobs:
            print(f"{JOBS[job]} ({runtime}), texts per second", flush=True)
            workers = [
                Worker(name, "search_worker.py", options | {"job": job, "path": str(path)})
                for name in ["ours", *args.peers]
            ]
            results = []
            for worker in workers:  # this is also the warm-up
                worker.send_request("score")
                results.append({tuple(pair) for pair in worker.read_reply()["pairs"]})
            run_interleaved(workers, 0, 1, args.rounds)
            print_report(workers)
            for name, pairs in zip(args.peers, results[1:], strict=True):
                if job != "embed":
                    counts = f"{len(pairs & results[0]):,} of its {len(pairs):,} pairs"
                    print(f"  {name}: {counts} are among our {len(results[0]):,}")


if __name__ == "__main__":
    main()
