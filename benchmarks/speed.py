"""Benchmark every feature against its peers. With no cases named, all run: about an hour on two cores.

Speeds are non-padding tokens per second, pairs per second in the `score` cases, or seconds for a
whole process.
"""

import argparse
import json
import math
import shutil
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from race import (
    BENCHMARK_DIRECTORY,
    PEERS,
    Command,
    Implementation,
    Worker,
    build_worker_command,
    prepare_inputs,
    print_report,
    run_interleaved,
)

SCRIPT_COMMAND = [sys.executable, BENCHMARK_DIRECTORY.parent / "multitask_classifier.py"]
Job = dict[str, Any]


@dataclass(frozen=True)
class Case:
    work: str
    tasks: str = "sst,para,sts"  # or a file in tasks/
    train_example_count: int = 1600  # per task
    batch_size: int = 32  # in prediction, only the peers'
    precision: str = "bf16"
    step_count: int = 1  # per round: optimizer steps, or passes over the examples
    round_count: int = 3
    peers: tuple[str, ...] = ("tuned", "tuned+")
    dev_example_count: int = 1  # per task


PEERS_WITH_COMPILE = ("tuned", "tuned+", "compiled+")
CASES = {
    "train-32": Case("train", step_count=5, round_count=5, peers=PEERS_WITH_COMPILE),
    "train-8": Case("train", batch_size=8, step_count=8),
    "train-fp32": Case("train", precision="fp32", step_count=3),
    "train-reviews": Case("train", "cfimdb", 400, batch_size=8, step_count=2),
    "train-nli": Case("train", "snli", step_count=4),
    "train-qa": Case("train", "squad", 400, batch_size=8, step_count=3),
    "train-tagging": Case("train", "ewt", step_count=4),
    "train-masked-lm": Case("train", "wiki-token", 320),
    "time-to-score": Case(
        "finish", train_example_count=2000, round_count=6, peers=("tuned+",), dev_example_count=2000
    ),
    "predict-qa": Case("predict", "squad", 64, batch_size=8, peers=PEERS_WITH_COMPILE),
    "predict-tagging": Case("predict", "ewt", 500, peers=PEERS_WITH_COMPILE),
    "predict-reviews": Case("predict", "cfimdb", 48, batch_size=8),
    "score": Case("score", "para", 500, peers=PEERS_WITH_COMPILE),
    "score-nli": Case("score", "snli", 500),
    "score-int8": Case("score", "para", 500, precision="int8", peers=("onnxruntime",)),
    "score-int8-nli": Case("score", "snli", 500, precision="int8", peers=("onnxruntime",)),
    "text": Case("text", round_count=5, peers=("pipeline",)),
    "frozen": Case(
        "frozen", train_example_count=700, round_count=1, peers=("tuned+",), dev_example_count=100
    ),
    "frozen-again": Case(
        "again", train_example_count=6000, round_count=1, peers=(), dev_example_count=1000
    ),
}


def start_workers(case: Case, job: Job) -> list[Implementation]:
    prepare_inputs("examples", "ours.py", job)
    peer_script = "peer_loop.py"
    if case.work == "score":
        peer_script = "peer_scoring.py"
        prepare_inputs("models", peer_script, job)
    return [
        Worker(name, peer_script if name in PEERS else "ours.py", job)
        for name in ("ours", *case.peers)
    ]


def build_text_commands(job: Job) -> list[Implementation]:
    job = job | {"text": "A fine film, though far too long."}
    prepare_inputs("models", "peer_scoring.py", job)
    return [
        Command("ours", [*SCRIPT_COMMAND, "predict", job["model"], "--text", job["text"]]),
        Command("pipeline", build_worker_command("pipeline", "peer_scoring.py", job)),
    ]


def build_frozen_commands(case: Case, job: Job) -> list[Implementation]:
    """Compare a frozen run with a cold feature cache to a peer, or to the same run with a warm one."""
    run_directory = Path(job["model"]).with_name("run")
    cache_directory = Path(job["model"]).with_name("cache")
    job["settings"]["epochs"] = 10
    setting_flags = [
        f"--{name}={value}"
        for name, value in job["settings"].items()
        if value and name != "batch_size"
    ]

    def build_command(name: str, *directories_to_remove: Path) -> Command:
        def remove_directories() -> None:
            for directory in directories_to_remove:
                if directory.exists():
                    shutil.rmtree(directory)

        command = Command(
            name, [*SCRIPT_COMMAND, *setting_flags, "--run_dir", run_directory], remove_directories
        )
        command.environment["MULTITASK_BERT_CACHE"] = str(cache_directory)
        return command

    if case.work == "again":
        return [
            build_command("first", run_directory, cache_directory),
            build_command("second", run_directory),
        ]
    prepare_inputs("examples", "ours.py", job)
    peers = [Command(name, build_worker_command(name, "peer_loop.py", job)) for name in case.peers]
    return [build_command("ours", run_directory, cache_directory), *peers]


