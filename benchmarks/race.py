"""Times implementations in interleaved rounds, one process each, so that drift affects all equally."""

import json
import os
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from worker import get_peak_rss_bytes

BENCHMARK_DIRECTORY = Path(__file__).parent
TUNED_OPTIONS = {"bf16": True, "grouped": True, "attention": "sdpa", "compile": None}
PEERS = {
    "plain": TUNED_OPTIONS | {"bf16": False, "grouped": False},
    "tuned": TUNED_OPTIONS,
    # Adds those of our CPU optimizations that transformers allows: eager attention and malloc tuning.
    "tuned+": TUNED_OPTIONS | {"attention": "eager", "malloc": True},
    "compiled+": TUNED_OPTIONS | {"attention": "eager", "malloc": True, "compile": "default"},
    "compiled": TUNED_OPTIONS | {"compile": "default"},
    "graphed": TUNED_OPTIONS | {"compile": "reduce-overhead"},
    "onnxruntime": {},
}
MALLOC_ENVIRONMENT = {"MALLOC_TRIM_THRESHOLD_": str(2**31 - 1), "MALLOC_MMAP_MAX_": "0"}
MALLOC_ENVIRONMENT |= {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "96", "LRU_CACHE_CAPACITY": "96"}
# In inference, this makes torch.compile prepack the weights.
FREEZING_ENVIRONMENT = {"TORCHINDUCTOR_FREEZING": "1"}


class Implementation:
    def __init__(self, name: str) -> None:
        self.name = name
        self.rounds: list[dict[str, float]] = []
        self.environment = os.environ | FREEZING_ENVIRONMENT
        if PEERS.get(name, {}).get("malloc"):
            self.environment |= MALLOC_ENVIRONMENT

    def run_round(self, step_count: int) -> dict[str, float]:
        """Return the round's `work`, `seconds` and `peak` memory in bytes."""
        raise NotImplementedError

    def close(self) -> None:
        pass

    def get_total(self, key: str) -> float:
        return sum(result[key] for result in self.rounds)

    def get_throughput(self) -> float:
        return self.get_total("work") / self.get_total("seconds")

    def get_peak_bytes(self) -> float:
        return max(result["peak"] for result in self.rounds)


class Worker(Implementation):
    """A script that initializes once, untimed, and then runs steps on request."""

    def __init__(
        self, name: str, script: str, job: dict[str, Any], timeout: float | None = None
    ) -> None:
        """After `timeout` seconds the process is killed, and the next `read_reply` fails."""
        super().__init__(name)
        self.process = subprocess.Popen(
            build_worker_command(name, script, job),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=self.environment,
        )
        if timeout is not None:
            watchdog = threading.Timer(timeout, self.process.kill)
            watchdog.daemon = True
            watchdog.start()
        self.read_reply()

    def send_request(self, request: int | str) -> None:
        print(request, file=self.process.stdin, flush=True)

    def read_reply(self) -> Any:
        line = self.process.stdout.readline()
        if not line:
            sys.exit(f"worker {self.name} exited without a reply")
        return json.loads(line)

    def run_round(self, step_count: int) -> dict[str, float]:
        self.send_request(step_count)
        return self.read_reply()

    def close(self) -> None:
        self.process.communicate()


class Command(Implementation):
    """A process timed from start to exit. `setup` runs before each round, untimed."""

    def __init__(
        self, name: str, arguments: Sequence[object], setup: Callable[[], object] = lambda: None
    ) -> None:
        super().__init__(name)
        self.arguments = [str(argument) for argument in arguments]
        self.setup = setup

    def run_round(self, step_count: int) -> dict[str, float]:
        self.setup()
        start_time = time.perf_counter()
        process = subprocess.Popen(
            self.arguments,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            env=self.environment,
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start_time
        if status:
            sys.exit(f"{self.name} failed with exit code {os.waitstatus_to_exitcode(status)}")
        return {"work": 1, "seconds": seconds, "peak": get_peak_rss_bytes(usage)}


def build_worker_command(name: str, script: str, job: dict[str, Any]) -> list[str]:
    job = job | {"name": name, "peer": PEERS.get(name)}
    return [sys.executable, str(BENCHMARK_DIRECTORY / script), json.dumps(job)]


def prepare_inputs(
    name: str, script: str, job: dict[str, Any], timeout: float | None = None
) -> None:
    """Run `script` to write the job's inputs. `name` is "examples" or "models"."""
    subprocess.run(build_worker_command(name, script, job), check=True, timeout=timeout)


def run_interleaved(
    implementations: Sequence[Implementation], warmup_steps: int, step_count: int, round_count: int
) -> None:
    """Append `round_count` results to each implementation's `rounds`, and close it."""
    if warmup_steps:
        for implementation in implementations:
            implementation.run_round(warmup_steps)
    for _ in range(round_count):
        for implementation in implementations:
            implementation.rounds.append(implementation.run_round(step_count))
    for implementation in implementations:
        implementation.close()


def compute_speedups(first: Implementation, other: Implementation) -> list[float]:
    """Return the ratio of `first`'s throughput to `other`'s, in each round."""
    speedups = []
    for first_round, other_round in zip(first.rounds, other.rounds, strict=True):
        first_throughput = first_round["work"] / first_round["seconds"]
        other_throughput = other_round["work"] / other_round["seconds"]
        speedups.append(first_throughput / other_throughput)
    return speedups


def print_report(implementations: Sequence[Implementation]) -> None:
    """Print each speed and peak memory, with the first one's median, minimum and maximum speedup."""
    first = implementations[0]
    for implementation in implementations:
        throughput = implementation.get_throughput()
        if isinstance(implementation, Command):
            speed = f"{1 / throughput:9,.1f} s  "
        else:
            speed = f"{throughput:9,.0f} /s "
        line = f"  {implementation.name:12}{speed}{implementation.get_peak_bytes() / 1e9:6.2f} GB"
        if implementation is not first:
            speedups = compute_speedups(first, implementation)
            line += f"  {first.name} is {statistics.median(speedups):.2f} times as fast"
            line += f" ({min(speedups):.2f} to {max(speedups):.2f})"
        print(line, flush=True)
