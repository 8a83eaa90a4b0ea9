"""Each entry of LOSSES against its formula, and the task-file key `loss`."""

import pytest
import torch
from support import (
    EXAMPLES,
    SAMPLE,
    build_model_and_data,
    get_error_message,
    get_loss,
    make_batch_indices,
    run_training,
    write_file,
)

from multitask_bert.tasks.losses import LOSSES, sum_unpadded
from multitask_bert.training.step import TrainStep

TRAIN_FILES = {
    "classification": SAMPLE / "ids-sst-train.csv",
    "binary": SAMPLE / "quora-train.csv",
    "regression": SAMPLE / "sts-train.csv",
    "multi_label": EXAMPLES / "data" / "topics.csv",
    "tagging": EXAMPLES / "data" / "entities.conll",
    "question_answering": EXAMPLES / "data" / "questions.en.json",
    "masked_lm": EXAMPLES / "data" / "corpus.en.txt",
}


def compute_expected_losses(loss_name, outputs, targets, weights=None):
    """Return the unreduced losses, from their definitions."""
    if loss_name == "squared_error":
        return (outputs - targets) ** 2
    if loss_name == "absolute_error":
        return torch.maximum(outputs - targets, targets - outputs)
    if weights is None:
        weights = torch.ones(outputs.shape[1])
    if loss_name == "binary_cross_entropy":
        probabilities = 1 / (1 + (-outputs).exp())
        return -weights * targets * probabilities.log() - (1 - targets) * (1 - probabilities).log()
    probabilities = outputs.exp()[range(len(targets)), targets] / outputs.exp().sum(1)
    gamma = {"cross_entropy": 0, "focal": 2}[loss_name]
    return -weights[targets] * (1 - probabilities) ** gamma * probabilities.log()


def write_task_file(kind, *extra_lines):
    lines = ["[tasks.t]", f"kind = '{kind}'", f"train = '{TRAIN_FILES[kind]}'", *extra_lines]
    return str(write_file("t.toml", "\n".join(lines)))


def run_forward_and_step(checkpoint, kind, *extra_lines, **settings):
    """Return the task, a batch's outputs and targets, and the mean loss of a step on that batch."""
    tasks = write_task_file(kind, *extra_lines)
    model, data = build_model_and_data(checkpoint, tasks=tasks, **settings)
    task = data["t"].task
    batch_indices = make_batch_indices(data["t"], 8)
    batch = task.batch(data["t"].train.items, batch_indices.indices, batch_indices.seeds)
    with torch.no_grad():
        outputs = model.forward_task("t", batch)
    total, count = get_loss(TrainStep(model, 1).run_step(0, [batch_indices]))
    return task, outputs, batch.targets, total / count


@pytest.mark.parametrize("weights", [None, torch.tensor([0.5, 1.0, 3.0])], ids=["unit", "weighted"])
@pytest.mark.parametrize(
    ("target_type", "loss_name"),
    [(key, name) for key in ("class", "class_set", "score") for name in LOSSES[key]],
)
def test_loss_and_gradient_match_formula(target_type, loss_name, weights):
    torch.manual_seed(0)
    if target_type == "score":
        outputs = torch.randn(12, requires_grad=True)
        targets = torch.randn(12)
    else:
        outputs = torch.randn(12, 3, requires_grad=True)
        targets = torch.arange(12) % 3 if target_type == "class" else torch.rand(12, 3).round()
    actual = LOSSES[target_type][loss_name](outputs, targets, weights)
    expected = compute_expected_losses(loss_name, outputs, targets, weights)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        torch.autograd.grad(actual.sum(), outputs), torch.autograd.grad(expected.sum(), outputs)
    )


