"""Kill a run at random times, resume it each time, and compare it with an uninterrupted run."""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import load_file

ROOT = Path(__file__).parents[1]


def start_training(*arguments: object) -> subprocess.Popen[str]:
    command = [sys.executable, "multitask_classifier.py", *map(str, arguments)]
    return subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True)


def wait_for_line(process: subprocess.Popen[str], prefix: str) -> None:
    if not any(line.startswith(prefix) for line in process.stdout):
        sys.exit(f"the run exited without a log line that starts with {prefix!r}")


def has_same_weights(expected_directory: Path, actual_directory: Path) -> bool:
    expected = load_file(expected_directory / "model.safetensors")
    actual = load_file(actual_directory / "model.safetensors")
    return all(torch.equal(expected[name], actual[name]) for name in expected)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--epochs", type=int, default=6)
    args = parser.parse_args()
    flags = ["--model", "sentence-transformers/all-MiniLM-L6-v2", "--scratch", "bert-1x64"]
    flags += ["--option", "finetune", "--data_dir", "data/sample", "--device", "cpu"]
    flags += ["--epochs", args.epochs]
    with tempfile.TemporaryDirectory() as directory:
        reference_directory = Path(directory, "reference")
        killed_directory = Path(directory, "killed")
        start_training(*flags, "--run_dir", reference_directory).communicate()
        # --save_minutes 0 saves a checkpoint after every step.
        process = start_training(*flags, "--save_minutes", 0, "--run_dir", killed_directory)
        interrupted_save_count = 0
        for kill_index in range(args.kills):
            delay_seconds = random.Random(kill_index).uniform(0, 0.4)
            if kill_index == 0:
                wait_for_line(process, "finetune:")
                delay_seconds += 1.5  # time for the first checkpoint
            else:
                wait_for_line(process, "resuming")
            time.sleep(delay_seconds)
            if process.poll() is not None or (killed_directory / "metrics.json").exists():
                sys.exit(
                    f"the run finished after {kill_index} kills; increase --epochs from {args.epochs}"
                )
            process.kill()
            process.wait()
            interrupted_save_count += any(killed_directory.glob(".*.partial"))
            process = start_training("--resume", killed_directory)
        process.communicate()
        weights_match = has_same_weights(reference_directory, killed_directory)
        expected_history = (reference_directory / "history.jsonl").read_bytes()
        history_matches = (killed_directory / "history.jsonl").read_bytes() == expected_history
    print(
        f"{args.kills} kills, {interrupted_save_count} during a save. "
        f"Same weights: {weights_match}. Same history: {history_matches}."
    )
    sys.exit(0 if weights_match and history_matches else 1)


if __name__ == "__main__":
    main()
