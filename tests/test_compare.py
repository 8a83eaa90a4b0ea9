import csv
import html
import json
import re
import shutil
from base64 import b64decode
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from markdown_it import MarkdownIt
from support import (
    EXAMPLES,
    SAMPLE,
    get_error_message,
    make_checkpoint,
    read_jsonl,
    read_metrics,
    run_cli,
    run_training,
    write_file,
)

from datasets import Example
from multitask_bert.analysis.bootstrap import MAX_BLOCK_COUNT, assign_blocks, resample_scores
from multitask_bert.analysis.error_analysis import find_top_errors
from multitask_bert.tasks import KINDS
from multitask_bert.tasks.base import Task


def run_compare(capsys, *arguments):
    capsys.readouterr()
    run_cli("compare", *arguments)
    return capsys.readouterr().out


def test_grid_prints_table_grouped_by_seed(tiny_checkpoint, capsys):
    run_training(tiny_checkpoint, "--tasks", "sst,sts", "--seed", 1, 2, "--lr", 1e-3, 1e-2)
    header, first_row, second_row = capsys.readouterr().out.split("\n\n")[-2].splitlines()
    assert re.split(r"\s{2,}", header) == [
        "run",
        "sst accuracy",
        "sts pearson",
        "mean",
        "training",
        "differs in",
    ]
    mean = sum(read_metrics(directory)["mean"] for directory in Path("run").glob("*lr0.01*")) / 2
    assert (
        "(sample) ×2" in second_row
        and second_row.endswith("lr=0.01")
        and f"{mean:.3f} ± " in second_row
    )
    assert (first_row.count("["), second_row.count("[")) == (0, 3)


def test_bootstrap_interval_is_paired_and_matches_normal_approximation(tiny_checkpoint, capsys):
    a, b = (
        run_training(tiny_checkpoint, "--tasks", "sst", "--name", name, directory=name)
        for name in "ab"
    )
    assert "[+0.000, +0.000]" in run_compare(capsys, a, b)
    for directory, correct_count in ((a, 40), (b, 60)):
        rows = [
            row | {"prediction": {"label": row["gold"] if index < correct_count else "-"}}
            for index, row in enumerate(read_jsonl(directory / "dev/sst.jsonl"))
        ]
        write_file(directory / "dev/sst.jsonl", "\n".join(map(json.dumps, rows)))
    text = run_compare(capsys, a, b)
    margin = 1.96 * (0.25 * 0.75 / 80) ** 0.5
    assert [float(x) for x in re.search(r"\[(.*?), (.*?)]", text).groups()] == pytest.approx(
        [0.25 - margin, 0.25 + margin], abs=0.02
    )
    assert "leaves out the variance between seeds" in text


def test_compare_lists_source_hash_and_separates_different_dev_data(
    tiny_checkpoint, capsys, monkeypatch
):
    a = run_training(tiny_checkpoint, "--tasks", "sst", directory="a")
    subsampled = run_training(
        tiny_checkpoint, "--tasks", "sst", "--max_dev_examples", 9, directory="subsampled"
    )
    monkeypatch.setattr("multitask_bert.cli.train.hash_source_code", lambda _: "edited")
    assert "source=edited" in run_compare(
        capsys, a, run_training(tiny_checkpoint, "--tasks", "sst", directory="b")
    )
    text = run_compare(capsys, a, subsampled)
    assert text.count("differs in") == 2 and "cannot be ranked" in text and "[" not in text


def parse_table_rows(text):
    return [re.split(r"\s{2,}", line) for line in text.strip().split("\n\n")[0].splitlines()[1:]]


def test_compare_uses_shared_tasks_of_single_task_and_multitask_runs(tiny_checkpoint, capsys):
    multitask, single_task = (
        run_training(tiny_checkpoint, "--tasks", tasks, directory=tasks)
        for tasks in ("sst,sts", "sts")
    )
    _, (_, sst, sts, mean, *_) = parse_table_rows(
        run_compare(capsys, multitask, single_task, "--html", "page.html")
    )
    assert (sst, mean) == ("-", "-") and "[" in sts
    assert "<h2>sst</h2>" in Path("page.html").read_text("utf-8")