def measure_time_to_score(case: Case, job: Job) -> None:
    """Train each peer for three epochs, and every implementation on a schedule half as long."""
    job = job | {"work": "train", "settings": job["settings"] | {"epochs": 3}}
    prepare_inputs("examples", "ours.py", job)
    tasks = json.loads(Path(job["examples"]).read_text())
    full_step_count = 3 * sum(math.ceil(len(task["train"]) / case.batch_size) for task in tasks)
    half_step_count = full_step_count // 2
    half_job = job | {"settings": job["settings"] | {"max_steps": half_step_count}}
    step_counts = {Worker(name, "peer_loop.py", job): full_step_count for name in case.peers}
    step_counts |= {Worker(name, "peer_loop.py", half_job): half_step_count for name in case.peers}
    step_counts[Worker("ours", "ours.py", half_job)] = half_step_count
    for round_index in range(case.round_count):
        for worker, step_count in step_counts.items():
            round_step_count = len(range(round_index, step_count, case.round_count))
            worker.rounds.append(worker.run_round(round_step_count))
    for worker, step_count in step_counts.items():
        worker.send_request("score")
        scores = worker.read_reply()
        scores["mean"] = sum(scores.values()) / len(scores)
        worker.close()
        formatted_scores = " ".join(f"{name} {score:.3f}" for name, score in scores.items())
        print(
            f"  {worker.name:12}{worker.get_total('seconds'):9,.1f} s  "
            f"{worker.get_peak_bytes() / 1e9:6.2f} GB  {step_count} steps: {formatted_scores}",
            flush=True,
        )


def run_case(case: Case, shared_settings: Job, directory: Path) -> None:
    task_file = BENCHMARK_DIRECTORY / "tasks" / f"{case.tasks}.toml"
    settings = shared_settings | {
        "tasks": str(task_file) if task_file.exists() else case.tasks,
        "precision": case.precision,
        "batch_size": case.batch_size,
        "max_train_examples": case.train_example_count,
        "max_dev_examples": case.dev_example_count,
        "epochs": 100,
    }
    job = {
        "work": case.work,
        "settings": settings,
        "steps": case.step_count,
        "examples": str(directory / "examples.json"),
        "model": str(directory / "model"),
    }
    if case.work == "finish":
        measure_time_to_score(case, job)
        return
    warmup_steps = case.step_count
    if case.work in ("frozen", "again"):
        implementations = build_frozen_commands(case, job)
        warmup_steps = 0
    elif case.work == "text":
        implementations = build_text_commands(job)
    else:
        implementations = start_workers(case, job)
    run_interleaved(implementations, warmup_steps, case.step_count, case.round_count)
    print_report(implementations[::-1] if case.work == "again" else implementations)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--data_dir", help="as for training")
    parser.add_argument("--model", default="bert-base-uncased", help="a BERT or a ModernBERT")
    parser.add_argument("--peers", nargs="*", choices=PEERS, help="override each case's peers")
    parser.add_argument(
        "--fp32", action="store_true", help="use fp32 instead of bf16, and skip the int8 cases"
    )
    parser.add_argument(
        "--lr", type=float, default=1e-4, help="of all implementations in time-to-score"
    )
    args = parser.parse_args()
    if unknown_cases := [name for name in args.cases if name not in CASES]:
        parser.error(f"there is no case {unknown_cases[0]}; choose from {', '.join(CASES)}")
    shared_settings = {"model": args.model, "data_dir": args.data_dir, "device": "cpu"}
    with tempfile.TemporaryDirectory() as directory:
        for name in args.cases or CASES:
            case = CASES[name] if args.peers is None else replace(CASES[name], peers=args.peers)
            if args.fp32 and case.precision == "int8":
                continue
            if args.fp32:
                case = replace(case, precision="fp32")
            print(name, flush=True)
            overrides = {"lr": args.lr} if case.work == "finish" else {}
            run_case(case, shared_settings | overrides, Path(directory))


if __name__ == "__main__":
    main()
