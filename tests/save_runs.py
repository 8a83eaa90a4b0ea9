"""Write `saved/formatN.zip`: small runs in the current format, which later releases must open.

Run `PYTHONPATH=. python3 tests/save_runs.py` once for each new format. An archive never changes.
"""

import contextlib
import shutil
import tempfile
from pathlib import Path

import pytest
from support import EXAMPLES, ROOT, SAMPLE, make_checkpoint, run_training, run_until_signal

from multitask_bert.runs.directory import LOCK
from multitask_bert.runs.migration import FORMAT

SUPERVISED_TASKS = "para,mixed.toml"
FINETUNE_FLAGS = "--option", "finetune", "--tasks", f"{SUPERVISED_TASKS},masked_lm.toml"
SHORT_RUN_FLAGS = (
    "--max_steps",
    8,
    "--batch_size",
    4,
    "--sampling",
    "round_robin",
    "--data_dir",
    "course",
)


def save_runs(patch):
    shutil.copytree(SAMPLE, "course")
    shutil.copytree(EXAMPLES / "data", "data")
    for name in ("mixed.toml", "masked_lm.toml"):
        shutil.copy(EXAMPLES / name, name)
    make_checkpoint("encoder", hidden_size=8, intermediate_size=16)
    run_training("encoder", *FINETUNE_FLAGS, *SHORT_RUN_FLAGS, directory="finetuned")
    run_training("finetuned", "--tasks", SUPERVISED_TASKS, *SHORT_RUN_FLAGS, directory="frozen")
    run_until_signal(patch, 4, "encoder", *FINETUNE_FLAGS, *SHORT_RUN_FLAGS)
    for path in Path().glob(f"*/{LOCK}"):
        path.unlink()
    for name in ("run.json", "config.toml", "log.txt"):  # make paths relative
        for path in Path().glob(f"*/{name}"):
            text = path.read_text(encoding="utf-8").replace(f"{ROOT}/", "")
            prefix = "../" if name == "config.toml" else ""
            path.write_text(text.replace(f"{Path.cwd()}/", prefix), encoding="utf-8")


if __name__ == "__main__":
    archive = ROOT / "tests" / "saved" / f"format{FORMAT}"
    if archive.with_suffix(".zip").exists():
        raise SystemExit(f"{archive}.zip already exists for format {FORMAT}")
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("MULTITASK_BERT_CACHE", f"{temporary_directory}/cache")
        Path(temporary_directory, "runs").mkdir()
        with contextlib.chdir(f"{temporary_directory}/runs"):
            save_runs(patch)
            shutil.make_archive(str(archive), "zip")
