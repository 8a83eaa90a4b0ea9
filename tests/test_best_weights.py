"""In a frozen run, heads that share no tensor each keep their own best weights."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import (
    assert_close,
    read_metrics,
    run_cli,
    run_until_signal,
)
from torch import nn

from multitask_bert import Predictor
from multitask_bert.runs.migration import MIGRATIONS
from multitask_bert.training.best_weights import BestWeights
from multitask_classifier import MultitaskBERT, main

FLAGS = "--max_steps 6 --eval_every 1 --lr 1e-2 --batch_size 12 --task_batches mixed"
FLAGS += " --max_train_examples 24 --max_dev_examples 10 --epochs 1"
BEST_STEPS = {"sst": 1, "para": 2, "sts": 4}


@pytest.fixture
def snapshots(monkeypatch):
    """Make each task's score peak at `BEST_STEPS`, and return the evaluated weights by step."""
    weights_by_step = {}
    update = BestWeights.update

    def update_with_scripted_scores(self, step, scores, get_weights):
        weights_by_step[step] = {name: value.clone() for name, value in get_weights().items()}
        for name, task in self.tasks.items():
            scores[name][task.score] = 1.0 - (step - BEST_STEPS[name]) ** 2
        return update(self, step, scores, get_weights)

    monkeypatch.setattr(BestWeights, "update", update_with_scripted_scores)
    return weights_by_step


def train_model(checkpoint, *flags, model_class=None):
    arguments = "--model", checkpoint, "--run_dir", "run", "--device", "cpu", "--precision", "fp32"
    main(list(map(str, [*arguments, *FLAGS.split(), *flags])), model_class)
    return Path("run")


def assert_best_steps(directory, snapshots, expected_steps, model_class=None):
    """Check the saved weights, and that the run's scores are those of the saved weights."""
    metrics = read_metrics(directory)
    assert metrics["best_steps"] == expected_steps
    assert metrics["best_step"] == max(expected_steps.values())
    weights = load_file(directory / "model.safetensors")
    predictor = Predictor(directory, device="cpu", precision="fp32", model_class=model_class)
    for task, step in expected_steps.items():
        name = f"heads.task_{task}.output.weight"
        assert torch.equal(weights[name], snapshots[step][name])
        assert not torch.equal(weights[name], snapshots[step + 1][name])
        scores = predictor.evaluate(task=task, max_examples=10)
        assert_close(scores, metrics["dev"][task], 1e-4)


@pytest.mark.parametrize("flags", [(), ("--weight_average", 0.5)])
def test_each_frozen_head_keeps_its_own_best_weights(tiny_checkpoint, snapshots, flags, capsys):
    assert_best_steps(train_model(tiny_checkpoint, *flags), snapshots, BEST_STEPS)
    assert "(sst at step 1, para at step 2, sts at step 4)" in capsys.readouterr().out


def test_resumed_run_keeps_the_best_heads_from_before_it_stopped(
    tiny_checkpoint, snapshots, monkeypatch
):
    directory = run_until_signal(monkeypatch, 3, tiny_checkpoint, *FLAGS.split())
    run_cli("--resume", directory)
    assert_best_steps(directory, snapshots, BEST_STEPS)


def test_run_with_the_setting_of_format_1_resumes_with_one_checkpoint(
    tiny_checkpoint, snapshots, monkeypatch
):
    directory = run_until_signal(monkeypatch, 1, tiny_checkpoint, *FLAGS.split())
    manifest = json.loads((directory / "run.json").read_bytes())
    manifest["settings"]["best_per_head"] = MIGRATIONS[1].settings["best_per_head"]
    (directory / "run.json").write_text(json.dumps(manifest))
    run_cli("--resume", directory)
    assert_best_steps(directory, snapshots, dict.fromkeys(BEST_STEPS, 2))


def test_early_stopping_waits_for_the_last_improving_head(tiny_checkpoint, snapshots):
    train_model(tiny_checkpoint, "--patience", 1)
    assert max(snapshots) == BEST_STEPS["sts"] + 1


def test_finetuned_run_keeps_one_checkpoint(tiny_checkpoint, snapshots):
    directory = train_model(tiny_checkpoint, "--option", "finetune", "--lr", 1e-3)
    assert_best_steps(directory, snapshots, dict.fromkeys(BEST_STEPS, 2))


class SharedScaleModel(MultitaskBERT):
    """Only the paraphrase task trains `scale`, but the similarity task reads it too."""

    def __init__(self, config):
        super().__init__(config)
        self.scale = nn.Parameter(torch.ones(1))

    def predict_paraphrase(self, *inputs):
        return super().predict_paraphrase(*inputs) * self.scale

    def predict_similarity(self, *inputs):
        return super().predict_similarity(*inputs) * self.scale.detach()


class UntracedScaleModel(MultitaskBERT):
    def __init__(self, config):
        super().__init__(config)
        self.scale = nn.Parameter(torch.ones(1))

    def predict_similarity(self, *inputs):
        scores = super().predict_similarity(*inputs)
        return scores * self.scale if len(scores) > 2 else scores


@pytest.mark.parametrize(
    ("model_class", "expected_steps"),
    [
        (SharedScaleModel, {"sst": 1, "para": 3, "sts": 3}),
        (UntracedScaleModel, dict.fromkeys(BEST_STEPS, 2)),
    ],
)
def test_heads_that_may_share_a_tensor_share_a_checkpoint(
    tiny_checkpoint, snapshots, model_class, expected_steps
):
    directory = train_model(tiny_checkpoint, model_class=model_class)
    assert_best_steps(directory, snapshots, expected_steps, model_class)
    saved_scale = load_file(directory / "model.safetensors")["scale"]
    assert saved_scale == snapshots[expected_steps["sts"]]["scale"]
