"""Find the groups of a frozen run's tasks that share no trained tensor with each other."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from multitask_bert.inference.batches import make_batch
from multitask_bert.model import MultitaskModel
from multitask_bert.tasks.splits import TaskData


@dataclass
class HeadGroup:
    """Tasks whose best weights come from one step, and the saved tensors that they depend on."""

    task_names: list[str]
    tensor_names: set[str]


class TensorRecorder(TorchFunctionMode):
    """Records the `id` of each tensor that is an argument of a torch function."""

    def __init__(self) -> None:
        super().__init__()
        self.tensor_ids: set[int] = set()

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        self.record_tensors([*args, *(kwargs or {}).values()])
        return func(*args, **(kwargs or {}))

    def record_tensors(self, values: Iterable[Any]) -> None:
        for value in values:
            if isinstance(value, Tensor):
                self.tensor_ids.add(id(value))
            elif isinstance(value, list | tuple):
                self.record_tensors(value)


def find_head_groups(model: MultitaskModel, data: Sequence[TaskData]) -> list[HeadGroup]:
    """Return a partition of the tasks. It has a single group unless the encoder is frozen."""
    tensors = model.get_saved_tensors()
    task_names = [task_data.task.name for task_data in data]
    single_group = [HeadGroup(task_names, set(tensors))]
    if not (model.settings.frozen and model.settings.best_per_head and len(data) > 1):
        return single_group
    groups: list[HeadGroup] = []
    for task_data in data:
        tensor_ids = trace_tensor_ids(model, task_data)
        tensor_names = {name for name, tensor in tensors.items() if id(tensor) in tensor_ids}
        group = HeadGroup([task_data.task.name], tensor_names)
        for other_group in [other for other in groups if other.tensor_names & tensor_names]:
            groups.remove(other_group)
            group.task_names = other_group.task_names + group.task_names
            group.tensor_names = other_group.tensor_names | group.tensor_names
        groups.append(group)
    # A tensor that no traced example used may serve any task on other examples.
    is_complete = sum(len(group.tensor_names) for group in groups) == len(tensors)
    return groups if is_complete else single_group


@torch.no_grad()
def trace_tensor_ids(model: MultitaskModel, data: TaskData) -> set[int]:
    """Return the ids of the tensors of the task's head, and of all that its forward pass reads.

    Unlike gradients, this includes buffers and detached weights.
    """
    head = model.get_head(data.task.name)
    indices = np.arange(min(len(data.dev.items), 2))
    batch = model.runtime.prepare_batch(make_batch(model, data.task, data.dev, indices))
    model.eval()
    with TensorRecorder() as recorder:
        model.forward_task(data.task.name, batch)
    recorder.record_tensors([*head.parameters(), *head.buffers()])
    return recorder.tensor_ids