def test_grouping_identifies_initial_weights_by_hash(tiny_checkpoint, capsys):
    shutil.copytree(tiny_checkpoint, "start")
    a = run_training("start", "--tasks", "sst", "--seed", 1, directory="a")
    renamed = run_training(tiny_checkpoint, "--tasks", "sst", "--seed", 2, directory="renamed")
    make_checkpoint("start", num_hidden_layers=1)
    changed = run_training("start", "--tasks", "sst", "--seed", 3, directory="changed")
    original_row, changed_row = parse_table_rows(run_compare(capsys, a, renamed, changed))
    assert original_row[0].endswith("×2") and changed_row[-1].startswith("model=start@")


def test_compare_finds_nested_grids_and_counts_each_seed_once(tiny_checkpoint, capsys):
    flags = tiny_checkpoint, "--tasks", "sst", "--seed", 1, 2
    run_training(*flags, directory="runs/grid")
    assert "has finished" in get_error_message(run_training, *flags, directory="runs/grid")
    run_training(*flags[:-1], directory="runs/repeat")
    names = [row[0] for row in parse_table_rows(run_compare(capsys, "runs/grid/seed2", "runs"))]
    assert names == ["grid/seed2 (sample) ×2", "repeat (sample)"]


def test_compare_separates_different_masking_objectives(tiny_checkpoint, capsys):
    corpus = (EXAMPLES / "data" / "corpus.en.txt").as_posix()
    for masking in ("token", "span"):
        write_file("t.toml", f"[tasks.t]\nkind='masked_lm'\ntrain='{corpus}'\nmasking='{masking}'")
        run_training(
            tiny_checkpoint,
            "--option",
            "finetune",
            "--tasks",
            "t.toml",
            "--max_steps",
            1,
            directory=masking,
        )
    assert "cannot be ranked" in run_compare(capsys, "token", "span")


def copy_run(run, directory, **settings):
    """Return a copy of `run` with other `settings`, without training again."""
    shutil.copytree(run, directory)
    manifest = json.loads((run / "run.json").read_bytes())
    manifest["settings"] |= settings
    write_file(Path(directory, "run.json"), json.dumps(manifest))
    return Path(directory)


def test_compare_lists_a_scripts_own_settings(tiny_checkpoint, capsys):
    plain = run_training(tiny_checkpoint, "--tasks", "sst")
    runs = [copy_run(plain, f"margin{value}", custom={"margin": value}) for value in (0.1, 0.2)]
    rows = parse_table_rows(run_compare(capsys, *runs))
    assert [row[-1] for row in rows] == ["margin=0.1", "margin=0.2"]
    assert parse_table_rows(run_compare(capsys, plain, runs[0]))[1][-1] == "margin=0.1"


def test_runs_with_different_metrics_are_compared_on_the_first_ones(tiny_checkpoint, capsys):
    write_file("t.toml", "[tasks.sst]\nmetric = 'macro_f1'")
    by_f1 = run_training(tiny_checkpoint, "--tasks", "t.toml", directory="f1")
    by_accuracy = run_training(tiny_checkpoint, "--tasks", "sst", "--lr", 0.01)
    text = run_compare(capsys, by_f1, by_accuracy)
    first_row, second_row = parse_table_rows(text)
    assert "sst macro_f1" in text and "sst.metric=macro_f1" in first_row[-1]
    assert second_row[1].startswith(f"{read_metrics(by_accuracy)['dev']['sst']['macro_f1']:.3f} [")


def test_bootstrap_over_blocks_matches_normal_approximation_on_sorted_examples():
    example_count = 5 * MAX_BLOCK_COUNT
    block_sums = np.bincount(assign_blocks(example_count), np.arange(example_count) % 4 == 0)
    (scores,) = resample_scores(
        [lambda counts: counts @ block_sums / example_count], example_count, 0
    )
    assert scores.std() == pytest.approx((0.25 * 0.75 / example_count) ** 0.5, rel=0.1)


def test_truncated_predictions_are_rejected(tiny_checkpoint):
    run = run_training(tiny_checkpoint, "--tasks", "sst")
    path = copy_run(run, "copy") / "dev/sst.jsonl"
    path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:-1]))
    assert "has 79 rows, not 80" in get_error_message(run_cli, "compare", run, "copy")


