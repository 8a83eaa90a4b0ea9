"""No command replaces data or a run, and a run survives moves, later stages and cache deletion."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import (
    EXAMPLES,
    SAMPLE,
    assert_close,
    get_error_message,
    make_checkpoint,
    read_metrics,
    run_cli,
    run_training,
    run_until_signal,
    write_file,
)

from multitask_bert import Predictor
from multitask_bert.data import corpus
from multitask_bert.data.cache import FeatureFile
from multitask_bert.runs.directory import RunDirectory
from multitask_bert.training import run as training_run

COURSE_FLAGS = "--tasks", "sst", "--data_dir", "course"


@pytest.fixture
def course_directory(empty_working_directory):
    return Path(shutil.copytree(SAMPLE, "course"))


def read_files(directory="."):
    paths = filter(Path.is_file, Path(directory).rglob("*"))
    return {path: path.read_bytes() for path in paths if "cache" not in path.parts}


@pytest.mark.parametrize("flag", ["--max_steps", "--max_train_examples", "--max_dev_examples"])
def test_capped_run_leaves_predictions_unchanged(tiny_checkpoint, course_directory, flag, capsys):
    run_training(tiny_checkpoint, *COURSE_FLAGS)
    assert "wrote predictions/sst-dev-output.csv" in capsys.readouterr().out
    expected = read_files("predictions")
    run_training(tiny_checkpoint, *COURSE_FLAGS, flag, 8, "--seed", 3, directory="capped")
    assert read_files("predictions") == expected
    assert "predictions/ is unchanged" in capsys.readouterr().out


@pytest.mark.parametrize(("seeds", "run"), [((1,), "stopped"), ((1, 2), "stopped/seed1")])
def test_resumed_run_writes_predictions_unless_it_is_in_a_grid(
    tiny_checkpoint, course_directory, monkeypatch, seeds, run
):
    run_until_signal(monkeypatch, 1, tiny_checkpoint, *COURSE_FLAGS, "--seed", *seeds)
    run_cli("--resume", run)
    assert Path("predictions").exists() == (len(seeds) == 1)


def test_no_output_flag_replaces_data_a_run_or_a_model(tiny_checkpoint, course_directory):
    shutil.copytree(tiny_checkpoint, "encoder")
    run_training("encoder", *COURSE_FLAGS)
    write_file("notes.csv", "text,label\nmine,1\n")
    Path("link.json").symlink_to("run/run.json")
    expected = read_files()
    train = "--model", "encoder", "--run_dir", "second", *COURSE_FLAGS
    predict = "predict", "run", "--text", "fine", "--output"
    for arguments in [
        ("evaluate", "run", "--output", "run/tokenizer.json"),
        ("evaluate", "run", "--output", "link.json"),
        ("evaluate", "run", "--output", "encoder/config.json"),
        (*predict, "run/sst-test-output.csv"),
        (*predict, "run/dev/sst.jsonl"),
        (*predict, "course/quora-train.csv"),
        (*train, "--sst_dev_out", "course/quora-train.csv"),
        (*train, "--sst_dev_out", "notes.csv"),
        (*train, "--sst_dev_out", "run/sst-dev-output.csv"),
        (*train, "--sst_dev_out", "second/model.safetensors"),
        (*train, "--sst_dev_out", "same.csv", "--sst_test_out", "./same.csv"),
        (*train, "--sst_dev_out", "predictions/sst-test-output.csv"),
    ]:
        message = get_error_message(run_cli, *arguments)
        assert "would replace" in message or "both write" in message
    assert read_files() == expected
    for _ in range(2):
        run_cli("evaluate", "run", "--output", "run/scores.json")


@pytest.mark.parametrize(
    "flags",
    [("--pair_encoding", "concat"), ("--pooling", "cls"), ("--recipe", "baseline")],
    ids=str,
)
def test_later_stage_keeps_the_head(tiny_checkpoint, flags):
    finetune_flags = "--option", "finetune", "--tasks", "sts", "--max_steps", 2
    first = run_training(tiny_checkpoint, *finetune_flags, *flags)
    second = run_training(first, *finetune_flags, "--lr", 1e-9, directory="second")
    assert_close(read_metrics(second)["dev"], read_metrics(first)["dev"], 1e-3)
    third = run_training(first, *finetune_flags, "--pooling", "mean", directory="third")
    assert RunDirectory.open(third).settings.pooling == "mean"


def test_later_stage_on_some_classes_keeps_all_of_them(tiny_checkpoint, capsys):
    write_file("t.toml", '[tasks.t]\nkind = "classification"\ntrain = "a.csv"')
    for model, classes, directory in [(tiny_checkpoint, "abc", "first"), ("first", "bc", "second")]:
        rows = [f"text {index},{name}\n" for index, name in enumerate(classes * 10)]
        write_file("a.csv", "text,label\n" + "".join(rows))
        run_training(model, "--tasks", "t.toml", directory=directory)
    assert RunDirectory.open("second").specs[0].labels == ("a", "b", "c")
    assert "starting from the head" in capsys.readouterr().out


def test_runs_work_after_the_project_moves(tiny_checkpoint, monkeypatch):
    shutil.copytree(SAMPLE, "old/course")
    shutil.copytree(tiny_checkpoint, "old/encoder")
    with monkeypatch.context() as patch:
        patch.chdir("old")
        expected = read_metrics(run_training("encoder", *COURSE_FLAGS))["dev"]["sst"]
        run_until_signal(monkeypatch, 1, "encoder", *COURSE_FLAGS)
    Path("old").rename("new")
    assert_close(Predictor("new/run", device="cpu", precision="fp32").evaluate(), expected)
    run_cli("--resume", "new/stopped")
    assert_close(read_metrics("new/stopped")["dev"]["sst"], expected)

    Path("new/encoder").rename("elsewhere")
    assert "--model" in get_error_message(run_cli, "evaluate", "new/run")
    flags = "--model", "elsewhere", "--precision", "fp32", "--output", "scores.json"
    run_cli("evaluate", "new/run", *flags)
    assert_close(json.loads(Path("scores.json").read_bytes())["dev"]["sst"], expected)


def test_frozen_run_rejects_encoder_with_other_head_count(tiny_checkpoint):
    config_path = Path(shutil.copytree(tiny_checkpoint, "encoder"), "config.json")
    run_training("encoder", "--tasks", "sst")
    config_path.write_text(
        json.dumps(json.loads(config_path.read_bytes()) | {"num_attention_heads": 4})
    )
    assert "num_attention_heads is 4, expected 2" in get_error_message(run_cli, "evaluate", "run")


def test_run_survives_deletion_of_the_cache(tiny_checkpoint, monkeypatch):
    expected = read_metrics(run_training(tiny_checkpoint, "--tasks", "sts"))["dev"]
    for path in Path("cache").glob("*.npy"):  # as an interrupted run leaves them
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    fill_feature_caches = training_run.fill_feature_caches

    def delete_cache_and_fill(*arguments):
        shutil.rmtree("cache")
        fill_feature_caches(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(training_run, "fill_feature_caches", delete_cache_and_fill)
        second = run_training(tiny_checkpoint, "--tasks", "sts", directory="second")
    third = run_training(tiny_checkpoint, "--tasks", "sts", directory="third")
    assert_close([read_metrics(second)["dev"], read_metrics(third)["dev"]], [expected] * 2, 1e-4)


def test_two_writers_of_one_feature_file_leave_the_right_rows():
    features = np.arange(12, dtype=np.float32).reshape(6, 2)
    batches = [(np.arange(start, start + 2), features[start : start + 2]) for start in (0, 2, 4)]
    files = [FeatureFile(Path("cache/features.npy"), np.arange(6)) for _ in range(2)]
    for file in files:
        file.write(iter(batches))
        file.open()
    assert all((file[:] == features).all() for file in files)


def test_weights_have_the_mode_of_the_other_files(tiny_checkpoint):
    directory = run_training(tiny_checkpoint, "--tasks", "sst")
    assert (directory / "model.safetensors").stat().st_mode == (
        directory / "log.txt"
    ).stat().st_mode


def test_control_characters_do_not_reach_the_terminal(tiny_checkpoint, capsys):
    rows = [f"\x1b]0;{i},text {i},{label}\n" for i, label in enumerate(["\x1b[2Ja", "\x9bb"] * 10)]
    write_file("a.csv", "id,text,label\n" + "".join(rows))
    write_file("t.toml", '[tasks.t]\nkind = "classification"\ntrain = "a.csv"')
    run_training(tiny_checkpoint, "--tasks", "t.toml", "--name", "\x1b[31m")
    run_cli("compare", "run")
    run_cli("predict", "run", "--input", "a.csv")
    output = "".join(capsys.readouterr()) + get_error_message(run_cli, "compare", "\x1b[2J")
    assert r"\x1b[2Ja" in output
    assert not {"\x1b", "\x9b"} & set(output)


def test_mistyped_run_path_is_not_blamed_on_the_network(tiny_checkpoint, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    run_training(tiny_checkpoint, "--tasks", "sst", directory="runs/first")
    assert "did you mean runs/first?" in get_error_message(run_cli, "evaluate", "runs/frist")


def test_checkpoint_scores_have_the_names_of_the_task_file_tables():
    make_checkpoint("classifier", "BertForSequenceClassification")
    write_file("a.csv", "text,label\ngood,1\nbad,0\n")
    write_file("b.csv", "text,label\ngood,1\n")
    tables = [f'[tasks.{name}]\nkind = "classification"\ndev = "{name}.csv"\n' for name in "ab"]
    write_file("t.toml", "".join(tables))
    run_cli("evaluate", "classifier", "--tasks", "t.toml", "--output", "scores.json")
    scores = json.loads(Path("scores.json").read_bytes())["dev"]
    assert {name: values["examples"] for name, values in scores.items()} == {"a": 2, "b": 1}


def test_later_stage_keeps_long_answers_and_unanswerable_questions(tiny_checkpoint):
    passage = "the " * 60
    write_file(
        "t.toml", '[tasks.t]\nkind = "question_answering"\ntrain = "a.jsonl"\ndev = "a.jsonl"'
    )
    stages = [(tiny_checkpoint, [[passage[:199]], []], "first"), ("first", [["the"]], "second")]
    for model, answer_lists, directory in stages:
        rows = [
            {"question": f"why {index}", "context": passage, "answers": answers}
            for index, answers in enumerate(answer_lists)
        ]
        write_file("a.jsonl", "\n".join(map(json.dumps, rows)))
        run_training(model, "--tasks", "t.toml", directory=directory)
    expected = {"max_answer_tokens": 50, "unanswerable": True}
    assert RunDirectory.open("second").specs[0].learned == expected


def test_corpus_survives_deletion_of_the_cache(tiny_checkpoint, monkeypatch):
    write_tokens = corpus.write_tokens

    def delete_cache_and_write(*arguments):
        shutil.rmtree("cache")
        return write_tokens(*arguments)

    flags = "--tasks", EXAMPLES / "masked_lm.toml", "--option", "finetune", "--max_steps", 1
    with monkeypatch.context() as patch:
        patch.setattr(corpus, "write_tokens", delete_cache_and_write)
        first = run_training(tiny_checkpoint, *flags)
    second = run_training(tiny_checkpoint, *flags, directory="second")
    assert read_metrics(first)["dev"] == read_metrics(second)["dev"]


def test_binary_f1_names_its_class(tiny_checkpoint, capsys):
    scores = read_metrics(run_training(tiny_checkpoint, "--tasks", "para"))["dev"]["para"]
    assert scores["f1_class"] == "1"
    assert f"f1 {scores['f1']:.3f} (class 1)" in capsys.readouterr().out
