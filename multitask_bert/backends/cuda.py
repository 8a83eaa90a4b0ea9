"""The half-precision CUDA linear layer, and module replacement for CUDA."""

import warnings
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bert import AddNorm, Linear
from multitask_bert.backends.buffers import BufferedEmbedding, get_cast_copy, get_gradient_buffer
from multitask_bert.encoders import NATIVE_EMBEDDINGS, NATIVE_LAYERS

TRITON_HEAD_SIZES = (16, 32, 64, 128)


@cache
def has_triton() -> bool:
    """Return whether Triton can launch kernels, for which it needs a C compiler and Python.h."""
    try:
        from triton.runtime import driver

        driver.active.get_current_target()
    except Exception:  # ImportError, RuntimeError or the compiler's CalledProcessError
        return False
    return True


class LinearFunction(torch.autograd.Function):
    """`F.linear` on the cast copies, which writes fp32 gradients into the gradient buffers."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.parameters = weight, bias
        ctx.save_for_backward(x if weight.requires_grad else None)
        cast_bias = None if bias is None else get_cast_copy(bias, x.dtype)
        return F.linear(x, get_cast_copy(weight, x.dtype), cast_bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, None, None]:
        (x,) = ctx.saved_tensors
        weight, bias = ctx.parameters
        if is_gradient_requested(ctx, 1):
            if weight.grad is None:
                weight.grad = get_gradient_buffer(weight)
                torch.mm(gradient.T, x, out_dtype=torch.float32, out=weight.grad)
            else:
                weight.grad.add_(torch.mm(gradient.T, x, out_dtype=torch.float32))
        if bias is not None and is_gradient_requested(ctx, 2):
            if bias.grad is None:
                bias.grad = get_gradient_buffer(bias)
                torch.sum(gradient, 0, dtype=torch.float32, out=bias.grad)
            else:
                bias.grad.add_(gradient.sum(0, dtype=torch.float32))
        if not ctx.needs_input_grad[0]:
            return None, None, None
        return gradient @ get_cast_copy(weight, gradient.dtype), None, None


def is_gradient_requested(ctx: Any, input_index: int) -> bool:
    """Return False for a frozen input, and for one that a `torch.autograd.grad` call omits."""
    node = ctx.next_functions[input_index][0]
    return node is not None and torch._C._will_engine_execute_node(node)


class CudaLinear(nn.Module):
    def __init__(self, linear: Linear, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = linear.weight
        self.bias = linear.bias
        self.activation = linear.activation
        self.dtype = dtype

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(LinearFunction.apply(x.to(self.dtype), self.weight, self.bias))


def replace_cuda_modules(model: nn.Module, dtype: torch.dtype, use_triton: bool) -> None:
    """Replace the modules in place. The parameters and their names are unchanged."""
    # ELMo's LSTM weights are views of the optimizer's buffer, so cuDNN copies them in each call.
    warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous")
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(parent, NATIVE_EMBEDDINGS) and type(child) is nn.Embedding:
                setattr(parent, name, BufferedEmbedding(child))
            elif (
                isinstance(parent, NATIVE_LAYERS)
                and type(child) is Linear
                and dtype != torch.float32
            ):
                setattr(parent, name, CudaLinear(child, dtype))
            elif type(child) is AddNorm and use_triton:
                from multitask_bert.backends.triton_add_norm import FusedAddNorm

                child.__class__ = FusedAddNorm


def cast_linear_layers(model: nn.Module) -> None:
    """Keep only each linear layer's half-precision weights, for inference."""
    for module in model.modules():
        if isinstance(module, CudaLinear):
            module.to(module.dtype)