def test_report_reads_a_text_with_a_lone_surrogate(tiny_checkpoint):
    run = run_training(tiny_checkpoint, "--tasks", "sst")
    rows = [row | {"texts": ["half \ud83d"]} for row in read_jsonl(run / "dev/sst.jsonl")]
    write_file(run / "dev/sst.jsonl", "\n".join(map(json.dumps, rows)))
    assert "half \\ud83d" in render_report(run)


def test_table_files_hold_the_scores_and_keep_names_as_text(tiny_checkpoint, capsys):
    name = r"=a_b $x$ 5% | <i>\z [c](d)"
    run = run_training(tiny_checkpoint, "--tasks", "sst,sts", "--name", name)
    runs = run, copy_run(run, "seed", seed=1), copy_run(run, "other", name="[b]", lr=0.5)
    run_compare(capsys, *runs, "--output", "out/t.csv", "out/t.md", "--output", "out/t.tex")
    score = read_metrics(run)["dev"]["sts"]["pearson"]

    first_row, second_row = csv.DictReader(Path("out/t.csv").read_text("utf-8").splitlines())
    assert (first_row["run"], first_row["seeds"]) == (f"'{name} (sample)", "2")
    assert float(first_row["sts_pearson"]) == score and float(first_row["sts_pearson_std"]) == 0
    assert (first_row["mean_diff_low"], second_row["mean_diff_low"]) == ("", "0.0")

    markdown = MarkdownIt().enable("table").render(Path("out/t.md").read_text("utf-8"))
    cells = list(map(html.unescape, re.findall("<td>([^<]*)</td>", markdown)))
    assert len(cells) == 12 and cells[0] == f"{name} (sample) ×2"
    assert cells[8] == f"{score:.3f} [+0.000, +0.000]"

    latex = Path("out/t.tex").read_text("utf-8")
    assert r"=a\_b \$x\$ 5\% \textbar{} \textless{}i\textgreater{}\textbackslash{}z" in latex
    assert rf"{score:.3f} $\pm$ 0.000" in latex and "\n{[}b{]} (sample) &" in latex
    assert {line.count("&") for line in latex.splitlines() if line.endswith(r"\\")} == {5}


def test_output_is_neither_data_nor_a_file_of_a_run(tiny_checkpoint):
    shutil.copy(SAMPLE / "ids-sst-dev.csv", "dev.csv")
    run = run_training(
        tiny_checkpoint, "--tasks", "sst", "--data_dir", SAMPLE, "--sst_dev", "dev.csv"
    )
    for path, expected_message in {
        "dev.csv": "a data file",
        "run/sst-dev-output.csv": "a run's file",
        "table.xlsx": "must end in .csv or .md or .tex or .pdf or .png",
    }.items():
        assert expected_message in get_error_message(run_cli, "compare", run, "--output", path)


def test_report_is_self_contained_and_escapes_user_text(tiny_checkpoint):
    write_file(
        "dev.csv",
        "sentence,sentiment\n"
        + "".join(f"the film is a good one <script>a</script>,{i}\n" for i in range(5)),
    )
    run_cli(
        "compare",
        run_training(
            tiny_checkpoint, "--data_dir", SAMPLE, "--sst_dev", "dev.csv", "--name", "<b>x"
        ),
        "--html",
        "page.html",
    )
    page = Path("page.html").read_text("utf-8")
    assert "&lt;script&gt;" in page and "&lt;b&gt;x" in page
    assert not re.search('<script|<b>|src="(?!data:)|href=', page)
    assert re.findall('alt="(.*?)"', page) == [
        *("sst curves", "sst confusion-1", "para curves", "para confusion-1"),
        *("sts curves", "sts scatter-1"),
    ]
    svg = ElementTree.fromstring(b64decode(re.search('base64,(.*?)"', page)[1]))
    assert "<b>x (sample)" in svg.itertext()


def test_top_errors_are_sorted_by_confidence():
    examples = [Example(str(index), ("in", word), ("O", "B")) for index, word in enumerate("xyz")]
    predictions = [
        {"tags": ["O", "O"], "probabilities": [0.99, 0.6]},
        {"tags": ["B", "O"], "probabilities": [0.7, 0.9]},
        {"tags": ["O", "B"], "probabilities": [1, 1]},
    ]
    assert find_top_errors(KINDS["tagging"], predictions, examples) == [
        ["text", "gold", "predicted", "probability"],
        ["in y", "y/B", "y/O", "0.90"],
        ["in x", "x/B", "x/O", "0.60"],
    ]


