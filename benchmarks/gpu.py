"""Run the GPU tests, and benchmark speed and memory against the peers, in one offline command.

The cases use random bert-base weights and synthetic text, with lengths that resemble those of the
course's sentences and of film reviews. With --model and --data_dir, the two main commands run
too. A failure is recorded in the output file, and the rest continues.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from race import (
    BENCHMARK_DIRECTORY,
    PEERS,
    Worker,
    compute_speedups,
    prepare_inputs,
    print_report,
    run_interleaved,
)

TIMEOUT_SECONDS = 460  # of the whole command; subprocesses still running are killed
ROUND_COUNT = 5
GPU_TEST_FILES = ("test_gpu.py", "test_cuda_modules.py", "test_triton.py")
WORDS = [f"w{i}" for i in range(30517)]
TINY_MODEL = {"hidden_size": 24, "num_hidden_layers": 1, "intermediate_size": 32}
Result = dict[str, Any]


@dataclass(frozen=True)
class SyntheticTask:
    kind: str
    median_lengths: tuple[int, ...]  # of each text, in tokens
    class_count: int
    batch_count: int


@dataclass(frozen=True)
class Case:
    work: str
    tasks: tuple[SyntheticTask, ...]
    batch_size: int  # in scoring, only the peers'
    peers: tuple[str, ...] = ("tuned", "compiled", "graphed")
    architecture: str = "Bert"


COURSE_TASKS = (
    SyntheticTask("classification", (20,), 5, 20),
    SyntheticTask("binary", (12, 12), 2, 70),
    SyntheticTask("regression", (12, 12), 5, 10),
)
CASES = {
    "train-32": Case("train", COURSE_TASKS, 32),
    "train-128": Case("train", COURSE_TASKS, 128),
    "train-long": Case("train", (SyntheticTask("binary", (190,), 2, 50),), 32),
    "score": Case(
        "score", (SyntheticTask("regression", (12, 12), 5, 64),), 512, ("tuned", "compiled")
    ),
}
CASES["score-long"] = replace(
    CASES["score"], tasks=(SyntheticTask("regression", (95, 95), 5, 64),), batch_size=64
)
MODERNBERT_CASES = {
    f"modernbert-{name}": replace(CASES[name], architecture="ModernBert")
    for name in ("train-32", "train-long", "score", "score-long")
}
CASES |= MODERNBERT_CASES


def write_model(directory: Path, architecture: str, sizes: dict[str, int]) -> None:
    transformers.logging.disable_progress_bar()
    model_class = getattr(transformers, f"{architecture}Model")
    model_class(model_class.config_class(**sizes)).save_pretrained(directory)
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    input_names = ["input_ids", "attention_mask"]
    if architecture == "Bert":
        input_names.append("token_type_ids")
    vocabulary = {token: index for index, token in enumerate(tokens)}
    transformers.BertTokenizer(vocabulary, model_input_names=input_names).save_pretrained(directory)


def write_tasks(directory: Path, case: Case) -> Path:
    rng = np.random.default_rng(0)
    tables = []
    for index, task in enumerate(case.tasks):
        columns = ["sentence1", "sentence2"] if len(task.median_lengths) == 2 else ["sentence"]
        with (directory / f"{index}.jsonl").open("w") as file:
            for row_index in range(task.batch_count * case.batch_size):
                scale = rng.lognormal(0, 0.4)
                example: dict[str, object] = {"label": row_index % task.class_count}
                for column, median in zip(columns, task.median_lengths, strict=True):
                    length = 1 + int(median * scale * rng.lognormal(0, 0.2))
                    word_indices = rng.integers(len(WORDS), size=length)
                    example[column] = " ".join(WORDS[word_index] for word_index in word_indices)
                print(json.dumps(example), file=file)
        files = f'train = "{index}.jsonl"\ndev = "{index}.jsonl"'
        tables.append(f'[tasks.task{index}]\nkind = "{task.kind}"\n{files}\n')
    (directory / "tasks.toml").write_text("".join(tables))
    return directory / "tasks.toml"


def record_failure(function: Callable[..., Any], *args: object) -> Any:
    """Return the function's result, or a dict with the error."""
    try:
        return function(*args)
    except (Exception, SystemExit) as error:
        return {"error": f"{type(error).__name__}: {error}"}


