"""ONNX exports of several heads, and `Predictor` on them."""

import json
import shutil
from pathlib import Path

import onnxruntime
import pytest
import transformers
from support import (
    EXAMPLES,
    MIXED_TASKS,
    assert_close,
    get_error_message,
    make_checkpoint,
    make_roberta_checkpoint,
    run_cli,
    run_training,
    write_file,
)

from multitask_bert import Predictor

LONG_TEXT = "a man sings " * 300 + "the film is very good " * 400
INPUT_LISTS = [
    ["the film is good", "a dog", "Ada lives in Rome."],
    [LONG_TEXT, "a dog"],
    [("a man sings", "the dog is good"), ("who sings ?", LONG_TEXT[:4000])],
]


def train_and_export(checkpoint, tasks, *flags, export_flags=()):
    run_training(checkpoint, "--tasks", tasks, "--max_steps", 2, "--lr", 1e-3, *flags)
    run_cli("export", "run", "--format", "onnx", "--output", "out", *export_flags)
    return Predictor("run", device="cpu", precision="fp32"), Predictor("out")


def test_export_of_every_kind_predicts_and_evaluates_as_the_run(tmp_path):
    """RoBERTa's tagger needs its own tokenizer, and sts encodes each text of a pair alone."""
    checkpoint = make_roberta_checkpoint(tmp_path / "start")
    towers = write_file("towers.toml", "[tasks.sts]\npair_encoding = 'concat'")
    tasks = [
        *MIXED_TASKS.replace(",sts,", f",{towers},").split(","),
        str(EXAMPLES / "embedding.toml"),
    ]
    tasks = ",".join(dict.fromkeys(tasks))
    native, exported = train_and_export(checkpoint, tasks, "--option", "finetune")
    for inputs in INPUT_LISTS:
        assert_close(exported.predict(inputs), native.predict(inputs), 1e-4)
    for inputs in (["the [MASK] is [MASK]"], [("a man sings", "the [MASK] is good")]):
        assert_close(exported.predict(inputs, "text"), native.predict(inputs, "text"), 1e-4)
    expected_scores = native.evaluate()
    shutil.rmtree("run")
    assert_close(exported.evaluate(), expected_scores, 1e-3)

    descriptions = json.loads(Path("out/tasks.json").read_text())
    session = onnxruntime.InferenceSession("out/model.onnx")
    expected_names = [f"{name}.logits" for name in native.tasks]
    assert [output.name for output in session.get_outputs()] == expected_names
    assert [description["output"] for description in descriptions] == expected_names
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        Path("out", descriptions[0]["tokenizer"])
    )
    inputs = tokenizer(INPUT_LISTS[0], padding=True, return_tensors="np")
    (logits,) = session.run(["sst.logits"], dict(inputs))
    labels = [descriptions[0]["labels"][index] for index in logits.argmax(1)]
    assert labels == [row["label"] for row in native.predict(INPUT_LISTS[0], "sst")]


@pytest.mark.parametrize(
    ("architecture", "option"), [("ModernBertModel", "finetune"), ("MPNetModel", "pretrain")]
)
def test_export_of_other_encoders_predicts_as_the_run(tmp_path, architecture, option):
    checkpoint = make_checkpoint(tmp_path / "start", architecture)
    native, exported = train_and_export(checkpoint, "sst", "--option", option)
    for inputs in INPUT_LISTS[:2]:
        assert_close(exported.predict(inputs), native.predict(inputs), 1e-4)


def test_int8_export_of_one_task_is_scored_on_the_held_out_examples(tiny_checkpoint):
    rows = [f"the secret film {index},{index % 2},{index % 3}" for index in range(100)]
    write_file("data.csv", "\n".join(["text,even,third", *rows]))
    task = "[tasks.{0}]\nkind = 'classification'\ntrain = 'data.csv'\nlabel = '{0}'\n"
    write_file("tasks.toml", task.format("even") + task.format("third"))
    native, exported = train_and_export(
        tiny_checkpoint, "tasks.toml", export_flags=["--task", "third", "--int8"]
    )
    assert list(exported.tasks) == ["third"]
    for inputs in INPUT_LISTS[:2]:
        actual = [row["probabilities"] for row in exported.predict(inputs)]
        assert_close(actual, [row["probabilities"] for row in native.predict(inputs, "third")], 0.1)
    expected_count = native.evaluate(task="third")["examples"]
    shutil.rmtree("run")
    new_rows = [f"a new film {index},0,0" for index in range(100)]
    write_file("data.csv", "\n".join(["text,even,third", *new_rows, *rows]))
    run_cli("evaluate", "out", "--output", "scores.json")
    assert json.loads(Path("scores.json").read_text())["dev"]["third"]["examples"] == expected_count
    assert not any(b"secret film" in path.read_bytes() for path in Path("out").rglob("*.*"))

    assert "remove --device" in get_error_message(run_cli, "evaluate", "out", "--precision", "bf16")
    write_file("out/model.onnx", "corrupt")
    assert "cannot load" in get_error_message(run_cli, "evaluate", "out")
    shutil.rmtree("out/predictor")
    assert "export the run again" in get_error_message(run_cli, "evaluate", "out")
