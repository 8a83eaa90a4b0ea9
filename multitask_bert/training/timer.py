"""Wall-clock seconds per phase of a run, for metrics.json."""

import time
from collections.abc import Iterator
from contextlib import contextmanager


class PhaseTimer:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}

    def add_seconds(self, seconds: dict[str, float]) -> None:
        for phase, duration in seconds.items():
            self.seconds[phase] = self.seconds.get(phase, 0.0) + duration

    @contextmanager
    def measure(self, phase: str) -> Iterator[None]:
        start_time = time.perf_counter()
        try:
            yield
        finally:
            self.add_seconds({phase: time.perf_counter() - start_time})
