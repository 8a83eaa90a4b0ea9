"""`multitask_bert.train`: in-memory data, the returned run, and the example notebook."""

import shutil
from pathlib import Path

import nbformat
import numpy as np
import pandas as pd
import pytest
from nbclient import NotebookClient
from support import EXAMPLES, ROOT, raise_signal_at_step, read_jsonl, run_cli

import multitask_bert
from multitask_bert import Predictor
from multitask_bert.data.records import write_records
from multitask_bert.errors import UserError

ROWS = [
    {"body": f"a film of {index}", "queue": "ab"[index % 2], "stars": index % 3}
    for index in range(40)
]


@pytest.fixture
def train(tiny_checkpoint):
    def train_quickly(*arguments, **settings):
        defaults = {"model": tiny_checkpoint, "epochs": 1, "device": "cpu", "precision": "fp32"}
        return multitask_bert.train(*arguments, **defaults | settings)

    return train_quickly


def test_file_dicts_and_data_frame_train_the_same_run_in_one_process(train):
    pd.DataFrame(ROWS).to_csv("rows.csv", index=False)
    settings = {"option": "finetune", "text_column": "body", "label_column": ["queue", "stars"]}
    runs = [train(data, **settings) for data in (Path("rows.csv"), ROWS, pd.DataFrame(ROWS))]
    assert len({run.path for run in runs}) == 3
    for run in runs:
        assert isinstance(run, Predictor)
        assert run.metrics["dev"] == runs[0].metrics["dev"]
        assert run.predict(["a film"], task="queue") == runs[0].predict(["a film"], task="queue")
        assert run.evaluate(task="queue")["accuracy"] == run.metrics["dev"]["queue"]["accuracy"]


def test_in_memory_run_resumes_moves_and_reproduces(train, monkeypatch, capsys):
    settings = {"text_column": "body", "label_column": "queue", "batch_size": 8, "dev": ROWS[30:]}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        raise_signal_at_step(patch, 2)
        train(ROWS[:30], run_dir="stopped", **settings)
    assert "train(resume='stopped')" in capsys.readouterr().out
    shutil.move("stopped", "moved")
    with pytest.raises(UserError, match="other columns"):
        train(ROWS[:30], resume="moved", **settings | {"label_column": "stars"})
    run = multitask_bert.train(resume="moved")
    assert run.evaluate()["examples"] == 10
    run_cli("--config", "moved/config.toml", "--run_dir", "copy")
    assert read_jsonl("copy/dev/queue.jsonl") == read_jsonl("moved/dev/queue.jsonl")


def test_later_stage_on_the_same_rows_keeps_the_dev_split_when_resumed(train, monkeypatch):
    first = train(ROWS, text_column="body", label_column="queue")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        raise_signal_at_step(patch, 1)
        train(ROWS, text_column="body", label_column="stars", model=first, run_dir="second")
    second = multitask_bert.train(resume="second")
    first_rows = read_jsonl(first.path / "dev/queue.jsonl")
    second_rows = read_jsonl(second.path / "dev/stars.jsonl")
    assert [row["id"] for row in first_rows] == [row["id"] for row in second_rows]


def test_task_tables_take_in_memory_data_and_a_grid_returns_each_run(train):
    rows = [{"tokens": ["a", "film", str(i)], "tags": ["O", "B-X", "O"]} for i in range(20)]
    tasks = {"tags": {"kind": "tagging", "train": pd.DataFrame(rows[:15]), "dev": rows[15:]}}
    logged = []
    runs = train(tasks, seed=range(2), callback=lambda metrics, _: logged.extend(metrics))
    assert [run.settings.seed for run in runs] == [0, 1]
    assert runs[1].predict(["a film"])[0]["words"] == ["a", "film"]
    assert logged.count("dev/tags/loss") == 2


def test_records_keep_missing_and_numpy_values():
    rows = [{"a": np.int64(1), "b": np.array(["x", "é"]), "c": pd.NA}]
    for records in (rows, pd.DataFrame(rows)):
        write_records(records, Path("rows.jsonl"))
        assert read_jsonl("rows.jsonl") == [{"a": 1, "b": ["x", "é"], "c": None}]


@pytest.mark.parametrize(
    ("arguments", "settings", "message"),
    [
        ([], {"epoch": 3}, "epoch is not a setting; did you mean 'epochs'"),
        ([], {"lr": "fast"}, "lr cannot be 'fast'"),
        ([], {"model": 3}, "model cannot be 3"),
        ([], {"callback": 3}, "callback cannot be 3"),
        ([], {"model_class": dict}, "model_class cannot be"),
        ([3], {}, "tasks cannot be 3; it must be task names"),
        ([[]], {}, r"tasks cannot be \[\]"),
        ([ROWS, ROWS], {}, "dev=rows"),
        ([pd.DataFrame()], {}, "has no rows"),
        ([[ROWS[0], "text"]], {}, "row 1 is 'text'"),
        ([{"text": ["a"], "label": [1]}], {}, "pandas.DataFrame"),
        ([ROWS], {"text_column": "bdy"}, "the in-memory data has no column 'bdy'"),
        ([ROWS], {"text_column": "body", "label_column": "queue:regression"}, "data, row 1: "),
    ],
)
def test_invalid_argument_raises_user_error(train, arguments, settings, message):
    with pytest.raises(UserError, match=message):
        train(*arguments, **settings)
    assert not Path("runs").exists()


def test_example_notebook_runs(tiny_checkpoint, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    shutil.copytree(EXAMPLES / "data", "data")
    notebook = nbformat.read(EXAMPLES / "quickstart.ipynb", as_version=4)
    (cell,) = [cell for cell in notebook.cells if cell.source.count("MODEL = ")]
    cell.source += f"\nMODEL = {tiny_checkpoint!r}"
    NotebookClient(notebook, timeout=300).execute()
    assert len(list(Path("runs").rglob("metrics.json"))) == 3


def test_named_index_passes_through_as_a_column(train):
    frame = pd.DataFrame(ROWS).rename(index="T-{}".format).rename_axis("ticket_id")
    run = train(frame, text_column="body", label_column="queue")
    assert [row["ticket_id"] for row in run.predict(frame.tail(2))] == ["T-38", "T-39"]


def test_wrong_callback_signature_and_run_type_raise_user_error(train):
    with pytest.raises(UserError, match=r"a function of \(metrics, step\)"):
        train("sst", callback=[].append)
    with pytest.raises(UserError, match="a run must be a path, got None"):
        multitask_bert.Run(None)
