"""Capture safety, without a GPU.

A CUDA graph repeats the operator calls that it recorded. So a replay is correct if every step with
the same input signature issues the same calls, with the same scalars, on the same buffers.
"""

import itertools
import logging
from contextlib import nullcontext

import pytest
import torch
from support import (
    ALL_CASES,
    MIXED_TASKS,
    build_model_and_data,
    compute_relative_error,
    make_batch_indices,
    write_task_variants,
)
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from multitask_bert.backends.cuda_capture import CaptureError
from multitask_bert.backends.device import Runtime
from multitask_bert.distributed import SINGLE_PROCESS
from multitask_bert.training import cuda_graph
from multitask_bert.training.feature_cache import attach_feature_caches, fill_feature_caches
from multitask_bert.training.step import TrainStep

STATIC_RUNTIME = Runtime(torch.device("cpu"), cuda_graphs=True)
HOST_READS = ("_local_scalar_dense", "nonzero", "masked_select", "unique", "is_nonzero", "equal")


class OperatorTrace(TorchDispatchMode):
    """Records each call's scalars, and each tensor's layout and origin."""

    def __init__(self):
        super().__init__()
        self.calls = []
        self.origins = {}  # by storage address, the call that allocated it

    def describe_argument(self, value):
        if isinstance(value, torch.ScriptObject):  # a profiler's handle
            return None
        if not isinstance(value, torch.Tensor):
            return repr(value)
        address = value.untyped_storage().data_ptr()
        origin = self.origins.get(address, f"buffer at {address}")
        return origin, value.dtype, value.shape, value.stride(), value.storage_offset()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.overloadpacket.__name__
        arguments = tree_leaves((args, kwargs))
        assert name not in HOST_READS, f"{name} reads from the device"
        assert name != "lift_fresh", "torch.tensor copies from the host"
        tensors = [argument for argument in arguments if isinstance(argument, torch.Tensor)]
        has_mask_index = name.startswith("index") and any(
            tensor.dtype == torch.bool for tensor in tensors
        )
        assert not has_mask_index, "a boolean index has a data-dependent shape"
        self.calls.append((name, [self.describe_argument(argument) for argument in arguments]))
        result = operator(*args, **kwargs or {})
        inputs = {tensor.untyped_storage().data_ptr() for tensor in tensors}
        for index, output in enumerate(tree_leaves(result)):
            if isinstance(output, torch.Tensor):
                address = output.untyped_storage().data_ptr()
                if address not in inputs:
                    self.origins[address] = len(self.calls), index
        return result


class TracingRecorder:
    """A fake CudaGraphRecorder. Each replay calls the function and must match the first trace."""

    get_rng_state = staticmethod(torch.get_rng_state)
    set_rng_state = staticmethod(torch.set_rng_state)
    use_capture_stream = staticmethod(nullcontext)

    def __init__(self, _device):
        pass

    def capture(self, function):
        traces = []

        def replay():
            with pytest.MonkeyPatch.context() as patch, OperatorTrace() as trace:
                for method in ("tolist", "numpy", "cpu"):  # on a CPU these dispatch nothing
                    patch.setattr(torch.Tensor, method, None)
                outputs = function()
            traces.append(trace.calls)
            for captured, replayed in zip(traces[0], traces[-1], strict=True):
                assert captured == replayed, "the operator calls differ"
            return outputs

        return replay


@pytest.fixture(autouse=True)
def use_tracing_recorder(monkeypatch):
    monkeypatch.setattr(cuda_graph, "CudaGraphRecorder", TracingRecorder)


def run_steps(model, data, step_count=5, sizes=(3, 2), prepare=lambda train_step: None):
    """Run `step_count` steps, varying the examples, the batch size and the learning rate."""
    train_step = TrainStep(model, 20)
    prepare(train_step)
    for step, size in zip(range(step_count), itertools.cycle(sizes)):
        train_step.run_step(
            step, [make_batch_indices(task_data, size, start=step) for task_data in data.values()]
        )
    return train_step


def assert_replayed(train_step):
    graphs = train_step.graph_runner.graphs
    replayed = {name for (name, _), graph in graphs.items() if graph.replay_count}
    assert replayed == {"forward_backward", "update_weights"}


@pytest.mark.parametrize(("name", "settings"), ALL_CASES.values(), ids=ALL_CASES)
def test_operator_trace_repeats_for_every_kind(dropout_checkpoint, name, settings):
    model, data = build_model_and_data(
        dropout_checkpoint, STATIC_RUNTIME, hidden_dropout_prob=0.1, **settings
    )
    attach_feature_caches(model, list(data.values()), "", SINGLE_PROCESS)
    fill_feature_caches(model, list(data.values()), SINGLE_PROCESS, lambda *_: None)
    assert_replayed(run_steps(model, {name: data[name]}))


@pytest.mark.parametrize(
    "settings",
    [
        {"lora_rank": 2},
        {"weight_average": 0.9},
        {"loss_weights": "uncertainty"},
        {"pcgrad": True},
        {"grad_accum": 2},
        {"option": "pretrain", "task_batches": "mixed"},
    ],
    ids=str,
)
def test_operator_trace_repeats_for_every_method(dropout_checkpoint, settings):
    assert_replayed(
        run_steps(*build_model_and_data(dropout_checkpoint, STATIC_RUNTIME, **settings))
    )


