"""Two gloo ranks on loopback, compared with a single process."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import (
    EXAMPLES,
    KIND_TASKS,
    MIXED_TASKS,
    ROOT,
    assert_close,
    build_model_and_data,
    compute_gradients,
    compute_relative_error,
    make_batch_indices,
    read_jsonl,
    read_metrics,
    run_cli,
    run_training,
    select_by_prefix,
)

from multitask_bert.distributed import SINGLE_PROCESS, DistributedContext
from multitask_bert.training.step import TrainStep

SUPERVISED_TASKS = f"{EXAMPLES / 'mixed.toml'},para"
SHORT_RUN_FLAGS = (
    "--max_train_examples",
    21,
    "--max_dev_examples",
    7,
    "--batch_size",
    5,
    "--hidden_dropout_prob",
    0,
)
FLAGS_BY_OPTION = {
    "finetune": (
        "--tasks",
        f"{SUPERVISED_TASKS},{EXAMPLES / 'masked_lm.toml'}",
        "--option",
        "finetune",
        *SHORT_RUN_FLAGS,
    ),
    "pretrain": ("--tasks", SUPERVISED_TASKS, *SHORT_RUN_FLAGS),
}


def compute_all_gradients(checkpoint, distributed):
    """Return each kind's gradients for batch sizes 7 and 1 (one rank idle), and a mixed batch's."""
    all_gradients = {}
    for kind, (tasks, name) in KIND_TASKS.items():
        model, data = build_model_and_data(checkpoint, tasks=tasks)
        for size in (7, 1):
            train_step = TrainStep(model, 1, distributed)
            gradients = compute_gradients(train_step, make_batch_indices(data[name], size))
            all_gradients |= {f"{kind}/{size}/{key}": value for key, value in gradients.items()}
    all_gradients |= compute_in_batch_gradients(checkpoint, distributed)
    model, data = build_model_and_data(checkpoint, tasks=MIXED_TASKS, grad_accum=2)
    batches = [
        make_batch_indices(task_data, size) for size, task_data in enumerate(data.values(), start=1)
    ]
    gradients = compute_gradients(TrainStep(model, 1, distributed), *batches)
    return all_gradients | {f"mixed/{key}": value for key, value in gradients.items()}


def compute_in_batch_gradients(checkpoint, distributed):
    """Return the gradients of in-batch losses. Rank 1 runs out of memory in a backward pass."""
    tasks = f"sst,para,{EXAMPLES / 'embedding.toml'},{EXAMPLES / 'tagging.toml'}"
    model, data = build_model_and_data(checkpoint, tasks=tasks, loss_weights="uncertainty")
    for name in ("sst", "entities"):
        data[name].task.loss = lambda outputs, _: (outputs.flatten().logsumexp(0), 1)
    failures = [torch.OutOfMemoryError()] if distributed.rank == 1 else []

    def fail_once(_gradient):
        if failures:
            raise failures.pop()

    model.get_head("sst").output.weight.register_hook(fail_once)
    sizes = {"sst": 5, "para": 1, "paraphrases": 1, "cosine": 19, "entities": 3}
    batches = [make_batch_indices(data[name], size) for name, size in sizes.items()]
    train_step = TrainStep(model, 1, distributed)
    gradients = compute_gradients(train_step, *batches)
    assert train_step.micro_batch_count == distributed.world_size
    return {f"in-batch/{key}": value for key, value in gradients.items()}


def run_worker(checkpoint):
    """The entry point of each torchrun rank."""
    distributed = DistributedContext.initialize(torch.device("cpu"))
    save_file(
        compute_all_gradients(checkpoint, distributed), f"gradients{distributed.rank}.safetensors"
    )
    for name, flags in FLAGS_BY_OPTION.items():
        run_training(checkpoint, *flags, directory=name)
    run_step = TrainStep.run_step

    def run_step_with_signal(self, step, batches):
        if step == 3 and distributed.rank == 1:
            signal.raise_signal(signal.SIGTERM)
        return run_step(self, step, batches)

    TrainStep.run_step = run_step_with_signal
    with pytest.raises(SystemExit):
        run_training(checkpoint, *FLAGS_BY_OPTION["finetune"], directory="resumed")
    TrainStep.run_step = run_step
    distributed.barrier()
    run_cli("--resume", "resumed")


@pytest.fixture(scope="module")
def torchrun_directory(tiny_checkpoint, tmp_path_factory):
    directory = tmp_path_factory.mktemp("torchrun")
    environment = {
        "PYTHONPATH": str(ROOT),
        "MULTITASK_BERT_CACHE": str(directory / "cache"),
        "GLOO_SOCKET_IFNAME": "lo",
    }
    launcher_arguments = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    subprocess.run(
        [sys.executable, *launcher_arguments, __file__, tiny_checkpoint],
        cwd=directory,
        env=os.environ | environment,
        check=True,
        timeout=240,
    )
    return directory


def test_distributed_gradients_match_single_process(tiny_checkpoint, torchrun_directory):
    rank_gradients = [
        load_file(torchrun_directory / f"gradients{rank}.safetensors") for rank in range(2)
    ]
    single_process_gradients = compute_all_gradients(tiny_checkpoint, SINGLE_PROCESS)
    assert compute_relative_error(*rank_gradients) == 0
    for kind in [*KIND_TASKS, "in-batch", "mixed"]:
        actual = select_by_prefix(rank_gradients[0], kind)
        expected = select_by_prefix(single_process_gradients, kind)
        assert compute_relative_error(actual, expected) < 1e-5


@pytest.mark.parametrize("option", FLAGS_BY_OPTION)
def test_distributed_scores_match_single_process(tiny_checkpoint, torchrun_directory, option):
    single_process_run = run_training(tiny_checkpoint, *FLAGS_BY_OPTION[option])
    assert_close(
        read_metrics(torchrun_directory / option)["dev"],
        read_metrics(single_process_run)["dev"],
        1e-3,
    )
    assert_close(
        read_jsonl(torchrun_directory / option / "history.jsonl"),
        read_jsonl(single_process_run / "history.jsonl"),
        1e-3,
    )
    assert read_metrics(torchrun_directory / option)["dev"]["sst"]["examples"] == 7
    assert Path(torchrun_directory, option, "log.txt").read_text().count("Epoch 0") == 1


def test_signal_to_one_rank_stops_both_and_resume_is_exact(torchrun_directory):
    assert "resuming after step 10" in (torchrun_directory / "resumed" / "log.txt").read_text()
    actual = load_file(torchrun_directory / "resumed" / "model.safetensors")
    expected = load_file(torchrun_directory / "finetune" / "model.safetensors")
    assert compute_relative_error(actual, expected) == 0


if __name__ == "__main__":
    run_worker(sys.argv[1])
