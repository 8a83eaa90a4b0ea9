"""Per-class scores, a task's `metric`, its bootstrap, and balanced class weights."""

import json
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.utils.class_weight import compute_class_weight
from support import (
    KIND_TASKS,
    assert_close,
    build_model_and_data,
    get_error_message,
    read_metrics,
    run_cli,
    run_training,
    write_file,
)

from datasets import Example
from evaluation import ClassMatches
from multitask_bert.inference.batches import predict_split
from multitask_bert.runs.summary import format_class_report, format_table
from multitask_bert.tasks.losses import get_class_weights


def write_imbalanced_task(*lines, kind="classification"):
    labels = ["common"] * 80 + ["rare"] * 10 + ["scarce"] * 10
    rows = [f"text {index},{label}\n" for index, label in enumerate(labels)]
    write_file("a.csv", "text,label\n" + "".join(rows))
    table = ["[tasks.t]", f'kind = "{kind}"', 'train = "a.csv"', *lines]
    return str(write_file("t.toml", "\n".join(table)))


def test_summary_and_evaluate_name_the_classes_that_are_never_predicted(tiny_checkpoint, capsys):
    flags = "--tasks", write_imbalanced_task(), "--recipe", "baseline", "--lr", 0.1, "--epochs", 3
    directory = run_training(tiny_checkpoint, *flags)
    summary = capsys.readouterr().out
    run_cli("evaluate", directory, "--precision", "fp32", "--output", "scores.json")
    for log in (summary, capsys.readouterr().out):
        assert ["common", "0.800", "1.000", "0.889", "8"] in map(str.split, log.splitlines())
        assert "never predicted 2 of its 3 classes: 'rare' (support 1), 'scarce' (support 1)" in log
    metrics = read_metrics(directory)
    expected = {"precision": None, "recall": 0.0, "f1": 0.0, "support": 1, "predicted": 0}
    assert metrics["dev"]["t"]["classes"]["rare"] == expected
    assert "classes" not in metrics["evaluations"][0]["dev"]["t"]
    assert_close(json.loads(Path("scores.json").read_bytes())["dev"], metrics["dev"])


def test_report_of_many_classes_lists_only_the_lowest_scores():
    classes = [f"class {index} {'x' * 100}" for index in range(10_000)]
    gold = [{name} for name in [*classes, classes[-1]]]
    predicted = [*gold[:5000], *[{classes[0]}] * 5001]
    scores = ClassMatches(predicted, gold, classes).count_classes().compute_class_scores()
    lines = list(format_class_report("t", {"classes": scores}))
    assert len(lines) == 23
    assert sum(map(len, lines)) < 4000
    assert lines[1].startswith("class 9999 ")
    assert "never predicted 5,000 of its 10,000 classes: 'class 9999 " in lines[-1]


def test_table_aligns_wide_characters():
    assert format_table([["\u597d\u8bc4", "1"], ["bad", "2"]]) == ["\u597d\u8bc4  1", "bad   2"]


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (("B-a", "B-c", "I-a", "O"), {"a": (0.5, 2), "c": (None, 0), "b": (0.0, 1)}),
        (("B-a", "I-a", "O", "X"), {"B-a": (1.0, 2), "I-a": (0.0, 1), "O": (0.0, 0)}),
    ],
)
def test_tagging_is_scored_by_entity_type_or_by_tag(tiny_checkpoint, labels, expected):
    tasks, name = KIND_TASKS["tagging"]
    task = build_model_and_data(tiny_checkpoint, tasks=tasks)[1][name].task
    task.spec = replace(task.spec, labels=labels)
    example = Example("", (), ("B-a", "I-a", "B-b", "B-a"))
    scores = task.metrics([{"tags": ["B-a", "O", "O", "B-a"]}], [example])["classes"]
    assert {key: (scores[key]["f1"], scores[key]["support"]) for key in expected} == expected


