"""Runs a model over a split without gradients, in length order, sharded across the ranks."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from multitask_bert.backends.transfer import start_copy_to_host
from multitask_bert.data.batching import AnyBatch, FeatureBatch, batch_by_length
from multitask_bert.distributed import SINGLE_PROCESS, DistributedContext
from multitask_bert.inference.shared_pass import InferenceModel, forward_batches
from multitask_bert.runs.predictions import pause_garbage_collection
from multitask_bert.tasks.base import Prediction, Task
from multitask_bert.tasks.sentence import SentenceTask
from multitask_bert.tasks.splits import Split

ProgressCallback = Callable[[Split, np.ndarray], object]  # receives the completed indices
OutputsCallback = Callable[[Any, AnyBatch], object]  # receives a head's outputs, on the device
TaskSplit = tuple[Task, Split]
Result = TypeVar("Result")
MAX_PENDING_BATCHES = 3  # on a GPU, launched but not yet read
CACHED_BATCH_TOKENS = 32768


def make_batch(
    model: InferenceModel,
    task: Task,
    split: Split,
    indices: np.ndarray,
    seeds: np.ndarray | None = None,
) -> AnyBatch:
    """`seeds` is None in inference."""
    batch: Any
    if split.features is not None:
        features = torch.from_numpy(split.features[indices])
        batch = FeatureBatch(features, split.items.get_targets(indices))
    elif isinstance(task, SentenceTask):
        build_batch = task.build_padded_batch if task.name in model.padded_tasks else task.batch
        if seeds is None:
            max_token_count = model.runtime.max_inference_tokens
            return task.build_inference_batch(split.items, indices, build_batch, max_token_count)
        batch = build_batch(split.items, indices, seeds)
    else:
        batch = task.batch(split.items, indices, seeds)
    if (teacher_outputs := split.items.teacher_outputs) is not None:
        rows = task.get_target_indices(split.items, indices)
        batch.teacher_outputs = torch.from_numpy(teacher_outputs[rows])
    return batch


@dataclass
class BatchOutputs:
    indices: np.ndarray  # of the items
    rows: np.ndarray
    row_counts: list[int] | None  # how many rows each item has; None means one

    def split_by_item(self) -> list[np.ndarray]:
        if self.row_counts is None:
            return list(self.rows[:, None])
        return np.split(self.rows, np.cumsum(self.row_counts)[:-1])


def start_reading_outputs(
    indices: np.ndarray, rows: Tensor, batch: AnyBatch
) -> Callable[[], BatchOutputs]:
    get_rows = start_copy_to_host(rows)
    row_counts = batch.output_counts
    return lambda: BatchOutputs(indices, get_rows().numpy(), row_counts)


def plan_batches(
    model: InferenceModel, task_splits: Sequence[TaskSplit], skip_count: int = 0
) -> Iterator[np.ndarray]:
    """Yield batches of item indices, for splits whose items have the same lengths."""
    split = task_splits[0][1]
    limits = [task.max_batch_tokens for task, _ in task_splits]
    max_batch_tokens = min(model.runtime.max_inference_tokens, *limits)
    if split.features is not None:
        max_batch_tokens = CACHED_BATCH_TOKENS
    return batch_by_length(split.items.lengths, max_batch_tokens, skip_count)


def run_batches(
    model: InferenceModel,
    index_batches: Iterator[np.ndarray],
    launch_batch: Callable[[np.ndarray], Callable[[], Result]],
    distributed: DistributedContext,
) -> Iterator[Result]:
    """Yield every rank's results. On a GPU, the next batches run while the caller processes one."""
    model.eval()
    pending: deque[list[Callable[[], Result]]] = deque()
    max_pending = MAX_PENDING_BATCHES if model.runtime.device.type == "cuda" else 1
    while True:
        while len(pending) < max_pending and (
            group := list(islice(index_batches, distributed.world_size))
        ):
            local_batches = group[distributed.rank : distributed.rank + 1]  # empty or one
            with torch.no_grad():
                pending.append([launch_batch(indices) for indices in local_batches])
        if not pending:
            return
        local_results = [get_result() for get_result in pending.popleft()]
        yield from chain.from_iterable(distributed.all_gather_object(local_results))


