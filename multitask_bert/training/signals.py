"""Stopping a run on SIGINT or SIGTERM, without interrupting a step or a checkpoint."""

import signal
import threading
from types import FrameType
from typing import Any, Self

from multitask_bert.distributed import DistributedContext


class SignalHandler:
    """The first signal sets a flag for `raise_if_interrupted`. The second terminates the process."""

    def __init__(self, distributed: DistributedContext) -> None:
        self.distributed = distributed
        self.is_interrupted = False
        self.previous_handlers: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for signal_number in (signal.SIGINT, signal.SIGTERM):
                self.previous_handlers[signal_number] = signal.signal(
                    signal_number, self.handle_signal
                )
        return self

    def __exit__(self, *_: object) -> None:
        for signal_number, handler in self.previous_handlers.items():
            signal.signal(signal_number, handler)

    def handle_signal(self, signal_number: int, _: FrameType | None) -> None:
        self.is_interrupted = True
        if self.distributed.world_size == 1:  # under torchrun, one Ctrl-C arrives twice
            signal.signal(signal_number, signal.SIG_DFL)

    def raise_if_interrupted(self) -> None:
        """Every rank must call this at the same points."""
        if any(self.distributed.all_gather_object(self.is_interrupted)):
            raise KeyboardInterrupt
