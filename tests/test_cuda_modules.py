"""CUDA's layers and kernels inside a model, against fp32. Without a GPU they run on the CPU."""

import pytest
import torch
from support import (
    KIND_TASKS,
    build_model_and_data,
    compute_gradients,
    compute_relative_error,
    make_batch_indices,
    make_checkpoint,
)

from multitask_bert.backends.device import Runtime
from multitask_bert.inference.batches import predict_split
from multitask_bert.training.step import TrainStep

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


@pytest.fixture(scope="module")
def one_layer_checkpoint(tmp_path_factory):
    """A single layer keeps the tests short in Triton's interpreter."""
    return str(make_checkpoint(tmp_path_factory.mktemp("one_layer"), num_hidden_layers=1))


@pytest.fixture(params=["sdpa", "triton"])
def runtime(request):
    if request.param == "triton":
        pytest.importorskip("triton")
        if DEVICE.type == "cuda" and torch.cuda.get_device_capability()[0] < 8:
            pytest.skip("needs compute capability 8")
    return Runtime(DEVICE, "fp16", use_triton=request.param == "triton", cuda_graphs=True)


def test_cuda_modules_modernbert_gradient_matches_fp32(modernbert_checkpoint, runtime):
    gradients = []
    for model_runtime in (runtime, None):
        model, data = build_model_and_data(
            modernbert_checkpoint, model_runtime, tasks="sts", batch_size=2
        )
        gradients.append(compute_gradients(build_step(model), make_batch_indices(data["sts"], 2)))
    assert compute_relative_error(*gradients) < 1e-2


def build_step(model):
    train_step = TrainStep(model, 4)
    train_step.graph_runner.enabled &= DEVICE.type == "cuda"
    train_step.state.loss_scale.clamp_(max=64)
    return train_step


def predict_scores(model, data):
    predictions = predict_split(model, data.task, data.dev)
    return {"scores": torch.tensor([prediction["score"] for prediction in predictions])}


@pytest.mark.parametrize("settings", [{"grad_accum": 2}, {"lora_rank": 2}], ids=str)
def test_cuda_modules_mixed_gradient_matches_fp32(one_layer_checkpoint, runtime, settings):
    tasks = f"sts,{KIND_TASKS['tagging'][0]}"
    gradients = []
    for model_runtime in (runtime, None):
        model, data = build_model_and_data(
            one_layer_checkpoint, model_runtime, tasks=tasks, batch_size=8, **settings
        )
        batches = [make_batch_indices(task_data, 2) for task_data in data.values()]
        gradients.append(compute_gradients(build_step(model), *batches))
    assert compute_relative_error(*gradients) < 1e-2


def test_cast_weights_refresh_after_step_ema_swap_and_load(one_layer_checkpoint, runtime):
    settings = {"tasks": "sts", "max_dev_examples": 2, "weight_average": 0.9, "lr": 2e-3}
    model, data = build_model_and_data(one_layer_checkpoint, runtime, batch_size=2, **settings)
    reference, _ = build_model_and_data(one_layer_checkpoint, **settings)
    train_step = build_step(model)

    def check_predictions():
        reference.load_weights(model.get_saved_tensors())
        actual = predict_scores(model, data["sts"])
        expected = predict_scores(reference, data["sts"])
        assert compute_relative_error(actual, expected) < 2e-3
        return actual

    initial = check_predictions()
    checkpoint = {
        name: tensor.detach().clone() for name, tensor in train_step.state.state_dict().items()
    }
    for step in range(2):
        train_step.run_step(step, [make_batch_indices(data["sts"], 2)])
    trained = check_predictions()
    with train_step.state.use_evaluation_weights():
        assert compute_relative_error(check_predictions(), trained) > 1e-2
    assert compute_relative_error(check_predictions(), trained) == 0
    train_step.state.load_state_dict(checkpoint)
    assert compute_relative_error(check_predictions(), initial) == 0
    assert compute_relative_error(trained, initial) > 0
    model.optimize_for_inference()
    assert compute_relative_error(predict_scores(model, data["sts"]), initial) == 0


def test_cuda_linear_input_gradient_leaves_weight_gradients_unset(one_layer_checkpoint, runtime):
    layer = build_model_and_data(one_layer_checkpoint, runtime, tasks="sst")[0].bert.layers[0].qkv
    x = torch.randn(8, 32, device=DEVICE, requires_grad=True)
    torch.autograd.grad(layer(x).sum(), x)
    assert layer.weight.grad is None
    assert layer.bias.grad is None
