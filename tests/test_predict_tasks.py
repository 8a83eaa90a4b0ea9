"""Predicting several tasks at once, passed columns, in-memory tables and grid ensembles."""

import csv
import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
from support import (
    EXAMPLES,
    SAMPLE,
    assert_close,
    get_error_message,
    read_jsonl,
    read_metrics,
    run_cli,
    run_training,
    write_file,
)

from bert import BertModel
from multitask_bert import Predictor
from multitask_bert.data.tokenizer import Tokenizer
from multitask_bert.errors import UserError
from multitask_bert.inference import predictor as predictor_module

TEXTS = ["the film is very good", "a dog", "Ada lives in Rome.", "a man sings " * 800]
TICKETS = [
    {"TicketId": f"{index:03}", "text": f"the film is {word}", "queue": word, "stars": index % 5}
    for index, word in enumerate(["good", "long", "new"] * 12)
]
TEXT_TASKS = ["queue", "stars", "sst", "entities", "pos"]
TASK_FILE = """
[tasks.queue]
kind = "classification"
train = "tickets.jsonl"
label = "queue"
[tasks.stars]
kind = "regression"
train = "tickets.jsonl"
label = "stars"
pooling = "cls"
"""


@pytest.fixture(scope="module")
def run(tiny_checkpoint, tmp_path_factory):
    directory = tmp_path_factory.mktemp("tasks")
    rows = [row | {"text": f"{row['text']} {row['TicketId']}"} for row in TICKETS]
    write_file(directory / "tickets.jsonl", "\n".join(map(json.dumps, rows)))
    tasks = write_file(directory / "tasks.toml", TASK_FILE)
    tasks = f"{tasks},sst,para,sts,{EXAMPLES / 'tagging.toml'},{EXAMPLES / 'masked_lm.toml'}"
    flags = "--tasks", tasks, "--option", "finetune", "--max_steps", 2
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MULTITASK_BERT_CACHE", str(directory / "cache"))
        return run_training(tiny_checkpoint, *flags, directory=directory / "run")


@pytest.fixture(scope="module")
def predictor(run):
    return Predictor(run, device="cpu", precision="fp32")


def count_calls(monkeypatch, owner, method_name):
    calls = []
    method = getattr(owner, method_name)
    monkeypatch.setattr(owner, method_name, lambda *args: calls.append(1) or method(*args))
    return calls


def read_csv(path):
    with Path(path).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(
    ("inputs", "expected_tasks"),
    [
        (TEXTS, TEXT_TASKS),
        ([("a man sings", "the dog is good"), ("a b", "a b")], ["para", "sts"]),
    ],
)
def test_all_tasks_equal_each_task_alone(predictor, inputs, expected_tasks):
    rows = predictor.predict(inputs)
    assert list(rows[0]) == expected_tasks
    for name in expected_tasks:
        assert_close([row[name] for row in rows], predictor.predict(inputs, name))


@pytest.mark.parametrize("inputs", [["a dog", "the film"], TEXTS[-1:], [("a dog", "the film")]])
def test_tasks_share_encoder_passes_and_tokenization(run, monkeypatch, inputs):
    predictor = Predictor(run, device="cpu")
    for name in ("entities", "pos"):  # these tokenize in their own way
        del predictor.tasks[name]
    encoder_calls = count_calls(monkeypatch, BertModel, "encode")
    tokenizer_calls = count_calls(monkeypatch, Tokenizer, "tokenize")
    rows = predictor.predict(inputs)
    counts = len(encoder_calls), len(tokenizer_calls)
    predictor.predict(inputs, next(iter(rows[0])))
    assert len(rows[0]) > 1
    assert (len(encoder_calls), len(tokenizer_calls)) == (2 * counts[0], 2 * counts[1])


@pytest.mark.parametrize(
    ("file_name", "text", "expected_tasks"),
    [
        ("in.csv", "text\na dog\nthe film\n", TEXT_TASKS),
        ("in.txt", "a dog\n\nthe film\n", TEXT_TASKS),
        ("in.tsv", "id\tsentence\n0\ta dog\n1\tthe film\n", ["queue", "stars", "sst"]),
        ("in.txt", "Ada B-PER\nsings O\n\nRome B-LOC\nis O\n", ["entities"]),
        ("in.csv", "sentence1,sentence2\na,b\nc,d\n", ["para", "sts"]),
        ("in.csv", "review,text1,text2\na,b,c\nd,e,f\n", ["queue", "stars", "sst", "para", "sts"]),
    ],
)
def test_file_selects_tasks_by_columns(predictor, monkeypatch, file_name, text, expected_tasks):
    monkeypatch.setattr(predictor_module, "CHUNK_SIZE", 1)
    rows = list(predictor.predict_file(write_file(file_name, text)))
    assert [list(row) for row in rows] == [["id", *expected_tasks]] * 2
    for name in expected_tasks:
        expected = list(predictor.predict_file(file_name, name))
        assert_close([{"id": row["id"]} | row[name] for row in rows], expected)


