"""Each optional method against its paper's definition."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from support import (
    EXAMPLES,
    assert_close,
    build_model_and_data,
    compute_gradients,
    compute_relative_error,
    get_error_message,
    get_gradients,
    make_batch_indices,
    read_metrics,
    run_training,
)
from torch.distributions import Bernoulli, Categorical, kl_divergence

from bert import BertModel
from multitask_bert import Predictor
from multitask_bert.training.methods import pcgrad, smart, uncertainty
from multitask_bert.training.methods.ema import ExponentialMovingAverage
from multitask_bert.training.state import group_model_parameters
from multitask_bert.training.step import TrainStep


def test_layer_decay_scales_lr_per_layer(tiny_checkpoint):
    model, _ = build_model_and_data(tiny_checkpoint, lr=1.0, layer_decay=0.5)
    lrs = {name: lr for name, _, _, lr in group_model_parameters(model)}
    assert lrs["heads.task_sst.output.bias"] == 5
    assert lrs["heads.task_sst.dense.bias"] == 1
    assert lrs["bert.layers.1.qkv.weight"] == 1
    assert lrs["bert.layers.0.qkv.weight"] == 0.5
    assert lrs["bert.embeddings.word_embeddings.weight"] == 0.25


def test_uncertainty_weighting_matches_formula(tiny_checkpoint):
    """The weighted loss is loss / variance + log(std)."""
    std = torch.tensor(3.0)
    weighted_sum = uncertainty.apply_uncertainty_weight(torch.tensor(20.0), 4, (std**2).log())
    assert weighted_sum / 4 == pytest.approx(5 / 9 + std.log())
    model, data = build_model_and_data(tiny_checkpoint, loss_weights="uncertainty")
    train_step = TrainStep(model, 2)
    batch_indices = make_batch_indices(data["sst"], 8)
    train_step.run_step(0, [batch_indices])
    assert train_step.state.log_variances["sst"] > 0
    assert train_step.state.log_variances["sts"] == 0
    gradients = compute_gradients(train_step, batch_indices)
    actual = {name: value for name, value in gradients.items() if "log_var" not in name}
    weight = (-train_step.state.log_variances["sst"].detach()).exp()
    gradients = compute_gradients(TrainStep(model, 2), batch_indices)  # log variances are 0 again
    unweighted = {name: value for name, value in gradients.items() if "log_var" not in name}
    expected = {name: value * weight for name, value in unweighted.items()}
    assert compute_relative_error(actual, expected) < 1e-5
    assert compute_relative_error(actual, unweighted) > 1e-5


def test_pcgrad_matches_reference_algorithm(tiny_checkpoint):
    gradients = torch.randn(4, 3, generator=torch.Generator().manual_seed(0))
    rng = np.random.default_rng(0)
    expected = 0
    for i, projected in enumerate(gradients):
        for other in (gradients[j] for j in rng.permutation(4) if j != i):
            if projected @ other < 0:
                projected = projected - projected @ other / (other @ other) * other
        expected += projected
    torch.testing.assert_close(
        pcgrad.project_gradients(gradients, np.random.default_rng(0)), expected
    )
    assert not torch.allclose(expected, gradients.sum(0))
    model, data = build_model_and_data(tiny_checkpoint, pcgrad=True)
    train_step = TrainStep(model, 1)
    batches = [make_batch_indices(task_data, 4) for task_data in data.values()]
    single_task_gradient = compute_gradients(train_step, batches[0])["heads.task_sst.output.weight"]
    train_step.compute_pcgrad_gradients(0, batches)
    actual = get_gradients(train_step)["heads.task_sst.output.weight"]
    assert torch.cosine_similarity(actual.flatten(), single_task_gradient.flatten(), 0) > 0.9999


def test_smart_finds_worst_perturbation_of_linear_model():
    layer = torch.nn.Identity()
    weights = torch.tensor([[1.0], [-1.0], [1.0]])
    x = torch.zeros(1, 3)
    torch.manual_seed(0)
    loss = smart.compute_smart_loss(layer, lambda: layer(x) @ weights, lambda y: y.square().sum())
    assert 0.7 * (3 * smart.EPSILON) ** 2 < loss <= 1.001 * (3 * smart.EPSILON) ** 2
    assert not layer._forward_hooks


def compute_reference_divergence(task, outputs, perturbed_outputs):
    """Return the squared error of standardized scores, or else the symmetric KL divergence."""
    if task.name == "sts":
        return (
            F.mse_loss(outputs, perturbed_outputs, reduction="sum")
            / task.spec.learned["deviation"] ** 2
        )
    if task.name == "para":
        clean = Bernoulli(logits=outputs)
        perturbed = Bernoulli(logits=perturbed_outputs)
    else:
        clean = Categorical(logits=outputs)
        perturbed = Categorical(logits=perturbed_outputs)
    return (kl_divergence(clean, perturbed) + kl_divergence(perturbed, clean)).sum()


def compute_reference_smart_gradients(model, task, batch, seed, smart_weight):
    """Return the gradient of the mean of loss + smart_weight * divergence, by parameter name."""

    def forward(perturbation):
        model.runtime.seed_generators(seed)  # every pass has the same dropout masks
        with model.bert.embeddings.register_forward_hook(lambda _, __, x: x + perturbation):
            return model.forward_tasks(batch)[task.name]

    outputs = forward(0)
    shape = len(batch.tokens.ids), model.bert.config.hidden_size
    noise = torch.normal(0, smart.NOISE_STD, shape, generator=torch.Generator().manual_seed(seed))
    noise.requires_grad_()
    divergence = compute_reference_divergence(task, outputs, forward(noise))
    (noise_gradient,) = torch.autograd.grad(divergence, noise)
    ascent = smart.EPSILON * F.normalize(noise_gradient, p=torch.inf, dim=1, eps=1e-30)
    perturbation = (noise.detach() + ascent).clamp(-smart.EPSILON, smart.EPSILON)
    divergence = compute_reference_divergence(task, outputs, forward(perturbation))
    total, count = task.loss(outputs, batch.batches[task.name])
    model.zero_grad()
    ((total + smart_weight * divergence) / count).backward()
    return {
        name: torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.clone()
        for name, parameter in model.named_parameters()
    }


@pytest.mark.parametrize("name", ["sst", "para", "sts"])
def test_smart_gradient_matches_reference(dropout_checkpoint, name):
    model, data = build_model_and_data(dropout_checkpoint, smart=500.0)
    train_step = TrainStep(model, 1)
    batch_indices = make_batch_indices(data[name], 4)
    actual = compute_gradients(train_step, batch_indices)
    (batch,) = train_step.collate_micro_batches([batch_indices])
    reference_model, _ = build_model_and_data(dropout_checkpoint)
    arguments = reference_model, data[name].task, batch, train_step.dropout_seed
    expected = compute_reference_smart_gradients(*arguments, smart_weight=500.0)
    unregularized = compute_reference_smart_gradients(*arguments, smart_weight=0.0)
    # The task loss dominates the gradient, so compare the regularizer's term alone.
    actual_term = {key: actual[key] - unregularized[key] for key in actual}
    expected_term = {key: expected[key] - unregularized[key] for key in expected}
    assert compute_relative_error(actual_term, expected_term) < 1e-2


def test_lora_adds_low_rank_query_and_value_update_and_saves_merged_weights(tiny_checkpoint):
    directory = run_training(
        tiny_checkpoint, "--option", "finetune", "--tasks", "sts", "--lora_rank", 2, "--lr", 1e-3
    )
    saved = load_file(directory / "model.safetensors")
    for name, before in BertModel.from_pretrained(tiny_checkpoint).state_dict().items():
        change = saved[f"bert.{name}"] - before
        if name.endswith("qkv.weight"):
            assert torch.linalg.matrix_rank(change.view(3, 32, 32), atol=1e-5).tolist() == [2, 0, 2]
        else:
            assert not change.any()
    assert_close(
        Predictor(directory, precision="fp32").evaluate(),
        read_metrics(directory)["dev"]["sts"],
        1e-4,
    )


def test_ema_weights_steps_exponentially():
    weight = torch.tensor([100.0])
    ema = ExponentialMovingAverage(weight, 0.5)
    for step, value in enumerate([1.0, 2.0, 4.0]):
        weight.fill_(value)
        ema.update(torch.tensor(ema.get_update_weight(step)))
    ema.swap()
    assert weight.item() == pytest.approx((1 / 4 + 2 / 2 + 4) / 1.75)
    ema.swap()
    assert weight.item() == 4


@pytest.mark.parametrize("option", ["pretrain", "finetune"])
def test_weight_average_saves_ema_of_per_step_weights(tiny_checkpoint, monkeypatch, option):
    snapshots = []
    run_step = TrainStep.run_step

    def run_step_and_record(self, step, batches):
        result = run_step(self, step, batches)
        tensors = self.model.get_saved_tensors()
        snapshots.append({name: tensor.detach().clone() for name, tensor in tensors.items()})
        return result

    monkeypatch.setattr(TrainStep, "run_step", run_step_and_record)
    decay = 0.8
    flags = "--option", option, "--lr", 1e-2, "--max_steps", 5, "--weight_average", decay
    directory = run_training(tiny_checkpoint, "--tasks", "sts", *flags)
    assert read_metrics(directory)["best_step"] == len(snapshots) == 5
    coefficients = decay ** torch.arange(4.0, -1, -1)
    coefficients /= coefficients.sum()
    expected = {}
    for name in snapshots[0]:
        expected[name] = torch.stack([snapshot[name] for snapshot in snapshots], -1) @ coefficients
    actual = load_file(directory / "model.safetensors")
    torch.testing.assert_close(actual, expected, atol=1e-6, rtol=1e-5)
    assert compute_relative_error(actual, snapshots[-1]) > 1e-3


def test_smart_rejects_question_answering_before_writing(tiny_checkpoint):
    flags = "--option", "finetune", "--smart", 1, "--tasks", EXAMPLES / "question_answering.toml"
    assert "is not supported" in get_error_message(run_training, tiny_checkpoint, *flags)
    assert not Path("run").exists()
