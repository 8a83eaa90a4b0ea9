"""Grids: their members' directories, shared inputs, and processes side by side."""

import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from support import get_error_message, run_training, write_file

from multitask_bert.errors import UserError
from multitask_bert.runs.directory import RunDirectory
from multitask_bert.training import grid, inputs, parallel
from multitask_bert.training.step import TrainStep

FLAGS = "--option", "finetune", "--tasks", "sst", "--max_steps", 2, "--max_dev_examples", 8
requires_fork = pytest.mark.skipif(sys.platform != "linux", reason="GPUs are shared only on Linux")


def read_weights(directory):
    return dict(RunDirectory.open(directory).open_weights())


def count_calls(monkeypatch, name):
    spy = Mock(wraps=getattr(inputs, name))
    monkeypatch.setattr(inputs, name, spy)
    return spy


@pytest.mark.parametrize("flags", [(), ("--scratch", "bert-1x64"), ("--option", "pretrain")])
def test_members_share_inputs_and_equal_separate_runs(dropout_checkpoint, monkeypatch, flags):
    flags = *FLAGS, *flags
    single = run_training(dropout_checkpoint, *flags, "--seed", 2, directory="single")
    opened = count_calls(monkeypatch, "open_source_for_encoding")
    loaded = count_calls(monkeypatch, "load_run_data")
    run_training(dropout_checkpoint, *flags, "--seed", 1, 2)
    assert (opened.call_count, loaded.call_count) == (1, 1)
    torch.testing.assert_close(read_weights("run/seed2"), read_weights(single), rtol=0, atol=0)


def test_data_is_read_once_for_each_value_that_changes_it(tiny_checkpoint, monkeypatch):
    loaded = count_calls(monkeypatch, "load_run_data")
    flags = *FLAGS, "--schedule", "linear", "cosine", "--max_train_examples", 20, 40
    run_training(tiny_checkpoint, *flags)
    assert loaded.call_count == 2
    runs = [RunDirectory.open(path) for path in Path("run").iterdir()]
    assert len({run.manifest["fingerprints"]["data"]["sst"]["train"] for run in runs}) == 2
    run = RunDirectory.open("run/max_train_examples40-schedule_cosine")
    assert run.manifest["grid"] == {"schedule": "cosine", "max_train_examples": 40}


def test_member_directories_are_distinct_children_of_the_grid():
    flags = {"run_dir": "grid", "model": ["../a/b", "a_b"]}
    directories = grid.get_member_directories(flags, grid.list_grid_points(flags))
    assert directories == [Path("grid/model_a_b-0"), Path("grid/model_a_b-1")]


def test_grid_does_not_continue_the_runs_of_other_columns(tiny_checkpoint):
    write_file("a.csv", "text,x,y\n" + "".join(f"a {i},{i % 2},{i % 3}\n" for i in range(30)))
    flags = "--tasks", "a.csv", "--seed", 1, 2, "--label_column"
    run_training(tiny_checkpoint, *flags, "x")
    assert "has finished" in get_error_message(run_training, tiny_checkpoint, *flags, "x")
    assert "is not empty" in get_error_message(run_training, tiny_checkpoint, *flags, "y")


@requires_fork
def test_gpus_follow_the_device_and_the_environment(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert parallel.list_grid_gpus("auto") == ["0", "1"]
    assert parallel.list_grid_gpus("cuda:1") == parallel.list_grid_gpus("cpu") == []
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,3")
    assert parallel.list_grid_gpus("cuda") == ["5", "3"]
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert parallel.list_grid_gpus("cuda") == []


@pytest.fixture
def two_gpus(monkeypatch):
    """The processes train on the CPU."""
    monkeypatch.setenv("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    monkeypatch.setattr(grid, "list_grid_gpus", lambda _: ["5", "3"])
    monkeypatch.setattr(torch.cuda, "init", lambda: None)


@requires_fork
@pytest.mark.usefixtures("two_gpus")
def test_members_run_side_by_side_on_inherited_inputs(tiny_checkpoint, monkeypatch, capsys):
    single = run_training(tiny_checkpoint, *FLAGS, "--seed", 3, directory="single")
    barrier = multiprocessing.get_context("fork").Barrier(2)
    opened = count_calls(monkeypatch, "open_source_for_encoding")
    loaded = count_calls(monkeypatch, "load_run_data")
    train_run = grid.train_run

    def train_together(settings, *arguments):
        if settings.seed < 3:
            barrier.wait(timeout=60)
        directory = train_run(settings, *arguments)
        assert (opened.call_count, loaded.call_count) == (1, 1)
        write_file(directory / "gpu", os.environ["CUDA_VISIBLE_DEVICES"])

    monkeypatch.setattr(grid, "train_run", train_together)
    run_training(tiny_checkpoint, *FLAGS, "--seed", 1, 2, 3)
    assert {Path(f"run/seed{seed}/gpu").read_text() for seed in (1, 2)} == {"5", "3"}
    torch.testing.assert_close(read_weights("run/seed3"), read_weights(single))
    assert "×3" in capsys.readouterr().out


@requires_fork
@pytest.mark.usefixtures("two_gpus")
def test_members_take_turns_if_a_fork_cannot_use_cuda(tiny_checkpoint, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "init", Mock(side_effect=RuntimeError))
    run_training(tiny_checkpoint, *FLAGS, "--seed", 1, 2)
    assert "take turns" in capsys.readouterr().out
    assert RunDirectory.open("run/seed2").is_finished


@requires_fork
@pytest.mark.usefixtures("two_gpus")
def test_signal_to_the_parent_saves_each_running_member(tiny_checkpoint, monkeypatch):
    barrier = multiprocessing.get_context("fork").Barrier(2)
    run_step = TrainStep.run_step

    def run_step_after_signal(self, step, batches):
        if barrier.wait(timeout=60) == 0:
            os.kill(os.getppid(), signal.SIGTERM)
        deadline = time.monotonic() + 60
        while signal.getsignal(signal.SIGINT) != signal.SIG_DFL and time.monotonic() < deadline:
            time.sleep(0.01)  # until the forwarded signal is handled
        return run_step(self, step, batches)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(TrainStep, "run_step", run_step_after_signal)
        run_training(tiny_checkpoint, *FLAGS, "--seed", 1, 2, 3)
    saved_names = {path.parent.name for path in Path("run").glob("*/state.safetensors")}
    assert saved_names == {path.name for path in Path("run").iterdir()} == {"seed1", "seed2"}
    run_training(tiny_checkpoint, *FLAGS, "--seed", 1, 2, 3)
    assert len(list(Path("run").glob("*/metrics.json"))) == 3


@requires_fork
@pytest.mark.parametrize(
    ("error", "message"), [(UserError("too large"), "first: too large"), (OSError(), "status 1")]
)
def test_failure_of_a_member_is_raised_and_starts_no_other(error, message):
    def fail(index):
        write_file(f"started/{index}", "")
        raise error

    with pytest.raises((UserError, RuntimeError), match=message):
        parallel.run_on_gpus(fail, ["first", "second"], ["0"])
    assert [path.name for path in Path("started").iterdir()] == ["0"]


def test_member_directories_do_not_depend_on_the_order_of_the_flags():
    flags = {"seed": [1, 2], "run_dir": "grid", "schedule": ["linear", "cosine"], "lr": 0.1}
    first, second = (
        set(grid.get_member_directories(ordered_flags, grid.list_grid_points(ordered_flags)))
        for ordered_flags in (flags, dict(reversed(flags.items())))
    )
    assert first == second
    assert Path("grid/lr0.1-schedule_cosine-seed2") in first
