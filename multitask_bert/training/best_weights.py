"""Keeps the best weights of each group of heads in the run's model.safetensors."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from multitask_bert.runs.directory import WEIGHTS
from multitask_bert.runs.summary import compute_mean_score
from multitask_bert.tasks.base import Scores, Task
from multitask_bert.training.checkpoint_writer import CheckpointWriter
from multitask_bert.training.head_groups import HeadGroup

# The mean dev score and the negated step, so that a tie goes to the earlier step.
SelectionKey = tuple[float, int]


class BestWeights:
    def __init__(
        self, tasks: Mapping[str, Task], groups: Sequence[HeadGroup], writer: CheckpointWriter
    ) -> None:
        self.tasks = tasks
        self.groups = groups
        self.writer = writer
        metadata = writer.run.read_metadata(WEIGHTS) or {}
        if isinstance(metadata, list):  # format 1 stores one key for all tasks
            metadata = dict.fromkeys(tasks, metadata)
        self.keys: dict[str, SelectionKey] = {name: tuple(key) for name, key in metadata.items()}
        self.head_tensors: dict[str, Tensor] = {}  # a copy of the file's, with several groups
        if self.keys and len(groups) > 1:
            self.head_tensors = {
                name: tensor.clone() for name, tensor in writer.run.open_weights().items()
            }

    @property
    def steps(self) -> dict[str, int]:
        """The step of each task's best weights."""
        return {name: -self.keys[name][1] for name in self.tasks}

    def compute_key(
        self, group: HeadGroup, step: int, scores: Mapping[str, Scores]
    ) -> SelectionKey:
        score = compute_mean_score([self.tasks[name] for name in group.task_names], scores)
        return -math.inf if score is None else score, -step

    def update(
        self, step: int, scores: Mapping[str, Scores], get_weights: Callable[[], dict[str, Tensor]]
    ) -> list[str]:
        """Save the weights of the groups for which `scores` are the best, and return their tasks."""
        task_names = []
        tensor_names: list[str] = []
        for group in self.groups:
            key = self.compute_key(group, step, scores)
            # After a resume, the saved best may be from this step or from a later one.
            if key >= self.keys.get(group.task_names[0], key):
                self.keys |= dict.fromkeys(group.task_names, key)
                task_names += group.task_names
                tensor_names += group.tensor_names
        if task_names:
            weights = get_weights()
            if len(self.groups) > 1:
                for name in tensor_names:
                    self.head_tensors[name] = weights[name].detach().to("cpu", copy=True)
                weights = self.head_tensors
            self.writer.save(WEIGHTS, weights, dict(self.keys))
        return task_names

    def count_evaluations_since_best(self, evaluations: Sequence[dict[str, Any]]) -> int:
        """Return the number of `evaluations` after the last one that improved any group."""
        best_indices = []
        for group in self.groups:
            keys = [self.compute_key(group, row["step"], row["dev"]) for row in evaluations]
            best_indices.append(keys.index(max(keys)))
        return len(evaluations) - 1 - max(best_indices)
