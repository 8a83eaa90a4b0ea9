"""Each parameter's reusable gradient buffer and its copy in the compute dtype.

Both are attributes of the parameter, allocated on first use. `FlatParameters` replaces them with
views of its flat buffers, so that layers write where the optimizer reads.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


def get_gradient_buffer(parameter: Any) -> Tensor:
    if not hasattr(parameter, "gradient_buffer"):
        parameter.gradient_buffer = torch.empty_like(parameter)
    return parameter.gradient_buffer


def get_cast_copy(parameter: Any, dtype: torch.dtype) -> Tensor:
    """Return the parameter's value in `dtype`. It is cast again only after an in-place change."""
    if parameter.dtype == dtype:
        return parameter.detach()
    if not hasattr(parameter, "cast_copy"):
        parameter.cast_copy = torch.empty_like(parameter, dtype=dtype)
    if getattr(parameter, "cast_version", None) != parameter._version:
        parameter.cast_copy.copy_(parameter.detach())
        parameter.cast_version = parameter._version
    return parameter.cast_copy


class RedirectGradient(torch.autograd.Function):
    """Compute with `value` in place of `weight`, and pass its gradient to `accumulate`.

    The weight gradient then stays in one buffer. Allocating it in each step fragments the heap.
    """

    @staticmethod
    def forward(
        ctx: Any, weight: Tensor, value: Tensor, accumulate: Callable[[Tensor], None]
    ) -> Tensor:
        ctx.accumulate = accumulate
        return value.view_as(value)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, None]:
        ctx.accumulate(gradient)
        return None, None, None


class BufferedEmbedding(nn.Module):
    """`nn.Embedding` that adds its gradient rows directly into the gradient buffer."""

    def __init__(self, embedding: nn.Embedding) -> None:
        super().__init__()
        self.weight = embedding.weight
        self.num_embeddings = embedding.num_embeddings

    def forward(self, ids: Tensor) -> Tensor:
        def accumulate(gradient: Tensor) -> None:
            if self.weight.grad is None:
                self.weight.grad = get_gradient_buffer(self.weight).zero_()
            self.weight.grad.index_add_(0, ids, gradient)

        rows = self.weight.detach().index_select(0, ids)
        return RedirectGradient.apply(self.weight, rows, accumulate)
