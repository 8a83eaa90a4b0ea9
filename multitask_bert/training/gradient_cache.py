"""Gradient caching (Gao et al., 2021): the exact gradient of an in-batch loss on a split batch.

1. Each rank encodes its chunks of the batch and keeps only the results, which are all-gathered.
2. The head and the loss run on the whole batch, which gives the gradient of those results.
3. Each chunk is encoded again, with the same dropout masks, and backpropagates its part of that.

A rank's last chunk keeps its activations, so with one chunk per rank nothing is encoded twice.
This runs without CUDA graphs.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bert import PackedSequences
from multitask_bert.backends.device import is_out_of_memory
from multitask_bert.backends.transfer import copy_to_device
from multitask_bert.data.batching import (
    Batch,
    FeatureBatch,
    PaddedBatch,
    build_padded_view,
    get_lengths,
)
from multitask_bert.data.windows import forward_windows
from multitask_bert.distributed import DistributedContext
from multitask_bert.inference.batches import make_batch
from multitask_bert.model import MultitaskModel
from multitask_bert.tasks.heads import StandardHead
from multitask_bert.tasks.losses import compute_metric_totals
from multitask_bert.training.objective import apply_learned_weight, compute_smart_term
from multitask_bert.training.sampler import TaskBatchIndices
from multitask_bert.training.state import TrainingState


def derive_seed(entropy: Sequence[int]) -> int:
    return int(np.random.SeedSequence(entropy).generate_state(1)[0])


class ItemEncoder:
    """Splits a batch between items, and caches their pooled features or an edited method's outputs."""

    def __init__(self, model: MultitaskModel, indices: TaskBatchIndices) -> None:
        self.model = model
        self.indices = indices
        self.name = indices.data.task.name
        self.size = len(indices.indices)

    def build_batch(self, chunk: slice) -> Any:
        data = self.indices.data
        indices = self.indices.indices[chunk]
        return make_batch(self.model, data.task, data.train, indices, self.indices.seeds[chunk])

    def build_device_batch(self, chunk: slice) -> Any:
        batch = self.build_batch(chunk)
        runtime = self.model.runtime
        if isinstance(batch, Batch):
            lengths = get_lengths(batch.tokens)
            batch.tokens = runtime.lay_out_attention(batch.tokens, lengths, is_training=True)
        return copy_to_device(batch, runtime.device)

    def encode(self, chunk: slice) -> Tensor:
        batch = self.build_device_batch(chunk)
        if isinstance(batch, FeatureBatch):
            return batch.features.float()
        if isinstance(batch, PaddedBatch):
            return self.model.forward_task(self.name, batch)
        return self.model.extract_features(self.name, batch)

    def apply_head(self, rows: Tensor, batch: Any) -> Any:
        return rows if isinstance(batch, PaddedBatch) else self.model.apply_head(self.name, rows)


class TokenEncoder:
    """Splits a batch between sequences, and caches every token's states. This suits any head."""

    def __init__(self, model: MultitaskModel, task_name: str, tokens: PackedSequences) -> None:
        self.model = model
        self.name = task_name
        self.head = model.get_head(task_name)
        self.tokens = tokens
        self.lengths = get_lengths(tokens)
        self.size = len(self.lengths)

    def encode(self, chunk: slice) -> Tensor:
        """Return the states [T, depths, H] of the sequences in `chunk`."""
        runtime = self.model.runtime
        lengths = self.lengths[chunk]
        span = slice(self.lengths[: chunk.start].sum(), self.lengths[: chunk.stop].sum())
        tokens = PackedSequences(
            self.tokens.ids[span],
            self.tokens.token_type_ids[span],
            self.tokens.positions[span],
            *build_padded_view(lengths),
        )
        tokens = runtime.lay_out_attention(tokens, lengths, is_training=True)
        states = self.model.encode(copy_to_device(tokens, runtime.device), None, self.head.depths)
        return torch.stack(states, dim=1)[: lengths.sum()]

    def apply_head(self, rows: Tensor, batch: Any) -> Any:
        if (output_indices := self.head.get_output_indices(batch)) is not None:
            rows = rows.index_select(0, output_indices)
        extract = partial(self.head.features, [states.contiguous() for states in rows.unbind(1)])
        return forward_windows([batch], extract, partial(self.model.apply_head, self.name))


