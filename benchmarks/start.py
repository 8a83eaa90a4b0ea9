"""Times each way to start training, from process start to exit, on a generated table.

Training is cut to a few steps, so the times are those of importing, loading and writing.
"""

import argparse
import csv
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

ROOT = Path(__file__).parents[1]
SEEDS = ("1", "2", "3")
QUEUES = ("billing", "delivery", "account", "quality")
CASES = ("task_file", "csv", "config", "data_frame", "dicts", "grid", "separate")
TASK_FILE = """
[tasks.queue]
kind = "classification"
train = "tickets.csv"
text = "body"
label = "queue"
"""
PYTHON_PROGRAM = """
import multitask_bert, pandas
data = pandas.read_csv("tickets.csv"){conversion}
multitask_bert.train(data, text_column="body", label_column="queue", **{settings})
"""


def write_tickets(path: Path, row_count: int) -> None:
    text = (ROOT / "examples" / "data" / "corpus.en.txt").read_text("utf-8")
    words = np.array(text.split(), dtype=object)
    rng = np.random.default_rng(0)
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["id", "body", "queue"])
        for index, indices in enumerate(rng.integers(len(words), size=(row_count, 12))):
            writer.writerow([index, " ".join(words[indices]), QUEUES[index % len(QUEUES)]])


def build_commands(case: str, settings: dict[str, object]) -> list[list[str]]:
    command = [sys.executable, str(ROOT / "multitask_classifier.py")]
    command += [f"--{name}={value}" for name, value in settings.items()]
    csv_command = [*command, "--tasks=tickets.csv", "--text_column=body", "--label_column=queue"]

    def build_python_command(conversion: str) -> list[str]:
        return [
            sys.executable,
            "-c",
            PYTHON_PROGRAM.format(conversion=conversion, settings=settings),
        ]

    return {
        "task_file": [[*command, "--tasks=tasks.toml"]],
        "csv": [csv_command],
        "config": [[*command, "--config=tasks.toml"]],
        "data_frame": [build_python_command("")],
        "dicts": [build_python_command('.to_dict("records")')],
        "grid": [[*csv_command, "--seed", *SEEDS]],
        "separate": [[*csv_command, "--seed", seed] for seed in SEEDS],
    }[case]


def measure_seconds(commands: list[list[str]], directory: str) -> float:
    """The commands start with an empty token cache, which they share."""
    with TemporaryDirectory() as cache_directory:
        environment = os.environ | {
            "MULTITASK_BERT_CACHE": cache_directory,
            "PYTHONPATH": str(ROOT),
        }
        start_time = time.perf_counter()
        for command in commands:
            subprocess.run(
                command, cwd=directory, env=environment, stdout=subprocess.DEVNULL, check=True
            )
        return time.perf_counter() - start_time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1000, 1_000_000])
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--model", default="google/bert_uncased_L-2_H-128_A-2")
    args = parser.parse_args()
    model = str(Path(args.model).resolve()) if Path(args.model).is_dir() else args.model
    settings = {"model": model, "option": "finetune", "max_steps": 5, "max_dev_examples": 100}
    for row_count in args.rows:
        with TemporaryDirectory() as directory:
            write_tickets(Path(directory, "tickets.csv"), row_count)
            Path(directory, "tasks.toml").write_text(TASK_FILE)
            for case in args.cases:
                seconds = measure_seconds(build_commands(case, settings), directory)
                print(f"{row_count:>9,} rows  {case:<10} {seconds:6.1f} s", flush=True)


if __name__ == "__main__":
    main()
