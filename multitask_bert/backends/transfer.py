"""Nested batches of tensors: their shape signature, and their transfer to a GPU in one copy."""

from collections.abc import Callable, Hashable
from dataclasses import is_dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from multitask_bert.data.batching import round_up

T = TypeVar("T")
ALIGNMENT = 16  # bytes; vectorized kernels need it


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Copy nested dataclasses, dicts, lists and tuples, with `function` applied to each tensor."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, dict):
        return {key: map_tensors(function, member) for key, member in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map_tensors(function, member) for member in value)
    if is_dataclass(value) and not isinstance(value, type):
        result = object.__new__(type(value))
        vars(result).update(map_tensors(function, vars(value)))
        return result
    return value


def flatten_tensors(value: Any) -> tuple[list[Tensor], Hashable]:
    """Return the tensors in `map_tensors` order, and a signature of all but their contents."""
    tensors = []

    def visit(member: Any) -> Hashable:
        if isinstance(member, Tensor):
            tensors.append(member)
            return member.dtype, member.shape
        if isinstance(member, dict):
            return tuple([(key, visit(item)) for key, item in member.items()])
        if type(member) in (list, tuple):
            return tuple([visit(item) for item in member])
        if is_dataclass(member) and not isinstance(member, type):
            return visit(vars(member))
        if isinstance(member, np.ndarray):
            return member.shape, member.tobytes()
        return member if isinstance(member, Hashable) else repr(member)

    return tensors, visit(value)


def pack_tensors(tensors: list[Tensor], pin_memory: bool) -> Tensor:
    """Concatenate the bytes of host tensors, each at a multiple of ALIGNMENT."""
    aligned_sizes = [round_up(tensor.nbytes, ALIGNMENT) for tensor in tensors]
    packed = torch.empty(sum(aligned_sizes), dtype=torch.uint8, pin_memory=pin_memory)
    destination = packed.numpy()
    offset = 0
    for tensor, aligned_size in zip(tensors, aligned_sizes, strict=True):
        source = tensor.numpy().ravel().view(np.uint8)
        destination[offset : offset + len(source)] = source
        offset += aligned_size
    return packed


def view_packed(template: T, packed: Tensor) -> T:
    """Return `template` with each tensor replaced by its view of `pack_tensors`' result."""
    offset = 0

    def view_next(tensor: Tensor) -> Tensor:
        nonlocal offset
        view = packed[offset : offset + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        offset += round_up(tensor.nbytes, ALIGNMENT)
        return view

    return map_tensors(view_next, template)


def copy_to_device(value: T, device: torch.device) -> T:
    """Copy a nested batch from the host. On CUDA this does not wait for queued work."""
    if device.type == "cpu":
        return value
    if device.type != "cuda":
        return map_tensors(lambda tensor: tensor.to(device), value)
    packed = pack_tensors(flatten_tensors(value)[0], pin_memory=True)
    return view_packed(value, packed.to(device, non_blocking=True))


def start_copy_to_host(tensor: Tensor) -> Callable[[], Tensor]:
    """Return a function that waits for this copy alone, and not for work that is queued later."""
    if not tensor.is_cuda:
        return tensor.cpu
    pinned = tensor.to("cpu", non_blocking=True)
    event = torch.cuda.current_stream().record_event()

    def wait_for_copy() -> Tensor:
        event.synchronize()
        return torch.from_numpy(pinned.numpy().copy())  # pinned memory is scarce, so release it

    return wait_for_copy
