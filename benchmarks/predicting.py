"""Time `predict` through the command and Python, and four heads against one, on generated rows.

python3 benchmarks/predicting.py --rows 1000                    every case
python3 benchmarks/predicting.py --rows 1000000 --rounds 1 --cases command-1 command-4
python3 benchmarks/predicting.py --model bert-base-uncased --rows 2000 --cases texts-1 texts-4

A case is a path and its number of heads. A command is timed from start to exit, with CSV in and
out. Python is timed without loading the model.
"""

import argparse
import csv
import json
import random
import subprocess
import sys
import tempfile
from itertools import count, groupby
from pathlib import Path
from statistics import median
from typing import Any

from race import Command, Implementation, Worker, run_interleaved
from worker import serve_requests

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT))
SCRIPT = [sys.executable, str(ROOT / "multitask_classifier.py")]
CLASS_COUNTS = {"queue": 5, "priority": 3, "language": 4, "spam": 2}  # by task
WORDS_PER_TEXT = 10
CASES = [
    *("command-1", "command-4", "file-1", "file-4", "texts-1", "texts-4"),
    *("dicts-4", "frame-4", "onnx-1", "onnx-4"),
]


def write_rows(path: Path, row_count: int) -> None:
    words = (ROOT / "examples" / "data" / "corpus.en.txt").read_text("utf-8").split()
    rng = random.Random(0)
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["ticket_id", "text", *CLASS_COUNTS])
        for index in range(row_count):
            labels = [f"class{rng.randrange(size)}" for size in CLASS_COUNTS.values()]
            writer.writerow([f"T{index}", " ".join(rng.choices(words, k=WORDS_PER_TEXT)), *labels])


def train_run(directory: Path, args: argparse.Namespace) -> None:
    """Train four heads for one step, as the weights do not affect the time."""
    write_rows(directory / "train.csv", 100)
    tables = [
        f"[tasks.{name}]\nkind = 'classification'\ntrain = 'train.csv'\nlabel = '{name}'\n"
        for name in CLASS_COUNTS
    ]
    (directory / "tasks.toml").write_text("".join(tables))
    flags = ["--tasks", directory / "tasks.toml", "--model", args.model, "--option", args.option]
    commands = [[*flags, "--max_steps", "1", "--run_dir", directory / "run"]]
    if any(case.startswith("onnx") for case in args.cases):
        flags = ["--format", "onnx", "--int8", "--output", directory / "onnx"]
        commands.append(["export", directory / "run", *flags])
    for command in commands:
        subprocess.run([*SCRIPT, *command], check=True, stdout=subprocess.DEVNULL)


def serve_case(job: dict[str, Any]) -> None:
    from multitask_bert import Predictor

    input_path = Path(job["directory"], "input.csv")
    path_name, head_count = job["name"].split("-")
    task = "queue" if head_count == "1" else None
    predictor = Predictor(Path(job["directory"], "onnx" if path_name == "onnx" else "run"))
    predictor.predict(["a warm-up text"], task)
    if path_name == "file":
        serve_requests(sum(1 for _ in predictor.predict_file(input_path, task)) for _ in count())
        return
    with input_path.open(encoding="utf-8", newline="") as file:
        inputs: Any = list(csv.DictReader(file))
    if path_name == "frame":
        import pandas as pd

        inputs = pd.DataFrame(inputs)
    elif path_name != "dicts":
        inputs = [row["text"] for row in inputs]
    serve_requests(len(predictor.predict(inputs, task)) for _ in count())


def start_case(name: str, directory: Path) -> Implementation:
    if not name.startswith("command"):
        return Worker(name, Path(__file__).name, {"directory": str(directory)})
    flags = ["--input", directory / "input.csv", "--output", directory / f"{name}.csv"]
    task_flags = ["--task", "queue"] if name == "command-1" else []
    return Command(name, [*SCRIPT, "predict", directory / "run", *flags, *task_flags])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="google/bert_uncased_L-2_H-128_A-2")
    parser.add_argument("--option", choices=["finetune", "pretrain"], default="finetune")
    parser.add_argument("--rows", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        train_run(directory, args)
        write_rows(directory / "input.csv", args.rows)
        # The cases of one path are interleaved. Running all at once would need too much memory.
        for _, names in groupby(sorted(args.cases), key=lambda name: name.split("-")[0]):
            cases = [start_case(name, directory) for name in names]
            run_interleaved(cases, warmup_steps=0, step_count=1, round_count=args.rounds)
            times = [median(result["seconds"] for result in case.rounds) for case in cases]
            for case, seconds in zip(cases, times, strict=True):
                line = f"{case.name:10}{seconds:9.2f} s{args.rows / seconds:9,.0f} rows/s"
                line += f"{case.get_peak_bytes() / 1e9:6.2f} GB"
                if case is not cases[0]:
                    line += f"  {seconds / times[0]:.2f} times the time of {cases[0].name}"
                print(line, flush=True)


if __name__ == "__main__":
    if sys.argv[1:] and sys.argv[1].startswith("{"):  # a `Worker`'s job
        serve_case(json.loads(sys.argv[1]))
    else:
        main()
