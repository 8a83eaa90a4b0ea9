"""One encoder under any number of task heads."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from bert import Encoder, PackedSequences
from multitask_bert.backends import cuda
from multitask_bert.backends.cpu_modules import prepack_linear_layers
from multitask_bert.backends.device import Runtime
from multitask_bert.config import Settings
from multitask_bert.data.batching import (
    AnyBatch,
    Batch,
    ChunkedBatch,
    FeatureBatch,
    MixedBatch,
    PaddedBatch,
)
from multitask_bert.data.windows import forward_windows
from multitask_bert.errors import UserError
from multitask_bert.tasks.base import Head, Task

# If the heads read less than this fraction of the tokens, the top layer computes only those.
MAX_SELECTED_FRACTION = 0.85


@dataclass(frozen=True)
class ModelConfig:
    """The argument of a model's constructor. As in the course, each flag is an attribute too."""

    settings: Settings
    encoder: Encoder
    tasks: Sequence[Task] = ()

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "settings"), name)

    @property
    def hidden_size(self) -> int:
        return self.encoder.config.hidden_size

    @property
    def num_labels(self) -> int:
        """The number of sentiment classes."""
        return next((len(task.spec.labels) for task in self.tasks if task.name == "sst"), 5)


class MultitaskModel(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.settings = config.settings
        if self.settings.lora_rank and not config.encoder.is_transformer:
            raise UserError(
                f"--lora_rank {self.settings.lora_rank} needs attention layers, which "
                f"{self.settings.model} lacks; leave it out"
            )
        self.bert = config.encoder.requires_grad_(not self.settings.frozen)
        self.tasks = {task.name: task for task in config.tasks}
        self.heads = nn.Module()
        for task in config.tasks:  # the prefix lets a task be called `train` or `type`
            self.heads.add_module(f"task_{task.name}", task.make_head(self.bert))
        for task in config.tasks:
            task.configure_encoder(self.bert)
        self.padded_tasks: list[str] = []  # those whose outputs come from `forward_padded`
        self.assigned_runtime: Runtime | None = None
        self.train()

    def get_head(self, task: str) -> Head:
        return getattr(self.heads, f"task_{task}")

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.bert.train(mode and not self.settings.frozen)  # a frozen encoder applies no dropout
        return self

    def set_runtime(self, runtime: Runtime) -> Self:
        if self.padded_tasks:  # packing their inputs has data-dependent shapes
            runtime = replace(runtime, cuda_graphs=False)
        self.assigned_runtime = runtime.adapt_to_encoder(self.bert.config)
        self.assigned_runtime.replace_modules(self)
        return self.to(runtime.device)

    def optimize_for_inference(self) -> Self:
        """Free the memory that only training or saving the encoder would need."""
        prepack_linear_layers(self.bert)
        cuda.cast_linear_layers(self.bert)
        return self

    @property
    def runtime(self) -> Runtime:
        return self.assigned_runtime or Runtime(next(self.parameters()).device)

    def encode(
        self, tokens: PackedSequences, rows: Tensor | None, depths: Sequence[float]
    ) -> list[Tensor]:
        with self.runtime.autocast():
            return [states.float() for states in self.bert.encode(tokens, rows, depths)]

    def iterate_chunks(self, batch: AnyBatch) -> Iterable[Any]:
        if isinstance(batch, ChunkedBatch):
            return map(self.runtime.prepare_batch, batch.chunks)
        return [batch]

    def extract_features(self, task: str, batch: AnyBatch) -> Tensor:
        """Encode and pool one task's batch, which is on the device."""
        extract = partial(self.extract_window_features, task)
        return forward_windows(self.iterate_chunks(batch), extract)

    def extract_window_features(self, task: str, batch: Batch) -> Tensor:
        head = self.get_head(task)
        return head.features(
            self.encode(batch.tokens, head.get_output_indices(batch), head.depths), batch
        )

    def apply_head(self, task: str, features: Any) -> Any:
        head = self.get_head(task)
        with self.runtime.autocast() if head.use_autocast else nullcontext():
            return head(features)

    def forward_task(self, task: str, batch: AnyBatch) -> Any:
        """Return the head's raw outputs for one task's batch, which is on the device."""
        if isinstance(batch, FeatureBatch):
            return self.apply_head(task, batch.features.float())
        chunks = self.iterate_chunks(batch)
        if isinstance(batch, PaddedBatch) or (
            isinstance(batch, ChunkedBatch) and task in self.padded_tasks
        ):
            return forward_windows(chunks, partial(self.forward_padded, task))
        extract = partial(self.extract_window_features, task)
        return forward_windows(chunks, extract, partial(self.apply_head, task))

    def forward_tasks(self, batch: MixedBatch, skip_encoder: bool = False) -> dict[str, Any]:
        """Return each task's raw outputs, from one encoder pass or else from zero states."""
        states = self.encode_tasks(batch, skip_encoder)
        outputs = {}
        for task, task_batch in batch.batches.items():
            if isinstance(task_batch, Batch):
                extract = partial(self.get_head(task).features, states[task])
                outputs[task] = forward_windows(
                    [task_batch], extract, partial(self.apply_head, task)
                )
            elif isinstance(task_batch, PaddedBatch) and skip_encoder:
                shape = len(task_batch.targets), self.tasks[task].outputs  # type: ignore[attr-defined]
                outputs[task] = torch.zeros(shape, device=task_batch.targets.device)
            else:
                outputs[task] = self.forward_task(task, task_batch)
        return outputs

    def encode_tasks(self, batch: MixedBatch, skip_encoder: bool) -> dict[str, list[Tensor]]:
        """Return the rows that each task's head reads, at each of its depths."""
        tokens, indices, counts = batch.tokens, batch.state_indices, batch.state_counts
        if tokens is None or indices is None:
            return {}
        depths = sorted({depth for task in counts for depth in self.get_head(task).depths})
        if skip_encoder:
            zeros = torch.zeros(len(indices), self.bert.config.hidden_size, device=indices.device)
            layers = [zeros] * len(depths)
        elif len(indices) < MAX_SELECTED_FRACTION * len(tokens.ids):
            layers = self.encode(tokens, indices, depths)
        else:
            layers = [x.index_select(0, indices) for x in self.encode(tokens, None, depths)]
        parts = {d: x.split(list(counts.values())) for d, x in zip(depths, layers, strict=True)}
        return {
            task: [parts[depth][index] for depth in self.get_head(task).depths]
            for index, task in enumerate(counts)
        }

    def forward_padded(self, task: str, batch: PaddedBatch) -> Tensor:
        raise NotImplementedError

    def get_saved_tensors(self) -> dict[str, Tensor]:
        """Return the encoder's trainable parameters, and every other parameter and buffer."""
        tensors = [*self.named_parameters(), *self.named_buffers()]
        return {name: t for name, t in tensors if t.requires_grad or not name.startswith("bert.")}

    def get_added_tensors(self) -> dict[str, Tensor]:
        """Return the tensors of the layers that a subclass added."""
        tensors = self.get_saved_tensors().items()
        return {name: t for name, t in tensors if not name.startswith(("bert.", "heads."))}

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        copy_weights(weights, self.get_saved_tensors())


@torch.no_grad()
def copy_weights(saved: Mapping[str, Tensor], live: Mapping[str, Tensor]) -> None:
    for name, tensor in live.items():
        if (value := saved.get(name)) is None or value.shape != tensor.shape:
            raise UserError(
                f"the saved weights have no {name} of shape {tuple(tensor.shape)}; "
                "use the code that saved them"
            )
        tensor.copy_(value)