@pytest.mark.parametrize(
    "kind",
    ["classification", "binary", "multi_label", "regression", "tagging", "question_answering"],
)
def test_bootstrap_of_each_metric_equals_the_metric_of_the_resample(tiny_checkpoint, kind):
    tasks, name = KIND_TASKS[kind]
    model, data = build_model_and_data(tiny_checkpoint, tasks=tasks)
    task = data[name].task
    examples = data[name].dev.examples
    predictions = predict_split(model, task, data[name].dev)
    for index in range(0, len(examples), 2):  # an untrained model is rarely correct
        gold = examples[index].label
        predictions[index] |= dict.fromkeys(["label", "labels", "tags", "score"], gold)
        if kind == "question_answering" and gold:
            predictions[index]["answer"] = gold[0][0] + " x" * (index % 4)
    block_indices = np.arange(len(examples)) // 2
    block_counts = np.random.default_rng(0).integers(3, size=block_indices[-1] + 1)
    indices = np.arange(len(examples)).repeat(block_counts[block_indices])
    expected = task.metrics([predictions[i] for i in indices], [examples[i] for i in indices])
    assert len(task.metric_names) > 1
    for metric_name in task.metric_names:
        scorer = task.build_resample_scorer(predictions, examples, metric_name, block_indices)
        assert scorer(block_counts) == pytest.approx(expected[metric_name]), metric_name


def test_metric_selects_the_checkpoint_and_course_lines_keep_theirs(tiny_checkpoint, capsys):
    text = '[tasks.sst]\nmetric = "mcc"\n[tasks.sts]\nmetric = "spearman"'
    flags = "--tasks", write_file("t.toml", text), "--eval_every", 2, "--lr", 0.01
    metrics = read_metrics(run_training(tiny_checkpoint, *flags))
    log = capsys.readouterr().out
    assert metrics["scored_by"] == {"sst": "mcc", "sts": "spearman"}
    dev = metrics["dev"]
    for task, metric_name in metrics["scored_by"].items():
        scores = [evaluation["dev"][task][metric_name] for evaluation in metrics["evaluations"]]
        assert dev[task][metric_name] == max(scores)
        assert f"dev {task} {metric_name} :: {max(scores):.3f}\n" in log
    assert f"dev sentiment acc :: {dev['sst']['accuracy']:.3f}\n" in log
    assert f"dev sts corr :: {dev['sts']['pearson']:.3f}\n" in log


def test_unavailable_metric_is_rejected_before_training(tiny_checkpoint):
    flags = "--tasks", write_imbalanced_task('metric = "f1"')
    message = get_error_message(run_training, tiny_checkpoint, *flags)
    assert "metric 'f1'" in message
    assert "use one of accuracy, macro_f1, mcc" in message
    assert not Path("run").exists()


def test_balanced_weights_match_scikit_learn_on_the_training_split(tiny_checkpoint):
    tasks = write_imbalanced_task('class_weights = "balanced"')
    data = build_model_and_data(tiny_checkpoint, tasks=tasks, max_train_examples=50)[1]["t"]
    labels = [example.label for example in data.train.examples]
    expected = compute_class_weight("balanced", classes=np.unique(labels), y=labels)
    assert get_class_weights(data.task, torch.device("cpu")).tolist() == pytest.approx(expected)


def test_balanced_multi_label_weights_equalize_positives_and_negatives(tiny_checkpoint):
    lines = 'class_weights = "balanced"', 'labels = ["common", "rare", "scarce", "absent"]'
    tasks = write_imbalanced_task(*lines, kind="multi_label")
    data = build_model_and_data(tiny_checkpoint, tasks=tasks)[1]["t"]
    counts = Counter(name for example in data.train.examples for name in example.label)
    expected = [(90 - counts[name]) / counts[name] for name in ("common", "rare", "scarce")]
    weights = get_class_weights(data.task, torch.device("cpu"))
    assert weights.tolist() == pytest.approx([*expected, 1.0])
