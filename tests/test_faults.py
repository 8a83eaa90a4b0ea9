"""Interruption, resumption and fault handling."""

import errno
import json
import os
import re
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from support import (
    EXAMPLES,
    SAMPLE,
    build_model_and_data,
    compute_gradients,
    compute_relative_error,
    get_error_message,
    make_batch_indices,
    make_checkpoint,
    read_metrics,
    run_cli,
    run_training,
    run_until_signal,
    write_file,
)

from bert import BertModel
from multitask_bert.runs.directory import RunDirectory
from multitask_bert.tasks import KINDS
from multitask_bert.training.progress import Progress
from multitask_bert.training.step import TrainStep
from multitask_bert.training.trainer import Trainer

SHORT_RUN_FLAGS = (
    "--option",
    "finetune",
    "--max_train_examples",
    60,
    "--epochs",
    2,
)  # 6 steps per epoch


def assert_same_run(actual_directory, expected_directory):
    directories = actual_directory, expected_directory
    weights = [load_file(directory / "model.safetensors") for directory in directories]
    assert compute_relative_error(*weights) == 0
    histories = [(directory / "history.jsonl").read_bytes() for directory in directories]
    assert histories[0] == histories[1]
    timings = {"train_seconds": 0, "phase_seconds": 0}
    assert read_metrics(actual_directory) | timings == read_metrics(expected_directory) | timings


@pytest.mark.parametrize(
    ("step", "flags"),
    [
        (4, []),
        (6, []),
        (12, []),
        (8, ["--precision", "bf16"]),
        (2, ["--option", "pretrain"]),
        (4, ["--task_batches", "single"]),
        (4, ["--grad_accum", 3]),
        (
            3,
            [
                "--weight_average",
                0.9,
                "--loss_weights",
                "uncertainty",
                "--lora_rank",
                2,
                "--pcgrad",
            ],
        ),
        (3, ["--tasks", f"{EXAMPLES / 'masked_lm.toml'},{EXAMPLES / 'tagging.toml'}"]),
    ],
)
def test_resumed_run_is_bitwise_identical(dropout_checkpoint, monkeypatch, capsys, step, flags):
    uninterrupted = run_training(dropout_checkpoint, *SHORT_RUN_FLAGS, *flags)
    signal_number = signal.SIGTERM if step == 6 else signal.SIGINT
    directory = run_until_signal(
        monkeypatch, step, dropout_checkpoint, *SHORT_RUN_FLAGS, *flags, signal_number=signal_number
    ).resolve()
    assert "--resume stopped" in capsys.readouterr().out
    uninterrupted = uninterrupted.resolve()
    monkeypatch.chdir(directory.parent.parent)
    run_cli("--resume", directory)
    assert f"resuming after step {step} " in capsys.readouterr().out
    assert_same_run(directory, uninterrupted)


def test_resumed_progress_bar_continues_from_checkpoint(tiny_checkpoint, monkeypatch):
    fractions = []
    advance = Progress.advance

    def advance_and_record(self, work):
        advance(self, work)
        fractions.append(self.bar.n / self.bar.total)

    monkeypatch.setattr(Progress, "advance", advance_and_record)
    directory = run_until_signal(monkeypatch, 8, tiny_checkpoint, *SHORT_RUN_FLAGS)
    count_before_resume = len(fractions)
    run_cli("--resume", directory)
    assert 0 < fractions[count_before_resume] - fractions[count_before_resume - 1] < 0.1
    assert fractions[-1] == pytest.approx(1)


def test_compare_lists_both_precisions_and_sources_of_resumed_run(
    tiny_checkpoint, monkeypatch, capsys
):
    directory = run_until_signal(monkeypatch, 2, tiny_checkpoint, *SHORT_RUN_FLAGS)
    monkeypatch.setattr("multitask_bert.cli.train.hash_source_code", lambda _: "edited")
    run_cli("--resume", directory, "--precision", "bf16")
    run_cli("compare", run_training(tiny_checkpoint, *SHORT_RUN_FLAGS), directory)
    assert re.search(r"precision=fp32\+bf16 source=\w{7}\+edited", capsys.readouterr().out)


