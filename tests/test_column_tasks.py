"""--tasks with a data file: each label column's kind, and the equivalent task file."""

import csv
from pathlib import Path

import pytest
from support import get_error_message, read_metrics, run_training, write_file

from multitask_bert.errors import UserError
from multitask_bert.runs.directory import RunDirectory
from multitask_bert.runs.flags import parse_flags
from multitask_bert.runs.task_sources import load_flag_specs


def write_columns(name="tickets.csv", **columns):
    with Path(name).open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([columns.keys(), *zip(*columns.values(), strict=True)])
    return name


def infer_specs(labels, **flags):
    path = write_columns(text=[f"text {index}" for index in range(len(labels))], label=labels)
    return load_flag_specs(parse_flags({"tasks": path} | flags, ""))[0]


@pytest.mark.parametrize(
    ("labels", "kind"),
    [
        (["billing", "delivery", "", "N/A"], "classification"),
        ([0, 1, "1.0"], "classification"),
        ([1, 2, 3, 4, 5], "classification"),
        ([1, 2, "unknown"], "classification"),
        (["Sales, EMEA", "Support"], "classification"),
        (["['a']", "['b']"], "classification"),
        ([1, 2.5, "NaN"], "regression"),
        (["1,5", "2,5", "3,25"], "regression"),
        (["a|b", "a", "b"], "multi_label"),
        (["a, b", "a", "b", ""], "multi_label"),
        (["['a', 'b']", "[]"], "multi_label"),
    ],
)
def test_kind_follows_the_labels(labels, kind):
    assert [spec.kind for spec in infer_specs(labels)] == [kind]


@pytest.mark.parametrize(
    ("labels", "description"),
    [
        (range(11), "11 different integers"),
        ([0.5, 1.5, 2.5, "tbd"], "'tbd'"),
        (["Sales, EMEA", "Sales, US"], "one class or several"),
        (["1,2", "1", "2"], "classes or decimals"),
        (["['O', 'O']", "['O', 'B-PER']"], "repeated values"),
    ],
)
def test_ambiguous_kind_is_rejected_unless_it_is_given(labels, description):
    with pytest.raises(UserError, match=f"ambiguous.*{description}.*--label_column label:"):
        infer_specs(labels)
    (spec,) = infer_specs(labels, label_column="label:classification")
    assert (spec.kind, spec.label) == ("classification", "label")


def test_task_names_are_valid_and_distinct_from_built_in_names():
    columns = {"text": "ab", "sst": "ab", "Team / Queue": "ab"}
    flags = {"tasks": ["sts", write_columns(**columns)], "label_column": ["sst", "Team / Queue"]}
    specs, _ = load_flag_specs(parse_flags(flags, ""))
    assert [spec.name for spec in specs] == ["sts", "sst_", "Team_Queue"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "--text_column: subject, body, queue, empty"),
        (["--text_column", "body"], "--label_column: subject, body, queue"),
        (["--text_column", "subject+bdy"], "no column 'bdy'; did you mean 'body'?"),
        (["--text_column", "body", "subject", "queue"], "body+subject+queue"),
        (["--text_column", "body", "--label_column", "queu"], "did you mean 'queue'?"),
        (["--text_column", "body", "--label_column", "body"], "already a text"),
        (["--text_column", "body", "--label_column", "queue:regresion"], "'regression'"),
        (["--text_column", "body", "--label_column", "empty"], "empty in every row"),
        (["--tasks", "sst", "--text_column", "body"], "needs a data file"),
        (["--tasks", "tickets.csv,other.csv"], "takes one"),
        (["--tasks", "missing.csv"], "missing.csv: No such file"),
    ],
)
def test_invalid_columns_are_named(tiny_checkpoint, flags, message):
    write_columns(subject="ab", body="cd", queue="xy", empty=["", ""])
    flags = "--tasks", "tickets.csv", *flags
    assert message in get_error_message(run_training, tiny_checkpoint, *flags)
    assert not Path("run").exists()


def test_printed_task_file_trains_the_same_run(tiny_checkpoint, capsys):
    for name, indices in (("tickets.csv", range(30)), ("dev.csv", range(30, 36))):
        write_columns(
            name,
            subject=[f"film {index}" for index in indices],
            body=[f"the story of {index}" for index in indices],
            queue=["ab"[index % 2] for index in indices],
            hours=[index / 4 for index in indices],
        )
    flags = "--text_column", "subject+body", "--label_column", "queue", "hours", "--dev", "dev.csv"
    first = run_training(tiny_checkpoint, "--tasks", "tickets.csv", *flags)
    log = capsys.readouterr().out
    write_file("tasks.toml", log[log.index("[tasks.queue]") : log.index("queue labels:")])
    second = run_training(tiny_checkpoint, "--tasks", "tasks.toml", directory="second")
    specs = RunDirectory.open(first).specs
    assert [spec.kind for spec in specs] == ["classification", "regression"]
    assert specs == RunDirectory.open(second).specs
    assert read_metrics(first)["dev"] == read_metrics(second)["dev"]
    assert read_metrics(first)["dev"]["queue"]["examples"] == 6


def test_data_file_name_may_have_a_comma_and_errors_keep_its_column_names():
    write_file("tickets, May.csv", "Ticket_ID,Body,Queue Name\n1,a film,x\n2,a story,y\n")
    values = {"tasks": "tickets, May.csv", "text_column": "body"}
    with pytest.raises(UserError, match="--label_column: Ticket_ID, Body, Queue Name"):
        load_flag_specs(parse_flags(values, "--"))
    (spec,), _ = load_flag_specs(parse_flags(values | {"label_column": "queue_name"}, "--"))
    assert spec.train == ("tickets, May.csv",)