def test_operator_trace_repeats_for_mixed_batch(dropout_checkpoint):
    model, data = build_model_and_data(
        dropout_checkpoint, STATIC_RUNTIME, tasks=f"{MIXED_TASKS},{write_task_variants()}"
    )
    assert_replayed(run_steps(model, data, step_count=6, sizes=[1]))


@pytest.mark.parametrize("settings", [{}, {"lora_rank": 2}, {"grad_accum": 2}], ids=str)
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_operator_trace_repeats_in_half_precision(dropout_checkpoint, precision, settings):
    runtime = Runtime(torch.device("cpu"), precision, cuda_graphs=True)
    assert_replayed(
        run_steps(*build_model_and_data(dropout_checkpoint, runtime, tasks="sst", **settings))
    )


def test_operator_trace_repeats_for_modernbert(modernbert_checkpoint):
    runtime = Runtime(torch.device("cpu"), "bf16", cuda_graphs=True)
    assert_replayed(run_steps(*build_model_and_data(modernbert_checkpoint, runtime)))


def test_operator_trace_rejects_python_float_lr(dropout_checkpoint):
    model, data = build_model_and_data(dropout_checkpoint, STATIC_RUNTIME)
    train_step = TrainStep(model, 20)
    with pytest.raises(AssertionError, match="the operator calls differ"):
        for step in range(3):
            for group in train_step.state.optimizer.param_groups:
                group["lr"] = 1e-4 * train_step.get_lr_factor(step)
            train_step.run_step(step, [make_batch_indices(data["sst"], 3)])


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda outputs: outputs / outputs.max().item(), "reads from the device"),
        (lambda outputs: outputs[outputs > 0], "data-dependent shape"),
        (lambda outputs: outputs * torch.tensor([2.0]), "copies from the host"),
    ],
)
def test_operator_trace_rejects_loss_with_host_transfer(dropout_checkpoint, transform, message):
    model, data = build_model_and_data(dropout_checkpoint, STATIC_RUNTIME, tasks="sst")
    data["sst"].task.loss = lambda outputs, _: (transform(outputs).sum(), len(outputs))
    with pytest.raises(AssertionError, match=message):
        run_steps(model, data)


def get_fallback_messages(caplog):
    return [message for message in caplog.messages if "without CUDA graphs" in message]


def test_smart_runs_eagerly_and_logs_reason(dropout_checkpoint, caplog):
    caplog.set_level(logging.INFO)
    model, data = build_model_and_data(dropout_checkpoint, STATIC_RUNTIME, smart=1.0)
    assert not run_steps(model, data, step_count=2).graph_runner.graphs
    (message,) = get_fallback_messages(caplog)
    assert "--smart" in message


@pytest.mark.parametrize("grad_accum", [1, 2])
@pytest.mark.parametrize("failing_capture", [0, 1, 2])
@pytest.mark.parametrize("fault", ["error", "repeated", "wrong seed"])
def test_failed_capture_restores_state_and_continues_eagerly(
    dropout_checkpoint, monkeypatch, caplog, fault, failing_capture, grad_accum
):
    def train_and_get_state(prepare=lambda _: None):
        model, data = build_model_and_data(
            dropout_checkpoint, STATIC_RUNTIME, grad_accum=grad_accum, weight_average=0.5, lr=1e-2
        )
        train_step = run_steps(model, data, step_count=3, sizes=[2, 9], prepare=prepare)
        return train_step.state.state_dict()

    def capture(_recorder, function):
        if next(capture_indices) < failing_capture:
            return function
        if fault == "error":
            function()
            raise CaptureError("it failed")
        if fault == "repeated":
            return lambda: (function(), function())[1]
        return lambda: (torch.manual_seed(0), function())[1]

    expected = train_and_get_state(
        lambda train_step: setattr(train_step.graph_runner, "enabled", False)
    )
    caplog.set_level(logging.INFO)
    capture_indices = itertools.count()
    monkeypatch.setattr(TracingRecorder, "capture", capture)
    assert compute_relative_error(train_and_get_state(), expected) == 0
    assert len(get_fallback_messages(caplog)) == 1


def test_periodic_check_detects_changed_python_value(dropout_checkpoint, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    model, data = build_model_and_data(dropout_checkpoint, STATIC_RUNTIME, tasks="sst")
    task = data["sst"].task
    weights = {"current": 1.0}
    task.loss = lambda outputs, _: (weights.get("captured", weights["current"]) * outputs.sum(), 3)

    def capture(_recorder, function):
        captured = weights["current"]

        def replay():
            with pytest.MonkeyPatch.context() as patch:
                patch.setitem(weights, "captured", captured)
                return function()

        return replay

    monkeypatch.setattr(TracingRecorder, "capture", capture)
    monkeypatch.setattr("multitask_bert.training.step.GRAPH_CHECK_INTERVAL", 2)
    train_step = TrainStep(model, 10)
    for step in range(4):
        assert train_step.graph_runner.enabled
        train_step.run_step(step, [make_batch_indices(data["sst"], 3)])
        weights["current"] = 2.0
    assert "a replay differs" in get_fallback_messages(caplog)[0]


def test_shapes_beyond_graph_limit_run_eagerly(dropout_checkpoint, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    monkeypatch.setattr(cuda_graph, "MAX_GRAPHS", 2)
    train_step = run_steps(*build_model_and_data(dropout_checkpoint, STATIC_RUNTIME), sizes=[1, 9])
    assert_replayed(train_step)
    assert len(train_step.graph_runner.graphs) == 2
    assert len(get_fallback_messages(caplog)) == 1