def test_resume_after_crash_matches_uninterrupted_run(dropout_checkpoint, monkeypatch):
    uninterrupted = run_training(dropout_checkpoint, *SHORT_RUN_FLAGS)
    save_checkpoint = Trainer.save_checkpoint

    def save_or_crash(self):
        """The last checkpoint is at step 3; the history and the best weights are from later."""
        if self.state.step <= 3:
            save_checkpoint(self)
        elif self.state.step == 11:
            raise RuntimeError("simulated crash")

    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="simulated crash"):
        patch.setattr(Trainer, "save_checkpoint", save_or_crash)
        run_training(dropout_checkpoint, *SHORT_RUN_FLAGS, "--save_minutes", 0, directory="crashed")
    write_file("crashed/.state.safetensors.x.partial/state.safetensors", "half")
    run_cli("--resume", "crashed")
    assert_same_run(Path("crashed"), uninterrupted)
    assert not list(Path("crashed").glob("*.partial"))


def test_resume_rejects_changed_settings_data_and_model(tmp_path, monkeypatch):
    model = make_checkpoint(tmp_path / "model")
    text = (SAMPLE / "ids-sst-dev.csv").read_text("utf-8")
    write_file("dev.csv", text)
    directory = run_until_signal(
        monkeypatch, 2, model, *SHORT_RUN_FLAGS, "--data_dir", SAMPLE, "--sst_dev", "dev.csv"
    )
    assert "--lr" in get_error_message(run_cli, "--resume", directory, "--lr", 0.1)
    write_file("dev.csv", text.replace("the", "a"))
    assert "the dev data of sst" in get_error_message(run_cli, "--resume", directory)
    write_file("dev.csv", text)
    make_checkpoint(model, initializer_range=0.2)
    assert "the model" in get_error_message(run_cli, "--resume", directory)


def test_full_disk_preserves_previous_checkpoint(dropout_checkpoint, monkeypatch):
    uninterrupted = run_training(dropout_checkpoint, *SHORT_RUN_FLAGS)
    directory = run_until_signal(monkeypatch, 2, dropout_checkpoint, *SHORT_RUN_FLAGS)
    before = (directory / "state.safetensors").read_bytes()

    def raise_disk_full(_tensors, path, _metadata):
        Path(path).write_text("half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr("multitask_bert.runs.directory.save_file", raise_disk_full)
        assert "No space left" in get_error_message(
            run_cli, "--resume", directory, "--save_minutes", 0
        )
    assert (directory / "state.safetensors").read_bytes() == before
    run_cli("--resume", directory)
    assert_same_run(directory, uninterrupted)


def test_training_checks_free_disk_space_first(tiny_checkpoint, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=1000))
    assert "GB free" in get_error_message(run_training, tiny_checkpoint, *SHORT_RUN_FLAGS)


def test_run_directory_is_unique_locked_and_never_overwritten(tiny_checkpoint, monkeypatch):
    monkeypatch.setattr("time.strftime", lambda _: "now")
    assert len({RunDirectory.create_directory(None, "x") for _ in range(3)}) == 3
    locked_run = RunDirectory(RunDirectory.create_directory("busy", ""), is_writable=True)
    with locked_run.acquire_lock(require_empty=True):
        assert "another run is using" in get_error_message(
            run_training, tiny_checkpoint, directory="busy"
        )
    before = read_metrics(run_training(tiny_checkpoint))
    assert "not empty" in get_error_message(run_training, tiny_checkpoint)
    assert "has finished" in get_error_message(run_cli, "--resume", "run")
    assert read_metrics("run") == before


@pytest.mark.parametrize("file", ["run.json", "model.safetensors", "tokenizer.json"])
def test_evaluate_names_corrupt_run_file(tiny_checkpoint, file):
    path = run_training(tiny_checkpoint) / file
    path.write_bytes(path.read_bytes()[:100])
    assert file in get_error_message(run_cli, "evaluate", "run")


def test_evaluate_rejects_changed_encoder_and_newer_format(tmp_path):
    model = make_checkpoint(tmp_path / "model")
    path = run_training(model) / "run.json"
    make_checkpoint(model, initializer_range=0.2)
    assert "is not the encoder" in get_error_message(run_cli, "evaluate", "run")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 99}))
    assert "upgrade" in get_error_message(run_cli, "evaluate", "run")


