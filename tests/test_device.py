"""Precision selection, and the weights' copies in the compute dtype."""

import pytest
import torch
from support import (
    build_model_and_data,
    compute_gradients,
    compute_relative_error,
    make_batch_indices,
)

from multitask_bert.backends.device import Runtime
from multitask_bert.config import Settings
from multitask_bert.training.step import TrainStep


def test_bf16_cast_copies_refresh_after_step(tiny_checkpoint):
    model, data = build_model_and_data(tiny_checkpoint, precision="bf16", lr=1e-2)
    train_step = TrainStep(model, 10)
    batch_indices = make_batch_indices(data["sst"], 8)
    train_step.run_step(0, [batch_indices])
    reference, _ = build_model_and_data(tiny_checkpoint, precision="bf16")
    reference.load_weights(model.get_saved_tensors())
    actual = compute_gradients(train_step, batch_indices)
    expected = compute_gradients(TrainStep(reference, 10), batch_indices)
    assert compute_relative_error(actual, expected) < 1e-6


@pytest.mark.parametrize(("capability", "expected"), [((7, 5), "fp16"), ((9, 0), "bf16")])
def test_runtime_selects_precision_by_compute_capability(monkeypatch, capability, expected):
    return_values = {
        "is_available": True,
        "device_count": 1,
        "get_device_capability": capability,
        "set_device": None,
    }
    for name, value in return_values.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    runtime = Runtime.from_settings(Settings())
    assert (runtime.precision, runtime.cuda_graphs) == (expected, True)
    assert not Runtime.from_settings(Settings(cuda_graphs=False)).cuda_graphs
