"""The private torch calls in `multitask_bert/backends`, each against its public equivalent.

`TritonAdamW`'s `_foreach_add_` is tested in test_triton.py.
"""

import platform
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from multitask_bert.backends import cpu_linear, cuda
from multitask_bert.backends.buffers import get_cast_copy
from multitask_bert.backends.flat_parameters import FlatParameters

needs_onednn = pytest.mark.skipif(
    platform.machine() not in ("x86_64", "AMD64"), reason="needs oneDNN on an x86 CPU"
)


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture
def cpu_flags():
    if platform.system() != "Linux":
        pytest.skip("needs /proc/cpuinfo")
    return set(Path("/proc/cpuinfo").read_text().split())


def test_has_bf16_matches_proc_cpuinfo(cpu_flags):
    assert cpu_linear.has_bf16() == bool(cpu_flags & {"avx512_bf16", "amx_tile"})


@pytest.mark.parametrize("has_onednn", [False, True])
def test_has_int8_matches_proc_cpuinfo(cpu_flags, monkeypatch, has_onednn):
    monkeypatch.setattr(cpu_linear, "USE_ONEDNN", has_onednn)
    assert cpu_linear.has_int8() == (has_onednn and "avx512_vnni" in cpu_flags)


@needs_onednn
@pytest.mark.parametrize("gelu", [False, True])
def test_onednn_linear_matches_functional_linear(gelu):
    """`_linear_pointwise`, with a dense weight and with one from `_reorder_linear_weight`."""
    inputs = torch.randn(5, 24)
    weight = torch.randn(8, 24) / 3
    bias = torch.randn(8)
    expected = F.linear(inputs, weight, bias)
    if gelu:
        expected = F.gelu(expected)
    torch.testing.assert_close(cpu_linear.run_onednn_linear(inputs, weight, bias, gelu), expected)
    layer = cpu_linear.PrepackedLinear(weight, bias, torch.float32, gelu)
    torch.testing.assert_close(layer(inputs), expected)


@needs_onednn
@pytest.mark.parametrize("gelu", [False, True])
def test_quantized_linear_matches_functional_linear_of_dequantized_values(gelu):
    """`qlinear_prepack`, `qlinear_pointwise` and `aten.gelu_`."""

    def round_to_int8(values):
        quantized, scale = cpu_linear.quantize_rows(values)
        return quantized * scale

    inputs = torch.randn(5, 64)
    weight = torch.randn(8, 64) / 4
    bias = torch.randn(8)
    if not cpu_linear.has_int8():  # without VNNI, the int16 sum of two adjacent products overflows
        weight[:, ::2] = 0
    expected = F.linear(round_to_int8(inputs), round_to_int8(weight), bias)
    if gelu:
        expected = F.gelu(expected)
    layer = cpu_linear.QuantizedLinear(weight, bias, torch.float32, gelu)
    torch.testing.assert_close(layer(inputs), expected)


def test_cast_copy_refreshes_only_after_in_place_change():
    """`Tensor._version` must count in-place operations and `increment_version` calls."""
    parameter = nn.Parameter(torch.randn(6))
    assert torch.equal(get_cast_copy(parameter, torch.bfloat16), parameter.bfloat16())
    with torch.no_grad():
        parameter.mul_(3)
    cached = parameter.bfloat16()
    assert torch.equal(get_cast_copy(parameter, torch.bfloat16), cached)
    parameter.data.add_(1)  # autograd does not track this change
    assert torch.equal(get_cast_copy(parameter, torch.bfloat16), cached)
    torch.autograd.graph.increment_version(parameter)
    assert torch.equal(get_cast_copy(parameter, torch.bfloat16), parameter.bfloat16())