class Benchmark:
    def __init__(self, directory: Path, device: str) -> None:
        self.directory = directory
        self.device = device
        self.deadline = time.monotonic() + TIMEOUT_SECONDS

    def get_timeout(self) -> float:
        if (remaining_seconds := self.deadline - time.monotonic()) <= 0:
            raise TimeoutError(f"exceeded the timeout of {TIMEOUT_SECONDS} s; run this part alone")
        return remaining_seconds

    def run_tests(self) -> Result:
        files = [BENCHMARK_DIRECTORY.parent / "tests" / name for name in GPU_TEST_FILES]
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", *files]
        process = subprocess.run(
            command, capture_output=True, text=True, timeout=self.get_timeout()
        )
        result = {"summary": process.stdout.splitlines()[-1]}
        if process.returncode:
            result["error"] = process.stdout[-8000:]
        return result

    def run_command(self, option: str, model: str, data_dir: Path, run_directory: Path) -> Result:
        """Time a whole process, whose caches of token ids, features and kernels start empty."""
        command = [
            sys.executable,
            BENCHMARK_DIRECTORY.parent / "multitask_classifier.py",
            "--option",
            option,
        ]
        command += ["--model", model, "--data_dir", data_dir, "--run_dir", run_directory]
        with tempfile.TemporaryDirectory() as temporary_directory:
            cache_environment = {
                "MULTITASK_BERT_CACHE": temporary_directory,
                "TRITON_CACHE_DIR": temporary_directory,
            }
            start_time = time.perf_counter()
            subprocess.run(
                [*command, "--device", self.device],
                cwd=temporary_directory,
                env=os.environ | cache_environment,
                check=True,
                timeout=self.get_timeout(),
            )
            seconds = time.perf_counter() - start_time
        metrics = json.loads((run_directory / "metrics.json").read_bytes())
        return {
            "seconds": seconds,
            "scores": {
                task: metrics["dev"][task][metric] for task, metric in metrics["scored_by"].items()
            },
            "train_tokens": metrics["train_tokens"],
            "phase_seconds": metrics["phase_seconds"],
        }

    def prepare_job(self, name: str, case: Case) -> dict[str, Any]:
        directory = self.directory / name
        directory.mkdir()
        supports_bf16 = self.device == "cpu" or torch.cuda.is_bf16_supported(False)
        settings = {
            "tasks": str(write_tasks(directory, case)),
            "model": str(self.directory / case.architecture),
            "device": self.device,
            "precision": "bf16" if supports_bf16 else "fp32",
            "batch_size": case.batch_size,
            "max_dev_examples": 1,
            "epochs": 100,
        }
        job = {"work": case.work, "settings": settings, "model": str(directory / "scorer")}
        job["examples"] = str(directory / "examples.json")
        prepare_inputs("examples", "ours.py", job, self.get_timeout())
        if case.work == "score":
            prepare_inputs("models", "peer_scoring.py", job, self.get_timeout())
        return job

    def time_case(self, case: Case, job: Future[Any], tests: Future[Any] | None) -> Result:
        """A round is one pass over the examples. Timing starts after `tests` has finished."""
        step_count = sum(task.batch_count for task in case.tasks) if case.work == "train" else 1
        peer_script = "peer_loop.py" if case.work == "train" else "peer_scoring.py"

        def start_worker(name: str) -> Worker:
            script = peer_script if name in PEERS else "ours.py"
            worker = Worker(name, script, job.result(), self.get_timeout())
            worker.run_round(3 * step_count)  # compiles, and captures a graph for each shape
            return worker

        names = ["ours", *case.peers]
        with ThreadPoolExecutor() as pool:
            workers_or_errors = list(
                pool.map(lambda name: record_failure(start_worker, name), names)
            )
        if tests:
            tests.result()
        result = dict(zip(names, workers_or_errors, strict=True))
        workers = [worker for worker in workers_or_errors if isinstance(worker, Worker)]
        run_interleaved(workers, 0, step_count, ROUND_COUNT)
        throughput_key = "tokens_per_second" if case.work == "train" else "pairs_per_second"
        for worker in workers:
            result[worker.name] = {
                throughput_key: worker.get_throughput(),
                "seconds_per_step": worker.get_total("seconds") / (step_count * ROUND_COUNT),
                "peak_gb": worker.get_peak_bytes() / 1e9,
            }
            if worker is not workers[0] and workers[0].name == "ours":
                speedups = compute_speedups(workers[0], worker)
                result[worker.name]["our_speedup"] = statistics.median(speedups)
                result[worker.name]["our_speedup_range"] = [min(speedups), max(speedups)]
        if workers:
            print_report(workers)
        return result


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = ["tests", "finetune", "pretrain", *CASES]
    parser.add_argument(
        "parts", nargs="*", metavar="PART", help=f"{', '.join(parts)} (default: BERT's)"
    )
    parser.add_argument("--model", help="bert-base-uncased, or its directory")
    parser.add_argument("--data_dir", type=Path, help="the course's files")
    parser.add_argument("--run_dir", type=Path, help="keep the two commands' runs here")
    parser.add_argument("--output", type=Path, default="gpu.json", help="default: gpu.json")
    parser.add_argument("--peers", nargs="*", choices=PEERS, help="override each case's peers")
    parser.add_argument(
        "--device",
        choices=["cuda", "cpu"],
        default="cuda",
        help="cpu checks this script, on a tiny model",
    )
    args = parser.parse_args()
    if unknown_parts := [name for name in args.parts if name not in parts]:
        parser.error(f"there is no part {unknown_parts[0]!r}; choose from {', '.join(parts)}")
    if bool(args.model) != bool(args.data_dir):
        parser.error("the main commands need both --model and --data_dir")
    if not args.model and {"finetune", "pretrain"} & set(args.parts):
        parser.error("finetune and pretrain need --model and --data_dir")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA GPU; --device cpu checks this script without one")
    args.parts = args.parts or [part for part in parts if part not in MODERNBERT_CASES]
    if args.model and Path(args.model).exists():
        args.model = str(Path(args.model).resolve())
    return args