@pytest.mark.parametrize(
    ("kind", "selected_name", "expected_name"),
    [
        ("classification", None, "cross_entropy"),
        ("classification", "cross_entropy", "cross_entropy"),
        ("classification", "focal", "focal"),
        ("binary", "focal", "focal"),
        ("tagging", None, "cross_entropy"),
        ("tagging", "focal", "focal"),
        ("multi_label", None, "binary_cross_entropy"),
        ("multi_label", "binary_cross_entropy", "binary_cross_entropy"),
        ("regression", None, "squared_error"),
        ("regression", "absolute_error", "absolute_error"),
    ],
)
def test_loss_key_selects_training_loss(tiny_checkpoint, kind, selected_name, expected_name):
    lines = [f"loss = '{selected_name}'"] if selected_name else []
    task, outputs, targets, actual = run_forward_and_step(tiny_checkpoint, kind, *lines)
    if kind == "regression":  # the loss is on standardized scores
        outputs = outputs[:, 0] / task.spec.learned["deviation"]
        targets = targets / task.spec.learned["deviation"]
    elif kind == "binary":  # one logit, for the second class
        outputs = torch.cat([torch.zeros_like(outputs), outputs], dim=1)
    expected = compute_expected_losses(expected_name, outputs, targets).mean()
    torch.testing.assert_close(actual, expected)


def test_focal_loss_with_class_weights_is_weighted_mean(tiny_checkpoint):
    lines = "loss = 'focal'", "class_weights = {1 = 3, 4 = 0.5}"
    _, outputs, targets, actual = run_forward_and_step(tiny_checkpoint, "classification", *lines)
    weights = torch.tensor([1, 3, 1, 1, 0.5])
    assert len(weights[targets].unique()) > 1
    total = compute_expected_losses("focal", outputs, targets, weights).sum()
    torch.testing.assert_close(actual, total / weights[targets].sum())


@pytest.mark.parametrize("kind", ["classification", "tagging", "multi_label"])
def test_label_smoothing_mixes_targets_with_uniform_distribution(tiny_checkpoint, kind):
    _, outputs, targets, actual = run_forward_and_step(tiny_checkpoint, kind, label_smoothing=0.2)
    if kind == "multi_label":
        losses = compute_expected_losses("binary_cross_entropy", outputs, 0.8 * targets + 0.1)
    else:
        losses = 0.8 * compute_expected_losses("cross_entropy", outputs, targets)
        losses -= 0.2 * outputs.log_softmax(1).mean(1)
    torch.testing.assert_close(actual, losses.mean())


def test_loss_added_to_table_is_selectable(tiny_checkpoint, monkeypatch):
    def compute_margin_loss(logits, targets, _weights):
        return logits.amax(1) - logits[range(len(targets)), targets] + 1

    monkeypatch.setitem(LOSSES["class"], "margin", compute_margin_loss)
    _, outputs, targets, actual = run_forward_and_step(
        tiny_checkpoint, "classification", "loss = 'margin'"
    )
    torch.testing.assert_close(actual, compute_margin_loss(outputs, targets, None).mean())


@pytest.mark.parametrize(
    ("kind", "loss_name", "hint"),
    [
        ("classification", "focul", "did you mean 'focal'?"),
        ("regression", "absolute", "did you mean 'absolute_error'?"),
        ("regression", "focal", "choose from squared_error, absolute_error"),
    ],
)
def test_unknown_loss_name_gets_suggestion(tiny_checkpoint, kind, loss_name, hint):
    tasks = write_task_file(kind, f"loss = '{loss_name}'")
    message = get_error_message(run_training, tiny_checkpoint, "--tasks", tasks)
    assert message.endswith(f"loss cannot be '{loss_name}'; {hint}")


@pytest.mark.parametrize("kind", ["question_answering", "masked_lm"])
def test_kind_without_loss_table_rejects_loss_key(tiny_checkpoint, kind):
    tasks = write_task_file(kind, "loss = 'cross_entropy'")
    message = get_error_message(
        run_training, tiny_checkpoint, "--option", "finetune", "--tasks", tasks
    )
    assert "unknown key 'loss'" in message


def test_sum_unpadded_excludes_masked_rows_from_sum_and_count():
    values = torch.tensor([[1.0, 2.0], [4.0, 8.0], [16.0, 32.0]])
    assert sum_unpadded(values, None) == (63, 6)
    assert sum_unpadded(values, torch.tensor([True, False, True])) == (51, 4)
