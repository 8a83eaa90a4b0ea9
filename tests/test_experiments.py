"""--config, a run's provenance, frozen layers, and a script's own settings and sampler."""

import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest
import torch
from support import (
    EXAMPLES,
    SAMPLE,
    build_model_and_data,
    get_error_message,
    make_batch_indices,
    read_jsonl,
    run_cli,
    run_training,
    write_file,
    write_task_variants,
)

from multitask_bert import Predictor, add_setting
from multitask_bert.config import CUSTOM_SETTINGS
from multitask_bert.errors import UserError
from multitask_bert.runs.config_file import format_task_file, read_config
from multitask_bert.runs.directory import RunDirectory
from multitask_bert.runs.loading import open_source
from multitask_bert.runs.manifest import resolve_spec_paths
from multitask_bert.runs.provenance import get_git_commit
from multitask_bert.tasks.task_file import load_task_specs
from multitask_bert.training.sampler import SAMPLERS
from multitask_bert.training.step import TrainStep

QUICK_FLAGS = "--max_steps", 2, "--max_dev_examples", 8


def read_weights(directory):
    return dict(RunDirectory.open(directory).open_weights())


@pytest.mark.parametrize("option", ["pretrain", "finetune"])
def test_run_config_reproduces_the_weights_from_another_directory(
    dropout_checkpoint, monkeypatch, option
):
    shutil.copytree(SAMPLE, "data")
    write_file("tasks.toml", "[tasks.sts]\nweight = 2\nsymmetric = false")
    flags = "--option", option, "--tasks", "sst,tasks.toml", "--seed", 5, "--schedule", "cosine"
    flags += "--sts_dev", "data/sts-dev.csv", "--sst_dev_out", "out.csv"
    first = run_training(dropout_checkpoint, *flags, *QUICK_FLAGS).resolve()
    Path("tasks.toml").unlink()
    monkeypatch.chdir("data")
    run_cli("--config", first / "config.toml", "--run_dir", "second")
    torch.testing.assert_close(read_weights("second"), read_weights(first), rtol=0, atol=0)
    assert Path("second/config.toml").read_bytes() == (first / "config.toml").read_bytes()
    assert not RunDirectory.open("second").manifest["outputs"]


def test_formatted_task_file_has_every_key():
    odd_task = "[tasks.sst]\nkind = 'regression'\ntrain = ['a\"b.csv', 'c']\ntext = [0]\nlabel = 1"
    task_lists = [*EXAMPLES.glob("*.toml"), write_task_variants(), write_file("odd.toml", odd_task)]
    for tasks in task_lists:
        specs = list(map(resolve_spec_paths, load_task_specs(str(tasks))))
        assert load_task_specs(str(write_file("copy.toml", format_task_file(specs)))) == specs


def test_command_line_overrides_config(tiny_checkpoint):
    text = "tasks = ['sst', 'sts']\nlr = [0.1, 0.2]\nseed = 3\npcgrad = true\nlayer_decay = 0.5"
    config = write_file("c.toml", f"fine-tune-mode = 'full-model'\n{text}")
    flags = "--config", config, "--lr", 0.01, "--no-pcgrad", "--lora_rank", 2
    settings = RunDirectory.open(run_training(tiny_checkpoint, *flags, *QUICK_FLAGS)).settings
    assert (settings.option, settings.tasks, settings.seed) == ("finetune", "sst,sts", 3)
    assert (settings.lr, settings.pcgrad) == (0.01, False)
    assert "layer_decay" not in tomllib.loads(Path("run/config.toml").read_text("utf-8"))


def test_config_paths_are_relative_to_the_file():
    Path("project/encoder").mkdir(parents=True)
    text = "tasks = 'sst,a.csv'\nmodel = ['encoder', 'org/name']\nsst_dev = 'dev.csv'"
    assert read_config(write_file("project/c.toml", text)) == {
        "tasks": ("sst", "project/a.csv"),
        "model": ["project/encoder", "org/name"],
        "sst_dev": "project/dev.csv",
    }


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("c.toml", "epoch = 3", "c.toml: epoch is not a setting; did you mean 'epochs'?"),
        ("c.toml", "seed = [1, -1]", "c.toml: seed cannot be -1"),
        ("c.toml", "seed = []", "c.toml: seed cannot be []"),
        ("c.toml", "name = ['a', 'b']", "c.toml: name cannot be ['a', 'b']"),
        ("c.toml", "frozen_layers = 1", "no effect with --option pretrain"),
        ("c.toml", "option = finetune", "--config c.toml is not valid TOML"),
        ("c.toml", "[training]\nlr = 0.1", "cannot have `training`"),
        ("c.toml", "config = 'c.toml'", "cannot have `config`"),
        ("c.toml", "[tasks.sst]\nlr = 0.1", "c.toml, [tasks.sst]: unknown key 'lr'"),
        ("c.toml", "name = 'café'", "--config c.toml is not UTF-8"),
        ("c.yaml", "lr: 0.1", "must be a .toml file"),
        ("other.toml", None, "other.toml: No such file"),
    ],
)
def test_config_error_names_the_cause(tiny_checkpoint, name, text, message):
    if text:
        write_file(name, text, "cp1252")
    error_message = get_error_message(run_training, tiny_checkpoint, "--config", name)
    assert message in error_message
    assert "--encoding" not in error_message


