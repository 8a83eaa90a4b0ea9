"""Group finished runs: by seed into rows, and by dev data into tables."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from functools import cached_property
from statistics import fmean
from typing import Any

from datasets import Example, Schema
from multitask_bert.config import select_settings
from multitask_bert.errors import UserError
from multitask_bert.method_edits import LOSS_METHODS, OUTPUT_METHODS
from multitask_bert.runs.directory import MANIFEST, METRICS, RunDirectory
from multitask_bert.runs.predictions import iterate_predictions
from multitask_bert.tasks import KINDS
from multitask_bert.tasks.base import Prediction, Task
from multitask_bert.tasks.spec import SPLITS

COMPARED_SETTINGS = select_settings(affects_scores=True)
# The name is the key, and the data's fingerprints cover the other fields.
IGNORED_TASK_FIELDS = {
    "name",
    *SPLITS,
    "unlabeled",
    "learned",
    *(field.name for field in fields(Schema)),
}


class RunResult:
    """A finished run, without its model."""

    def __init__(self, run: RunDirectory) -> None:
        self.run = run
        self.manifest = run.manifest
        self.metrics = run.read_json(METRICS)
        with run.translate_read_errors(MANIFEST):
            self.settings = run.settings
            self.specs = {spec.name: spec for spec in run.specs}
            self.fingerprints = self.manifest["fingerprints"]
        with run.translate_read_errors(METRICS):
            self.primary_metrics: dict[str, str] = self.metrics["scored_by"]

    @property
    def name(self) -> str:
        directory = self.run.path.resolve()
        # An earlier release's run.json has no "grid".
        is_in_grid = self.manifest.get("grid") or re.match(r"(lr|seed)\d", directory.name)
        name = self.settings.name or "/".join(directory.parts[-2 if is_in_grid else -1 :])
        return f"{name} (sample)" if self.manifest["sample"] else name

    def get_task_class(self, task: str) -> type[Task] | None:
        """Return the class of the task's kind, or of its built-in base kind if it is not registered.

        A custom kind is registered only while its script is loaded, and may have no base kind.
        """
        kind = self.specs[task].kind
        if kind in KINDS:
            return KINDS[kind]
        base_kinds = self.manifest.get("base_kinds") or {}
        return KINDS.get(base_kinds.get(task, ""))

    def get_scores(self, metric_names: Mapping[str, str]) -> list[float]:
        """Return the dev score of each task: NaN if the run lacks the task, and 0 if undefined."""
        dev_scores = self.metrics["dev"]
        return [
            dev_scores[task][metric_name] or 0.0 if task in self.specs else math.nan
            for task, metric_name in metric_names.items()
        ]

    def get_dev_size(self, task: str) -> int:
        return self.metrics["dev"][task]["examples"]

    def get_best_step(self, task: str) -> int:
        """Return the step of the saved weights. In a frozen run, each head has its own."""
        return self.metrics.get("best_steps", {}).get(task, self.metrics["best_step"])

    def get_comparability_key(self, task: str) -> list[Any]:
        """Return the values that must be equal for two runs' scores on `task` to be comparable."""
        spec = self.specs[task]
        task_class = self.get_task_class(task)
        is_self_supervised = task_class is not None and task_class.self_supervised
        objective = [spec.kind, spec.options] if is_self_supervised else []
        return [self.fingerprints["data"][task]["dev"], *objective]

    @cached_property
    def hyperparameters(self) -> dict[str, Any]:
        """Every setting, hash and task field that can affect the scores, except the seed."""
        values = {
            key: value for key, value in vars(self.settings).items() if key in COMPARED_SETTINGS
        }
        values |= self.settings.custom
        values["precision"] = self.manifest["precision"]
        values["source"] = "+".join(digest[:7] for digest in self.fingerprints["source"].split("+"))
        if self.settings.scratch:  # the hash of random weights would depend on the seed
            values["model"] = self.settings.model
        else:  # pretrained weights may change under one name, or have two names
            values["model"] = self.fingerprints["encoder"][:7]
        for method in (
            *OUTPUT_METHODS,
            *LOSS_METHODS.values(),
        ):  # one script may have several models
            values[method] = self.manifest["edited_methods"].get(method, "unedited")[:8]
        for name, spec in self.specs.items():
            for key, value in asdict(spec).items():
                if key not in IGNORED_TASK_FIELDS:
                    values[f"{name}.{key}"] = value
            values[f"{name}.metric"] = self.primary_metrics[name]
            values[f"{name}.train"] = self.fingerprints["data"][name]["train"][:7]
        return values

    def read_dev_predictions(self, task: str) -> tuple[list[Prediction], list[Example]]:
        rows = list(iterate_predictions(self.run, "dev", task))
        if len(rows) != (example_count := self.get_dev_size(task)):
            raise UserError(
                f"{self.run.path}/dev/{task}.jsonl has {len(rows):,} rows, not {example_count:,}; "
                "restore it or train again"
            )
        return [prediction for prediction, _ in rows], [example for _, example in rows]


@dataclass
class SeedGroup:
    """Runs that differ only in their seed."""

    results: list[RunResult]

    @property
    def first_result(self) -> RunResult:
        return self.results[0]

    @property
    def name(self) -> str:
        return self.first_result.name + (f" ×{len(self.results)}" if len(self.results) > 1 else "")

    @property
    def train_seconds(self) -> float:
        return fmean(result.metrics["train_seconds"] for result in self.results)

    def accepts_run(self, result: RunResult) -> bool:
        """Reject a repeated seed, which would add no information on the variance between seeds."""
        if any(member.settings.seed == result.settings.seed for member in self.results):
            return False
        return get_group_key(result) == get_group_key(self.first_result)


def get_group_key(result: RunResult) -> str:
    return json.dumps([result.hyperparameters, result.settings.name], sort_keys=True)


def get_primary_metrics(groups: Sequence[SeedGroup]) -> dict[str, str]:
    """Return each task's metric in the table: that of the first group that has the task."""
    metric_names: dict[str, str] = {}
    for group in groups:
        for task, metric_name in group.first_result.primary_metrics.items():
            metric_names.setdefault(task, metric_name)
    return metric_names


def is_comparable(groups: Sequence[SeedGroup], result: RunResult) -> bool:
    """Return whether `result` shares a task with `groups`, and all shared tasks are comparable."""
    metric_names = get_primary_metrics(groups)
    matches = [
        group.first_result.get_comparability_key(task) == result.get_comparability_key(task)
        and metric_names[task] in result.metrics["dev"][task]
        for group in groups
        for task in group.first_result.specs.keys() & result.specs.keys()
    ]
    return bool(matches) and all(matches)


def group_runs(runs: Sequence[RunDirectory]) -> list[list[SeedGroup]]:
    """Return tables of comparable seed groups, in the order of `runs`."""
    tables: list[list[SeedGroup]] = []
    for result in map(RunResult, runs):
        groups = next((groups for groups in tables if is_comparable(groups, result)), None)
        if groups is None:
            tables.append([SeedGroup([result])])
        elif group := next((group for group in groups if group.accepts_run(result)), None):
            group.results.append(result)
        else:
            groups.append(SeedGroup([result]))
    return tables
