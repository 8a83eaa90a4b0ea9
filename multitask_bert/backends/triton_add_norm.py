"""`bert.AddNorm` as one kernel per direction, with activations in half precision."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from bert import AddNorm
from multitask_bert.backends.triton_dropout import compute_keep_mask, draw_seed

BACKWARD_ROWS = 8  # per program, which writes one partial sum of the parameter gradients


class FusedAddNorm(AddNorm):
    def forward(self, x: Tensor, residual: Tensor) -> Tensor:  # type: ignore[override]
        dropout = float(self.dropout.p) if self.training else 0.0
        inputs = x.contiguous(), residual.to(x.dtype).contiguous()
        is_training = torch.is_grad_enabled()
        return AddNormFunction.apply(
            *inputs, self.weight, self.bias, self.eps, dropout, is_training
        )


class AddNormFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        residual: Tensor,
        weight: Tensor,
        bias: Tensor,
        eps: float,
        dropout: float,
        is_training: bool,
    ) -> Tensor:
        row_count, hidden_size = x.shape
        seed = draw_seed(dropout, x.device)
        output = torch.empty_like(x)
        normalized = torch.empty_like(x) if is_training else output
        inverse_std = x.new_empty(row_count, dtype=torch.float32)
        ctx.constants = hidden_size, triton.next_power_of_2(hidden_size), dropout
        pointers = x, residual, weight, bias, seed, output, normalized, inverse_std
        add_norm_forward_kernel[(row_count,)](*pointers, eps, *ctx.constants, is_training)
        ctx.save_for_backward(normalized, inverse_std, weight, seed)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        row_count, hidden_size = gradient.shape
        gradient = gradient.contiguous()
        program_count = triton.cdiv(row_count, BACKWARD_ROWS)
        x_gradient = torch.empty_like(gradient)
        residual_gradient = torch.empty_like(gradient)
        partial_sums = gradient.new_empty(program_count, 2, hidden_size, dtype=torch.float32)
        pointers = gradient, *ctx.saved_tensors, x_gradient, residual_gradient, partial_sums
        add_norm_backward_kernel[(program_count,)](
            *pointers, row_count, *ctx.constants, BACKWARD_ROWS, num_warps=8
        )
        weight_gradient, bias_gradient = partial_sums.sum(0)
        return x_gradient, residual_gradient, weight_gradient, bias_gradient, None, None, None


@triton.jit
def add_norm_forward_kernel(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    seed: tl.tensor,
    output: tl.tensor,
    normalized: tl.tensor,
    inverse_std: tl.tensor,
    eps: tl.tensor,
    H: tl.constexpr,
    BLOCK: tl.constexpr,
    DROPOUT: tl.constexpr,
    IS_TRAINING: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    columns = tl.arange(0, BLOCK)
    mask = columns < H
    offsets = row * H + columns
    values = tl.load(x + offsets, mask, other=0.0).to(tl.float32)
    if DROPOUT > 0:
        keep = compute_keep_mask(tl.load(seed), row, columns, DROPOUT)
        values = tl.where(keep, values * (1 / (1 - DROPOUT)), 0.0)
    values += tl.load(residual + offsets, mask, other=0.0).to(tl.float32)
    centered = tl.where(mask, values - tl.sum(values) / H, 0.0)
    scale = tl.rsqrt(tl.sum(centered * centered) / H + eps)
    values = centered * scale
    if IS_TRAINING:
        tl.store(normalized + offsets, values, mask)
        tl.store(inverse_std + row, scale)
    values = values * tl.load(weight + columns, mask) + tl.load(bias + columns, mask)
    tl.store(output + offsets, values, mask)


@triton.jit(do_not_specialize=["row_count"])
def add_norm_backward_kernel(
    gradient: tl.tensor,
    normalized: tl.tensor,
    inverse_std: tl.tensor,
    weight: tl.tensor,
    seed: tl.tensor,
    x_gradient: tl.tensor,
    residual_gradient: tl.tensor,
    partial_sums: tl.tensor,
    row_count: tl.tensor,
    H: tl.constexpr,
    BLOCK: tl.constexpr,
    DROPOUT: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, BLOCK)
    mask = (rows < row_count) & (columns[None, :] < H)
    offsets = rows * H + columns[None, :]
    upstream = tl.load(gradient + offsets, mask, other=0.0).to(tl.float32)
    values = tl.load(normalized + offsets, mask, other=0.0).to(tl.float32)
    partial_sums += tl.program_id(0) * 2 * H + columns
    tl.store(partial_sums, tl.sum(upstream * values, 0), columns < H)
    tl.store(partial_sums + H, tl.sum(upstream, 0), columns < H)
    upstream *= tl.load(weight + columns, columns < H, other=0.0)[None, :]
    projection = tl.sum(upstream, 1)[:, None] + values * tl.sum(upstream * values, 1)[:, None]
    result = (upstream - projection / H) * tl.load(inverse_std + rows, rows < row_count, other=0.0)
    tl.store(residual_gradient + offsets, result, mask)
    if DROPOUT > 0:
        keep = compute_keep_mask(tl.load(seed), rows, columns[None, :], DROPOUT)
        result = tl.where(keep, result * (1 / (1 - DROPOUT)), 0.0)
    tl.store(x_gradient + offsets, result, mask)
