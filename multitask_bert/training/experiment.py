"""From the training flags to a new run, a grid of runs, or a resumed run."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from multitask_bert import course
from multitask_bert.config import COLUMN_FLAGS, Settings, select_settings
from multitask_bert.distributed import get_rank
from multitask_bert.errors import UserError
from multitask_bert.files import resolve_paths
from multitask_bert.log import configure_logging
from multitask_bert.runs.config_file import format_task_file, read_config
from multitask_bert.runs.directory import MANIFEST, RunDirectory
from multitask_bert.runs.flags import Flags, find_unused_flags, to_setting_values
from multitask_bert.runs.task_sources import describe_tasks, load_flag_specs
from multitask_bert.tasks import KINDS
from multitask_bert.tasks.base import Task
from multitask_bert.tasks.sentence import SentenceTask
from multitask_bert.training.grid import (
    Member,
    get_member_directories,
    list_grid_points,
    train_grid,
)
from multitask_bert.training.run import RunRequest, train_run
from multitask_bert.training.sampler import check_sampling

log = logging.getLogger(__name__)
# A flag and its value, and the flag of a config file that it resets, as they may be incompatible.
CONFLICTING_FLAGS = {("pcgrad", True): "task_batches", ("option", "pretrain"): "pair_orders"}


def train_experiment(given_flags: Flags, request: RunRequest) -> list[Path]:
    """Return the directory of each finished run. `given_flags` override those of its `config`."""
    config_flags = read_config(Path(given_flags["config"])) if "config" in given_flags else {}
    flags = config_flags | given_flags
    if "teacher" in flags:
        flags["teacher"] = tuple(resolve_paths(flags["teacher"]))
    if "resume" in flags:
        run = RunDirectory.open(flags["resume"])
        return [train_run(get_resume_settings(run, flags, request), request, run)]

    points = list_grid_points(flags)
    given_names = {*given_flags, *points[0]}
    grid = [build_settings(flags | point, given_names, request) for point in points]
    directories = get_member_directories(flags, points) if len(points) > 1 else []
    with configure_logging(quiet=get_rank() > 0):
        specs, is_inferred = load_flag_specs(flags)
        if is_inferred:
            log.info("The equivalent task file:")
            task_file = format_task_file([request.saved_data.relocate_spec(spec) for spec in specs])
            for line in ["", *task_file.split("\n")]:
                log.info(line)
    request = replace(request, specs=specs)
    if not directories:
        return [train_run(grid[0], request)]
    members = [
        Member(replace(settings, run_dir=str(directory)), point)
        for settings, directory, point in zip(grid, directories, points, strict=True)
    ]
    train_grid(members, request)
    return directories


def get_setting_values(flags: Flags, request: RunRequest) -> dict[str, Any]:
    values = to_setting_values(flags)
    if "tasks" in values:
        values["tasks"] = request.saved_data.relocate_path(values["tasks"])
    return values


def build_settings(flags: Flags, given_names: set[str], request: RunRequest) -> Settings:
    """Reject a flag without effect, which would make a comparison of runs misleading.

    A config file's flag is dropped instead, if one of `given_names` is what disables it.
    """
    values = get_setting_values(flags, request)
    for (name, value), conflicting_name in CONFLICTING_FLAGS.items():
        if name in given_names and flags[name] == value and conflicting_name not in given_names:
            values.pop(conflicting_name, None)
    settings = Settings(**get_inherited_settings(values) | values)
    check_sampling(settings.sampling)
    for name, disabling_flag in find_unused_flags(settings).items():
        if name not in flags:
            continue
        if name in given_names or disabling_flag not in given_names:
            raise UserError(
                f"--{name} has no effect with --{disabling_flag} "
                f"{getattr(settings, disabling_flag)}; remove --{name}"
            )
        remaining_flags = {key: value for key, value in flags.items() if key != name}
        return build_settings(remaining_flags, given_names, request)
    return settings


def get_inherited_settings(overrides: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that keep the heads of the run that --model names, and its dev split."""
    model = overrides.get("model", Settings.model)
    if overrides.get("scratch") or not Path(model, MANIFEST).is_file():
        return {}
    run = RunDirectory.open(model)
    saved_settings = run.settings
    inherited: dict[str, Any] = {}
    if any(not spec.dev and not KINDS.get(spec.kind, Task).self_supervised for spec in run.specs):
        inherited["dev_split"] = saved_settings.dev_split
    if overrides.get("recipe", saved_settings.recipe) != saved_settings.recipe:
        return inherited
    head_settings = {name: getattr(saved_settings, name) for name in ("pair_encoding", "pooling")}
    if all(overrides.get(name, value) == value for name, value in head_settings.items()):
        inherited["recipe"] = saved_settings.recipe
    is_frozen = saved_settings.frozen or overrides.get("option", Settings.option) == "pretrain"
    kinds = [KINDS.get(spec.kind, SentenceTask) for spec in run.specs]
    if is_frozen or not any(issubclass(kind, SentenceTask) for kind in kinds):
        del head_settings["pooling"]  # only a fine-tuned sentence head uses it
    return inherited | head_settings


def get_resume_settings(run: RunDirectory, flags: Flags, request: RunRequest) -> Settings:
    saved_settings = run.settings
    values = get_setting_values(flags, request)
    files = values.pop("files", {})
    saved_values = vars(saved_settings) | saved_settings.files | saved_settings.custom
    changes = {"model": run.manifest["base_model"], "files": run.manifest["outputs"]}  # absolute
    for name, value in (values.pop("custom", {}) | values | files).items():
        # A fingerprint checks that --model is the same encoder, in another location.
        may_change = name in select_settings(resumable=True) or name == "model"
        if may_change and not isinstance(value, list):
            changes[name] = value
        elif value != saved_values.get(name):
            raise UserError(
                f"cannot resume {run.path} with --{name} {value}: its saved value is "
                f"{saved_values.get(name)}; remove the flag or start a new run"
            )
    if flags.keys() & COLUMN_FLAGS.keys():
        specs = course.resolve_data_paths(load_flag_specs(flags)[0], saved_settings)
        if describe_tasks(specs) != describe_tasks(run.specs):
            raise UserError(
                f"cannot resume {run.path} with other columns or files than it started with; "
                "remove those flags or start a new run"
            )
    if run.is_finished:
        raise UserError(f"{run.path} has finished; to train it further, use --model {run.path}")
    return replace(saved_settings, **changes)
