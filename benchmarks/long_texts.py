"""Compare windows with truncation on CFIMDB, with three seeds.

Nearly all of its reviews fit in 512 tokens, so both read them with a copy of --model whose limit is
--limit. The `whole` runs use --model itself.
"""

import argparse
from pathlib import Path

from ablation import SEEDS, run_script
from transformers import AutoModel, AutoTokenizer


def write_short_model(name: str, limit: int, directory: Path) -> None:
    model = AutoModel.from_pretrained(name)
    state = model.state_dict()
    key = "embeddings.position_embeddings.weight"
    state[key] = state[key][:limit].clone()
    model.config.max_position_embeddings = limit
    model.save_pretrained(directory, state_dict=state)
    AutoTokenizer.from_pretrained(name).save_pretrained(directory)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="for the runs; a rerun skips finished ones")
    parser.add_argument("--data_dir", type=Path, default="data")
    parser.add_argument("--model", default="google/bert_uncased_L-2_H-128_A-2", help="a BERT")
    parser.add_argument("--limit", type=int, default=128, help="tokens in a window")
    args, extra_flags = parser.parse_known_args()  # other flags go to every run
    short_model = args.directory / "model"
    write_short_model(args.model, args.limit, short_model)
    lines = ["[tasks.cfimdb]", "kind = 'classification'"]
    for split in ("train", "dev"):
        lines.append(f"{split} = '{args.data_dir.resolve() / f'ids-cfimdb-{split}.csv'}'")
    task_file = args.directory / "cfimdb.toml"
    task_file.write_text("\n".join(lines), "utf-8")
    common_flags = "--option", "finetune", "--tasks", task_file, "--epochs", 2, "--batch_size", 16
    variants = {
        "truncated": ("--model", short_model, "--max_length", args.limit),
        "windows": ("--model", short_model),
        "whole": ("--model", args.model),
    }
    runs = []
    for name, flags in variants.items():
        for seed in SEEDS:
            runs.append(args.directory / f"{name}-{seed}")
            run_flags = "--name", name, "--seed", seed, "--run_dir", runs[-1]
            if not (runs[-1] / "metrics.json").exists():
                run_script(*common_flags, *flags, *extra_flags, *run_flags)
    print(run_script("compare", *runs))


if __name__ == "__main__":
    main()
