"""The training command: flags, data resolution, logs and error messages."""

import shutil
from pathlib import Path

import pytest
from support import (
    SAMPLE,
    get_error_message,
    read_jsonl,
    read_metrics,
    run_cli,
    run_training,
    write_file,
)

from multitask_bert import Predictor


def test_training_without_data_uses_sample_and_logs_warning(tiny_checkpoint, capsys):
    directory = run_training(tiny_checkpoint)
    log = capsys.readouterr().out.splitlines()
    assert log[0] == log[-1]
    assert "SAMPLE RUN" in log[0]
    assert "download" in log[0]
    assert read_metrics(directory)["sample"]
    assert not Path("predictions").exists()


def test_training_rejects_mix_of_real_and_sample_files(tiny_checkpoint):
    write_file("data/ids-sst-train.csv", (SAMPLE / "ids-sst-train.csv").read_text("utf-8"))
    assert "lacks ids-sst-dev.csv" in get_error_message(run_training, tiny_checkpoint)
    shutil.rmtree("data")
    assert "quora-train.csv" in get_error_message(
        run_training, tiny_checkpoint, "--sst_train", SAMPLE / "ids-sst-train.csv"
    )


def test_example_limits_are_logged_and_dev_limit_skips_test_files(tiny_checkpoint, capsys):
    shutil.copytree(SAMPLE, "data")
    directory = run_training(
        tiny_checkpoint, "--max_dev_examples", 7, "--max_train_examples", 40, "--max_steps", 2
    )
    assert "--max_train_examples 40 --max_dev_examples 7 --max_steps 2" in capsys.readouterr().out
    assert read_metrics(directory)["dev"]["sts"]["examples"] == 7
    assert read_jsonl(directory / "history.jsonl")[-1]["step"] == 2
    assert not list(directory.glob("*test*"))
    assert not Path("predictions").exists()


def test_training_counts_skipped_truncated_and_leaked_rows(tiny_checkpoint, capsys):
    write_file("a.csv", "sentence1,sentence2,similarity\nA dog,A cat,1\nup,down,2\n")
    write_file(
        "b.csv", f"sentence1,sentence2,similarity\na CAT,a dog,1\nx,y,\n{'the ' * 600},b,3\n"
    )
    flags = "--sts_train", "a.csv", "--sts_dev", "b.csv", "--max_length", 512
    directory = run_training(tiny_checkpoint, "--tasks", "sts", *flags)
    log = capsys.readouterr().out
    assert "skipped 1 example(s) without a text or a label, at line 3" in log
    assert "1 truncated" in log
    assert "left out 1 example(s)" in log
    assert read_metrics(directory)["dev_in_train"] == {"sts": 0}
    assert read_metrics(directory)["dev"]["sts"]["examples"] == 2