def test_input_that_no_task_accepts_names_each_cause(run):
    message = get_error_message(run_cli, "predict", run, "--input", write_file("a.csv", "x,y\n1,2"))
    assert "queue, stars, sst: a.csv, line 1: no column 'sentence';" in message
    assert "para, sts: a.csv, line 1: no column 'sentence1' and 'sentence2'" in message


def test_ids_and_columns_pass_through_as_text(run, capsys):
    write_file(
        "in.csv",
        'Export of May\nTicket ID,paid,text,queue,=note\n007,no,"a\ndog",good,=1+1\n,,,,\n1e3,no,b,, x\n',
    )
    for output in ("out.csv", "out.jsonl"):
        flags = "--input", "in.csv", "--columns", "Queue", "=note", "--output", output
        run_cli("predict", run, *flags)
    assert "skipped para, sts: in.csv" in capsys.readouterr().err
    assert [list(row.items())[:4] for row in read_jsonl("out.jsonl")] == [
        [("id", "0"), ("Ticket ID", "007"), ("input.queue", "good"), ("=note", "=1+1")],
        [("id", "2"), ("Ticket ID", "1e3"), ("input.queue", ""), ("=note", " x")],
    ]
    first_row = read_csv("out.csv")[0]
    assert first_row["'=note"] == "'=1+1"
    assert {"queue.label", "queue.probabilities.good", "stars.score"} < first_row.keys()


def test_columns_of_questions_on_one_line_stay_aligned(tiny_checkpoint):
    flags = "--tasks", EXAMPLES / "question_answering.toml", "--max_steps", 1
    questions = [{"id": "a", "question": "who?"}, {"id": "b", "question": "what?"}]
    line = json.dumps({"context": "a man sings", "qas": questions})
    path = write_file("in.jsonl", f"{line}\n{line}\n")
    rows = Predictor(run_training(tiny_checkpoint, *flags)).predict_file(path, columns="question")
    assert [(row["id"], row["question"]) for row in rows] == [("a", "who?"), ("b", "what?")] * 2


@pytest.mark.parametrize(
    ("file_name", "text", "message"),
    [
        ("in.csv", "text,subjects\na,b\n", "did you mean 'subjects'"),
        ("in.txt", "subject\na dog\n", "not a table"),
    ],
)
def test_unknown_column_is_rejected(predictor, file_name, text, message):
    with pytest.raises(UserError, match=message):
        list(predictor.predict_file(write_file(file_name, text), columns=["subject"]))


@pytest.mark.parametrize("convert", [list, pd.DataFrame])
def test_records_equal_their_file(predictor, convert):
    path = write_file("in.jsonl", "\n".join(map(json.dumps, TICKETS)))
    rows = predictor.predict(convert(TICKETS), columns=["stars"])
    assert rows == list(predictor.predict_file(path, columns=["stars"]))
    assert (rows[1]["TicketId"], rows[1]["input.stars"]) == ("001", "1")
    scores = predictor.evaluate(convert(TICKETS))
    assert scores == {name: predictor.evaluate(path, name) for name in ("queue", "stars")}
    assert predictor.predict(convert([])) == []


def test_evaluate_scores_the_tasks_whose_label_column_is_in_the_input(run, capsys):
    run_cli("evaluate", run, "--input", SAMPLE / "sts-dev.csv", "--output", "scores.json")
    scores = json.loads(Path("scores.json").read_text())["dev"]
    assert list(scores) == ["sts"]
    assert scores["sts"]["pearson"] == pytest.approx(
        read_metrics(run)["dev"]["sts"]["pearson"], abs=0.1
    )
    path = write_file("in.csv", "text,sentence1,sentence2,label\na,b,c,1\n")
    assert "--task" in get_error_message(run_cli, "evaluate", run, "--input", path)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p, run: Predictor(run, precison="fp32"), "did you mean 'precision'"),
        (lambda p, run: Predictor(run, model_class=3), "model_class"),
        (lambda p, run: Predictor(run, model=3), "model must be"),
        (lambda p, run: Predictor(run, pair_orders=2), "pair_orders"),
        (lambda p, run: Predictor([run]), "one or more paths"),
        (lambda p, run: p.predict(), "missing a required argument"),
        (lambda p, run: p.predict(["a"], tasks="sst"), "did you mean 'task'"),
        (lambda p, run: p.predict(["a"], ["sst"]), "task cannot be"),
        (lambda p, run: p.predict(["a"], columns=["b"]), "requires a table"),
        (lambda p, run: p.predict([{"text": "a"}], columns=3), "columns must be"),
        (lambda p, run: p.predict([{"body": "a"}], "sst"), "^the input: no column"),
        (lambda p, run: p.predict([{"text": "a"}, "b"]), "row 1 is 'b'"),
        (lambda p, run: list(p.predict_file(3)), "expected a path"),
        (lambda p, run: p.evaluate(["a"], "sst"), "expected a path"),
        (lambda p, run: p.evaluate(max_examples="all"), "max_examples"),
        (lambda p, run: p.evaluate([{"text": "a", "queue": "x"}]), "the input, row 1: label 'x'"),
    ],
)
def test_wrong_arguments_raise_user_error(predictor, run, call, message):
    with pytest.raises(UserError, match=message):
        call(predictor, run)


