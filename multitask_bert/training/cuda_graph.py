"""Runs a function as CUDA graphs, one per input signature, each checked against eager execution."""

import logging
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from multitask_bert.backends.cuda_capture import CaptureError, CudaGraphRecorder
from multitask_bert.backends.transfer import (
    copy_to_device,
    flatten_tensors,
    map_tensors,
    pack_tensors,
    view_packed,
)

log = logging.getLogger(__name__)
MAX_GRAPHS = 128
CHECKSUM_CHUNK_SIZE = 1024  # elements per sum
OUTPUT_TOLERANCE = 1e-4  # relative; the forward pass is deterministic
STATE_TOLERANCE = 1e-2  # relative; some backward kernels sum in a nondeterministic order


@dataclass(frozen=True)
class Call:
    """One function call: its inputs, and the device tensors that it modifies in place."""

    function: Callable[[Any], Any]
    inputs: Any  # nested host tensors; non-tensor values are part of the graph's key
    updated: Sequence[Tensor] = ()  # device tensors that it reads and writes
    overwritten: Sequence[Tensor] = ()  # device tensors that it writes without reading
    check_interval: int | None = None  # replays between checks, after the first


@dataclass
class Graph:
    replay: Callable[[], Any]  # returns the outputs, which the next replay overwrites
    input_buffer: Tensor
    inputs: Any  # views of input_buffer
    replay_count: int = 0


class GraphRunner:
    """All graphs share one memory pool, as none of them keeps a temporary between replays."""

    def __init__(self, device: torch.device, enabled: bool) -> None:
        self.device = device
        self.enabled = enabled
        self.graphs: dict[Hashable, Graph] = {}
        self.recorder: CudaGraphRecorder | None = None
        self.is_limit_logged = False

    def run(self, call: Call) -> Any:
        if self.enabled:
            try:
                return self.run_graph(call)
            except CaptureError as error:
                self.disable(str(error))
        return self.run_eagerly(call)

    def run_eagerly(self, call: Call) -> Any:
        return call.function(copy_to_device(call.inputs, self.device))

    def disable(self, reason: str) -> None:
        if self.enabled:
            log.info(f"training without CUDA graphs, which is slower: {reason}")
        self.enabled = False
        self.release_graphs()

    def release_graphs(self) -> None:
        self.graphs.clear()
        self.recorder = None

    def run_graph(self, call: Call) -> Any:
        tensors, signature = flatten_tensors(call.inputs)
        key = call.function.__name__, signature
        graph = self.graphs.get(key)
        if graph is None and len(self.graphs) >= MAX_GRAPHS:
            if not self.is_limit_logged:
                log.info(f"batch shapes beyond the first {MAX_GRAPHS} train without CUDA graphs")
            self.is_limit_logged = True
            return self.run_eagerly(call)
        packed = pack_tensors(tensors, pin_memory=self.device.type == "cuda")
        if graph is None or (call.check_interval and graph.replay_count >= call.check_interval):
            self.graphs[key], outputs = self.run_checked(call, packed, graph)
        else:
            graph.input_buffer.copy_(packed, non_blocking=True)
            outputs = graph.replay()
            graph.replay_count += 1
        return map_tensors(torch.clone, outputs)

    def run_checked(self, call: Call, packed: Tensor, graph: Graph | None) -> tuple[Graph, Any]:
        """Run eagerly, restore the state, capture if `graph` is None, replay, and compare.

        On a CaptureError, the state is restored again.
        """
        self.recorder = self.recorder or CudaGraphRecorder(self.device)
        input_buffer = graph.input_buffer if graph else packed.to(self.device, copy=True)
        inputs = graph.inputs if graph else view_packed(call.inputs, input_buffer)
        # The snapshot is on the host, so that the check does not raise the peak GPU memory.
        snapshot = [
            tensor.to("cpu", copy=True) if tensor.any() else None for tensor in call.updated
        ]
        rng_state = self.recorder.get_rng_state()

        @torch.no_grad()
        def restore_state() -> None:
            assert self.recorder
            self.recorder.set_rng_state(rng_state)
            input_buffer.copy_(packed)
            for tensor, saved in zip(call.updated, snapshot, strict=True):
                if saved is None:
                    tensor.zero_()
                else:
                    tensor.copy_(saved)
            for tensor in call.overwritten:
                tensor.zero_()

        def compute_checksums(outputs: Any) -> list[Tensor]:
            tensors = [*flatten_tensors(outputs)[0], *call.updated, *call.overwritten]
            return [compute_checksum(tensor) for tensor in tensors]

        input_buffer.copy_(packed)
        with self.recorder.use_capture_stream():
            eager_outputs = call.function(inputs)
        expected = compute_checksums(eager_outputs)
        try:
            replay = graph.replay if graph else self.recorder.capture(lambda: call.function(inputs))
            restore_state()
            outputs = replay()
            output_count = len(flatten_tensors(outputs)[0])
            compare_checksums(compute_checksums(outputs), expected, output_count)
        except CaptureError:
            restore_state()
            raise
        return Graph(replay, input_buffer, inputs), outputs


def compute_checksum(tensor: Tensor) -> Tensor:
    """Reduce a flat buffer to the sums of its chunks, on the host. Other tensors are copied."""
    values = tensor.detach().flatten()
    if len(values) % CHECKSUM_CHUNK_SIZE == 0:
        values = values.view(-1, CHECKSUM_CHUNK_SIZE).sum(1, dtype=torch.float32)
    return values.cpu().to(torch.float64, copy=True)


def compare_checksums(actual: list[Tensor], expected: list[Tensor], output_count: int) -> None:
    """The first `output_count` checksums are of the function's outputs, the rest of its state."""
    for index, (replayed, eager) in enumerate(zip(actual, expected, strict=True)):
        is_finite = eager.isfinite()
        if not torch.equal(replayed.isfinite(), is_finite):
            matches = False
        elif index < output_count:
            matches = torch.allclose(replayed[is_finite], eager[is_finite], OUTPUT_TOLERANCE, 1e-6)
        else:
            difference = (replayed[is_finite] - eager[is_finite]).norm()
            matches = bool(difference <= STATE_TOLERANCE * eager[is_finite].norm())
        if not matches:
            raise CaptureError(
                "a replay differs from the eager step, as it does when a head or a loss depends "
                "on a Python value that changes between steps"
            )
