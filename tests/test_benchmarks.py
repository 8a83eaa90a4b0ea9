import json
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, SAMPLE


def test_gpu_benchmark_runs_on_cpu_and_continues_after_failures(tiny_checkpoint):
    """The `finetune` benchmark fails on its non-empty run directory, and onnxruntime fails too."""
    Path("runs/finetune").mkdir(parents=True)
    Path("runs/finetune/other.txt").touch()
    command = [sys.executable, ROOT / "benchmarks" / "gpu.py", "finetune", "pretrain", "train-32"]
    command += [
        "--device",
        "cpu",
        "--model",
        tiny_checkpoint,
        "--data_dir",
        SAMPLE,
        "--run_dir",
        "runs",
    ]
    assert subprocess.run([*command, "--peers", "tuned", "onnxruntime"]).returncode == 1
    results = json.loads(Path("gpu.json").read_text())
    assert "error" in results["finetune"]
    assert "error" in results["train-32"]["onnxruntime"]
    assert results["pretrain"]["scores"].keys() == {"sst", "para", "sts"}
    native = results["train-32"]["ours"]
    peer = results["train-32"]["tuned"]
    tokens_per_step = [
        result["tokens_per_second"] * result["seconds_per_step"] for result in (native, peer)
    ]
    assert tokens_per_step[0] == pytest.approx(tokens_per_step[1])
    assert peer["our_speedup"] > 0
