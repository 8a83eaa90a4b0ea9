"""Writes checkpoints in order, on a background thread."""

from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

from torch import Tensor

from multitask_bert.backends.cpu_memory import release_memory
from multitask_bert.runs.directory import RunDirectory


class CheckpointWriter:
    """A failed write raises its exception from a later call, or on context exit."""

    def __init__(self, run: RunDirectory) -> None:
        self.run = run
        self.executor = ThreadPoolExecutor(max_workers=1)
        self.pending_write: Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self.executor:
            self.wait()

    def save(self, file_name: str, tensors: Mapping[str, Tensor], metadata: Any) -> None:
        """Return once the caller may modify `tensors` again.

        GPU tensors are copied to the host. CPU tensors are written before this returns, without a
        copy, which would add up to three times the model's size to the peak memory.
        """
        if not self.run.is_writable:
            return
        if tensors:  # at most one copy is held at a time
            self.wait()
        host_tensors = {name: tensor.detach().cpu() for name, tensor in tensors.items()}
        previous_write = self.pending_write

        def write() -> None:
            if previous_write:
                previous_write.result()  # after a failed write, a later file would be inconsistent
            release_memory()
            self.run.save_tensors(file_name, host_tensors, metadata)

        self.pending_write = self.executor.submit(write)
        if any(tensor.is_cpu for tensor in tensors.values()):
            self.wait()

    def wait(self) -> None:
        pending_write = self.pending_write
        self.pending_write = None
        if pending_write:
            pending_write.result()
