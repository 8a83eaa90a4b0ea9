"""Sentence vectors and token vectors from an encoder."""

import logging
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from bert import BertConfig, PackedSequences
from datasets import CHINESE_RANGE, Example
from multitask_bert.backends.device import Runtime
from multitask_bert.config import Precision, Settings
from multitask_bert.data.batching import Batch
from multitask_bert.errors import UserError, format_suggestion, translate_input_errors
from multitask_bert.inference.batches import BatchOutputs, iterate_outputs
from multitask_bert.inference.inputs import check_signature
from multitask_bert.model import ModelConfig, MultitaskModel
from multitask_bert.runs.loading import ModelSource, open_source_for_encoding
from multitask_bert.tasks.base import Task
from multitask_bert.tasks.sentence_pooling import POOLING_MODES, pool_sentences
from multitask_bert.tasks.spec import TaskSpec
from multitask_bert.tasks.splits import encode_inputs

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class VectorConfig:
    """How a text becomes a sentence vector, given the encoder."""

    pooling: str
    normalize: bool
    max_length: int
    unsupported: str | None = None  # the model's own steps that the other fields omit

    @classmethod
    def from_encoder_config(cls, config: BertConfig, pooling: str | None = None) -> Self:
        """Follow the checkpoint's modules or the run's embedding task, unless `pooling` is set."""
        if pooling is None:
            max_length = min(config.embedding_max_length or config.max_length, config.max_length)
            return cls(
                config.embedding_pooling,
                config.normalize_embeddings,
                max_length,
                config.unsupported_embedding,
            )
        if pooling not in POOLING_MODES:
            suggestion = format_suggestion(str(pooling), POOLING_MODES)
            raise UserError(f"pooling cannot be {pooling!r}; {suggestion}")
        return cls(pooling, False, config.max_length)

    def check_supported(self, model_name: str) -> None:
        if self.unsupported:
            raise UserError(
                f"{model_name} computes its vectors with {self.unsupported}, which this package does "
                "not reproduce; use sentence-transformers, train an embedding task on it, or pool its "
                "encoder's states with --pooling mean"
            )

    def make_task(self, source: ModelSource, settings: Settings) -> Task:
        """Return a task without a head, which truncates and packs single texts."""
        spec = TaskSpec(name="embed", kind="regression", texts=1, max_length=self.max_length)
        return source.make_task(spec, settings)

    def pool(self, states: Tensor, tokens: PackedSequences) -> Tensor:
        vectors = pool_sentences(states, tokens, self.pooling)
        return F.normalize(vectors, dim=1) if self.normalize else vectors


def open_embedding_source(model: str | Path, base_model: str | Path | None) -> ModelSource:
    if not isinstance(model, str | os.PathLike):
        raise UserError(f"model must be a name or a path, got {model!r:.60}")
    model = os.fspath(model)
    source = open_source_for_encoding(model, base_model)
    if source.edited_methods:
        log.warning(f"{model}: these are the encoder's own embeddings, without the edited methods")
    return source


def check_texts(texts: Iterable[str], parameter_name: str = "texts") -> list[str]:
    """Return `texts` as a list, which a NumPy array or a pandas Series may also provide."""
    if isinstance(texts, str | Mapping) or not isinstance(texts, Iterable):
        raise UserError(f"{parameter_name} must be a list of strings, got {texts!r:.60}")
    if getattr(texts, "ndim", 1) != 1:  # iterating over a DataFrame yields its column names
        raise UserError(f"{parameter_name} must be a list of strings, got a table; pass one column")
    text_list = list(texts)
    for index, text in enumerate(text_list):
        if not isinstance(text, str):
            raise UserError(f"{parameter_name}[{index}] is {text!r:.60}; expected a string")
    return text_list


