"""A task's mean loss on its dev split, from the outputs that its predictions use."""

import math
from typing import Any

from torch import Tensor

from multitask_bert.data.batching import AnyBatch
from multitask_bert.distributed import DistributedContext
from multitask_bert.tasks.base import Task


class DevLoss:
    def __init__(self, task: Task) -> None:
        self.task = task
        self.totals: list[Tensor] = []  # they stay on the device until `compute_mean`
        self.counts: list[Tensor | int] = []

    def add_batch(self, outputs: Any, batch: AnyBatch) -> None:
        total, count = self.task.loss(outputs, batch)
        self.totals.append(total)
        self.counts.append(count)

    def compute_mean(self, distributed: DistributedContext) -> float | None:
        """Return the mean over all ranks' batches, or None if it is not finite."""
        local_sums = [sum(map(float, values)) for values in (self.totals, self.counts)]
        total, count = map(sum, zip(*distributed.all_gather_object(local_sums), strict=True))
        return total / count if count and math.isfinite(total) else None
