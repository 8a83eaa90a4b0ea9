"""Selects each step's examples, as a pure function of the seed and the step."""

import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from multitask_bert.config import Settings
from multitask_bert.errors import UserError, format_suggestion
from multitask_bert.tasks.splits import TaskData

FROZEN_BATCH_SIZE = 64
FROZEN_EPOCHS = 10
FINETUNE_BATCH_SIZES = (32, 64, 128)
FINETUNE_EPOCHS = 3
MIN_EPOCH_STEPS = 1000  # a larger default batch size must leave this many steps per epoch
MAX_BATCH_TOKENS = 4096  # and average at most this many tokens per batch
MIN_FINETUNE_STEPS = 250
MAX_DEFAULT_EPOCHS = 20
# By --sampling: the exponent α of the tasks' sizes, at a progress from 0 to 1.
SIZE_EXPONENTS: dict[str, Callable[[float], float]] = {
    "proportional": lambda _: 1,
    "temperature": lambda _: 0.5,
    "annealed": lambda progress: 1 - 0.8 * progress,
    "late_annealed": lambda progress: 1 - progress**4,
    "round_robin": lambda _: 0,
}
# A script's own, by --sampling: from the sizes by task name and the progress, to weights by name.
SAMPLERS: dict[str, Callable[[dict[str, int], float], Mapping[str, float]]] = {}


def resolve_data_defaults(settings: Settings, data: Sequence[TaskData]) -> Settings:
    """Set `batch_size` and `epochs` where they are None, independently of the device.

    Fine-tuning uses larger batches for many short texts, and more epochs for a small dataset.
    """
    if settings.frozen:
        batch_size = FROZEN_BATCH_SIZE
        epochs = FROZEN_EPOCHS
    elif settings.baseline:
        batch_size = FINETUNE_BATCH_SIZES[0]
        epochs = FINETUNE_EPOCHS
    else:
        item_count = sum(len(task_data.train.items) for task_data in data)
        mean_length = (
            sum(int(task_data.train.items.lengths.sum()) for task_data in data) / item_count
        )
        max_batch_size = min(item_count / MIN_EPOCH_STEPS, MAX_BATCH_TOKENS / mean_length)
        batch_sizes = [size for size in FINETUNE_BATCH_SIZES if size <= max_batch_size]
        batch_size = settings.batch_size or max(batch_sizes, default=FINETUNE_BATCH_SIZES[0])
        required_epochs = math.ceil(MIN_FINETUNE_STEPS / math.ceil(item_count / batch_size))
        epochs = max(FINETUNE_EPOCHS, min(required_epochs, MAX_DEFAULT_EPOCHS))
    return replace(
        settings, batch_size=settings.batch_size or batch_size, epochs=settings.epochs or epochs
    )


def compute_task_probabilities(sizes: Sequence[int], sampling: str, progress: float) -> np.ndarray:
    """Return probabilities in proportion to size^α, at `progress` from 0 to 1.

    Annealing takes α from 1 to 0.2 (Stickland and Murray, 2019), here by step and not by epoch.
    Late annealing ends at 0 but stays near 1 for longer, so it repeats the small tasks less often.
    """
    weights = np.asarray(sizes, dtype=np.float64) ** SIZE_EXPONENTS[sampling](progress)
    return weights / weights.sum()


def compute_custom_probabilities(
    sizes: dict[str, int], sampling: str, progress: float
) -> np.ndarray:
    result = SAMPLERS[sampling](sizes, progress)
    try:
        weights = np.array([float(result[name]) for name in sizes])
    except (LookupError, TypeError, ValueError):
        weights = np.zeros(1)
    if not (weights.min() >= 0 and 0 < weights.sum() < math.inf):
        raise UserError(
            f"--sampling {sampling} returned {result!r:.80} at progress {progress:.3g}; return a "
            f"dict with a weight of at least 0 for each of {', '.join(sizes)}, and not all 0"
        )
    return weights / weights.sum()


def check_sampling(sampling: str) -> None:
    """`Settings` accepts any name, so that a run opens without the script that has its sampler."""
    if sampling not in (names := [*SIZE_EXPONENTS, *SAMPLERS]):
        raise UserError(f"--sampling cannot be {sampling!r}; {format_suggestion(sampling, names)}")


@dataclass(frozen=True)
class TaskBatchIndices:
    """One task's items in a step. Each has a seed, so it is the same in any micro-batch."""

    data: TaskData
    indices: np.ndarray
    seeds: np.ndarray


