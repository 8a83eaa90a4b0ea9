"""Ranks and collective operations under `torchrun`. With one rank, nothing is communicated."""

import os
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


def get_rank() -> int:
    return int(os.environ.get("RANK", "0"))


def get_world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def get_local_rank() -> int:
    """Return this process's index on its own machine."""
    return int(os.environ.get("LOCAL_RANK", "0"))


@dataclass(frozen=True)
class DistributedContext:
    rank: int = 0
    world_size: int = 1

    @classmethod
    def initialize(cls, device: torch.device) -> Self:
        if get_world_size() == 1:
            return cls()
        if not dist.is_initialized():
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        return cls(dist.get_rank(), dist.get_world_size())

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    def all_gather_object(self, value: T) -> list[T]:
        """Return every rank's `value`, in rank order. Blocks until all ranks have called it."""
        values: list[Any] = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value)
        return values

    def barrier(self) -> None:
        self.all_gather_object(None)

    def all_reduce_sum(self, tensor: Tensor) -> None:
        """Replace the tensor with its sum over the ranks."""
        if self.world_size > 1:
            dist.all_reduce(tensor)


SINGLE_PROCESS = DistributedContext()