@needs_onednn
@pytest.mark.parametrize("changed_name", ["weight", "bias"])
@torch.no_grad()
def test_cpu_linear_repacks_only_after_in_place_change(monkeypatch, changed_name):
    monkeypatch.setattr(cpu_linear, "USE_ONEDNN", True)
    reference = nn.Linear(24, 8)
    layer = cpu_linear.CpuLinear(reference, torch.float32, int8=False, gelu=False)
    prepacked = layer.get_prepacked_module()
    assert layer.get_prepacked_module() is prepacked
    reference.get_parameter(changed_name).add_(1)
    assert layer.get_prepacked_module() is not prepacked
    inputs = torch.randn(5, 24)
    torch.testing.assert_close(layer(inputs), reference(inputs))


def make_flat_parameters(cast_dtype=None):
    """Return two groups. The first spans several chunks of `compute_gradient_norms`."""
    groups = [
        {"weight": nn.Parameter(torch.randn(50, 50)), "unused": nn.Parameter(torch.randn(7))},
        {"bias": nn.Parameter(torch.randn(50))},
    ]
    return FlatParameters(groups, cast_dtype)


@pytest.mark.parametrize("accumulate", [False, True])
def test_flat_parameters_gradients_match_autograd(accumulate):
    """`_foreach_copy_` and `_foreach_zero_`."""

    def compute_loss():
        return (flat.parameters["weight"] + flat.parameters["bias"]).sin().sum()

    flat = make_flat_parameters()
    parameters = list(flat.parameters.values())
    gradients = torch.autograd.grad(compute_loss(), parameters, materialize_grads=True)
    expected = dict(zip(flat.parameters, gradients, strict=True))
    flat.gradients.fill_(3)  # left by an earlier backward pass
    if accumulate:
        expected = {name: gradient + 3 for name, gradient in expected.items()}
    flat.begin_backward(accumulate)
    compute_loss().backward()
    flat.end_backward()
    torch.testing.assert_close(flat.view_by_name(flat.gradients), dict(expected))


@pytest.mark.parametrize("is_active", [[True, True], [False, True]], ids=str)
def test_flat_parameters_gradient_norms_match_vector_norm(is_active):
    """`_foreach_norm`, which runs when all groups are active."""
    flat = make_flat_parameters()
    gradients = flat.view_by_name(flat.gradients)
    for gradient in gradients.values():
        gradient.normal_()
    norms = []
    for group in flat.groups:
        group_gradient = torch.cat([gradients[name].flatten() for name in group])
        norms.append(torch.linalg.vector_norm(group_gradient))
    flat.select_groups(is_active)
    expected = torch.stack(norms) * torch.tensor(is_active)
    torch.testing.assert_close(flat.compute_gradient_norms(), expected)


def test_flat_parameters_mark_modified_refreshes_cast_copies():
    flat = make_flat_parameters(torch.bfloat16)
    flat.weights.add_(1)
    flat.mark_modified()
    for parameter in flat.parameters.values():
        assert torch.equal(parameter.cast_copy, parameter.bfloat16())
    flat.cast_weights.zero_()  # shows whether `get_cast_copy` casts a second time
    for parameter in flat.parameters.values():
        assert not get_cast_copy(parameter, torch.bfloat16).any()


@pytest.mark.parametrize("requested_indices", [[0], [1], [2], [0, 1, 2]], ids=str)
def test_cuda_linear_function_computes_only_requested_gradients(requested_indices):
    """`_will_engine_execute_node` must select the inputs that autograd does for `F.linear`."""
    values = torch.randn(5, 24), torch.randn(8, 24), torch.randn(8)
    gradients = []
    for linear in (cuda.LinearFunction.apply, F.linear):
        inputs = [value.clone().requires_grad_() for value in values]
        linear(*inputs).sin().sum().backward(inputs=[inputs[index] for index in requested_indices])
        gradients.append([tensor.grad for tensor in inputs])
    torch.testing.assert_close(*gradients)


@pytest.mark.skipif(torch.version.cuda is None, reason="needs a CUDA build of torch")
def test_abort_capture_allocator_functions_exist():
    """They have no public equivalent. The `event` fault in test_gpu.py executes them."""
    assert callable(torch._C._cuda_endAllocateToPool)
    assert callable(torch._C._cuda_releasePool)
