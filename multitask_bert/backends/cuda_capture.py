"""Capturing one function call as a CUDA graph."""

import gc
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor


class CaptureError(Exception):
    """The function cannot be captured, or its replay differs from eager execution."""


class CudaGraphRecorder:
    """The CUDA calls of a capture, separate from the checks so that tests can run those on a CPU."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        gc.collect()  # destroying an earlier graph during a capture would invalidate it
        self.pool = torch.cuda.graph_pool_handle()
        self.stream = get_capture_stream(device)

    def get_rng_state(self) -> Tensor:
        return torch.cuda.get_rng_state(self.device)

    def set_rng_state(self, state: Tensor) -> None:
        torch.cuda.set_rng_state(state, self.device)

    @contextmanager
    def use_capture_stream(self) -> Iterator[None]:
        """Run on the capture stream. Libraries initialize per stream, and must do so before capture."""
        main_stream = torch.cuda.current_stream()
        self.stream.wait_stream(main_stream)
        try:
            with torch.cuda.stream(self.stream):
                yield
        finally:
            main_stream.wait_stream(self.stream)

    def capture(self, function: Callable[[], Any]) -> Callable[[], Any]:
        graph = torch.cuda.CUDAGraph()
        generator = torch.cuda.default_generators[self.device.index]
        generator_state = generator.clone_state()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # the allocator cannot free the eager step's blocks while capturing
        with self.use_capture_stream(), warnings.catch_warnings(action="ignore"):
            sync_debug_mode = torch.cuda.get_sync_debug_mode()
            graph.capture_begin(self.pool, capture_error_mode="thread_local")
            try:
                # A host read then raises in Python, before it invalidates the capture.
                torch.cuda.set_sync_debug_mode("error")
                outputs = function()
                graph.capture_end()
            except Exception as error:
                self.abort_capture(graph)
                generator.graphsafe_set_state(generator_state)  # or it may stay in capture mode
                if isinstance(error, torch.OutOfMemoryError):
                    raise
                raise CaptureError(describe_failure(error)) from None
            finally:
                torch.cuda.set_sync_debug_mode(sync_debug_mode)

        def replay() -> Any:
            graph.replay()
            return outputs

        return replay

    def abort_capture(self, graph: torch.cuda.CUDAGraph) -> None:
        try:
            graph.capture_end()
        except RuntimeError:  # CUDA invalidated it, and torch 2.11 leaves its allocator in the pool
            with suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(self.device.index, self.pool)
                torch._C._cuda_releasePool(self.device.index, self.pool)


@cache
def get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Return the device's one capture stream. cuBLAS keeps a workspace for each stream it uses."""
    return torch.cuda.Stream(device)


def describe_failure(error: BaseException) -> str:
    """Return a message with the innermost frame outside torch and the first line of `error`."""
    frames = traceback.extract_tb(error.__traceback__)
    torch_directory = torch.__path__[0]
    frame = [frame for frame in frames if not Path(frame.filename).is_relative_to(torch_directory)][
        -1
    ]
    message = str(error).partition("\n")[0]
    if "synchronizing" in message:
        message = "it waits for the GPU, such as to read a tensor on the host"
    return f"{Path(frame.filename).name}, line {frame.lineno} cannot be captured: {message}"
