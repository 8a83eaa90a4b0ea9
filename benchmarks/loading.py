"""Measure the time and memory of loading generated data, with one process per size.

python3 benchmarks/loading.py pairs 283010 3000000    read and tokenize these numbers of pairs
python3 benchmarks/loading.py corpus 20 200           tokenize plain text of these sizes in MB
"""

import csv
import os
import random
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from worker import get_peak_rss_bytes

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT))


def write_pairs(path: Path, words: list[str], pair_count: int) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, delimiter="\t")
        writer.writerow(["id", "sentence1", "sentence2", "label"])
        for index in range(pair_count):  # 11 words per text, as in Quora
            texts = (" ".join(random.choices(words, k=11)) for _ in range(2))
            writer.writerow([f"{index:025x}", *texts, float(index % 2)])


def write_corpus(path: Path, words: list[str], megabytes: float) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        while file.tell() < megabytes * 1e6:
            for _ in range(20):  # paragraphs per document
                file.write(" ".join(random.choices(words, k=120)) + "\n")
            file.write("\n")


def measure_loading(data_kind: str, size: int) -> str:
    from base_bert import download_checkpoint
    from multitask_bert.config import Settings
    from multitask_bert.data.tokenizer import Tokenizer
    from multitask_bert.tasks import make_task
    from multitask_bert.tasks.spec import TaskSpec
    from multitask_bert.tasks.splits import load_run_data

    words = (ROOT / "examples" / "data" / "corpus.en.txt").read_text("utf-8").split()
    with tempfile.TemporaryDirectory() as directory:
        os.environ["MULTITASK_BERT_CACHE"] = directory
        if data_kind == "pairs":
            kind = "binary"
            train_path = Path(directory, "train.csv")
            dev_path = Path(directory, "dev.csv")
            write_pairs(train_path, words, size)
            write_pairs(dev_path, words, 2)
        else:
            kind = "masked_lm"
            train_path = Path(directory, "train.txt")
            dev_path = Path(directory, "dev.txt")
            write_corpus(train_path, words, size)
            write_corpus(dev_path, words, 0.01)
        spec = TaskSpec(name=data_kind, kind=kind, train=(str(train_path),), dev=(str(dev_path),))
        tokenizer = Tokenizer.load(download_checkpoint("bert-base-uncased"))
        task = make_task(spec, Settings(option="finetune"), tokenizer, 512)
        start_time = time.perf_counter()
        load_run_data([task])
        seconds = time.perf_counter() - start_time
    peak_bytes = get_peak_rss_bytes(resource.getrusage(resource.RUSAGE_SELF))
    return f"{data_kind} {size:>9,}: {seconds:6.1f} s, peak {peak_bytes / 1e9:.2f} GB"


if __name__ == "__main__":
    if len(sys.argv) < 3 or sys.argv[1] not in ("pairs", "corpus"):
        sys.exit(__doc__)
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for size in sys.argv[2:]:
            print(pool.submit(measure_loading, sys.argv[1], int(size)).result(), flush=True)
