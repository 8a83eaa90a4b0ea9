"""The dev loss in the history, and the callback that receives every logged metric."""

import json
import math

import pytest
from support import (
    build_model_and_data,
    read_jsonl,
    read_metrics,
    run_training,
    write_file,
)

import multitask_bert
from bert import BertModel
from multitask_bert.distributed import SINGLE_PROCESS
from multitask_bert.inference.batches import predict_split
from multitask_bert.training.dev_loss import DevLoss


def compute_dev_loss(checkpoint, kind, train_file, dev_file):
    text = f'[tasks.t]\nkind = "{kind}"\ntrain = "{train_file}"\ndev = "{dev_file}"'
    model, data = build_model_and_data(checkpoint, tasks=str(write_file("t.toml", text)))
    loss = DevLoss(data["t"].task)
    predict_split(model, data["t"].task, data["t"].dev, on_outputs=loss.add_batch)
    return loss.compute_mean(SINGLE_PROCESS)


def test_dev_loss_is_the_cross_entropy_of_the_only_dev_pass(tiny_checkpoint, monkeypatch):
    sequence_counts = []
    encode = BertModel.encode

    def encode_and_count(self, tokens, *arguments):
        if not self.training:
            sequence_counts.append(len(tokens.mask))
        return encode(self, tokens, *arguments)

    monkeypatch.setattr(BertModel, "encode", encode_and_count)
    flags = "--option", "finetune", "--tasks", "sst", "--max_steps", 2, "--max_dev_examples", 30
    directory = run_training(tiny_checkpoint, *flags)
    rows = read_jsonl(directory / "dev" / "sst.jsonl")
    losses = [-math.log(row["prediction"]["probabilities"][row["gold"]]) for row in rows]
    record = read_jsonl(directory / "history.jsonl")[-1]
    assert (record["step"], record["task"]) == (2, "sst")
    assert record["dev_loss"] == pytest.approx(sum(losses) / 30, abs=1e-5)
    assert read_metrics(directory)["evaluations"][0]["dev"]["sst"]["loss"] == record["dev_loss"]
    assert sum(sequence_counts) == 30


def test_dev_loss_leaves_out_a_tag_that_train_lacks(tiny_checkpoint):
    write_file("train.conll", "the DET\ndog NOUN\n\na DET\nman NOUN\n")
    write_file("known.conll", "film NOUN\n")
    write_file("unknown.conll", "film NOUN\n\nruns VERB\n")
    expected = compute_dev_loss(tiny_checkpoint, "tagging", "train.conll", "known.conll")
    actual = compute_dev_loss(tiny_checkpoint, "tagging", "train.conll", "unknown.conll")
    assert actual == pytest.approx(expected, abs=1e-5)


def test_dev_loss_leaves_out_an_answer_that_is_not_in_its_passage(tiny_checkpoint):
    def write_questions(name, *rows):
        keys = "question", "context", "answers"
        write_file(name, json.dumps([dict(zip(keys, row, strict=True)) for row in rows]))

    row = "who runs", "the dog runs", ["dog"]
    write_questions("train.json", ("who sings", "a man sings", ["man"]))
    write_questions("found.json", row)
    write_questions("missing.json", row, ("what is good", "a good film", ["park"]))
    arguments = tiny_checkpoint, "question_answering", "train.json"
    expected = compute_dev_loss(*arguments, "found.json")
    assert compute_dev_loss(*arguments, "missing.json") == pytest.approx(expected, abs=1e-5)


def test_callback_receives_every_metric_of_the_history_in_step_order(tiny_checkpoint):
    calls = []
    multitask_bert.train(
        model=tiny_checkpoint,
        run_dir="run",
        device="cpu",
        max_steps=4,
        eval_every=2,
        callback=lambda metrics, step: calls.append((step, metrics)),
    )
    steps = [step for step, _ in calls]
    assert steps == sorted(steps)
    received = {(step, name): value for step, metrics in calls for name, value in metrics.items()}
    for record in read_jsonl("run/history.jsonl"):
        split_name = "train" if "lr" in record else "dev"
        for key in record.keys() - {"step", "task"}:
            name = f"{split_name}/{record['task']}/{key.removeprefix('dev_')}"
            assert received[record["step"], name] == record[key]
    metrics = read_metrics("run")
    assert received[2, "mean_dev_score"] == metrics["evaluations"][0]["mean"]
    assert received[4, "best/sst/macro_f1"] == metrics["dev"]["sst"]["macro_f1"]
