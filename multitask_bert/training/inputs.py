"""Loads a run's checkpoint and data, which the members of a grid share."""

import logging
from collections.abc import Sequence
from copy import copy, deepcopy
from dataclasses import dataclass, replace
from typing import Any

from multitask_bert.config import Settings, select_settings
from multitask_bert.encoders.defaults import resolve_encoder_defaults
from multitask_bert.errors import UserError
from multitask_bert.runs.directory import RunDirectory
from multitask_bert.runs.loading import (
    ModelSource,
    apply_scratch,
    load_initial_model,
    load_resumed_model,
    open_source_for_encoding,
)
from multitask_bert.tasks.base import Task
from multitask_bert.tasks.spec import TaskSpec
from multitask_bert.tasks.splits import TaskData, load_run_data
from multitask_bert.training.timer import PhaseTimer

log = logging.getLogger(__name__)
# The settings that reading and tokenizing do not depend on.
DATA_INDEPENDENT = select_settings(group="training") | select_settings(group="run")
DATA_INDEPENDENT |= select_settings(group="methods") - {"smart", "teacher"}
DATA_INDEPENDENT |= {"hidden_dropout_prob", "pooling"}


@dataclass
class SharedInputs:
    """Holds the latest checkpoint and data, and returns copies that a run may modify."""

    model: str | None = None
    source: ModelSource | None = None
    data_key: dict[str, Any] | None = None
    data: Sequence[TaskData] = ()

    def load_source(self, settings: Settings) -> ModelSource:
        if self.source is None or self.model != settings.model:
            self.source = open_source_for_encoding(settings.model)
            self.model = settings.model
        return apply_scratch(replace(self.source, encoder=deepcopy(self.source.encoder)), settings)

    def load_data(
        self, settings: Settings, tasks: Sequence[Task], earlier_specs: Sequence[TaskSpec]
    ) -> list[TaskData]:
        data_key = {k: v for k, v in vars(settings).items() if k not in DATA_INDEPENDENT}
        if data_key == self.data_key:
            log.info("using the data that the grid has already read")
        else:
            self.data = ()  # free the memory first
            self.data = load_run_data(tasks, earlier_specs)
            self.data_key = data_key
        return [copy_task_data(data, task) for data, task in zip(self.data, tasks, strict=True)]


def copy_task_data(data: TaskData, new_task: Task) -> TaskData:
    """Return `data`'s fitted task with the settings of `new_task`. The examples are shared."""
    task = copy(data.task)
    task.settings = new_task.settings
    splits: dict[str, Any] = {}
    for name, split in data.splits.items():
        _ = split.fingerprint  # cached, so the copies do not compute it again
        splits[name] = copy(split)
    return replace(data, task=task, **splits)


def load_inputs(
    settings: Settings,
    specs: Sequence[TaskSpec],
    timer: PhaseTimer,
    shared_inputs: SharedInputs | None = None,
    resumed_run: RunDirectory | None = None,
) -> tuple[Settings, ModelSource, list[TaskData]]:
    """Return `settings` with the encoder's defaults, the initial model, and each task's data."""
    with timer.measure("load_model"):
        if resumed_run:
            source = load_resumed_model(settings, resumed_run)
        elif shared_inputs:
            source = shared_inputs.load_source(settings)
        else:
            source = load_initial_model(settings)
    settings = resolve_encoder_defaults(settings, source.encoder.config)
    if settings.frozen_layers > len(source.encoder.layers):
        raise UserError(
            f"--frozen_layers cannot be {settings.frozen_layers}; {settings.scratch or settings.model} "
            f"has {len(source.encoder.layers)} separate layers"
        )
    with timer.measure("load_data"):
        source.tokenizer.use_cache = True
        tasks = [source.make_task(spec, settings) for spec in specs]
        if resumed_run:
            data = load_run_data(tasks, specs)
        elif shared_inputs:
            data = shared_inputs.load_data(settings, tasks, source.list_inherited_specs(tasks))
        else:
            data = load_run_data(tasks, source.list_inherited_specs(tasks))
    return settings, source, data
