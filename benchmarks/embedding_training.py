"""Embedding tasks on the course's STS data.

race       trains a bi-encoder with CoSENT here and in sentence-transformers, in interleaved rounds
multitask  trains SST, Quora, STS and an embedding task, and scores `embed` before and after
"""

import argparse
import json
import math
import sys
import tempfile
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

from race import PEERS, Worker, print_report

from datasets import load_similarity_data
from evaluation import compute_spearman
from multitask_bert import Embedder
from multitask_bert.backends.device import Runtime
from multitask_bert.config import Settings
from multitask_bert.runs.loading import open_source
from multitask_bert.tasks.splits import load_run_data
from multitask_bert.tasks.task_file import load_task_specs
from multitask_classifier import main as run_command

ROUND_COUNT = 5  # after one more, which is a warm-up


def write_task_file(directory: Path, data_directory: Path) -> str:
    lines = ["[tasks.cosine]", 'kind = "embedding"']
    for split in ("train", "dev"):
        lines.append(f"{split} = {json.dumps(str(data_directory.resolve() / f'sts-{split}.csv'))}")
    path = directory / "cosine.toml"
    path.write_text("\n".join(lines), encoding="utf-8")
    return str(path)


def write_peer_examples(path: Path, settings: Settings) -> int:
    """Write the train and dev pairs that our worker will load. Return the train pairs' count."""
    (spec,) = load_task_specs(settings.tasks)
    (data,) = load_run_data([open_source(settings.model).make_task(spec, settings)])
    rows = {
        name: [(*example.texts, example.label) for example in split.examples]
        for name, split in data.splits.items()
    }
    path.write_text(json.dumps(rows))
    return len(rows["train"])


def run_race(args: argparse.Namespace, directory: Path) -> None:
    runtime = Runtime.from_settings(Settings(option="finetune", device=args.device))
    settings = {
        "model": args.model or "distilbert/distilbert-base-uncased",
        "tasks": write_task_file(directory, args.data_dir),
        "device": runtime.device.type,
        "precision": runtime.precision,
        "max_train_examples": args.examples,
        "max_dev_examples": args.max_dev_examples,
        "batch_size": args.batch_size,
        "epochs": args.epochs,
        "seed": args.seed,
    }
    examples_path = directory / "examples.json"
    example_count = write_peer_examples(examples_path, Settings(option="finetune", **settings))
    job = {"work": "train", "settings": settings, "examples": str(examples_path)}
    job["peer_lr"] = args.peer_lr
    workers = [Worker("ours", "ours.py", job)]
    workers += [Worker(name, "peer_embedding.py", job) for name in args.peers]
    step_count = args.epochs * math.ceil(example_count / args.batch_size)
    print(f"{step_count} steps on {example_count:,} pairs, on {runtime}; tokens per second:")
    for steps in np.array_split(range(step_count), min(1 + ROUND_COUNT, step_count)):
        for worker in workers:
            worker.rounds.append(worker.run_round(len(steps)))
    for worker in workers:
        del worker.rounds[0]
    print_report(workers)
    for worker in workers:
        worker.send_request("score")
        print(f"  {worker.name:12}dev Spearman {worker.read_reply()['cosine']:.4f}", flush=True)
        worker.close()


def compute_cosine_spearman(model: str | Path, args: argparse.Namespace) -> float | None:
    examples = load_similarity_data(args.data_dir / "sts-dev.csv", "dev")
    texts = [text for example in examples for text in example.texts]
    vectors = Embedder(model, device=args.device).sentences(texts)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    cosines = (vectors[::2] * vectors[1::2]).sum(1)
    return compute_spearman(cosines, [example.label for example in examples])


def run_multitask(args: argparse.Namespace, directory: Path, train_flags: list[str]) -> None:
    model = args.model or "sentence-transformers/all-MiniLM-L6-v2"
    flags = {
        "option": "finetune",
        "model": model,
        "tasks": f"sst,para,sts,{write_task_file(directory, args.data_dir)}",
        "data_dir": args.data_dir,
        "run_dir": directory / "run",
        "device": args.device,
        "max_train_examples": args.examples,
        "max_dev_examples": args.max_dev_examples,
        "batch_size": args.batch_size,
        "epochs": args.epochs,
        "seed": args.seed,
    }
    run_command([*(f"--{name}={value}" for name, value in flags.items()), *train_flags])
    for name, source in (("before", model), ("after", directory / "run")):
        print(f"cosine Spearman {name}: {compute_cosine_spearman(source, args):.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="`multitask` passes any other flag to the training command.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("case", choices=["race", "multitask"])
    parser.add_argument("--data_dir", type=Path, default=Path("data"))
    parser.add_argument("--model", help="default: DistilBERT in race, and MiniLM in multitask")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--examples", type=int, default=1000, help="training examples per task")
    parser.add_argument("--max_dev_examples", type=int, default=1000)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--batch_size", type=int, default=32)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=["tuned+"])
    parser.add_argument("--peer_lr", type=float, default=5e-5, help="default: its Trainer's")
    args, train_flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as directory:
        if args.case == "multitask":
            run_multitask(args, Path(directory), train_flags)
        elif train_flags:
            parser.error(f"unrecognized arguments: {' '.join(train_flags)}")
        else:
            run_race(args, Path(directory))


if __name__ == "__main__":
    main()
