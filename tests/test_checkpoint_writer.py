import threading
from types import SimpleNamespace

import pytest
import torch

from multitask_bert.errors import UserError
from multitask_bert.training.checkpoint_writer import CheckpointWriter


def make_device_tensor(value):
    """Return a fake GPU tensor with the attributes that CheckpointWriter uses."""
    tensor = SimpleNamespace(is_cpu=False, cpu=value.clone)
    tensor.detach = lambda: tensor
    return tensor


def test_checkpoint_writer_writes_device_tensors_in_order_in_background():
    released = threading.Event()
    written = []

    def save_tensors(name, tensors, _metadata):
        assert released.wait(timeout=60)
        written.append((name, {key: value.item() for key, value in tensors.items()}))

    weight = torch.tensor(1.0)
    with CheckpointWriter(SimpleNamespace(is_writable=True, save_tensors=save_tensors)) as writer:
        writer.save("model", {"weight": make_device_tensor(weight)}, None)
        writer.save("state", {}, None)
        weight += 1
        assert not written
        released.set()
    assert written == [("model", {"weight": 1.0}), ("state", {})]


def test_checkpoint_writer_raises_on_failure_and_cancels_later_writes():
    attempts = []

    def save_tensors(name, _tensors, _metadata):
        attempts.append(name)
        raise UserError("the disk is full")

    run = SimpleNamespace(is_writable=True, save_tensors=save_tensors)
    with pytest.raises(UserError, match="the disk is full"), CheckpointWriter(run) as writer:
        writer.save("model", {"weight": make_device_tensor(torch.ones(1))}, None)
        writer.save("state", {}, None)
    assert attempts == ["model"]