def select_cases(args: argparse.Namespace) -> dict[str, Case]:
    cases = {name: case for name, case in CASES.items() if name in args.parts}
    for name, case in cases.items():
        if args.device == "cpu":
            tasks = tuple(replace(task, batch_count=2) for task in case.tasks)
            case = replace(case, tasks=tasks, batch_size=4, peers=("tuned",))
        cases[name] = case if args.peers is None else replace(case, peers=tuple(args.peers))
    return cases


def main() -> None:
    args = parse_arguments()
    start_time = time.monotonic()
    results: Result = {
        "device": torch.cuda.get_device_name() if args.device == "cuda" else "cpu",
        "torch": torch.__version__,
        "transformers": transformers.__version__,
    }

    def save_result(name: str, result: Result) -> None:
        results[name] = result
        results["seconds"] = time.monotonic() - start_time
        args.output.write_text(json.dumps(results, indent=2) + "\n")
        print(f"{name}: {json.dumps(result)}", flush=True)

    with tempfile.TemporaryDirectory() as temporary_directory, ThreadPoolExecutor() as pool:
        benchmark = Benchmark(Path(temporary_directory), args.device)
        for option in ("finetune", "pretrain"):
            if args.model and option in args.parts:
                run_directory = (args.run_dir or Path(temporary_directory)).resolve() / option
                inputs = option, args.model, args.data_dir.resolve(), run_directory
                save_result(option, record_failure(benchmark.run_command, *inputs))
        # The tests run while the first case's peers compile, which leaves the GPU idle.
        tests = pool.submit(record_failure, benchmark.run_tests) if "tests" in args.parts else None
        cases = select_cases(args)
        for architecture in {case.architecture for case in cases.values()}:
            sizes = TINY_MODEL if args.device == "cpu" else {}
            write_model(Path(temporary_directory, architecture), architecture, sizes)
        jobs = {
            name: pool.submit(benchmark.prepare_job, name, case) for name, case in cases.items()
        }
        for name, case in cases.items():
            save_result(name, record_failure(benchmark.time_case, case, jobs[name], tests))
        if tests:
            save_result("tests", tests.result())
    sys.exit('"error":' in json.dumps(results))


if __name__ == "__main__":
    main()
