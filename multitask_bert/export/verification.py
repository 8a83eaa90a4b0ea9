"""Compare an export with its run, from raw text through the exported tokenizer and model."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from bert import PackedSequences
from multitask_bert.data.batching import pack_sequences
from multitask_bert.errors import UserError
from multitask_bert.model import MultitaskModel
from multitask_bert.tasks.base import Task

ExportedModel = Callable[[Mapping[str, Tensor]], Tensor]  # from the tokenizer's padded outputs
FP32_TOLERANCE = 1e-3  # relative L2 error of the outputs
# Short enough that no text is truncated. Words are separated by spaces, as a tagger splits them.
EXAMPLE_PAIRS = [
    ("Who plays ?", "A man plays the flute ."),
    ("Is it Zoë ?", "The CAFÉ is in 北 京"),
    ("Why", "It rains"),
    ("Was it good", "The film was far too long"),
    ("How many ?", "About 1250 , I think"),
]


@torch.no_grad()
def verify_head(
    model: MultitaskModel,
    task: Task,
    directory: Path,
    run_model: ExportedModel,
    tolerance: float = FP32_TOLERANCE,
) -> float:
    """Return the relative error of the exported logits against those that `predict` decodes."""
    inputs = [task.make_example_texts(*pair) for pair in EXAMPLE_PAIRS]
    task = copy(task)
    task.set_max_length(task.model_max_length)
    items = task.encode([task.example(texts) for texts in inputs])
    batch = task.batch(items, np.arange(len(items)))
    outputs = model.forward_task(task.name, batch)
    expected = task.to_logits(getattr(outputs, "token_logits", outputs))
    if len(batch.tokens.mask) > len(inputs):  # each text is a sequence of its own
        inputs = [(text,) for texts in inputs for text in texts]
    actual = run_model(tokenize_inputs(task, inputs, batch.tokens, directory))
    if task.per_token:
        actual = batch.tokens.unpad(actual)
        if (output_indices := model.get_head(task.name).get_output_indices(batch)) is not None:
            actual = actual[output_indices[: len(expected)]]
    return check_relative_error(actual, expected, tolerance)


@torch.no_grad()
def verify_encoder(
    model: MultitaskModel, task: Task, directory: Path, run_model: ExportedModel
) -> float:
    """Return the relative error of the exported encoder's hidden states."""
    prefix = " " if task.adds_prefix_space else ""
    ids, spans = task.tokenizer.encode([prefix + text for pair in EXAMPLE_PAIRS for text in pair])
    tokens = pack_sequences(ids, spans.reshape(-1, 2, 2), task.tokenizer)
    (expected,) = model.bert.encode(tokens)
    actual = run_model(tokenize_inputs(task, EXAMPLE_PAIRS, tokens, directory))
    return check_relative_error(tokens.unpad(actual), expected, FP32_TOLERANCE)


def tokenize_inputs(
    task: Task, inputs: Sequence[Sequence[str]], expected: PackedSequences, directory: Path
) -> Mapping[str, Tensor]:
    """Return the exported tokenizer's outputs, whose ids must equal those of `expected`."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(directory)
    columns = [
        [text.replace("[MASK]", tokenizer.mask_token) for text in column]
        for column in zip(*inputs, strict=True)
    ]
    tokenizer.model_max_length = task.model_max_length
    outputs = tokenizer(*columns, padding=True, return_tensors="pt")
    if not torch.equal(outputs["input_ids"][outputs["attention_mask"].bool()], expected.ids):
        raise UserError(
            f"the export was not saved: its tokenizer gives other token ids than task {task.name} "
            "does; use `predict`"
        )
    return outputs


def check_relative_error(actual: Tensor, expected: Tensor, tolerance: float) -> float:
    relative_error = float((actual - expected).norm() / expected.norm())
    if not relative_error <= tolerance:  # also true for NaN
        hint = "remove --int8" if tolerance > FP32_TOLERANCE else "use `predict`"
        raise UserError(
            f"the export was not saved: its outputs have a relative error of {relative_error:.1%}, "
            f"but the tolerance is {tolerance:.1%}; {hint}"
        )
    return relative_error
