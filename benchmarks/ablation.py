"""Run one-factor ablations on SST and STS with three seeds, and compare. A rerun resumes them."""

import argparse
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SCRIPT = Path(__file__).resolve().parents[1] / "multitask_classifier.py"
SEEDS = (1, 2, 3)
# --max_dev_examples exceeds both dev set sizes. It only disables the test predictions.
BASE_FLAGS = "--option finetune --tasks sst,sts --epochs 1 --lr 3e-4 --max_dev_examples 2000"
BASE_FLAGS += " --task_batches single --pair_orders one --pooling mean"
SAMPLING_FLAGS = "--sampling", "temperature"  # in every run but PCGrad's, which takes no such flag
VARIANTS = {
    "base": "",
    "lr-1e-4": "--lr 1e-4",
    "no-layer-decay": "--layer_decay 1",
    "cls-pooling": "--pooling cls",
    "two-towers": "--pair_encoding concat",
    "3-epochs": "--epochs 3",
    "uncertainty": "--loss_weights uncertainty",
    "pcgrad": "--pcgrad",
    "smart": "--smart 1",
    "lora": "--lora_rank 8 --lr 1e-4",
    "averaging": "--weight_average 0.99",
    "masked-lm-first": "--model {directory}/masked-lm",
}


def run_script(*arguments: object) -> str:
    """Return the script's stdout, or exit with the end of its stderr."""
    command = [sys.executable, SCRIPT, *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True)
    if process.returncode:
        sys.exit(process.stderr[-2000:])
    return process.stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="for the runs")
    parser.add_argument("--data_dir", type=Path, default="data")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    args, extra_flags = parser.parse_known_args()  # other flags go to every run
    directory = args.directory.resolve()
    data_directory = args.data_dir.resolve()
    model = Path(args.model).resolve() if Path(args.model).is_dir() else args.model
    common_flags = *BASE_FLAGS.split(), "--data_dir", data_directory, "--model", model

    def train_run(name: str, *run_flags: object) -> Path:
        run_directory = directory / name
        if not (run_directory / "run.json").exists():
            sampling_flags = () if "--pcgrad" in run_flags else SAMPLING_FLAGS
            run_script(
                *common_flags, *sampling_flags, *extra_flags, *run_flags, "--run_dir", run_directory
            )
        elif not (run_directory / "metrics.json").exists():
            run_script("--resume", run_directory)
        return run_directory

    def train_variant(name: str, seed: int) -> Path:
        run_flags = [flag.format(directory=directory) for flag in VARIANTS[name].split()]
        if name == "masked-lm-first":
            pretraining.result()
        return train_run(f"{name}-{seed}", *run_flags, "--name", name, "--seed", seed)

    def train_last_stage(task: str, seed: int) -> Path:
        base_directory = directory / f"base-{seed}"
        run_flags = "--model", base_directory, "--tasks", task, "--lr", 1e-4, "--seed", seed
        return train_run(f"then-{task}-{seed}", *run_flags, "--name", f"then-{task}")

    os.environ["OMP_NUM_THREADS"] = str(max(1, (os.cpu_count() or 1) // args.jobs))
    directory.mkdir(parents=True, exist_ok=True)
    os.chdir(directory)  # each run replaces the working directory's predictions/
    train_files = [
        (data_directory / name).as_posix() for name in ("ids-sst-train.csv", "sts-train.csv")
    ]
    (directory / "text.toml").write_text(
        f'[tasks.text]\nkind = "masked_lm"\ntrain = {train_files}\n'
    )
    with ThreadPoolExecutor(args.jobs) as pool:
        pretraining_flags = "--tasks", directory / "text.toml", "--epochs", 2, "--lr", 1e-4
        pretraining = pool.submit(train_run, "masked-lm", *pretraining_flags)
        variant_futures = [
            pool.submit(train_variant, name, seed) for name in VARIANTS for seed in SEEDS
        ]
        base_directories = [future.result() for future in variant_futures[: len(SEEDS)]]
        stage_futures = {}
        for seed in SEEDS:
            stage_futures[seed] = [
                pool.submit(train_last_stage, task, seed) for task in ("sst", "sts")
            ]
        ensemble = pool.submit(run_script, "evaluate", *base_directories)
    print(run_script("compare", *(future.result() for future in variant_futures)))
    for base_directory, futures in zip(base_directories, stage_futures.values(), strict=True):
        print(run_script("compare", base_directory, *(future.result() for future in futures)))
    print(f"The base's seeds as an ensemble:\n{ensemble.result()}")


if __name__ == "__main__":
    main()
