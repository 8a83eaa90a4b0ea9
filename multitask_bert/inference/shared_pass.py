"""Shares tokenization and encoder passes between the tasks that read the same texts."""

from collections.abc import Iterable, Sequence
from copy import copy
from dataclasses import replace
from functools import cache, partial
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from multitask_bert.backends.device import Runtime
from multitask_bert.backends.transfer import copy_to_device
from multitask_bert.data.batching import AnyBatch, Batch, ChunkedBatch
from multitask_bert.data.tokenizer import Tokenizer
from multitask_bert.data.windows import forward_windows
from multitask_bert.inference.onnx_model import OnnxModel, WindowFeatures, list_chunks
from multitask_bert.model import MultitaskModel
from multitask_bert.tasks.base import Head, Task

InferenceModel = MultitaskModel | OnnxModel


def memoize_tokenizer(tokenizer: Tokenizer) -> Tokenizer:
    """Return a copy of `tokenizer` that encodes each distinct list of texts once."""
    cached_encode = cache(tokenizer.encode)

    def encode(texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        ids, spans = cached_encode(tuple(texts))
        return ids.copy(), spans.copy()  # a task may modify them

    memoized = copy(tokenizer)
    memoized.encode = encode  # type: ignore[method-assign]
    return memoized


def share_tokenization(tasks: Iterable[Task]) -> dict[str, Task]:
    """Return copies of `tasks`, by name, that encode equal lists of texts once between them."""
    get_memoized = cache(memoize_tokenizer)
    copies = {task.name: copy(task) for task in tasks}
    for task in copies.values():
        task.tokenizer = get_memoized(task.tokenizer)
    return copies


def has_same_tokens(chunks: Sequence[AnyBatch], other_chunks: Sequence[AnyBatch]) -> bool:
    return len(chunks) == len(other_chunks) and all(
        isinstance(chunk, Batch)
        and isinstance(other, Batch)
        and torch.equal(getattr(chunk.tokens, name), getattr(other.tokens, name))
        for chunk, other in zip(chunks, other_chunks, strict=True)
        for name in ("ids", "token_type_ids", "mask")
    )


def forward_batches(
    model: InferenceModel, task_names: Sequence[str], batches: Sequence[AnyBatch]
) -> list[tuple[Any, AnyBatch]]:
    """Return the head's outputs for each of the host `batches`, and the batch on the device."""
    batches = [
        replace(batch, chunks=list(batch.chunks)) if isinstance(batch, ChunkedBatch) else batch
        for batch in batches
    ]
    groups: list[list[int]] = []
    for index, batch in enumerate(batches):
        for group in groups:
            if has_same_tokens(list_chunks(batches[group[0]]), list_chunks(batch)):
                group.append(index)
                break
        else:
            groups.append([index])
    results: dict[int, tuple[Any, AnyBatch]] = {}
    for group in groups:
        names = [task_names[index] for index in group]
        group_results = forward_heads(model, names, [batches[index] for index in group])
        results.update(zip(group, group_results, strict=True))
    return [results[index] for index in range(len(batches))]


def forward_heads(
    model: InferenceModel, task_names: Sequence[str], host_batches: Sequence[AnyBatch]
) -> list[tuple[Any, AnyBatch]]:
    """Run the heads of `task_names` over one encoder pass. All `host_batches` have equal tokens."""
    if isinstance(model, OnnxModel):
        return list(zip(model.forward_heads(task_names, host_batches), host_batches, strict=True))
    if len(host_batches) == 1:
        batch = model.runtime.prepare_batch(host_batches[0])
        return [(model.forward_task(task_names[0], batch), batch)]
    heads = [model.get_head(name) for name in task_names]
    chunk_features = []  # for each chunk, each head's
    for chunks in zip(*map(list_chunks, host_batches), strict=True):
        batches = prepare_batches(model.runtime, chunks)
        states = encode_once(model, heads, batches, reads_same_tokens(heads, chunks))
        chunk_features.append(
            [
                WindowFeatures(head.features(head_states, batch), batch.window_weights)
                for head, head_states, batch in zip(heads, states, batches, strict=True)
            ]
        )
    results: list[tuple[Any, AnyBatch]] = []
    for index, (name, batch) in enumerate(zip(task_names, host_batches, strict=True)):
        windows = [features[index] for features in chunk_features]
        outputs = forward_windows(windows, attrgetter("values"), partial(model.apply_head, name))
        if isinstance(batch, ChunkedBatch):
            batch = model.runtime.prepare_batch(replace(batch, chunks=()))
        else:
            batch = batches[index]
        results.append((outputs, batch))
    return results


def prepare_batches(runtime: Runtime, host_batches: Sequence[Any]) -> list[Batch]:
    """Return the batches on the device, where they share the first one's tokens."""
    batches = [runtime.prepare_batch(host_batches[0])]
    for host_batch in host_batches[1:]:
        batch = copy_to_device(replace(host_batch, tokens=None), runtime.device)
        batches.append(replace(batch, tokens=batches[0].tokens))
    return batches


def reads_same_tokens(heads: Sequence[Head], host_batches: Sequence[Batch]) -> bool:
    """Return whether all `heads` select one subset of the tokens, such as each [CLS]."""
    first, *others = [
        head.get_output_indices(batch) for head, batch in zip(heads, host_batches, strict=True)
    ]
    return first is not None and all(
        other is not None and torch.equal(other, first) for other in others
    )


def encode_once(
    model: MultitaskModel, heads: Sequence[Head], batches: Sequence[Batch], shares_indices: bool
) -> list[list[Tensor]]:
    """Return each head's `states`. With `shares_indices`, the top layer computes only those rows."""
    shared_indices = heads[0].get_output_indices(batches[0]) if shares_indices else None
    depths = sorted({depth for head in heads for depth in head.depths})
    layers = model.encode(batches[0].tokens, shared_indices, depths)
    head_states = []
    for head, batch in zip(heads, batches, strict=True):
        states = [layers[depths.index(depth)] for depth in head.depths]
        if not shares_indices and (indices := head.get_output_indices(batch)) is not None:
            states = [layer.index_select(0, indices) for layer in states]
        head_states.append(states)
    return head_states