@pytest.mark.parametrize(
    ("kind", "prediction", "labels", "expected_row"),
    [
        ("binary", {"label": "a", "probabilities": {"a": 0.7}}, ["b", "a"], ["b", "a", "0.70"]),
        (
            "multi_label",
            {"labels": ["a", "c"], "probabilities": {"a": 0.6, "b": 0.2, "c": 0.99}},
            [("b", "c"), ("a", "c")],
            ["b, c", "a, c", "0.80"],
        ),
        ("regression", {"score": 1.234}, [3.0], [3.0, 1.23, "1.77"]),
        (
            "question_answering",
            {"answer": "y", "probability": 0.4},
            [[("x", 0)], [("y", 2)]],
            ["x", "y", "0.40"],
        ),
    ],
)
def test_top_errors_show_gold_prediction_and_severity(kind, prediction, labels, expected_row):
    examples = [Example("0", ("first", "x y"), label) for label in labels]
    rows = find_top_errors(KINDS[kind], [prediction] * len(examples), examples)
    assert rows[1:] == [["first | x y", *expected_row]]


def test_report_hooks_return_nothing_by_default():
    prediction = {"label": "a", "probabilities": {"a": 1.0}, "score": 1.0}
    example = Example("0", ("text",), "b")
    for hook in (Task.find_errors, Task.get_confusion_pairs, Task.get_scatter_points):
        assert hook(prediction, example) == []


def render_report(directory):
    run_cli("compare", directory, "--html", "page.html")
    return Path("page.html").read_text("utf-8")


def train_custom_kind(model, monkeypatch):
    """Train a subclass of `Classification` that has no confusion matrix, as task `custom`."""

    class CustomKind(KINDS["classification"]):
        @staticmethod
        def get_confusion_pairs(prediction, example):
            return []

    monkeypatch.setitem(KINDS, "custom_kind", CustomKind)
    train_path = (SAMPLE / "ids-sst-train.csv").as_posix()
    write_file("custom.toml", f"[tasks.custom]\nkind='custom_kind'\ntrain='{train_path}'")
    return run_training(model, "--tasks", "custom.toml")


def test_report_falls_back_to_base_kind_when_custom_kind_is_not_loaded(
    tiny_checkpoint, monkeypatch
):
    directory = train_custom_kind(tiny_checkpoint, monkeypatch)
    page = render_report(directory)
    assert "custom confusion-1" not in page and "<details" in page

    monkeypatch.delitem(KINDS, "custom_kind")
    page = render_report(directory)
    assert "custom confusion-1" in page and "<details" in page


@pytest.mark.parametrize("base_kinds", [None, {}, {"custom": None}, {"custom": "regression"}])
def test_report_shows_only_curves_without_a_matching_base_kind(
    tiny_checkpoint, monkeypatch, base_kinds
):
    directory = train_custom_kind(tiny_checkpoint, monkeypatch)
    monkeypatch.delitem(KINDS, "custom_kind")
    manifest = json.loads((directory / "run.json").read_bytes())
    write_file(directory / "run.json", json.dumps(manifest | {"base_kinds": base_kinds}))
    page = render_report(directory)
    assert page.count("<img") == 1
    assert "custom confusion-1" not in page and "<details" not in page


def test_tensorboard_logs_losses_and_dev_scores(tiny_checkpoint):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    directory = run_training(tiny_checkpoint, "--tasks", "sst", "--tensorboard")
    assert {"train/sst/loss", "dev/sst/accuracy"} <= set(
        EventAccumulator(str(directory / "tensorboard")).Reload().Tags()["scalars"]
    )


def test_table_replaces_only_an_earlier_table(tiny_checkpoint):
    run = run_training(tiny_checkpoint, "--tasks", "sst", "--max_steps", 1)
    for suffix in (".csv", ".md", ".tex"):
        for _ in range(2):
            run_cli("compare", run, "--output", f"table{suffix}")
        report = write_file(f"report{suffix}", "Introduction\n")
        assert "earlier output" in get_error_message(run_cli, "compare", run, "--output", report)
        assert report.read_text() == "Introduction\n"