def test_undefined_correlation_is_logged_and_run_is_saved(tiny_checkpoint, capsys):
    write_file("b.csv", "sentence1,sentence2,similarity\na,b,1\nc,d,1\n")
    directory = run_training(
        tiny_checkpoint,
        "--tasks",
        "sts",
        "--sts_train",
        SAMPLE / "sts-train.csv",
        "--sts_dev",
        "b.csv",
    )
    assert "dev sts corr :: undefined" in capsys.readouterr().out
    assert read_metrics(directory)["dev"]["sts"]["pearson"] is None
    assert Predictor(directory).predict([("a", "b")])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--option", "fintune"], "did you mean 'finetune'"),
        (["--epoch", "3"], "did you mean '--epochs'"),
        (["--epochs", "0"], "at least 1"),
        (["--lr", "nan"], "--lr cannot be nan"),
        (["--lr", "0"], "more than 0"),
        (["--batch_size", "big"], "--batch_size"),
        (["--hidden_dropout_prob", "1"], "less than 1"),
        (["--device", "tpu"], "--device"),
        (["--use_gpu"], "no GPU"),
        (["--precision", "fp16"], "is not supported on cpu"),
        (["--encoding", "klingon"], "--encoding"),
        (["--tasks", "sst,quora"], "'quora'"),
        (["--data_dir", "nowhere"], "nowhere lacks ids-sst-train.csv"),
        (["--data_dir", SAMPLE, "--sst_dev", "gone.csv"], "gone.csv: No such file"),
        (
            ["--data_dir", SAMPLE, "--sst_dev", "bad.csv"],
            "bad.csv, line 3: label '5' is unknown; use one of 0, 1",
        ),
        (["--data_dir", SAMPLE, "--sst_dev", "header.csv"], "header.csv has no examples"),
        (
            ["--data_dir", SAMPLE, "--sst_train", SAMPLE / "ids-sst-test-student.csv"],
            "a column 'sentiment'",
        ),
        (["--data_dir", SAMPLE, "--sst_dev", "greek.csv"], "[UNK]"),
        (
            ["--data_dir", SAMPLE, "--sst_dev", "bad.csv", "--sst_dev_out", "bad.csv"],
            "would replace",
        ),
        (["--data_dir", SAMPLE, "--sst_dev", "blank.csv"], "empty in every row"),
        (["--model", "."], "has no config.json"),
        (["--option", "finetune", "--fine-tune-mode", "last-linear-layer"], "disagree"),
        (["--resume", "."], "not a run's directory"),
    ],
)
def test_invalid_input_exits_with_one_line_before_writing(tiny_checkpoint, flags, message):
    write_file("bad.csv", "sentence,sentiment\nfine,1\ngreat,5\n")
    write_file("blank.csv", "sentence,sentiment\n,1\n")
    write_file("header.csv", "sentence,sentiment\n")
    write_file("greek.csv", "sentence,sentiment\nη ταινία ήταν πολύ καλή και ωραία,4\n")
    assert message in get_error_message(run_training, tiny_checkpoint, *flags)
    assert not Path("run").exists()


def test_help_is_grouped_and_shows_defaults(capsys):
    with pytest.raises(SystemExit):
        run_cli("--help")
    text = " ".join(capsys.readouterr().out.split())
    assert "training:" in text
    assert "(default: 0.3 for pretrain, 0.1 for finetune)" in text


def test_flag_without_effect_is_rejected(tiny_checkpoint):
    assert "no effect" in get_error_message(run_training, tiny_checkpoint, "--pooling", "cls")
    assert "no effect" in get_error_message(
        run_training, tiny_checkpoint, "--max_dev_examples", 5, "--sst_test_out", "a.csv"
    )
    finetune_flags = "--option", "finetune"
    assert "no effect" in get_error_message(
        run_training, tiny_checkpoint, *finetune_flags, "--pcgrad", "--sampling", "annealed"
    )
    assert "no effect" in get_error_message(
        run_training, tiny_checkpoint, *finetune_flags, "--lora_rank", 2, "--layer_decay", 0.5
    )


def test_saved_head_is_reused_only_with_same_pooling(tiny_checkpoint, capsys):
    flags = "--option", "finetune", "--tasks", "sst", "--max_steps", 1
    first_run = run_training(tiny_checkpoint, *flags, "--pooling", "cls")
    run_training(first_run, *flags, "--pooling", "cls", directory="same")
    assert "starting from the head" in capsys.readouterr().out
    run_training(first_run, *flags, "--pooling", "mean", directory="other")
    assert "does not fit" in capsys.readouterr().out


def test_metrics_record_seconds_of_each_phase(tiny_checkpoint):
    metrics = read_metrics(run_training(tiny_checkpoint, "--no-cuda_graphs"))
    assert metrics["phase_seconds"].keys() == {
        *("initialize_device", "load_model", "load_data", "encode_features", "train"),
        *("evaluate", "checkpoint", "predict_test", "write_results"),
    }
    assert metrics["phase_seconds"]["train"] == metrics["train_seconds"]
