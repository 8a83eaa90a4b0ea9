"""With many classes, predictions and targets do not hold every class of every example."""

import csv
import json
from pathlib import Path

import pytest
from support import read_metrics, run_cli, run_training, write_file

from multitask_bert import Predictor
from multitask_bert.tasks import classification

CLASS_COUNT = 300
PAIRS = [("a good film", "a dog runs"), ("the man sings", "why")]


@pytest.fixture(params=["classification", "multi_label"])
def run(request, tiny_checkpoint, empty_working_directory):
    rows = [f"text {i},other {i},class{i % CLASS_COUNT}\n" for i in range(2 * CLASS_COUNT)]
    write_file("a.csv", "text1,text2,label\n" + "".join(rows))
    task_file_text = f'[tasks.t]\nkind = "{request.param}"\ntrain = "a.csv"\nsymmetric = true'
    flags = "--tasks", write_file("t.toml", task_file_text), "--option", "finetune"
    return run_training(tiny_checkpoint, *flags, "--max_steps", 2)


@pytest.mark.parametrize("pair_orders", ["one", "both"])
def test_top_probabilities_equal_the_highest_of_all(run, monkeypatch, pair_orders):
    predictor = Predictor(run, run, device="cpu", precision="fp32", pair_orders=pair_orders)
    predictions = predictor.predict(PAIRS)
    monkeypatch.setattr(classification, "MAX_LISTED_CLASSES", CLASS_COUNT)
    for actual, expected in zip(predictions, predictor.predict(PAIRS), strict=True):
        assert len(actual["top_probabilities"]) == classification.TOP_CLASS_COUNT
        assert "probabilities" not in actual
        assert actual.get("label") == expected.get("label")
        highest = sorted(expected["probabilities"].values(), reverse=True)[:5]
        assert list(actual["top_probabilities"].values())[:5] == pytest.approx(highest, abs=1e-6)


def test_csv_and_report_accept_top_probabilities(run):
    run_cli("predict", run, "--input", "a.csv", "--output", "out.csv")
    with Path("out.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert {len(json.loads(row["top_probabilities"])) for row in rows} == {100}
    run_cli("compare", run, "--html", "page.html")
    assert "Most confident mistakes" in Path("page.html").read_text(encoding="utf-8")
    assert read_metrics(run)["dev"]["t"]["examples"] == 60