def test_git_commit_is_marked_when_a_tracked_file_differs(tmp_path):
    def run_git(*arguments):
        identity = "-c", "user.name=Test", "-c", "user.email=test@example.com"
        return subprocess.check_output(["git", *identity, *arguments], text=True).strip()

    assert get_git_commit(tmp_path) is None
    write_file("script.py", "")
    for command in ("init -q", "add script.py", "commit -qm first", "tag -am release v1"):
        run_git(*command.split())
    assert get_git_commit(tmp_path) == run_git("rev-parse", "HEAD")
    write_file("script.py", "edited")
    assert get_git_commit(tmp_path) == run_git("rev-parse", "HEAD") + "-dirty"


def test_backward_pass_ends_above_the_frozen_layers(tiny_checkpoint):
    model, data = build_model_and_data(tiny_checkpoint, tasks="sst", frozen_layers=1)
    step = TrainStep(model, step_count=1)
    needs_gradient = []
    for module in [model.bert.embeddings, *model.bert.layers]:
        module.register_forward_hook(lambda _, __, x: needs_gradient.append(x.requires_grad))
    step.run_step(0, [make_batch_indices(data["sst"], 4)])
    assert needs_gradient == [False, False, True]


def test_frozen_layers_are_saved_unchanged(tiny_checkpoint):
    flags = "--option", "finetune", "--tasks", "sst", *QUICK_FLAGS, "--frozen_layers"
    assert "has 2 separate layers" in get_error_message(run_training, tiny_checkpoint, *flags, 3)
    trained = open_source(run_training(tiny_checkpoint, *flags, 1)).encoder.state_dict()
    for name, tensor in open_source(tiny_checkpoint).encoder.state_dict().items():
        assert torch.equal(trained[name], tensor) != name.startswith("layers.1."), name


@pytest.fixture
def script_extensions():
    add_setting("margin", 0.5, "a 50% margin")
    SAMPLERS["only_sts"] = lambda sizes, _: {name: name == "sts" for name in sizes}
    SAMPLERS["incomplete"] = lambda *_: {"sst": 1}
    yield
    CUSTOM_SETTINGS.clear()
    SAMPLERS.clear()


@pytest.mark.usefixtures("script_extensions")
def test_own_setting_and_sampler_are_stored_and_compared_without_the_script(
    tiny_checkpoint, capsys
):
    flags = "--option", "finetune", "--tasks", "sst,sts", *QUICK_FLAGS, "--sampling"
    message = get_error_message(run_training, tiny_checkpoint, *flags, "incomplete")
    assert "--sampling incomplete returned {'sst': 1}" in message
    assert "'only_sts'?" in get_error_message(run_training, tiny_checkpoint, *flags, "only_st")
    run_training(tiny_checkpoint, *flags, "only_sts", "--margin", 0.25, 2)
    assert read_config(Path("run/margin2.0/config.toml"))["margin"] == 2
    CUSTOM_SETTINGS.clear()
    SAMPLERS.clear()
    run = RunDirectory.open("run/margin0.25")
    assert run.settings.custom == {"margin": 0.25}
    assert {"command", "script", "git_commit"} <= run.manifest.keys()
    history = read_jsonl(run.path / "history.jsonl")
    assert {record["task"] for record in history if "loss" in record} == {"sts"}
    assert Predictor(run.path).predict(["a film"], task="sst")
    capsys.readouterr()
    run_cli("compare", "run")
    assert "margin=2" in capsys.readouterr().out


@pytest.mark.parametrize(("name", "default"), [("lr", 1.0), ("a-b", 1), ("sizes", [1])])
def test_invalid_own_setting_is_rejected(name, default):
    with pytest.raises(UserError, match=name):
        add_setting(name, default)


def test_flag_resets_the_incompatible_default_in_a_run_config(tiny_checkpoint):
    flags = "--option", "finetune", "--tasks", "sts", *QUICK_FLAGS
    config = run_training(tiny_checkpoint, *flags) / "config.toml"
    run_cli("--config", config, "--pcgrad", "--run_dir", "pcgrad")
    assert RunDirectory.open("pcgrad").settings.task_batches == "single"
    run_cli("--config", config, "--option", "pretrain", "--run_dir", "frozen")
    assert RunDirectory.open("frozen").settings.pair_orders == "one"


@pytest.mark.parametrize(
    ("arguments", "hint"),
    [
        (["evaluate", "run", "--config", "a.toml"], "see --help"),
        (["--class_weights", "balanced"], "set `class_weights` in a task file's"),
        (["--label", "queue"], "did you mean '--label_column'?"),
    ],
)
def test_unknown_flag_gets_no_unrelated_suggestion(arguments, hint):
    assert hint in get_error_message(run_cli, *arguments)


def test_pooling_is_not_inherited_from_a_run_without_a_sentence_head(tiny_checkpoint):
    flags = "--option", "finetune", *QUICK_FLAGS, "--tasks"
    first = run_training(tiny_checkpoint, *flags, EXAMPLES / "masked_lm.toml", "--pooling", "mean")
    second = run_training(first, *flags, "sst", directory="second")
    assert RunDirectory.open(second).settings.pooling == "mean_cls"