def test_grid_directory_is_an_ensemble_of_its_finished_runs(tiny_checkpoint, capsys):
    run_training(tiny_checkpoint, "--tasks", "sts", "--seed", 1, 2, directory="grid")
    members = sorted(path.parent for path in Path("grid").glob("*/run.json"))
    shutil.copytree(members[0], "grid/stopped", ignore=shutil.ignore_patterns("metrics.json"))
    pairs = [("a man sings", "a dog")]
    assert Predictor("grid").predict(pairs) == Predictor(*members).predict(pairs)
    assert Predictor("grid").predict(pairs) != Predictor(members[0]).predict(pairs)
    capsys.readouterr()
    run_cli("evaluate", "grid")
    assert "stopped has not finished" in capsys.readouterr().out
    for member in members:
        (member / "metrics.json").unlink()
    assert "no finished run" in get_error_message(run_cli, "evaluate", "grid")


@pytest.mark.parametrize("output", ["out.csv", "out.jsonl"])
def test_predict_replaces_its_earlier_outputs(run, output):
    write_file("in.csv", "ticket_id,text\n1,a dog\n2,the film\n")
    Path(output).touch()
    for task_flags in (["--task", "stars"], [], ["--task", "entities"], ["--task", "sst"]):
        run_cli("predict", run, "--input", "in.csv", "--output", output, *task_flags)
    rows = read_csv(output) if output == "out.csv" else read_jsonl(output)
    assert list(rows[0])[:3] == ["id", "ticket_id", "label"]


@pytest.mark.parametrize(
    ("output", "text"),
    [
        ("gold.csv", "id,label\n1,good\n"),
        ("gold.csv", "id,text,score\n1,a dog,4.6\n2,a film,2.667\n"),  # the output's own columns
        ("notes.csv", "id,label,probabilities.good,my correction\n1,good,0.5,long\n"),
        ("header.csv", "id,text\n"),
        ("latin.csv", "id,caf\xe9\n1,2\n"),
        ("gold.jsonl", '{"id": 1, "text": "a dog", "label": "good"}\n'),
        ("lists.jsonl", "[1, 2]\n"),
    ],
)
def test_predict_keeps_other_files(run, output, text):
    write_file("in.csv", "text\na dog\n")
    write_file(output, text, "latin-1")
    flags = "--task", "stars", "--input", "in.csv", "--columns", "text", "--output", output
    assert "not look like an earlier output" in get_error_message(run_cli, "predict", run, *flags)
    assert Path(output).read_text("latin-1") == text


def test_evaluate_prints_classes_and_replaces_only_its_earlier_output(run, capsys):
    for _ in range(2):
        run_cli("evaluate", run, "--task", "queue", "--output", "scores.json")
    assert "precision" in capsys.readouterr().out
    path = write_file("data.json", '{"dev": [{"text": "a dog"}]}')
    assert "earlier output" in get_error_message(run_cli, "evaluate", run, "--output", path)
    assert "a dog" in path.read_text()


def test_ensemble_warns_if_a_member_trained_on_the_held_out_examples(tiny_checkpoint, run, capsys):
    table = f"[tasks.stars]\nkind = 'regression'\ntrain = '{run.parent / 'tickets.jsonl'}'\n"
    tasks = write_file("tasks.toml", f"{table}label = 'stars'\ndev_fraction = 0.5")
    other_run = run_training(tiny_checkpoint, "--tasks", tasks, "--max_steps", 1)
    for runs, expects_warning in (([other_run, other_run], False), ([other_run, run], True)):
        capsys.readouterr()
        run_cli("evaluate", *runs, "--task", "stars")
        assert ("may include training data" in capsys.readouterr().out) == expects_warning
