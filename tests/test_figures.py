from collections import Counter
from pathlib import Path

import matplotlib
import numpy as np
import pytest
from matplotlib import font_manager
from sklearn.metrics import confusion_matrix
from support import read_jsonl, read_metrics, run_cli, run_training

from multitask_bert.analysis.comparison import compare_groups
from multitask_bert.analysis.error_analysis import MAX_MATRIX_CLASSES, build_confusion_matrix
from multitask_bert.analysis.figures import draw_confusion_matrix, draw_figures, render_figure
from multitask_bert.analysis.fonts import find_fallback_fonts
from multitask_bert.analysis.grouping import group_runs
from multitask_bert.runs.directory import RunDirectory

UNASSIGNED_CHARACTER = "\U000e0fff"


@pytest.fixture(scope="module")
def run(tiny_checkpoint, tmp_path_factory):
    flags = "--tasks", "sst,sts", "--epochs", 3, "--lr", 0.01, "--cache_gb", 0
    name = f"_$\\frac{{$ {UNASSIGNED_CHARACTER}"
    return run_training(
        tiny_checkpoint, *flags, "--name", name, directory=tmp_path_factory.mktemp("run")
    )


def test_compare_writes_each_figure_in_each_format_and_warns_once_of_missing_glyphs(run, capsys):
    with matplotlib.rc_context({"text.usetex": True}):
        run_cli("compare", run, "--output", "out/a.pdf", "out/a.png")
    names = {"a-sst-curves", "a-sst-confusion-1", "a-sts-curves", "a-sts-scatter-1"}
    for suffix, signature in ((".pdf", b"%PDF"), (".png", b"\x89PNG")):
        paths = list(Path("out").glob(f"*{suffix}"))
        assert {path.stem for path in paths} == names
        assert all(path.read_bytes().startswith(signature) for path in paths)
    assert capsys.readouterr().err.count("no installed font has") == 1


def test_figures_show_the_runs_values(run):
    (groups,) = group_runs([RunDirectory.open(run)])
    comparison = compare_groups(groups, include_errors=True)
    figures = {(task, name): figure for task, name, figure in draw_figures(comparison)}
    metrics = read_metrics(run)
    _, loss_axes, score_axes = figures["sst", "curves"].axes
    for axes, name in ((loss_axes, "loss"), (score_axes, "accuracy")):
        (line,) = axes.lines
        expected = [[row["step"], row["dev"]["sst"][name]] for row in metrics["evaluations"]]
        assert axes.get_title() == f"sst: dev {name}" and line.get_xydata().tolist() == expected
        assert line.get_xdata()[line.get_markevery()] == [metrics["best_steps"]["sst"]]
    (label,) = figures["sst", "curves"].legends[0].texts
    assert label.get_text().startswith("_$\\frac{$")

    rows = read_jsonl(run / "dev/sst.jsonl")
    expected_counts = confusion_matrix(
        [row["gold"] for row in rows], [row["prediction"]["label"] for row in rows]
    )
    counts = np.zeros_like(expected_counts)
    for text in figures["sst", "confusion-1"].axes[0].texts:
        predicted, gold = text.get_position()
        counts[gold, predicted] = int(text.get_text())
    assert counts.tolist() == expected_counts.tolist()


def test_confusion_matrix_merges_the_classes_with_the_fewest_errors():
    labels = [f"class {index}" for index in range(100)]
    pair_counts = Counter(zip(labels, labels, strict=True))
    pair_counts["class 99", "class 50"] = 7
    matrix = build_confusion_matrix(pair_counts, labels)
    assert len(matrix.labels) == MAX_MATRIX_CLASSES and matrix.counts.sum() == 107
    assert matrix.labels[-3:] == ["class 50", "class 99", "(81 others)"]
    assert matrix.counts[-2, -3] == 7


def test_confusion_matrix_counts_a_class_that_only_dev_has():
    matrix = build_confusion_matrix(Counter({("new", "a"): 2}), ["a"])
    assert (matrix.labels, matrix.counts.tolist()) == (["a", "new"], [[0, 0], [2, 0]])


def test_installed_font_supplies_the_characters_that_the_default_lacks(monkeypatch):
    character = "\N{MATHEMATICAL BOLD CAPITAL A}"
    font_path = Path(matplotlib.get_data_path(), "fonts/ttf/STIXGeneral.ttf")
    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: [__file__, str(font_path)])
    assert find_fallback_fonts(frozenset(f"a{character}")) == (["STIXGeneral"], frozenset())
    matrix = build_confusion_matrix(Counter({(character, character): 1}), [character])
    assert b"STIXGeneral" in render_figure(draw_confusion_matrix(matrix, "title", "red"), "pdf")