class GradientCache:
    """One task's batch in one step. All ranks build it, each with any `chunk_count` of its own."""

    def __init__(
        self,
        state: TrainingState,
        distributed: DistributedContext,
        indices: TaskBatchIndices,
        chunk_count: int,
        entropy: Sequence[int],
    ) -> None:
        self.state = state
        self.model = state.model
        self.distributed = distributed
        self.task = indices.data.task
        self.chunk_count = chunk_count
        self.entropy = entropy
        self.item_encoder = ItemEncoder(self.model, indices)
        self.host_batch = self.item_encoder.build_batch(slice(None))
        self.encoder: ItemEncoder | TokenEncoder = self.item_encoder
        head = self.model.get_head(self.task.name)
        is_pooled = head.storable or type(head).features is StandardHead.features
        if isinstance(self.host_batch, Batch) and not is_pooled:
            self.encoder = TokenEncoder(self.model, self.task.name, self.host_batch.tokens)

    def accumulate_gradient(self, weight: float) -> dict[str, tuple[Tensor, Tensor]]:
        """Add this rank's part of the gradient of `weight` times the mean loss, to the buffer.

        Return the whole batch's metric totals. If any rank runs out of memory, all raise.
        """
        device = self.model.runtime.device
        world_size = self.distributed.world_size
        chunks = self.split_chunks(self.encoder.size)
        self.state.flat.begin_backward(accumulate=True)
        with self.share_out_of_memory():
            with torch.no_grad():
                chunk_rows = [self.encode(chunk) for chunk in chunks[:-1]]
            chunk_rows += [self.encode(chunk) for chunk in chunks[-1:]]
        with self.share_out_of_memory():
            rows, start = self.gather_rows([rows.detach() for rows in chunk_rows])
            batch = copy_to_device(self.host_batch, device)
            self.model.runtime.seed_generators(derive_seed([*self.entropy, 0]))
            outputs = self.encoder.apply_head(rows.requires_grad_(), batch)
            totals = compute_metric_totals(self.task, outputs, batch, device)
            loss_sum, count = totals["loss"]
            factor = weight * self.state.loss_scale / count.clamp(min=1e-9)
            objective = apply_learned_weight(self.state, self.task.name, loss_sum, count) * factor
            if objective.requires_grad:  # every rank adds the head's gradient
                (objective / world_size).backward()
            if chunks and chunk_rows[-1].requires_grad and rows.grad is not None:
                sizes = list(map(len, chunk_rows))
                gradients = (rows.grad[start : start + sum(sizes)] * world_size).split(sizes)
                chunk_rows[-1].backward(gradients[-1])
                for chunk, gradient in zip(chunks[:-1], gradients[:-1], strict=True):
                    self.encode(chunk).backward(gradient)
            if self.model.settings.smart:
                self.accumulate_smart_gradient(factor)
        self.state.flat.end_backward()
        return totals

    def accumulate_smart_gradient(self, factor: Tensor) -> None:
        """SMART's regularizer is a sum over items, so it needs no cache."""
        name = self.task.name
        for chunk in self.split_chunks(self.item_encoder.size):
            batch = self.item_encoder.build_device_batch(chunk)
            forward = partial(self.model.forward_task, name, batch)
            seed = self.seed_dropout(chunk)
            term = compute_smart_term(self.model, name, forward(), forward, seed)
            (apply_learned_weight(self.state, name, term, 0) * factor).backward()

    def split_chunks(self, size: int) -> list[slice]:
        """Return this rank's chunks of `range(size)`. They are consecutive, to keep the row order."""
        rank_indices = np.array_split(np.arange(size), self.distributed.world_size)
        chunks = np.array_split(rank_indices[self.distributed.rank], self.chunk_count)
        return [slice(int(chunk[0]), int(chunk[-1]) + 1) for chunk in chunks if len(chunk)]

    def seed_dropout(self, chunk: slice) -> int:
        seed = derive_seed([*self.entropy, chunk.stop])
        self.model.runtime.seed_generators(seed)
        return seed

    def encode(self, chunk: slice) -> Tensor:
        self.seed_dropout(chunk)
        return self.encoder.encode(chunk)

    def gather_rows(self, chunk_rows: list[Tensor]) -> tuple[Tensor, int]:
        """Return the concatenated rows of all ranks, and the index of this rank's first."""
        if self.distributed.world_size == 1:
            return torch.cat(chunk_rows), 0
        rank_rows = self.distributed.all_gather_object([rows.cpu() for rows in chunk_rows])
        start = sum(map(len, chain.from_iterable(rank_rows[: self.distributed.rank])))
        return torch.cat(list(chain.from_iterable(rank_rows))).to(self.model.runtime.device), start

    @contextmanager
    def share_out_of_memory(self) -> Iterator[None]:
        """Raise on every rank if one is out of memory, so that they all repeat the step."""
        has_failed = False
        try:
            yield
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            has_failed = True
        if any(self.distributed.all_gather_object(has_failed)):
            raise torch.OutOfMemoryError(f"task {self.task.name}: a chunk does not fit in memory")