class Embedder:
    """`Embedder("bert-base-uncased").sentences(["A fine film."])`. Vectors are the top layer's.

    `pooling` replaces the model's own pooling, normalization and length limit.
    """

    @check_signature
    @translate_input_errors()
    @torch.inference_mode(False)  # inference tensors have no version counter
    def __init__(
        self,
        model: str | Path | ModelSource,
        device: str = "auto",
        precision: Precision = "auto",
        encoding: str | None = None,
        base_model: str | Path | None = None,
        pooling: str | None = None,
    ) -> None:
        source = (
            model if isinstance(model, ModelSource) else open_embedding_source(model, base_model)
        )
        settings = Settings(
            model=source.settings.model, device=device, precision=precision, encoding=encoding
        )
        self.specs = source.specs
        self.vector_config = VectorConfig.from_encoder_config(source.encoder.config, pooling)
        self.task = self.vector_config.make_task(source, settings)
        self.model = MultitaskModel(ModelConfig(settings, source.encoder))
        self.model.set_runtime(Runtime.from_settings(settings))
        self.model.optimize_for_inference()

    @property
    def vector_size(self) -> int:
        return self.model.bert.config.hidden_size * len(self.vector_config.pooling.split("+"))

    def sentences(self, texts: Iterable[str]) -> np.ndarray:
        """Return [texts, vector_size]. A text that occurs several times is encoded once."""
        self.vector_config.check_supported(self.task.settings.model)
        texts = check_texts(texts)
        row_indices = {text: index for index, text in enumerate(dict.fromkeys(texts))}
        vectors = np.empty((len(row_indices), self.vector_size), np.float32)
        for outputs in self.iterate_hidden_states(list(row_indices), is_pooled=True):
            vectors[outputs.indices] = outputs.rows
        if len(vectors) == len(texts):
            return vectors
        return vectors[[row_indices[text] for text in texts]]

    def tokens(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Return [tokens, hidden_size] for each text, without [CLS] and [SEP]."""
        texts = check_texts(texts)
        vectors = [np.empty(0)] * len(texts)
        for outputs in self.iterate_hidden_states(texts, is_pooled=False):
            for index, states in zip(outputs.indices, outputs.split_by_item(), strict=True):
                vectors[index] = states[1:-1]
        return vectors

    def words(self, texts: Sequence[str], word: str) -> np.ndarray:
        """Return [texts, hidden_size]: the mean over the tokens of `word`'s first occurrence."""
        texts = check_texts(texts)
        pattern = re.escape(word)
        if not re.search(f"[{CHINESE_RANGE}]", word):  # Chinese text has no word delimiters
            word_character = rf"[^\W{CHINESE_RANGE}]"
            pattern = rf"(?<!{word_character}){pattern}(?!{word_character})"
        vectors = []
        encodings = self.task.tokenizer.encode_with_offsets(texts)
        for text, encoding, states in zip(texts, encodings, self.tokens(texts), strict=True):
            match = re.search(pattern, text, re.IGNORECASE)
            word_start, word_end = match.span() if match else (0, 0)
            token_indices = [
                index
                for index, (start, end) in enumerate(encoding.offsets[: len(states)])
                if start < word_end and end > word_start
            ]
            if not token_indices:
                raise UserError(
                    f"{word!r} is not a word of {text[:60]!r}; choose a word that occurs in every text"
                )
            vectors.append(states[token_indices].mean(0))
        return np.stack(vectors)

    def iterate_hidden_states(
        self, texts: Sequence[str], is_pooled: bool
    ) -> Iterator[BatchOutputs]:
        def compute_outputs(batch: Batch) -> Tensor:
            (states,) = self.model.encode(batch.tokens, None, depths=(1.0,))
            if is_pooled:
                return self.vector_config.pool(states, batch.tokens)
            batch.output_counts = batch.tokens.mask.sum(1).tolist()
            return states[: sum(batch.output_counts)]

        if texts:
            split = encode_inputs(self.task, [Example("", (text,)) for text in texts])
            yield from iterate_outputs(self.model, self.task, split, compute_outputs)
