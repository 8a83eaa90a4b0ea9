"""Time `compare` and `submit` on two runs whose dev predictions are generated, at each size.

python3 benchmarks/reporting.py 1000 1000000    dev rows per run, divided among the three tasks
"""

import argparse
import json
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from race import Command, print_report, run_interleaved

ROOT = Path(__file__).parents[1]
PROGRAM = sys.executable, ROOT / "multitask_classifier.py"


def resize_dev_predictions(run: Path, row_count: int) -> None:
    """Replace the run's dev files with `row_count` rows, drawn the same way in every run."""
    metrics = json.loads((run / "metrics.json").read_bytes())
    for task, scores in metrics["dev"].items():
        scores["examples"] = row_count // len(metrics["dev"])
        for path, header_count in (
            (run / f"dev/{task}.jsonl", 0),
            (run / f"{task}-dev-output.csv", 1),
        ):
            lines = path.read_bytes().splitlines(keepends=True)
            rows = random.Random(0).choices(lines[header_count:], k=scores["examples"])
            with path.open("wb") as file:
                file.writelines(lines[:header_count] + rows)
    (run / "metrics.json").write_text(json.dumps(metrics))


def time_commands(grid: Path, output_directory: Path, round_count: int) -> None:
    figure_flags = "--output", output_directory / "table.tex", output_directory / "figure.pdf"
    commands = {
        "compare": ["compare", grid],
        "to files": ["compare", grid, *figure_flags],
        "to HTML": ["compare", grid, "--html", output_directory / "report.html"],
        "submit one": ["submit", min(grid.iterdir()), "--output", output_directory],
        "submit two": ["submit", grid, "--output", output_directory],
    }
    for name, arguments in commands.items():
        command = Command(name, [*PROGRAM, *arguments])
        run_interleaved([command], 0, 1, round_count)
        print_report([command])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("row_counts", type=int, nargs="+")
    parser.add_argument("--model", default="google/bert_uncased_L-2_H-128_A-2")
    parser.add_argument("--rounds", type=int, default=1)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        trained_grid = Path(directory, "trained")
        flags = (
            "--model",
            args.model,
            "--data_dir",
            ROOT / "data" / "sample",
            "--lr",
            "1e-3",
            "2e-3",
        )
        subprocess.run(
            [*PROGRAM, *flags, "--run_dir", trained_grid], check=True, stdout=subprocess.DEVNULL
        )
        for row_count in args.row_counts:
            grid = Path(directory, str(row_count))
            for manifest in trained_grid.glob("*/run.json"):
                run = shutil.copytree(manifest.parent, grid / manifest.parent.name)
                resize_dev_predictions(run, row_count)
            print(f"{row_count:,} dev rows", flush=True)
            time_commands(grid, Path(directory, "output"), args.rounds)


if __name__ == "__main__":
    main()
