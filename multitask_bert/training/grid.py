"""A grid of runs: its members, their directories, and which of them remain to train."""

import logging
import os
import re
import shlex
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

from multitask_bert import course
from multitask_bert.config import (
    DATA_DEPENDENT,
    ENCODER_DEPENDENT,
    Settings,
    get_setting_fields,
    select_settings,
)
from multitask_bert.errors import UserError
from multitask_bert.files import escape_control_characters
from multitask_bert.log import configure_logging
from multitask_bert.runs.directory import MANIFEST, RunDirectory
from multitask_bert.runs.flags import Flags
from multitask_bert.runs.task_sources import describe_tasks
from multitask_bert.training.inputs import DATA_INDEPENDENT, SharedInputs, load_inputs
from multitask_bert.training.parallel import can_fork_use_cuda, list_grid_gpus, run_on_gpus
from multitask_bert.training.run import RunRequest, train_run
from multitask_bert.training.timer import PhaseTimer

log = logging.getLogger(__name__)
ALWAYS_NAMED_FLAGS = ("lr", "seed")  # in a member's directory name, also with one value


@dataclass(frozen=True)
class Member:
    settings: Settings
    point: Flags  # its values of the grid's axes


def list_grid_points(flags: Flags) -> list[Flags]:
    """Return each combination of the axes' values. Those that share data are consecutive."""
    axes = [name for name, value in flags.items() if isinstance(value, list)]
    axes.sort(key=lambda name: (name != "model", name in DATA_INDEPENDENT))
    combinations = product(*(flags[name] for name in axes))
    return [dict(zip(axes, values, strict=True)) for values in combinations]


def get_member_directories(flags: Flags, points: Sequence[Flags]) -> list[Path]:
    for flag in flags:
        if flag in course.FILE_FLAGS and flag.endswith("_out"):
            raise UserError(f"the runs of a grid would all write to --{flag}; remove the flag")
    default_directory = Path("runs", f"{time.strftime('%Y%m%d-%H%M%S')}-grid-{os.getpid()}")
    while default_directory.exists():  # this process started another grid in the same second
        default_directory = default_directory.with_name(f"{default_directory.name}-2")
    names = [format_member_name(flags, point) for point in points]
    if len(set(map(str.casefold, names))) < len(names):
        names = [f"{name}-{index}" for index, name in enumerate(names)]
    return [Path(flags.get("run_dir") or default_directory, name) for name in names]


def format_member_name(flags: Flags, point: Flags) -> str:
    """Return a name such as `lr0.001-schedule_cosine-seed1`."""
    parts = []
    for name in get_setting_fields():  # in this order, whichever order the command has
        if name in point or (name in ALWAYS_NAMED_FLAGS and name in flags):
            value = point.get(name, flags[name])
            if isinstance(value, str | bool):
                value = "_" + re.sub(r"[^\w.+-]+", "_", str(value))[-48:].strip("_.")
            parts.append(f"{name}{value}")
    return "-".join(parts)


def find_existing_run(settings: Settings, request: RunRequest) -> RunDirectory | None:
    """Return the member's run that an earlier command with the same flags started, if any."""
    if not settings.run_dir or not Path(settings.run_dir, MANIFEST).exists():
        return None
    run = RunDirectory.open(settings.run_dir)
    saved_values = vars(run.settings)
    for name, value in vars(settings).items():
        is_unresolved = name in DATA_DEPENDENT + ENCODER_DEPENDENT and value is None
        may_differ = is_unresolved or name in select_settings(resumable=True)
        if saved_values[name] != value and not may_differ:
            return None
    specs = request.resolve_specs(settings)
    return run if describe_tasks(specs) == describe_tasks(run.specs) else None


def train_grid(members: Sequence[Member], request: RunRequest) -> None:
    """Train the members that have not finished: in turn, or one on each GPU at a time."""
    grid_directory = Path(members[0].settings.run_dir or "").parent
    runs = [(member, find_existing_run(member.settings, request)) for member in members]
    pending_runs = [(member, run) for member, run in runs if not (run and run.is_finished)]
    if not pending_runs:
        raise UserError(f"{grid_directory} has finished; `compare` it, or choose another --run_dir")
    request = replace(request, shared_inputs=SharedInputs())

    def train_member(index: int) -> None:
        member, run = pending_runs[index]
        train_run(member.settings, replace(request, grid_point=member.point), run)

    first_settings = pending_runs[0][0].settings
    # A callback must run in the caller's process.
    gpus = [] if request.callback else list_grid_gpus(first_settings.device)[: len(pending_runs)]
    try:
        if len(gpus) > 1 and prepare_to_fork(first_settings, request):
            names = [str(member.settings.run_dir) for member, _ in pending_runs]
            run_on_gpus(train_member, names, gpus)
        else:
            for index in range(len(pending_runs)):
                train_member(index)
    except KeyboardInterrupt:
        repetition = f"the command with --run_dir {shlex.quote(str(grid_directory))}"
        if not request.program_name:
            repetition = f"the call with run_dir={str(grid_directory)!r}"
        print(escape_control_characters(f"To continue the whole grid, repeat {repetition}"))
        raise


def prepare_to_fork(settings: Settings, request: RunRequest) -> bool:
    """Load the inputs that the processes inherit. Return whether they will be able to use CUDA."""
    os.environ.setdefault(
        "PYTORCH_NVML_BASED_CUDA_CHECK", "1"
    )  # libraries' checks then allow a fork
    with configure_logging():
        load_inputs(settings, request.resolve_specs(settings), PhaseTimer(), request.shared_inputs)
        if can_fork_use_cuda():
            return True
        log.info("this process has already used CUDA, so the grid's runs take turns on one GPU")
        return False
