"""Runs a grid's members side by side, in one forked process per GPU.

A forked process inherits the checkpoint, the tokenized data and the script's classes, none of which
then needs pickling. It can use CUDA only if its parent has not.
"""

import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stderr, redirect_stdout, suppress
from io import StringIO
from types import FrameType
from typing import Any

import torch

from multitask_bert.distributed import SINGLE_PROCESS, get_world_size
from multitask_bert.errors import UserError, translate_input_errors
from multitask_bert.files import escape_control_characters
from multitask_bert.training.signals import SignalHandler

MAX_ERROR_LENGTH = 1000  # characters, so that every worker's message fits in a pipe's buffer


def list_grid_gpus(device: str) -> list[str]:
    """Return the GPUs that `--device` lets a grid use, as values of CUDA_VISIBLE_DEVICES."""
    if device not in ("auto", "cuda") or get_world_size() > 1 or sys.platform != "linux":
        return []
    gpu_count = torch.cuda.device_count()  # this does not initialize CUDA
    visible_gpus = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(gpu_count)))
    return visible_gpus.split(",")[:gpu_count]


def can_fork_use_cuda() -> bool:
    def initialize_cuda() -> None:
        with suppress(RuntimeError):
            torch.cuda.init()
            return
        sys.exit(1)

    process = multiprocessing.get_context("fork").Process(target=initialize_cuda)
    process.start()
    process.join()
    return process.exitcode == 0


class SignalForwarder(SignalHandler):
    def __init__(self, workers: Sequence[Any]) -> None:
        super().__init__(SINGLE_PROCESS)
        self.workers = workers

    def handle_signal(self, signal_number: int, frame: FrameType | None) -> None:
        """Send the other stop signal: the workers may have received this one, and a repeat kills."""
        super().handle_signal(signal_number, frame)
        other_signal = signal.SIGINT if signal_number == signal.SIGTERM else signal.SIGTERM
        for worker in self.workers:
            if worker.is_alive():
                with suppress(ProcessLookupError):
                    os.kill(worker.pid, other_signal)


def run_on_gpus(run_job: Callable[[int], None], names: Sequence[str], gpus: Sequence[str]) -> None:
    """Call `run_job` with the index of each of `names`. After an error, no further job starts."""
    context = multiprocessing.get_context("fork")
    next_index = context.Value("i", 0)
    errors: Any = context.SimpleQueue()
    parent_pid = os.getpid()

    def take_index() -> int:
        with next_index.get_lock():
            next_index.value += 1
            return next_index.value - 1

    def run_worker(gpu: str) -> None:
        os.environ["CUDA_VISIBLE_DEVICES"] = gpu
        # The parent's thread pools do not exist in a forked process.
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
        torch.set_num_threads(1)
        try:
            while os.getppid() == parent_pid and (index := take_index()) < len(names):
                print(escape_control_characters(f"GPU {gpu}: training {names[index]}"), flush=True)
                output = StringIO()  # each run has its own log file
                with redirect_stdout(output), redirect_stderr(output), translate_input_errors():
                    run_job(index)
        except UserError as error:
            errors.put(f"{names[index]}: {error}"[:MAX_ERROR_LENGTH])
        except KeyboardInterrupt:
            sys.exit(130)
        finally:
            next_index.value = len(names)

    workers = [context.Process(target=run_worker, args=(gpu,)) for gpu in gpus]
    for worker in workers:
        worker.start()
    with SignalForwarder(workers) as signals:
        for worker in workers:
            worker.join()
    signals.raise_if_interrupted()
    if not errors.empty():
        raise UserError(errors.get())
    for gpu, worker in zip(gpus, workers, strict=True):
        if worker.exitcode:
            raise RuntimeError(
                f"the grid's process on GPU {gpu} exited with status {worker.exitcode}"
            )
