import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from zipfile import ZipFile

import pytest
from support import ROOT, SAMPLE, get_error_message, read_metrics, run_cli, run_training, write_file

from multitask_bert import Predictor, course
from multitask_bert.cli.submit import ARCHIVE_NAME
from multitask_bert.errors import UserError
from multitask_bert.export.source_files import read_source_files, reject_secrets

ARCHIVE = Path("submission", ARCHIVE_NAME)
FILE_NAMES = {f"{task}-{split}-output.csv" for task in course.TASKS for split in ("dev", "test")}
USER_SCRIPT = """
from multitask_classifier import MultitaskBERT, main


class MyModel(MultitaskBERT):
    def compute_sentiment_loss(self, logits, labels):
        from mine.losses import compute_loss

        return compute_loss(logits, labels)


main(model_class=MyModel)
"""


@pytest.fixture(scope="module")
def grid(tiny_checkpoint, tmp_path_factory):
    """Two runs on a copy of the sample, which stands for the course's data."""
    directory = tmp_path_factory.mktemp("submit")
    shutil.copytree(SAMPLE, directory / "data")
    flags = "--data_dir", directory / "data", "--seed", 1, 2, "--cache_gb", 0
    return run_training(tiny_checkpoint, *flags, directory=directory / "grid")


def run_submit(capsys, *arguments):
    capsys.readouterr()
    run_cli("submit", *arguments)
    return capsys.readouterr().out


def test_single_run_is_submitted_unchanged_and_reproducibly(grid, capsys):
    run = grid / "seed1"
    output = run_submit(capsys, run)
    assert "warning" not in output
    assert f"sts: dev pearson {read_metrics(run)['dev']['sts']['pearson']:.3f}" in output
    assert {path.name for path in Path("submission").iterdir()} == {*FILE_NAMES, ARCHIVE_NAME}
    with ZipFile(ARCHIVE) as archive:
        for name in FILE_NAMES:
            expected = (run / name).read_bytes()
            assert Path("submission", name).read_bytes() == expected
            assert archive.read(f"predictions/{name}") == expected
        assert archive.read("configs/1-seed1.toml") == (run / "config.toml").read_bytes()
    run_submit(capsys, run, "--output", "again")
    assert Path("again", ARCHIVE_NAME).read_bytes() == ARCHIVE.read_bytes()


def test_grid_is_submitted_as_the_predictors_ensemble(grid, capsys):
    output = run_submit(capsys, grid)
    predictor = Predictor(grid, device="cpu", precision="fp32")
    score = predictor.evaluate(task="sts")["pearson"]
    assert f"sts: dev pearson {score:.3f}, from an ensemble of 2 runs" in output
    for task in course.TASKS:
        for split in ("dev", "test"):
            expected = list(
                predictor.predict_file(SAMPLE / course.get_file_name(task, split), task)
            )
            lines = Path(f"submission/{task}-{split}-output.csv").read_text().splitlines()
            ids, values = zip(*(line.split(" , ") for line in lines[1:]), strict=True)
            assert list(ids) == [row["id"] for row in expected]
            expected_values = [float(row.get("label") or row["score"]) for row in expected]
            assert list(map(float, values)) == pytest.approx(expected_values, abs=1e-4)


def test_runs_with_different_tasks_complete_each_other_and_limits_are_reported(
    tiny_checkpoint, capsys, monkeypatch
):
    sst = run_training(tiny_checkpoint, "--tasks", "sst", "--max_steps", 1, directory="sst")
    assert "needs task para" in get_error_message(run_cli, "submit", sst)
    assert not Path("submission").exists()
    pairs = run_training(tiny_checkpoint, "--tasks", "para,sts", directory="pairs")
    monkeypatch.setattr("multitask_bert.cli.submit.hash_source_code", lambda _: "edited")
    output = run_submit(capsys, sst, pairs)
    assert "warning: sst was limited by --max_steps 1" in output
    assert "warning: pairs used the bundled sample" in output
    assert "warning: pairs was trained with other source code" in output
    for run, name in ((sst, "sst-test-output.csv"), (pairs, "sts-dev-output.csv")):
        assert Path("submission", name).read_bytes() == (run / name).read_bytes()


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        (["--max_dev_examples", 9], "run has no test predictions, because of --max_dev_examples"),
        (["--sst_train", SAMPLE / "ids-sst-train.csv", "--data_dir", "dev"], "with --sst_test"),
        (
            ["--data_dir", SAMPLE, "--sst_test", "test.csv"],
            "task sst has different test data in run",
        ),
    ],
)
def test_member_without_the_same_test_predictions_is_rejected(
    grid, tiny_checkpoint, flags, expected_message
):
    write_file("test.csv", "id,sentence\n1,another film\n")
    write_file("dev/ids-sst-dev.csv", (SAMPLE / "ids-sst-dev.csv").read_text("utf-8"))
    run = run_training(tiny_checkpoint, "--tasks", "sst", *flags)
    assert expected_message in get_error_message(run_cli, "submit", grid, run)
    assert not Path("submission").exists()


