"""Mixed-task batches, with the CPU's kernels and with the static shapes of a CUDA graph."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import (
    ALL_CASES,
    MIXED_TASKS,
    build_model_and_data,
    compute_gradients,
    compute_relative_error,
    make_batch_indices,
    make_padded_inputs,
    select_by_prefix,
    write_task_variants,
)

from bert import BertModel, PackedSequences
from multitask_bert.backends.device import Runtime
from multitask_bert.backends.row_attention import RowPackedSequences
from multitask_bert.data.batching import get_lengths
from multitask_bert.training.step import TrainStep

STATIC_RUNTIME = Runtime(torch.device("cpu"), cuda_graphs=True)


def build_eager_step(model):
    train_step = TrainStep(model.eval(), 10)
    train_step.graph_runner.enabled = False
    return train_step


@pytest.mark.parametrize("runtime", [None, STATIC_RUNTIME], ids=["dynamic", "static"])
@pytest.mark.parametrize("grad_accum", [1, 3])
@pytest.mark.parametrize("settings", [{}, {"pooling": "cls"}, {"pair_encoding": "concat"}], ids=str)
def test_mixed_gradient_is_weighted_mean_of_task_gradients(
    tiny_checkpoint, runtime, grad_accum, settings
):
    tasks = f"{MIXED_TASKS},{write_task_variants()}"
    model, data = build_model_and_data(tiny_checkpoint, tasks=tasks, **settings)
    sizes = dict(zip(data, itertools.cycle([5, 1, 2, 7, 3])))
    separate_step = build_eager_step(model)
    expected = {}
    for name, size in sizes.items():
        task_gradients = compute_gradients(separate_step, make_batch_indices(data[name], size))
        for key, value in task_gradients.items():
            expected[key] = expected.get(key, 0) + value * size / sum(sizes.values())
    model, data = build_model_and_data(
        tiny_checkpoint, runtime, tasks=tasks, grad_accum=grad_accum, **settings
    )
    actual = compute_gradients(
        build_eager_step(model),
        *(make_batch_indices(data[name], size) for name, size in sizes.items()),
    )
    for prefix in ["bert.", *(f"heads.task_{name}." for name in data)]:
        error = compute_relative_error(
            select_by_prefix(actual, prefix), select_by_prefix(expected, prefix)
        )
        assert error < 1e-5


def test_mixed_batch_takes_one_encoder_pass(tiny_checkpoint, monkeypatch):
    calls = []
    encode = BertModel.encode
    monkeypatch.setattr(BertModel, "encode", lambda *args: calls.append(1) or encode(*args))
    model, data = build_model_and_data(tiny_checkpoint, tasks=MIXED_TASKS)
    TrainStep(model, 1).run_step(
        0, [make_batch_indices(task_data, 2) for task_data in data.values()]
    )
    assert len(calls) == 1


@pytest.mark.parametrize(("name", "settings"), ALL_CASES.values(), ids=ALL_CASES)
def test_static_shapes_preserve_gradients_and_metrics(tiny_checkpoint, name, settings):
    gradients = []
    totals = []
    for runtime in (None, STATIC_RUNTIME):
        model, data = build_model_and_data(tiny_checkpoint, runtime, **settings)
        train_step = build_eager_step(model)
        gradients.append(compute_gradients(train_step, make_batch_indices(data[name], 5)))
        totals += train_step.compute_gradients(0, [make_batch_indices(data[name], 5)])
    assert train_step.collator.accepts_padding == {name: True}
    assert compute_relative_error(*gradients) < 1e-5
    assert totals[0].names == totals[1].names
    torch.testing.assert_close(totals[0].values, totals[1].values, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("customization", ["loss", "mean loss", "head"])
def test_collator_does_not_pad_for_padding_dependent_user_code(tiny_checkpoint, customization):
    gradients = []
    for runtime in (None, STATIC_RUNTIME):
        model, data = build_model_and_data(tiny_checkpoint, runtime, tasks="sst")
        if customization == "loss":
            data["sst"].task.loss = lambda outputs, _: (outputs.square().sum(), len(outputs))
        elif customization == "mean loss":  # repeated examples barely change its value
            data["sst"].task.loss = lambda outputs, _: (outputs.exp().mean(), 1)
        else:
            model.get_head("sst").dropout = torch.nn.BatchNorm1d(32)
        train_step = build_eager_step(model)
        model.train()
        gradients.append(compute_gradients(train_step, make_batch_indices(data["sst"], 5)))
    assert train_step.collator.accepts_padding == {"sst": False}
    assert compute_relative_error(*gradients) < 1e-4


def test_smart_gradient_does_not_depend_on_unused_slots(tiny_checkpoint):
    gradients = []
    for batch_size in (4, 32):
        model, data = build_model_and_data(
            tiny_checkpoint, STATIC_RUNTIME, smart=100.0, batch_size=batch_size
        )
        gradients.append(compute_gradients(TrainStep(model, 1), make_batch_indices(data["sst"], 4)))
    assert compute_relative_error(*gradients) < 1e-5


@given(st.lists(st.integers(1, 150), min_size=1, max_size=12), st.integers(0, 70))
def test_row_packed_attention_matches_reference(lengths, padding_count):
    tokens = PackedSequences.from_padded(*make_padded_inputs(lengths))
    token_count = sum(lengths)
    rows = RowPackedSequences.from_packed(tokens.append_padding(padding_count), get_lengths(tokens))
    qkv = torch.randn(token_count + padding_count, 3, 2, 4, requires_grad=True)
    results = [rows.attend(qkv, 0.0)[:token_count], tokens.attend(qkv[:token_count], 0.0)]
    torch.testing.assert_close(*results)
    upstream = torch.randn(token_count, 2, 4)
    torch.testing.assert_close(
        *(torch.autograd.grad(result, qkv, upstream)[0] for result in results)
    )


def test_weight_decay_skips_unused_parameters_and_biases(tiny_checkpoint):
    model, data = build_model_and_data(tiny_checkpoint, tasks="sst", weight_decay=10)
    pooler = model.bert.pooler.weight.clone()
    train_step = TrainStep(model, 1)
    train_step.run_step(0, [make_batch_indices(data["sst"], 4)])
    assert torch.equal(model.bert.pooler.weight, pooler)
    for group, parameters in train_step.state.groups.items():
        assert all(
            (parameter.ndim > 1) == (group.weight_decay == 10) for parameter in parameters.values()
        )


@pytest.mark.parametrize("runtime", [None, STATIC_RUNTIME], ids=["dynamic", "static"])
def test_idle_head_keeps_its_own_step_count(tiny_checkpoint, runtime):
    model, data = build_model_and_data(tiny_checkpoint, runtime)
    train_step = build_eager_step(model)
    for step, names in enumerate([("sst", "sts"), ("sst",), ("sst",)]):
        train_step.run_step(step, [make_batch_indices(data[name], 2) for name in names])
    state = train_step.state.state_dict()
    assert [state[f"t/heads.task_{name}.output.weight"] for name in data] == [3, 0, 1]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"warmup_ratio": 0.5}, [0.5, 1, 1, 0.5]),
        ({"warmup_ratio": 0.0, "schedule": "cosine"}, [1, 0.8536, 0.5, 0.1464]),
        ({"recipe": "baseline"}, [1, 1, 1, 1]),
    ],
    ids=str,
)
def test_lr_factor_follows_schedule_settings(tiny_checkpoint, settings, expected):
    train_step = TrainStep(build_model_and_data(tiny_checkpoint, tasks="sst", **settings)[0], 4)
    assert list(map(train_step.get_lr_factor, range(4))) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("max_grad_norm", [0.0, 0.01])
def test_max_grad_norm_bounds_applied_gradient(tiny_checkpoint, max_grad_norm):
    model, data = build_model_and_data(tiny_checkpoint, tasks="sst", max_grad_norm=max_grad_norm)
    train_step = TrainStep(model, 1)
    batches = [make_batch_indices(data["sst"], 2)]
    train_step.compute_gradients(0, batches)
    unclipped_norm = float(train_step.state.flat.gradients.norm())
    train_step.run_step(0, batches)
    applied_norm = float(train_step.state.moments["m"].norm()) / (1 - 0.9)
    assert applied_norm == pytest.approx(max_grad_norm or unclipped_norm, rel=1e-3)
