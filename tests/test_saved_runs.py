"""Runs that an earlier release saved still open. `save_runs.py` wrote the archives."""

import shutil
from pathlib import Path

import pytest
from support import (
    ROOT,
    assert_close,
    compute_relative_error,
    read_jsonl,
    read_metrics,
    read_train_history,
    run_cli,
)

from multitask_bert import Predictor
from multitask_bert.runs.directory import RunDirectory
from multitask_bert.runs.migration import FORMAT, migrate_tensor_name
from optimizer import AdamW

parametrize_finished_runs = pytest.mark.parametrize(
    "directory", [Path("finetuned"), Path("frozen")], ids=str
)


def assert_same_scores(actual, saved, tolerance):
    """A later release may add keys."""
    assert_close({name: actual[name] for name in saved}, saved, tolerance)


@pytest.fixture(params=range(1, FORMAT + 1))
def unpacked_archive(request, empty_working_directory):
    shutil.unpack_archive(ROOT / "tests" / "saved" / f"format{request.param}.zip")


@parametrize_finished_runs
def test_saved_run_reproduces_predictions_and_scores(unpacked_archive, directory):
    predictor = Predictor(directory, device="cpu", precision="fp32")
    assert predictor.tasks.keys() == read_metrics(directory)["dev"].keys()
    for name, task in predictor.tasks.items():
        assert_same_scores(
            predictor.evaluate(task=name), read_metrics(directory)["dev"][name], 1e-3
        )
        if not task.self_supervised:
            saved_rows = read_jsonl(directory / "dev" / f"{name}.jsonl")
            predictions = predictor.predict([row["texts"] for row in saved_rows], name)
            assert_close(predictions, [row["prediction"] for row in saved_rows], 1e-3)


@parametrize_finished_runs
def test_compare_shows_scores_of_saved_run(unpacked_archive, directory, capsys):
    run_cli("compare", directory, "--html", "page.html")
    mean = f"{read_metrics(directory)['mean']:.3f}"
    assert mean in capsys.readouterr().out
    assert mean in Path("page.html").read_text(encoding="utf-8")


def test_saved_stopped_run_resumes_to_completion(unpacked_archive, capsys):
    run_cli("--resume", "stopped")
    assert "resuming after step 4 of 8" in capsys.readouterr().out
    history = [(row["step"], row["task"]) for row in read_train_history("stopped")]
    assert history == [(row["step"], row["task"]) for row in read_train_history("finetuned")]
    assert read_metrics("stopped")["dev"].keys() == read_metrics("finetuned")["dev"].keys()


def test_format_1_keeps_single_task_batches_and_one_pair_order():
    shutil.unpack_archive(ROOT / "tests" / "saved" / "format1.zip", "format1")
    settings = RunDirectory.open("format1/stopped").settings
    assert (settings.task_batches, settings.pair_orders) == ("single", "one")


@pytest.fixture
def elmo_and_ema_runs(monkeypatch):
    shutil.unpack_archive(ROOT / "tests" / "saved" / "format1-elmo-ema.zip", "runs")
    monkeypatch.chdir("runs")


@pytest.mark.parametrize("name", ["elmo", "averaged"])
def test_format_1_elmo_and_averaged_runs_reproduce_their_predictions(elmo_and_ema_runs, name):
    predictor = Predictor(name, device="cpu", precision="fp32")
    for task in predictor.tasks:
        assert_same_scores(predictor.evaluate(task=task), read_metrics(name)["dev"][task], 1e-4)
    rows = read_jsonl(f"{name}/dev/sst.jsonl")
    predictions = predictor.predict([row["texts"] for row in rows], "sst")
    assert_close(predictions, [row["prediction"] for row in rows])


def test_format_1_averaged_run_resumes_with_moments_and_ema(elmo_and_ema_runs, monkeypatch):
    """`averaged` is the same run, which release 0.1.0 trained to its end."""
    update_group = AdamW.update_group

    def update_with_legacy_eps(self, group, parameters, *args):
        step = float(self.state[parameters[0]]["t"]) + 1
        eps = group["eps"] / (1 - group["betas"][1] ** step) ** 0.5
        update_group(self, group | {"eps": eps}, parameters, *args)

    monkeypatch.setattr(AdamW, "update_group", update_with_legacy_eps)
    stopped_state = dict(RunDirectory.open("averaged-stopped").load_state()[0])
    run_cli("--resume", "averaged-stopped")
    actual, expected = (
        RunDirectory.open(name).open_weights() for name in ("averaged-stopped", "averaged")
    )
    names = [name for name in expected if f"m/{name}" in stopped_state]
    changes = [
        {name: weights[name] - stopped_state[f"mean/{name}"] for name in names}
        for weights in (actual, expected)
    ]
    assert compute_relative_error(*changes) < 1e-3


def test_migration_keeps_tensor_names_of_custom_head():
    custom_head = {"heads.task_t.center", "heads.task_t.output.weight"}
    frozen_head = {"heads.task_t.center", "heads.task_t.output.scale", "heads.task_t.dense.weight"}
    assert migrate_tensor_name("heads.task_t.center", 1, custom_head) == "heads.task_t.center"
    assert migrate_tensor_name("heads.task_t.center", 1, frozen_head) == "heads.task_t.feature_mean"
    assert migrate_tensor_name("heads.task_t.center", FORMAT, frozen_head) == "heads.task_t.center"