def test_non_finite_loss_leaves_weights_unchanged(tiny_checkpoint, monkeypatch):
    model, data = build_model_and_data(tiny_checkpoint)
    before = {name: tensor.clone() for name, tensor in model.get_saved_tensors().items()}
    task = data["sst"].task
    monkeypatch.setattr(type(task), "loss", lambda _, outputs, __: (outputs.sum() * torch.nan, 4))
    assert TrainStep(model, 2).run_step(0, [make_batch_indices(data["sst"], 4)]).is_skipped
    assert compute_relative_error(model.get_saved_tensors(), before) == 0
    assert "lower --lr" in get_error_message(
        run_training, tiny_checkpoint, "--tasks", "sst", "--batch_size", 2
    )


def test_pcgrad_counts_skipped_step_once(tiny_checkpoint, monkeypatch):
    monkeypatch.setattr(
        KINDS["regression"], "loss", lambda _, outputs, __: (outputs.sum() * torch.nan, 4)
    )
    directory = run_training(tiny_checkpoint, "--option", "finetune", "--pcgrad", "--max_steps", 2)
    assert read_metrics(directory)["skipped_steps"] == 2


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError(), RuntimeError("MPS backend out of memory (MPS allocated")]
)
def test_out_of_memory_splits_batch_with_same_gradient(tiny_checkpoint, monkeypatch, error):
    model, data = build_model_and_data(tiny_checkpoint)
    batch_indices = make_batch_indices(data["sts"], 13)
    train_step = TrainStep(model, 1)
    forward_tasks = model.forward_tasks
    expected = compute_gradients(train_step, batch_indices)

    def forward_with_memory_limit(batch, **options):
        if len(batch.batches["sts"].targets) > 3:
            raise error
        return forward_tasks(batch, **options)

    monkeypatch.setattr(model, "forward_tasks", forward_with_memory_limit)
    assert compute_relative_error(compute_gradients(train_step, batch_indices), expected) < 1e-5
    assert train_step.micro_batch_count == 8


def test_early_stopping_follows_patience_and_eval_every(tiny_checkpoint):
    flags = "--lr", 1e-12, "--epochs", 9, "--eval_every", 2, "--patience", 2
    metrics = read_metrics(run_training(tiny_checkpoint, "--tasks", "sst", *flags))
    assert [evaluation["step"] for evaluation in metrics["evaluations"]] == [2, 4, 6]
    assert metrics["best_step"] == 2


def test_resume_during_encoding_or_test_prediction_repeats_no_work(tiny_checkpoint, monkeypatch):
    calls = []
    encode = BertModel.encode

    def encode_and_count(*arguments):
        calls.append(1)
        if len(calls) == signal_call_count:
            signal.raise_signal(signal.SIGINT)
        return encode(*arguments)

    monkeypatch.setattr(BertModel, "encode", encode_and_count)
    for option in ("pretrain", "finetune"):
        flags = ("--tasks", "sst", "--option", option, "--cache_gb", 0)
        signal_call_count = 0
        calls.clear()
        uninterrupted = run_training(tiny_checkpoint, *flags, directory=f"whole-{option}")
        total_call_count = len(calls)
        signal_call_count = 2 if option == "pretrain" else len(calls)
        calls.clear()
        with pytest.raises(SystemExit):
            run_training(tiny_checkpoint, *flags, directory=option)
        run_cli("--resume", option)
        repeated_call_count = 0 if option == "pretrain" else 3  # dev and test are predicted again
        assert len(calls) <= total_call_count + repeated_call_count
        assert_same_run(Path(option), uninterrupted)


def test_stopped_grid_resumes_when_command_is_repeated(dropout_checkpoint, monkeypatch, capsys):
    directory = run_until_signal(
        monkeypatch, 2, dropout_checkpoint, *SHORT_RUN_FLAGS, "--seed", 1, 2
    )
    assert "whole grid" in capsys.readouterr().out
    run_training(dropout_checkpoint, *SHORT_RUN_FLAGS, "--seed", 1, 2, directory=directory)
    assert_same_run(
        directory / "seed1", run_training(dropout_checkpoint, *SHORT_RUN_FLAGS, "--seed", 1)
    )
    run_cli("compare", directory)
    assert capsys.readouterr().out.count("×2") == 2
