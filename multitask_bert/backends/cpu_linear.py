"""CPU linear layers: trainable, prepacked and int8-quantized.

With AVX-512, matrix multiplications use oneDNN: torch's fp32 kernels do not use AVX-512 on AMD
CPUs, and take twice as long. Without AVX-512, torch's kernels are faster.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from multitask_bert.backends.buffers import RedirectGradient, get_cast_copy, get_gradient_buffer

USE_ONEDNN = (
    torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
)


def has_bf16() -> bool:
    """Return whether the CPU multiplies bf16 natively. Emulated bf16 is slower than fp32."""
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def has_int8() -> bool:
    """Return whether oneDNN can use VNNI, without which its int8 accumulators overflow."""
    return USE_ONEDNN and torch.cpu._is_vnni_supported()


def run_onednn_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, gelu: bool = False
) -> Tensor:
    post_op: tuple[str, list[float], str] = ("gelu", [], "none") if gelu else ("none", [], "")
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, *post_op)


class OneDnnLinearFunction(torch.autograd.Function):
    """`F.linear` through oneDNN."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return run_onednn_linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        def matmul(a: Tensor, b: Tensor) -> Tensor:  # in bf16, torch already uses oneDNN
            return run_onednn_linear(a, b.T) if a.dtype == torch.float32 else a @ b

        x, weight = ctx.saved_tensors
        input_gradient = matmul(gradient, weight) if ctx.needs_input_grad[0] else None
        weight_gradient = matmul(gradient.T, x) if ctx.needs_input_grad[1] else None
        return input_gradient, weight_gradient, gradient.sum(0) if ctx.needs_input_grad[2] else None


class PrepackedLinear(nn.Module):
    """An inference-only linear layer, with weights reordered once into oneDNN's memory layout."""

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, gelu: bool) -> None:
        super().__init__()
        self.weight = torch.ops.mkldnn._reorder_linear_weight(weight.to(dtype), 512)
        self.bias = None if bias is None else bias.to(dtype)
        self.dtype = dtype
        self.gelu = gelu

    def forward(self, x: Tensor) -> Tensor:
        return run_onednn_linear(x.to(self.dtype), self.weight, self.bias, self.gelu)


def quantize_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return int8 values and one scale per row, so that no token's result depends on another."""
    magnitudes = x.abs()
    # Dividing by 127 could round a value out of the int8 range.
    scale = magnitudes.amax(1, keepdim=True).clamp_(min=1e-12) / 126
    return torch.div(x, scale, out=magnitudes).round_().to(torch.int8), scale


class QuantizedLinear(nn.Module):
    """An inference-only linear layer, with int8 weights and dynamically quantized inputs."""

    def __init__(self, weight: Tensor, bias: Tensor, dtype: torch.dtype, gelu: bool) -> None:
        super().__init__()
        quantized, scale = quantize_rows(weight)
        prepacked = torch.ops.onednn.qlinear_prepack(quantized, [512, weight.shape[1]])
        self.weight = prepacked, scale[:, 0], torch.zeros(len(scale), dtype=torch.int32)
        self.bias = bias.to(dtype)
        self.gelu = gelu

    def forward(self, x: Tensor) -> Tensor:
        quantized, scale = quantize_rows(x.to(self.bias.dtype))
        unsigned = quantized.view(torch.uint8).bitwise_xor_(128)  # only unsigned inputs are fast
        y = torch.ops.onednn.qlinear_pointwise(
            unsigned, 1.0, 128, *self.weight, None, 1.0, 0, self.bias.dtype, "none", [], ""
        )
        torch.addcmul(self.bias, y, scale, out=y)
        return torch.ops.aten.gelu_(y) if self.gelu else y


class CpuLinear(nn.Module):
    """A linear layer with an optional GELU. It computes with a `dtype` copy of its fp32 weights."""

    def __init__(self, linear: nn.Linear, dtype: torch.dtype, int8: bool, gelu: bool) -> None:
        super().__init__()
        self.weight = linear.weight
        self.bias = linear.bias
        self.dtype = dtype
        self.gelu = gelu
        self.use_onednn = USE_ONEDNN and (dtype == torch.float32 or has_bf16())
        self.prepacked_class: Any = QuantizedLinear if int8 else PrepackedLinear
        # At most one entry, keyed by the version counters of the weight and the bias.
        self.prepacked_modules: dict[tuple[int, ...], nn.Module] = {}

    def forward(self, x: Tensor) -> Tensor:
        needs_gradient = torch.is_grad_enabled() and any(
            tensor.requires_grad for tensor in (x, *self.parameters())
        )
        if self.use_onednn and not needs_gradient:
            return self.get_prepacked_module()(x)
        if self.weight.requires_grad:
            self.prepacked_modules.clear()
        cast_weight = get_cast_copy(self.weight, self.dtype)
        weight = RedirectGradient.apply(self.weight, cast_weight, self.accumulate_gradient)
        linear_fn: Any = OneDnnLinearFunction.apply if self.use_onednn else F.linear
        bias = None if self.bias is None else self.bias.to(self.dtype)
        y = linear_fn(x.to(self.dtype), weight, bias)
        return F.gelu(y) if self.gelu else y

    def get_prepacked_module(self) -> nn.Module:
        version = tuple(parameter._version for parameter in self.parameters())
        if version not in self.prepacked_modules:
            bias = None if self.bias is None else self.bias.detach()
            module = self.prepacked_class(self.weight.detach(), bias, self.dtype, self.gelu)
            self.prepacked_modules = {version: module}
        return self.prepacked_modules[version]

    def accumulate_gradient(self, gradient: Tensor) -> None:
        if self.weight.grad is None:
            self.weight.grad = get_gradient_buffer(self.weight).copy_(gradient)
        else:
            self.weight.grad.add_(gradient)
