"""The base class of the script's `MultitaskBERT`, which makes edited methods the ones that run.

The unedited methods are equivalent to the packed path, so they are bypassed. A task whose methods
differ from the released source gets padded batches, and its outputs come from those methods.
"""

from collections.abc import Sequence
from dataclasses import fields
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from base_bert import Checkpoint
from datasets import Example
from multitask_bert.config import FINE_TUNE_MODES, Settings
from multitask_bert.data.batching import AnyBatch, PaddedBatch, pack_sequences, to_padded_inputs
from multitask_bert.data.tokenizer import Tokenizer, lengths_to_spans
from multitask_bert.encoders import load_encoder
from multitask_bert.encoders.defaults import resolve_encoder_defaults
from multitask_bert.errors import UserError, translate_input_errors
from multitask_bert.method_edits import (
    EMBEDDING_METHODS,
    LOSS_METHODS,
    PREDICT_METHODS,
    SHARED_METHODS,
    find_edited_methods,
    get_loss_methods,
)
from multitask_bert.model import ModelConfig, MultitaskModel
from multitask_bert.tasks import make_task
from multitask_bert.tasks.base import Head
from multitask_bert.tasks.heads import BaselineHead, StandardHead
from multitask_bert.tasks.sentence import SentenceTask, truncate_spans
from multitask_bert.tasks.spec import BUILT_IN, TaskSpec


class AbsentHead(nn.Module):
    def __init__(self, task: str) -> None:
        super().__init__()
        self.task = task

    def forward(self, _features: Tensor) -> Tensor:
        raise UserError(f"this model has no head for {self.task}; add that task to --tasks")