def test_unfinished_or_truncated_run_is_rejected(grid):
    run = shutil.copytree(grid / "seed1", Path("run"))
    lines = (run / "test/para.jsonl").read_bytes().splitlines(keepends=True)
    (run / "test/para.jsonl").write_bytes(b"".join(lines[:-1]))
    assert "differ in length" in get_error_message(run_cli, "submit", grid, run)
    (run / "metrics.json").unlink()
    assert "--resume" in get_error_message(run_cli, "submit", run)


def test_output_does_not_replace_a_runs_predictions(grid):
    message = get_error_message(run_cli, "submit", grid, "--output", grid / "seed1")
    assert "a run's file" in message


def test_archive_has_the_users_code_and_nothing_else_and_trains(grid, tiny_checkpoint):
    checkout = Path("checkout")
    shutil.copytree(ROOT / "multitask_bert", checkout / "multitask_bert")
    for path in [*ROOT.glob("*.py"), ROOT / "requirements.txt"]:
        shutil.copy(path, checkout)
    with (checkout / "bert.py").open("a") as file:
        file.write("print('edited bert.py')\n")
    write_file(checkout / "my_model.py", USER_SCRIPT)
    write_file(checkout / "mine/losses.py", "from .inner import compute_loss")
    write_file(
        checkout / "mine/inner.py", "from torch.nn.functional import nll_loss as compute_loss"
    )
    excluded_names = {".env", ".keys.py", "data/quora-train.csv", "notes.txt", "mine/weights.pt"}
    excluded_names |= {"venv/lib/module.py", "multitask_bert/model.safetensors", "old/unused.py"}
    for name in excluded_names:
        write_file(checkout / name, "private")
    (checkout / "link.py").symlink_to("notes.txt")
    environment = os.environ | {"PYTHONPATH": ""}
    subprocess.run(
        [sys.executable, checkout / "multitask_classifier.py", "submit", grid],
        check=True,
        env=environment,
    )
    with ZipFile(ARCHIVE) as archive:
        assert not {*excluded_names, "link.py"} & set(archive.namelist())
        assert {"requirements.txt", "mine/inner.py"} <= set(archive.namelist())
        archive.extractall("unpacked")
    shutil.rmtree(checkout)
    shutil.copytree(SAMPLE, "unpacked/data")
    flags = "--model", tiny_checkpoint, "--tasks", "sst", "--epochs", "1", "--run_dir", "run"
    output = subprocess.check_output(
        [sys.executable, "my_model.py", *flags], cwd="unpacked", env=environment, text=True
    )
    assert "edited bert.py" in output and "the edited compute_sentiment_loss" in output
    assert read_metrics("unpacked/run")["dev"]["sst"]["examples"] == 80


def copy_run_with_script(run, script):
    copy = shutil.copytree(run, Path("run"))
    manifest = json.loads((copy / "run.json").read_bytes()) | {"script": str(script.resolve())}
    write_file(copy / "run.json", json.dumps(manifest))
    return copy


def test_archive_has_the_script_that_trained_the_run_unless_it_has_a_secret(grid, capsys):
    script = write_file("home/train.py", "import helper")
    write_file("home/helper.py", "")
    write_file("home/unrelated.py", "")
    run = copy_run_with_script(grid / "seed1", script)
    run_submit(capsys, run)
    names = ZipFile(ARCHIVE).namelist()
    assert {"train.py", "helper.py"} <= set(names) and "unrelated.py" not in names

    token = "hf_" + "x" * 34
    write_file("home/helper.py", f"\nlogin('{token}')")
    message = get_error_message(run_cli, "submit", run, "--output", "other")
    assert "helper.py, line 2" in message and token not in message
    assert not Path("other").exists()

    script.unlink()
    assert "train.py, which has moved" in run_submit(capsys, run)


def test_user_module_cannot_replace_a_project_module():
    script = write_file("bert.py", "").resolve()
    with pytest.raises(UserError, match=r"both be archived as bert\.py"):
        read_source_files({script: script.parent})


@pytest.mark.parametrize(
    "line",
    [
        f"wandb.login(key='{'a1' * 20}')",
        f"os.environ['WANDB_API_KEY'] = '{'a1' * 20}'",
        f"client = OpenAI(api_key='sk-{'x' * 40}')",
        "uri = 'https://user:example@localhost/mlflow'",
        "PASSWORD = 'example'",
    ],
)
def test_secret_is_rejected(line):
    with pytest.raises(UserError, match=r"a\.py, line 1"):
        reject_secrets({"a.py": line.encode()})


def test_ordinary_code_is_not_taken_for_a_secret():
    code = """
        key = "encoder.layer.0.attention.self.query.weight"
        token = os.environ["HF_TOKEN"]
        password = os.environ["PASSWORD"]
        name = "multi-task-learning-with-gradient-surgery-and-smart"
        url = "http://localhost:5000/a@b"
    """
    assert reject_secrets({"a.py": code.encode()}) is None
