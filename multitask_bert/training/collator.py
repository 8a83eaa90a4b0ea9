"""Builds the step's input on the host: several tasks' examples as one packed batch."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from multitask_bert.backends.transfer import copy_to_device, flatten_tensors
from multitask_bert.data.batching import (
    Batch,
    MixedBatch,
    StaticSequences,
    concatenate_sequences,
    get_lengths,
    pad_sequences,
    round_up,
    round_up_to_bucket,
)
from multitask_bert.inference.batches import make_batch
from multitask_bert.model import MultitaskModel
from multitask_bert.tasks.losses import compute_metric_totals
from multitask_bert.training.sampler import TaskBatchIndices

log = logging.getLogger(__name__)
MIN_STATIC_LENGTH = 128
MAX_MEAN_LENGTH = 512  # a micro-batch has at most about this many tokens per example of the batch
PADDING_TOLERANCE = 3e-2  # relative; in half precision, rounding depends on the shapes


def count_min_micro_batches(batches: list[TaskBatchIndices]) -> int:
    """Return the micro-batch count at which untruncated texts need about the memory of truncated ones."""
    token_count = sum(
        int(batch.data.train.items.get_lengths_at(batch.indices).sum())
        for batch in batches
        if batch.data.task.uses_windows and batch.data.train.features is None
    )
    example_count = sum(len(batch.indices) for batch in batches)
    max_token_count = example_count * MAX_MEAN_LENGTH
    return min(max(math.ceil(token_count / max_token_count), 1), example_count)


def split_batch(
    batches: list[TaskBatchIndices], micro_batch_count: int
) -> list[list[TaskBatchIndices]]:
    """Assign the examples to micro-batches round-robin. One may lack a task, or be empty."""
    micro_batches: list[list[TaskBatchIndices]] = [[] for _ in range(micro_batch_count)]
    offset = 0
    for batch in batches:
        for start in range(min(micro_batch_count, len(batch.indices))):
            indices = batch.indices[start::micro_batch_count]
            seeds = batch.seeds[start::micro_batch_count]
            micro_batch = micro_batches[(offset + start) % micro_batch_count]
            micro_batch.append(replace(batch, indices=indices, seeds=seeds))
        offset += len(batch.indices)
    return micro_batches


class Collator:
    """With CUDA graphs, pads every axis to a bucket size, to limit the number of graphs."""

    def __init__(self, model: MultitaskModel) -> None:
        self.model = model
        self.use_static_shapes = model.runtime.cuda_graphs
        self.accepts_padding: dict[str, bool] = {}

    def collate(self, indices: list[TaskBatchIndices], slot_count: int) -> MixedBatch:
        """`slot_count` is the maximum number of examples of one task in a micro-batch."""
        if not self.use_static_shapes:
            return self.build_batch(indices, {})
        for task_indices in indices:
            name = task_indices.data.task.name
            if name not in self.accepts_padding:
                self.accepts_padding[name] = self.check_padding(task_indices)
        slot_count = max(slot_count, *(len(task_indices.indices) for task_indices in indices))
        slot_counts = {
            name: slot_count for name, is_accepted in self.accepts_padding.items() if is_accepted
        }
        return self.build_batch(indices, slot_counts)

    def build_batch(
        self, indices: list[TaskBatchIndices], slot_counts: dict[str, int]
    ) -> MixedBatch:
        """A task in `slot_counts` is padded to that many examples."""
        batches: dict[str, Any] = {}
        for task_indices in indices:
            data = task_indices.data
            batches[data.task.name] = make_batch(
                self.model, data.task, data.train, task_indices.indices, task_indices.seeds
            )
        sequences = {
            name: batch.tokens for name, batch in batches.items() if isinstance(batch, Batch)
        }
        tokens = None
        if sequences:
            tokens = concatenate_sequences(list(sequences.values()))
            lengths = get_lengths(tokens)
            if self.use_static_shapes:
                token_count = round_up_to_bucket(len(tokens.ids))
                length = max(MIN_STATIC_LENGTH, 1 << (int(lengths.max()) - 1).bit_length())
                for name, task_tokens in sequences.items():
                    task_tokens = StaticSequences.from_packed(task_tokens, token_count, length)
                    batches[name] = replace(batches[name], tokens=task_tokens)
                sequence_count = round_up(len(lengths), max(slot_counts.values(), default=8))
                tokens = StaticSequences.from_packed(tokens, token_count, length)
                tokens = pad_sequences(tokens, sequence_count)
            tokens = self.model.runtime.lay_out_attention(tokens, lengths, is_training=True)
        for name in batches.keys() & slot_counts.keys():
            batches[name] = self.model.tasks[name].pad_batch(batches[name], slot_counts[name])
        if tokens is None:
            return MixedBatch(batches)

        state_indices = {}
        offset = 0
        for name, task_tokens in sequences.items():
            token_indices = self.get_head_input_indices(name, batches[name])
            state_indices[name] = (token_indices + offset) % len(tokens.ids)  # padding wraps around
            offset += len(task_tokens.ids)
        state_counts = {name: len(state_indices[name]) for name in state_indices}
        return MixedBatch(batches, tokens, torch.cat(list(state_indices.values())), state_counts)

    def get_head_input_indices(self, task_name: str, batch: Any) -> Tensor:
        """Return the indices of the tokens whose hidden states the task's head reads."""
        token_indices = self.model.get_head(task_name).get_output_indices(batch)
        return torch.arange(len(batch.tokens.ids)) if token_indices is None else token_indices

    def check_padding(self, indices: TaskBatchIndices) -> bool:
        """Return whether padding slots leave the task's outputs, loss and gradient unchanged.

        This holds for the built-in kinds. A custom kind may ignore `target_mask` or mix examples.
        """
        task = indices.data.task
        item_indices = np.arange(3) % len(indices.data.train.items)
        sample = [replace(indices, indices=item_indices, seeds=item_indices)]
        try:
            with disable_dropout(self.model):
                expected_outputs, expected_totals = self.probe_task(sample, {})
                outputs, totals = self.probe_task(sample, {task.name: 8})
            assert all(
                totals[name][1].allclose(count) for name, (_, count) in expected_totals.items()
            )
            assert totals["loss"][0].allclose(expected_totals["loss"][0], rtol=PADDING_TOLERANCE)
            for padded, expected in zip(outputs, expected_outputs, strict=True):
                difference = padded[: len(expected)] - expected
                assert difference.norm() <= PADDING_TOLERANCE * expected.norm()
                assert padded.grad is None or not padded.grad[len(expected) :].any()
        except torch.OutOfMemoryError:
            raise
        except Exception:  # user code may raise any exception on a padded batch
            log.info(
                f"{task.name}: its head or loss depends on padding, so it needs more CUDA graphs"
            )
            return False
        return True

    def probe_task(
        self, indices: list[TaskBatchIndices], slot_counts: dict[str, int]
    ) -> tuple[list[Tensor], dict[str, tuple[Tensor, Tensor]]]:
        """Return one task's output tensors, each with its `grad`, and its metric totals."""
        task = indices[0].data.task
        device = self.model.runtime.device
        batch = copy_to_device(self.build_batch(indices, slot_counts), device)
        with torch.no_grad():
            outputs = self.model.forward_tasks(batch)[task.name]
        output_values = list(outputs) if isinstance(outputs, tuple) else outputs
        tensors = [tensor.requires_grad_() for tensor in flatten_tensors(output_values)[0]]
        totals = compute_metric_totals(task, outputs, batch.batches[task.name], device)
        totals["loss"][0].backward(inputs=tensors)
        return tensors, totals


@contextmanager
def disable_dropout(model: MultitaskModel) -> Iterator[None]:
    """Other head layers, such as batch norm, run in training mode. Their buffers are restored."""
    modes = {module: module.training for module in model.modules()}
    buffers = [(buffer, buffer.clone()) for buffer in model.heads.buffers()]
    model.bert.eval()
    for module in model.heads.modules():
        module.training = not isinstance(module, nn.Dropout)
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode
        for buffer, saved in buffers:
            buffer.copy_(saved)