class MultitaskSampler:
    """Each task cycles through its items, reshuffled for each pass.

    Slots go to the tasks that are furthest behind their probabilities, so the counts are exact.
    """

    def __init__(self, data: Sequence[TaskData], settings: Settings) -> None:
        assert settings.batch_size and settings.epochs
        check_sampling(settings.sampling)
        self.data = data
        self.settings = settings
        self.batch_size = settings.batch_size
        self.dataset_sizes = [len(task_data.train.items) for task_data in data]
        self.batch_counts = [math.ceil(size / self.batch_size) for size in self.dataset_sizes]
        is_mixed = settings.task_batches == "mixed"
        if is_mixed:
            self.epoch_steps = math.ceil(sum(self.dataset_sizes) / self.batch_size)
        else:
            batches_per_step = len(data) if settings.pcgrad else 1
            self.epoch_steps = math.ceil(sum(self.batch_counts) / batches_per_step)
        self.step_count = min(self.epoch_steps * settings.epochs, settings.max_steps or 2**62)
        # [steps, tasks]: each task's item count in a step, and its total over the earlier steps.
        self.item_counts = (
            self.plan_mixed_batches() if is_mixed else self.plan_single_task_batches()
        )
        self.offsets = self.item_counts.cumsum(0) - self.item_counts

    def get_probabilities(self, sizes: Sequence[int], step: int) -> np.ndarray:
        progress = step / max(self.step_count - 1, 1)
        if self.settings.sampling in SAMPLERS:
            named_sizes = dict(zip([data.task.name for data in self.data], sizes, strict=True))
            return compute_custom_probabilities(named_sizes, self.settings.sampling, progress)
        return compute_task_probabilities(sizes, self.settings.sampling, progress)

    def plan_mixed_batches(self) -> np.ndarray:
        """An epoch has as many items as all tasks together, so its last batch may be short.

        A task with an in-batch loss skips steps until its deficit reaches its minimum count.
        """
        min_counts = np.array([data.task.min_batch_size for data in self.data])
        min_counts = np.minimum(min_counts, self.dataset_sizes).clip(
            max=max(self.batch_size // 2, 2)
        )
        counts = np.zeros((self.step_count, len(self.data)), np.int64)
        deficits = np.zeros(len(self.data))
        for step, task_counts in enumerate(counts):
            remaining_count = sum(self.dataset_sizes) - step % self.epoch_steps * self.batch_size
            batch_size = min(self.batch_size, remaining_count)
            deficits += batch_size * self.get_probabilities(self.dataset_sizes, step)
            is_due = (min_counts == 1) | (deficits >= min_counts - 1e-6)
            is_due[deficits.argmax()] |= not is_due.any()
            due_deficits = np.where(is_due, deficits, -np.inf)
            task_counts[:] = (due_deficits - 1).clip(min=0)
            while task_counts.sum() > batch_size:
                task_counts[task_counts.argmax()] -= 1
            for _ in range(batch_size - task_counts.sum()):
                task_counts[(due_deficits - task_counts).argmax()] += 1
            deficits -= task_counts
        return counts

    def plan_single_task_batches(self) -> np.ndarray:
        """PCGrad takes a batch of every task. The last batch of a task's pass may be short."""
        counts = np.zeros((self.step_count, len(self.data)), np.int64)
        deficits = np.zeros(len(self.data))
        remaining_count = list(self.dataset_sizes)
        for step, task_counts in enumerate(counts):
            task_indices: Sequence[int] = range(len(self.data))
            if not self.settings.pcgrad:
                deficits += self.get_probabilities(self.batch_counts, step)
                task_indices = [int(deficits.argmax())]
                deficits[task_indices] -= 1
            for task_index in task_indices:
                task_counts[task_index] = min(self.batch_size, remaining_count[task_index])
                remaining_count[task_index] -= task_counts[task_index]
                if remaining_count[task_index] == 0:
                    remaining_count[task_index] = self.dataset_sizes[task_index]
        return counts

    def get_batch_indices(self, step: int) -> list[TaskBatchIndices]:
        """Return the item indices of each task that is sampled in `step`."""
        batches = []
        offsets = self.offsets[step].tolist()
        counts = self.item_counts[step].tolist()
        for data, size, offset, count in zip(
            self.data, self.dataset_sizes, offsets, counts, strict=True
        ):
            if not count:
                continue
            indices = []
            seeds = []
            for cycle in range(offset // size, (offset + count - 1) // size + 1):
                order, item_seeds = shuffle_items(self.settings.seed, data.task.name, cycle, size)
                start = offset - cycle * size
                indices.append(order[max(start, 0) : start + count])
                seeds.append(item_seeds[indices[-1]])
            batches.append(TaskBatchIndices(data, np.concatenate(indices), np.concatenate(seeds)))
        return batches

    def should_evaluate(self, completed_steps: int) -> bool:
        interval = self.settings.eval_every or self.epoch_steps
        is_due = completed_steps == self.step_count or completed_steps % interval == 0
        return completed_steps > 0 and is_due


@lru_cache(maxsize=32)
def shuffle_items(
    seed: int, task_name: str, cycle: int, size: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the item order and the item seeds of pass number `cycle`.

    An item's seed increases by 1 per pass, so a symmetric pair is swapped in every second pass.
    """
    name_hash = zlib.crc32(task_name.encode())
    order = np.random.default_rng([seed, name_hash, 1, cycle]).permutation(size)
    item_seeds = np.random.default_rng([seed, name_hash]).integers(2**62, size=size) + cycle
    return order, item_seeds
