"""Trainable parameters and their gradients as views of flat buffers."""

from typing import Any

import torch
from torch import Tensor

from multitask_bert.backends.cpu_memory import release_memory
from multitask_bert.data.batching import round_up

SEGMENT_MULTIPLE = 1024  # elements
PARAMETER_MULTIPLE = 16  # elements, so that each view is aligned for vectorized kernels


class FlatParameters:
    """Makes parameters and their gradients views of two flat buffers, with a segment per group."""

    def __init__(self, groups: list[dict[str, Tensor]], cast_dtype: torch.dtype | None) -> None:
        self.parameters: dict[str, Any] = {}
        self.offsets: dict[str, int] = {}
        self.segment_sizes: list[int] = []
        for group in groups:
            self.parameters |= group
            start = sum(self.segment_sizes)
            end = start
            for name, parameter in group.items():
                self.offsets[name] = end
                end += round_up(parameter.numel(), PARAMETER_MULTIPLE)
            self.segment_sizes.append(round_up(end - start, SEGMENT_MULTIPLE))
        device = next(iter(self.parameters.values())).device
        self.weights = torch.zeros(sum(self.segment_sizes), device=device)
        for name, view in self.view_by_name(self.weights).items():
            self.parameters[name].data = view.copy_(self.parameters[name].detach())
        release_memory()
        torch.cuda.empty_cache()
        self.gradients = torch.zeros_like(self.weights)
        for name, view in self.view_by_name(self.gradients).items():
            self.parameters[name].gradient_buffer = view
        self.cast_weights = self.weights.to(cast_dtype) if cast_dtype else None
        if self.cast_weights is not None:
            for name, view in self.view_by_name(self.cast_weights).items():
                self.parameters[name].cast_copy = view
        self.groups = groups
        self.segments: list[Any] = list(self.weights.split(self.segment_sizes))  # for the optimizer
        self.gradient_segments = self.gradients.split(self.segment_sizes)
        if self.cast_weights is not None:
            cast_segments = self.cast_weights.split(self.segment_sizes)
            for segment, cast_segment in zip(self.segments, cast_segments, strict=True):
                segment.cast_copy = cast_segment
        self.select_groups([True] * len(groups))

    def view_by_name(self, buffer: Tensor) -> dict[str, Tensor]:
        return {
            name: buffer[self.offsets[name] :][: parameter.numel()].view_as(parameter)
            for name, parameter in self.parameters.items()
        }

    def select_groups(self, is_active: list[bool]) -> None:
        """An inactive group's gradient is neither written nor read, and the optimizer skips it."""
        self.active_parameters: list[Any] = []
        for index, group in enumerate(self.groups):
            self.segments[index].grad = self.gradient_segments[index] if is_active[index] else None
            if is_active[index]:
                self.active_parameters += group.values()

    def begin_backward(self, accumulate: bool) -> None:
        """Without `accumulate`, layers overwrite their gradients, which saves zeroing the buffer."""
        for parameter in self.active_parameters:
            parameter.grad = parameter.gradient_buffer if accumulate else None

    def end_backward(self) -> None:
        """Copy in the gradients that autograd allocated, and zero those of unused parameters."""
        unused_buffers = []
        destinations = []
        sources = []
        for parameter in self.active_parameters:
            if parameter.grad is None:
                unused_buffers.append(parameter.gradient_buffer)
            elif parameter.grad is not parameter.gradient_buffer:
                destinations.append(parameter.gradient_buffer)
                sources.append(parameter.grad)
            parameter.grad = None
        if unused_buffers:
            torch._foreach_zero_(unused_buffers)
        if sources:
            torch._foreach_copy_(destinations, sources)

    def compute_gradient_norms(self) -> Tensor:
        """Return each segment's L2 norm, or 0 if it is inactive. With all active, it takes one pass."""
        if len(self.active_parameters) < len(self.parameters):
            empty = self.gradients[:0]
            gradients = [
                empty if segment.grad is None else segment.grad for segment in self.segments
            ]
            return torch.stack([torch.linalg.vector_norm(gradient) for gradient in gradients])
        chunk_norms = torch.linalg.vector_norm(self.gradients.view(-1, SEGMENT_MULTIPLE), dim=1)
        chunk_counts = [size // SEGMENT_MULTIPLE for size in self.segment_sizes]
        return torch.stack(torch._foreach_norm(chunk_norms.split(chunk_counts)))

    def mark_modified(self) -> None:
        """Refresh or invalidate the copies that layers compute with, after the weights changed."""
        torch.autograd.graph.increment_version(self.parameters.values())
        if self.cast_weights is not None:
            self.cast_weights.copy_(self.weights)
            for parameter in self.parameters.values():
                parameter.cast_version = parameter._version

    def release_buffers(self) -> None:
        for parameter in self.parameters.values():
            del parameter.gradient_buffer
        self.gradients.untyped_storage().resize_(0)
