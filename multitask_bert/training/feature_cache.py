"""A frozen encoder's features: computed once, memory-mapped, and reused by later runs."""

import hashlib
import inspect
import os
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import bert
from multitask_bert.data.batching import Batch, argsort_by_length, batch_by_length
from multitask_bert.data.cache import FeatureFile, get_cache_directory, trim_cache
from multitask_bert.distributed import DistributedContext, get_local_rank
from multitask_bert.inference.batches import ProgressCallback, iterate_outputs
from multitask_bert.model import MultitaskModel
from multitask_bert.tasks import is_built_in, pooling
from multitask_bert.tasks.base import Task
from multitask_bert.tasks.heads import FrozenHead
from multitask_bert.tasks.splits import Split, TaskData

NORMALIZATION_SAMPLE_SIZE = 8192  # training items from which a head's normalization is fitted
CACHE_VERSION = 1  # increment when a change to batching or to a backend changes the features
IMPORT_TIME_NS = time.time_ns()


def compute_cache_key(model: MultitaskModel, task: Task, split: Split, encoder_hash: str) -> str:
    """Hash every input of the features. The token ids cover the text and the tokenizer."""
    head = model.get_head(task.name)
    # The code that users edit is hashed. CACHE_VERSION covers the remaining code.
    code_objects: list[Any] = [bert, inspect.getmodule(model.bert), pooling]
    for method in (type(head).features, type(head).get_output_indices, type(task).batch):
        # A user-defined method may call anything in its module.
        code_objects.append(method if is_built_in(method) else inspect.getmodule(method))
    key_fields = [
        CACHE_VERSION,
        encoder_hash,
        model.bert.config,
        replace(model.runtime, device=torch.device(model.runtime.device.type), cuda_graphs=False),
        model.runtime.dtype,
        torch.__version__,
        task.tokenizer.special_token_ids,
        model.settings.recipe,
        getattr(task, "pair_encoding", None),
        tuple(head.depths),
        split.items.spans.shape,
    ]
    digest = hashlib.sha256(repr(key_fields).encode())
    for code_object in code_objects:
        try:
            digest.update(inspect.getsource(code_object).encode())
            # A file modified after import differs from the running code.
            if Path(inspect.getfile(code_object)).stat().st_mtime_ns > IMPORT_TIME_NS:
                digest.update(str(IMPORT_TIME_NS).encode())
        except (OSError, TypeError):  # no source file, as in a notebook: force a cache miss
            digest.update(os.urandom(16))
    digest.update(split.items.ids.tobytes() + split.items.spans.tobytes())
    return digest.hexdigest()[:32]


def attach_feature_caches(
    model: MultitaskModel,
    data: Sequence[TaskData],
    encoder_hash: str,
    distributed: DistributedContext,
) -> None:
    """Attach a feature file, which may already be complete, to each cacheable split."""
    if not model.settings.frozen:
        return
    for task_data in data:
        task = task_data.task
        if not model.get_head(task.name).storable or task.name in model.padded_tasks:
            continue
        for split in task_data.splits.values():
            local_key = compute_cache_key(model, task, split, encoder_hash)
            key = distributed.all_gather_object(local_key)[0]
            split.features = FeatureFile(
                get_cache_directory() / f"{key}.npy", argsort_by_length(split.items.lengths)
            )
            row_counts = distributed.all_gather_object(split.features.written_row_count)
            split.features.written_row_count = min(row_counts)


def fill_feature_caches(
    model: MultitaskModel,
    data: Sequence[TaskData],
    distributed: DistributedContext,
    on_batch_end: ProgressCallback,
) -> None:
    """Compute the features that are not yet cached, and fit each frozen head's normalization."""
    for task_data in data:
        for split in task_data.splits.values():
            fill_feature_cache(model, task_data.task, split, distributed, on_batch_end)
        head = model.get_head(task_data.task.name)
        if feature_file := task_data.train.features:
            stride = max(1, len(task_data.train.items) // NORMALIZATION_SAMPLE_SIZE)
            head.fit_normalization(torch.from_numpy(feature_file[::stride]).float())
        elif isinstance(head, FrozenHead):  # an edited method bypasses the cache
            head.fit_normalization(compute_feature_sample(model, task_data))
    distributed.barrier()
    trim_cache(model.settings.cache_gb * 1e9)


def fill_feature_cache(
    model: MultitaskModel,
    task: Task,
    split: Split,
    distributed: DistributedContext,
    on_batch_end: ProgressCallback,
) -> None:
    """Write the missing rows of the split's feature file, if it has one, and open the file."""
    if not (feature_file := split.features):
        return
    dtype = torch.float32 if model.runtime.precision == "fp32" else torch.float16

    def compute_features(batch: Batch) -> Tensor:
        return model.extract_features(task.name, batch).to(dtype)

    if feature_file.written_row_count < len(split.items):
        uncached_split = replace(split, features=None)
        batches = iterate_outputs(
            model,
            task,
            uncached_split,
            compute_features,
            distributed,
            on_batch_end,
            skip_count=feature_file.written_row_count,
        )
        if get_local_rank() == 0:  # one copy per machine
            feature_file.write((outputs.indices, outputs.rows) for outputs in batches)
        deque(batches, maxlen=0)  # the other ranks exhaust the iterator to compute their batches
        distributed.barrier()
    feature_file.open()


@torch.no_grad()
def compute_feature_sample(model: MultitaskModel, data: TaskData) -> Tensor:
    """Return the features of evenly spaced training items, without a cache."""
    items = data.train.items
    indices = np.arange(0, len(items), max(1, len(items) // NORMALIZATION_SAMPLE_SIZE))
    features = []
    for batch_indices in batch_by_length(
        items.get_lengths_at(indices), model.runtime.max_inference_tokens
    ):
        batch = model.runtime.prepare_batch(data.task.batch(items, indices[batch_indices]))
        features.append(model.extract_features(data.task.name, batch))
    return torch.cat(features)