def iterate_outputs(
    model: InferenceModel,
    task: Task,
    split: Split,
    compute_outputs: Callable[..., Tensor],
    distributed: DistributedContext = SINGLE_PROCESS,
    on_batch_end: ProgressCallback | None = None,
    skip_count: int = 0,
) -> Iterator[BatchOutputs]:
    """Yield `compute_outputs(batch)` for each batch, after the first `skip_count` items by length."""

    def launch_batch(indices: np.ndarray) -> Callable[[], BatchOutputs]:
        batch = model.runtime.prepare_batch(make_batch(model, task, split, indices))
        return start_reading_outputs(indices, compute_outputs(batch), batch)

    index_batches = plan_batches(model, [(task, split)], skip_count)
    for outputs in run_batches(model, index_batches, launch_batch, distributed):
        yield outputs
        if on_batch_end:
            on_batch_end(split, outputs.indices)


def summarize_splits(
    model: InferenceModel,
    task_splits: Sequence[TaskSplit],
    distributed: DistributedContext,
    on_batch_end: ProgressCallback | None,
    on_outputs: OutputsCallback | None,
) -> list[list[np.ndarray]]:
    """Return each item's rows of `Task.summarize`, for splits whose items have the same lengths."""
    tasks = [task for task, _ in task_splits]

    def launch_batch(indices: np.ndarray) -> Callable[[], list[BatchOutputs]]:
        batches = [make_batch(model, task, split, indices) for task, split in task_splits]
        results = forward_batches(model, [task.name for task in tasks], batches)
        readers = []
        for task, (outputs, batch) in zip(tasks, results, strict=True):
            if on_outputs:
                on_outputs(outputs, batch)
            readers.append(start_reading_outputs(indices, task.summarize(outputs, batch), batch))
        return lambda: [read_outputs() for read_outputs in readers]

    summaries = [[np.empty(0)] * len(split.items) for _, split in task_splits]
    index_batches = plan_batches(model, task_splits)
    for results in run_batches(model, index_batches, launch_batch, distributed):
        for item_outputs, outputs in zip(summaries, results, strict=True):
            for index, rows in zip(outputs.indices.tolist(), outputs.split_by_item(), strict=True):
                item_outputs[index] = rows
        if on_batch_end:
            on_batch_end(task_splits[0][1], results[0].indices)
    return summaries


def list_pair_orders(task: Task, split: Split) -> list[Split]:
    """Return `split` and, if the task averages both orders of a pair, its swapped version."""
    if not task.averages_pair_orders:
        return [split]
    return [split, Split(split.examples, replace(split.items, spans=split.items.spans[:, ::-1]))]


def predict_splits(
    model: InferenceModel,
    task_splits: Sequence[TaskSplit],
    distributed: DistributedContext = SINGLE_PROCESS,
    on_batch_end: ProgressCallback | None = None,
    on_outputs: OutputsCallback | None = None,
) -> dict[str, list[Prediction]]:
    """Return the predictions by task. Tasks whose batches have equal tokens share encoder passes."""
    groups: dict[bytes, list[TaskSplit]] = {}
    for task, split in task_splits:
        group = groups.setdefault(split.items.lengths.tobytes(), [])
        group += [(task, ordered_split) for ordered_split in list_pair_orders(task, split)]
    summaries: dict[str, list[list[np.ndarray]]] = {}  # by task, for each pair order
    for group in groups.values():
        results = summarize_splits(model, group, distributed, on_batch_end, on_outputs)
        for (task, _), item_outputs in zip(group, results, strict=True):
            summaries.setdefault(task.name, []).append(item_outputs)
    predictions = {}
    with pause_garbage_collection():
        for task, split in task_splits:
            item_outputs = summaries[task.name][0]
            if task.averages_pair_orders:
                item_outputs = list(task.average_pair_orders(*map(np.array, summaries[task.name])))
            predictions[task.name] = task.decode(split.examples, split.items, item_outputs)
    return predictions


def predict_split(
    model: InferenceModel,
    task: Task,
    split: Split,
    distributed: DistributedContext = SINGLE_PROCESS,
    on_batch_end: ProgressCallback | None = None,
    on_outputs: OutputsCallback | None = None,
) -> list[Prediction]:
    return predict_splits(model, [(task, split)], distributed, on_batch_end, on_outputs)[task.name]
