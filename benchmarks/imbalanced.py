"""Time a short run on generated tickets, with and without the keys for imbalanced classes.

python3 benchmarks/imbalanced.py 1000 1000000    rows in the file

The runs are capped, so their time is mostly reading, splitting and scoring.
"""

import argparse
import random
import sys
import tempfile
from pathlib import Path

from race import Command, print_report, run_interleaved

PROGRAM = sys.executable, Path(__file__).parents[1] / "multitask_classifier.py"
CAP_FLAGS = "--max_train_examples", "2000", "--max_dev_examples", "5000", "--epochs", "1"
TASK_KEYS = {
    "default": "",
    "all keys": 'metric = "macro_f1"\nclass_weights = "balanced"\ndev_fraction = 0.2\ngroup = "user"',
}


def write_tickets(path: Path, row_count: int, class_count: int) -> None:
    """Write five rows per user, with class frequencies that follow Zipf's law."""
    weights = [1 / rank for rank in range(1, class_count + 1)]
    labels = random.Random(0).choices(range(class_count), weights, k=row_count)
    rows = (
        f"{index // 5},ticket {index} on {label},q{label}\n" for index, label in enumerate(labels)
    )
    path.write_text("user,text,label\n" + "".join(rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("row_counts", type=int, nargs="+")
    parser.add_argument("--classes", type=int, default=50)
    parser.add_argument("--model", default="google/bert_uncased_L-2_H-128_A-2")
    args = parser.parse_args()
    for row_count in args.row_counts:
        with tempfile.TemporaryDirectory() as directory:
            write_tickets(Path(directory, "tickets.csv"), row_count, args.classes)
            commands = []
            for name, keys in TASK_KEYS.items():
                task_file = Path(directory, f"{name}.toml")
                task_file.write_text(
                    f'[tasks.queue]\nkind = "classification"\ntrain = "tickets.csv"\n{keys}'
                )
                flags = (
                    "--model",
                    args.model,
                    "--tasks",
                    task_file,
                    "--run_dir",
                    Path(directory, name),
                )
                commands.append(Command(name, [*PROGRAM, *flags, *CAP_FLAGS]))
            print(f"{row_count:,} rows", flush=True)
            run_interleaved(commands, 0, 1, 1)
            print_report(commands)


if __name__ == "__main__":
    main()