class CourseModel(MultitaskModel):
    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        find_edited_methods(cls)  # caches the hashes, while the file still has the source that runs

    def __init__(self, config: Any) -> None:
        """`config` is a `ModelConfig`, or the course's namespace, which gives its three tasks."""
        if not isinstance(config, ModelConfig):
            config = load_course_config(config)
        edited = find_edited_methods(type(self))
        course_tasks = {
            task.name: task
            for task in config.tasks
            if task.name in PREDICT_METHODS and isinstance(task, SentenceTask)
        }
        edits_embedding = bool(edited.keys() & set(EMBEDDING_METHODS))
        for task in course_tasks.values():
            task.use_standard_head = edits_embedding
        super().__init__(config)
        self.output_edits: dict[str, str] = {}  # the hashes of those that predictions depend on
        self.loss_edits: dict[str, str] = {}
        self.edit_messages: list[str] = []  # for the log
        for name, task in course_tasks.items():
            methods = [*SHARED_METHODS, PREDICT_METHODS[name]]
            if output_edits := {method: edited[method] for method in methods if method in edited}:
                self.use_padded_path(task, output_edits)
            methods = get_loss_methods(name)
            if loss_edits := {method: edited[method] for method in methods if method in edited}:
                self.use_edited_loss(task, loss_edits)
        if edits_embedding and (other_tasks := [n for n in self.tasks if n not in course_tasks]):
            self.edit_messages.append(
                f"{', '.join(other_tasks)}: only the course's three tasks call the edited methods"
            )

    def use_padded_path(self, task: SentenceTask, edits: dict[str, str]) -> None:
        if self.settings.smart:
            raise UserError(
                f"--smart={self.settings.smart} is not supported with the edited "
                f"{', '.join(edits)}; remove --smart"
            )
        for key in ("pair_encoding", "pooling"):
            if (value := getattr(task, key)) != getattr(self.settings, key):
                raise UserError(
                    f"task {task.name}: the script's methods read --{key}, and not {key}={value!r} "
                    f"of the task file; with an edited {', '.join(edits)}, use the flag"
                )
        self.padded_tasks.append(task.name)
        self.output_edits |= edits
        messages = [
            f"using the edited {', '.join(edits)}, on the slower padded path, without CUDA graphs "
            "or cached features"
        ]
        if task.use_standard_head and self.has_own_pooling(self.get_head(task.name)):
            messages.append("its head pools the hidden states itself, without calling forward")
        elif task.use_standard_head and self.settings.frozen and not self.settings.baseline:
            messages.append("the head reads forward's embedding, not several frozen layers")
        self.edit_messages += [f"{task.name}: {message}" for message in messages]

    def use_edited_loss(self, task: SentenceTask, edits: dict[str, str]) -> None:
        if task.spec.class_weights or "loss" in task.spec.options:
            raise UserError(
                f"task {task.name}: the edited {', '.join(edits)} replaces `loss` and "
                "`class_weights`; remove them from the task file"
            )
        task.loss = partial(self.compute_edited_loss, task.name)  # type: ignore[method-assign]
        self.loss_edits |= edits
        self.edit_messages.append(f"{task.name}: using the edited {', '.join(edits)}")

    def forward_padded(self, task: str, batch: PaddedBatch) -> Tensor:
        method = PREDICT_METHODS[task]
        outputs = getattr(self, method)(*batch.inputs)
        expected_shape = len(batch.inputs[0]), self.get_sentence_task(task).outputs
        if outputs.ndim == 1:
            outputs = outputs[:, None]
        if outputs.shape != expected_shape:
            raise UserError(
                f"{method} returned shape {tuple(outputs.shape)}, but {expected_shape} is expected"
            )
        return outputs.float()

    def compute_edited_loss(
        self, task: str, outputs: Tensor, batch: AnyBatch
    ) -> tuple[Tensor, int]:
        loss = getattr(self, LOSS_METHODS[task])(outputs.squeeze(1), batch.targets)
        return loss.mean() * len(outputs), len(outputs)

    # What the script's methods call.

    def get_sentence_task(self, name: str) -> SentenceTask:
        task = self.tasks[name]
        assert isinstance(task, SentenceTask)
        return task

    def get_default_head(self, task: str) -> nn.Module:
        return self.get_head(task) if task in self.tasks else AbsentHead(task)

    def get_label_variance(self, task: str) -> float:
        """Return the variance of a regression task's training labels, or 1 if it is not scaled."""
        return self.tasks[task].spec.learned.get("deviation", 1.0) ** 2

    @property
    def tokenizer(self) -> Tokenizer:
        return next(iter(self.tasks.values())).tokenizer

    def get_token_type_ids(self, input_ids: Tensor) -> Tensor:
        """Return 0 up to each sequence's first [SEP], and 1 after it."""
        is_separator = (input_ids == self.tokenizer.sep_token_id).long()
        return (is_separator.cumsum(1) - is_separator).clamp(max=1)

    def join_pair(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the ids and the mask of `[CLS] first [SEP] second [SEP]`, from those of both texts."""
        ids, spans = strip_special_tokens(inputs)
        max_content_length = self.bert.config.max_length - self.tokenizer.count_special_tokens(2)
        tokens = pack_sequences(ids, truncate_spans(spans, max_content_length), self.tokenizer)
        input_ids, attention_mask = to_padded_inputs(tokens, self.tokenizer)
        return input_ids.to(inputs[0].device), attention_mask.to(inputs[0].device)

    def has_own_pooling(self, head: nn.Module) -> bool:
        """Return whether `head` computes its input from token states, and not from `forward`."""
        embedding_poolers = StandardHead.features, BaselineHead.features
        return isinstance(head, Head) and type(head).features not in embedding_poolers

    def extract_head_features(self, head: nn.Module, *inputs: Tensor) -> Tensor:
        name = next(name for name in self.tasks if self.get_head(name) is head)
        task = self.get_sentence_task(name)
        items = task.truncate(*strip_special_tokens(inputs))
        batch = task.batch(items, np.arange(len(items)))
        return self.extract_features(name, self.runtime.prepare_batch(batch))

    def collate_examples(self, examples: Sequence[Example]) -> dict[str, Any]:
        """A DataLoader's `collate_fn`, for `load_multitask_data`'s examples, with the course's keys."""
        batch: dict[str, Any] = {"sent_ids": [example.id for example in examples]}
        if examples[0].label is not None:
            batch["labels"] = torch.tensor([example.label for example in examples])
        max_content_length = self.bert.config.max_length - self.tokenizer.count_special_tokens(1)
        suffixes = [""] if len(examples[0].texts) == 1 else ["_1", "_2"]
        for index, suffix in enumerate(suffixes):
            ids, spans = self.tokenizer.encode([example.texts[index] for example in examples])
            spans = truncate_spans(spans[:, None], max_content_length)
            inputs = to_padded_inputs(pack_sequences(ids, spans, self.tokenizer), self.tokenizer)
            batch[f"token_ids{suffix}"], batch[f"attention_mask{suffix}"] = inputs
        return batch


def strip_special_tokens(inputs: Sequence[Tensor]) -> tuple[np.ndarray, np.ndarray]:
    """Return the texts' concatenated ids and their spans [B, texts, 2], from padded ids and masks."""
    arrays = [tensor.cpu().numpy() for tensor in inputs]
    texts = [
        ids[row][mask[row].astype(bool)][1:-1]
        for row in range(len(arrays[0]))
        for ids, mask in zip(arrays[::2], arrays[1::2], strict=True)
    ]
    spans = lengths_to_spans([len(text) for text in texts])
    return np.concatenate(texts), spans.reshape(len(arrays[0]), -1, 2)


@translate_input_errors()
def load_course_config(namespace: Any) -> ModelConfig:
    """Load the encoder and the three tasks that the course's `config` namespace implies."""
    names = [field.name for field in fields(Settings) if hasattr(namespace, field.name)]
    values = {name: getattr(namespace, name) for name in names}
    if option := FINE_TUNE_MODES.get(getattr(namespace, "fine_tune_mode", "")):
        values["option"] = option
    settings = Settings(**values)
    checkpoint = Checkpoint.open(settings.model)
    encoder = load_encoder(checkpoint)
    settings = resolve_encoder_defaults(settings, encoder.config)
    tokenizer = Tokenizer.load(checkpoint.directory)
    num_labels = getattr(namespace, "num_labels", 5)  # the course passes a dict of the labels
    class_count = num_labels if isinstance(num_labels, int) else len(num_labels)
    labels = tuple(map(str, range(class_count)))
    sst = TaskSpec(name="sst", kind="classification", texts=1, labels=labels)
    specs = sst, BUILT_IN["para"], BUILT_IN["sts"]
    tasks = [make_task(spec, settings, tokenizer, encoder.config.max_length) for spec in specs]
    return ModelConfig(settings, encoder, tasks)
