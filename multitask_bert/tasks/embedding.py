"""Sentence embeddings: each text is encoded alone, and a contrastive loss trains their cosines."""

import logging
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import BeforeValidator, Field, StrictStr
from torch import Tensor

from bert import Encoder
from datasets import Example
from evaluation import build_spearman_scorer, compute_spearman
from multitask_bert.config import Settings
from multitask_bert.data.batching import Batch, Items, pack_sequences, pad_rows
from multitask_bert.data.corpus import normalize_text
from multitask_bert.data.tokenizer import Tokenizer
from multitask_bert.errors import UserError
from multitask_bert.tasks import embedding_data, losses, retrieval
from multitask_bert.tasks.base import (
    DISTILLATION_TEMPERATURE,
    Head,
    Misprediction,
    Prediction,
    Scores,
    Task,
)
from multitask_bert.tasks.embedding_data import Layout, is_positive, list_scores
from multitask_bert.tasks.sentence import truncate_spans
from multitask_bert.tasks.sentence_pooling import POOLING_MODES, pool_sentences
from multitask_bert.tasks.spec import TaskSpec

log = logging.getLogger(__name__)
MIN_BATCH_SIZE = 32  # an in-batch loss needs other rows to compare with
# The built-in losses that suit each layout. The first is the default.
LAYOUT_LOSSES: dict[Layout, tuple[str, ...]] = {
    "scored pairs": ("cosent", "cosine_squared_error"),
    "0/1 pairs": ("multiple_negatives_ranking", "cosent", "cosine_squared_error"),
    "positive pairs": ("multiple_negatives_ranking",),
    "plain sentences": ("simcse",),
}


class EmbeddingHead(Head):
    """One pooled vector per sequence. It has no parameters, so `embed` gives the same vectors."""

    storable = True  # so the gradient cache keeps these vectors, and not every token's states

    def __init__(self, pooling_mode: str, normalize: bool) -> None:
        super().__init__()
        self.pooling_mode = pooling_mode
        self.normalize = normalize

    def features(self, states: list[Tensor], batch: Batch) -> Tensor:
        return pool_sentences(states[-1], batch.tokens, self.pooling_mode)

    def forward(self, features: Tensor) -> Tensor:
        return F.normalize(features, dim=1) if self.normalize else features


class PairPrediction(dict[str, Any]):
    """Also holds the texts' unit `vectors`, which are not saved. An ensemble's ranks need them."""

    def __init__(self, vectors: np.ndarray) -> None:
        super().__init__(score=round(float(vectors[0] @ vectors[1]), 7))
        self.vectors = vectors


class Embedding(Task):
    """Input: sentences, pairs or triplets. Their layout selects the default loss and the metrics."""

    target_type = "embedding"
    keys = "label", "range", "pooling"
    options: ClassVar[dict[str, Any]] = {
        "text": Annotated[
            tuple[StrictStr, ...] | tuple[Annotated[int, Field(strict=True, ge=0)], ...],
            Field(min_length=1, max_length=3, description="one to three column names or positions"),
            BeforeValidator(lambda value: value if isinstance(value, list) else [value]),
        ],
        "pooling": Literal[tuple(POOLING_MODES)],
    }
    per_token = False
    severity_name = "rank"

    def __init__(
        self, spec: TaskSpec, settings: Settings, tokenizer: Tokenizer, model_max_length: int
    ) -> None:
        super().__init__(spec, settings, tokenizer, model_max_length)
        loss_function = losses.LOSSES[self.target_type].get(losses.get_loss_name(self))
        if settings.teacher:  # `compute_teacher_loss` compares the examples of a batch
            self.has_separable_loss = False
        if settings.teacher or loss_function not in losses.SEPARABLE_LOSSES:
            self.min_batch_size = MIN_BATCH_SIZE

    @property
    def score(self) -> str:  # type: ignore[override]
        return self.metric_names[0]

    @property
    def metric_names(self) -> Sequence[str]:
        return list_metric_names(self.spec.learned["dev_layout"])

    def read(self, path: Path, labeled: bool = True) -> Iterator[Example]:
        encoding = self.settings.encoding
        return embedding_data.read_embedding_examples(path, self.spec, labeled, encoding)

    def example(self, texts: Sequence[str]) -> Example:
        if len(texts) not in (1, 2):
            raise UserError(f"task {self.name} takes one or two texts, not {len(texts)}")
        return Example("0", tuple(texts))

    def detect_layout(self, examples: Sequence[Example]) -> Layout:
        self.check_text_counts(examples)
        return embedding_data.detect_layout(examples, self.name)

    def fit(self, examples: Sequence[Example]) -> None:
        if self.settings.frozen:
            raise UserError(
                f"task {self.name} trains the encoder, which --option pretrain freezes; "
                "use --option finetune"
            )
        layout = self.detect_layout(examples)
        scores = list_scores(examples)
        if set(scores) - {-1} == {0, 1, 2} and not self.spec.range:
            raise UserError(
                f"task {self.name}: the labels 0, 1 and 2 of {self.spec.train[0]} may be class "
                "indices or scores; replace indices with entailment, neutral and contradiction, "
                "or set range = [0, 2] for scores"
            )
        score_range = [min(scores), max(scores)] if scores else []
        if layout == "0/1 pairs":
            score_range = [0, 1]
        self.update_label_statistics(
            layout=layout,
            loss=LAYOUT_LOSSES[layout][0],
            score_range=list(self.spec.range) if scores and self.spec.range else score_range,
        )
        loss_name = losses.get_loss_name(self)
        if loss_name in chain(*LAYOUT_LOSSES.values()) and loss_name not in LAYOUT_LOSSES[layout]:
            raise UserError(
                f"task {self.name}: loss {loss_name!r} does not suit the {layout} of "
                f"{self.spec.train[0]}; use {' or '.join(LAYOUT_LOSSES[layout])}"
            )
        dev_examples = chain.from_iterable(self.read(Path(file)) for file in self.spec.dev)
        labeled_examples = [example for example in dev_examples if example.label is not None]
        if labeled_examples and not any(map(is_positive, labeled_examples)):
            raise UserError(
                f"task {self.name} has no positive dev pairs: all {len(labeled_examples):,} pairs "
                f"of {self.spec.dev[0]} have the label 0; add pairs with the label 1"
            )
        if self.spec.label is not None and not (scores or list_scores(labeled_examples)):
            raise UserError(
                f"task {self.name}: label={self.spec.label!r} applies only to pairs with scores or "
                "0/1 labels; name two columns in `text`, or remove `label`"
            )
        self.update_label_statistics(dev_layout=self.detect_layout(labeled_examples or examples))
        log.info(f"{self.name}: {layout}, trained with {loss_name} and scored by {self.score}")

    def has_unseen_text(self, example: Example, unseen_texts: Container[str]) -> bool:
        """A sentence, or an anchor with its hard negative, may be part of a dev or test pair."""
        negatives = embedding_data.get_negatives(example)
        if len(example.texts) == 2 and not negatives:
            return False
        return all(normalize_text(text) in unseen_texts for text in (example.texts[0], *negatives))

    def list_implied_examples(self, examples: Sequence[Example]) -> list[Example]:
        """Return each triplet's anchor and hard negative as a pair."""
        return [
            replace(example, texts=(example.texts[0], negative), label=0.0)
            for example in examples
            for negative in embedding_data.get_negatives(example)
        ]

    def check_training_examples(self, examples: Sequence[Example]) -> None:
        """Reject data on which the loss would have nothing to compare."""
        layout = self.spec.learned["layout"]
        if layout == "0/1 pairs" and not any(map(is_positive, examples)):
            raise UserError(
                f"task {self.name} has no positive pairs: all {len(examples):,} training pairs of "
                f"{self.spec.train[0]} have the label 0; add pairs with the label 1"
            )
        if self.min_batch_size == 1:
            return
        loss_name = losses.get_loss_name(self)
        problem = f"task {self.name}: loss {loss_name!r} compares the examples of a batch"
        if self.settings.batch_size == 1:
            raise UserError(
                f"{problem}, so --batch_size cannot be 1; to save memory, use --grad_accum"
            )
        if len(examples) == 1:
            raise UserError(f"{problem}, but there is only 1 training example; add more")
        if loss_name == "cosent" and len(set(map(get_score, examples))) == 1:
            raise UserError(f"{problem}, but all have the score {examples[0].label}; add others")

    def encode(self, examples: Sequence[Example], training: bool = False) -> Items:
        self.check_text_counts(examples)
        if not training:
            return self.encode_rows(embedding_data.list_inference_rows(examples))
        self.check_training_examples(examples)
        rows = self.list_training_rows(examples)
        items = self.encode_rows(rows)
        items.targets = np.ones(len(rows), np.float32)
        if self.spec.learned["score_range"] and not self.uses_triplets:
            low, high = self.spec.learned["score_range"]
            items.targets[:] = [(get_score(row) - low) / (high - low or 1) for row in examples]
        items.metadata["text_ids"] = np.array(embedding_data.assign_text_ids(rows))
        return items

    @property
    def uses_triplets(self) -> bool:
        """Whether a pair labeled 0 is a hard negative, rather than a pair with the score 0."""
        return losses.get_loss_function(self) is losses.compute_ranking_loss

    def list_training_rows(self, examples: Sequence[Example]) -> list[tuple[str, ...]]:
        if self.uses_triplets:
            return embedding_data.list_triplet_rows(examples)
        return embedding_data.list_training_rows(examples)

    def encode_rows(self, rows: Sequence[tuple[str, ...]]) -> Items:
        texts = list(chain.from_iterable(embedding_data.pad_text_rows(rows)))
        ids, spans = self.tokenizer.encode(texts)
        max_content_length = self.max_length - self.tokenizer.count_special_tokens(1)
        kept_spans = truncate_spans(spans[:, None], max_content_length).reshape(len(rows), -1, 2)
        is_truncated = (kept_spans != spans.reshape(kept_spans.shape)).any(axis=(1, 2))
        return Items(ids, kept_spans, truncated=int(is_truncated.sum()))

    def encode_dev_targets(self, examples: Sequence[Example], items: Items) -> None:
        """There is no dev loss, as it would depend on how the examples are batched."""
        return None

    def batch(self, items: Items, indices: np.ndarray, seeds: np.ndarray | None = None) -> Batch:
        spans = items.spans[indices]
        batch = Batch(pack_sequences(items.ids, spans.reshape(-1, 1, 2), self.tokenizer))
        batch.output_counts = [spans.shape[1]] * len(indices)
        if items.targets is not None:
            batch.targets = items.get_targets(indices)
            batch.extras["text_ids"] = torch.from_numpy(items.metadata["text_ids"][indices])
        return batch

    def pad_batch(self, batch: Any, slot_count: int) -> Any:
        extras = {"text_ids": pad_rows(batch.extras["text_ids"], slot_count)}
        return replace(super().pad_batch(batch, slot_count), extras=extras)

    def count_tokens(self, items: Items, indices: np.ndarray) -> int:
        lengths = np.diff(items.spans[indices]) + self.tokenizer.count_special_tokens(1)
        return int(lengths.sum())

    def make_head(self, encoder: Encoder) -> Head:
        config = encoder.config
        has_dropout = config.hidden_dropout_prob or config.attention_probs_dropout_prob
        if losses.get_loss_name(self) == "simcse" and not has_dropout:
            raise UserError(
                f"task {self.name}: loss 'simcse' compares two dropout masks, but "
                f"{self.settings.model} has no dropout; train on pairs, or use another --model"
            )
        pooling_mode = self.spec.pooling or config.embedding_pooling
        self.spec = replace(self.spec, pooling=pooling_mode)
        return EmbeddingHead(pooling_mode, config.normalize_embeddings)

    def configure_encoder(self, encoder: Encoder) -> None:
        """Record this task's pooling and `max_length`, for `embed`, `search` and the export."""
        assert self.spec.pooling
        encoder.config = replace(
            encoder.config,
            embedding_pooling=self.spec.pooling,
            embedding_max_length=self.max_length,
            unsupported_embedding=None,
        )

    def loss(self, outputs: Tensor, batch: Any) -> tuple[Tensor, Tensor | int]:
        text_ids = batch.extras["text_ids"]
        mask = batch.target_mask
        if mask is None:
            mask = torch.ones_like(batch.targets, dtype=torch.bool)
        targets = losses.EmbeddingTargets(batch.targets, find_negatives(text_ids, mask), mask)
        vectors = outputs.unflatten(0, text_ids.shape)
        return losses.compute_task_loss(self, vectors, targets, batch.target_mask)

    def divergence(self, outputs: Tensor, other_outputs: Tensor) -> Tensor:
        return (F.normalize(outputs, dim=1) - F.normalize(other_outputs, dim=1)).square().sum()

    def encode_for_teacher(self, teacher: Self, examples: Sequence[Example]) -> Items:
        return teacher.encode_rows(self.list_training_rows(examples))

    def combine_teacher_outputs(self, members: Sequence[np.ndarray], items: Items) -> np.ndarray:
        return concatenate_vectors(members).reshape(len(items), -1)

    def compute_teacher_loss(self, outputs: Tensor, batch: Any) -> Tensor:
        """Match each first text's centered cosines with the batch's other texts, for any H."""
        text_ids = batch.extras["text_ids"]
        is_present = text_ids[:, 1:] != 0
        if batch.target_mask is not None:
            is_present = is_present & batch.target_mask[:, None]
        weights = is_present.flatten() / is_present.sum().clamp(min=1)

        def compute_cosines(vectors: Tensor) -> Tensor:
            vectors = F.normalize(vectors.reshape(*text_ids.shape, -1), dim=2)
            return vectors[:, 0] @ vectors[:, 1:].flatten(0, 1).T

        errors = compute_cosines(outputs) - compute_cosines(batch.teacher_outputs)
        scale = losses.COSINE_SCALE / DISTILLATION_TEMPERATURE
        errors = scale * (errors - (errors @ weights)[:, None])
        return losses.sum_unpadded(errors.square() @ weights, batch.target_mask)[0]

    def decode(
        self, examples: Sequence[Example], items: Items, results: list[np.ndarray]
    ) -> list[Prediction]:
        if items.spans.shape[1] == 1:
            return [{"embedding": rows[0].astype(float).round(7).tolist()} for rows in results]
        predictions = [PairPrediction(normalize_vectors(rows)) for rows in results]
        indices = [index for index, example in enumerate(examples) if example.label is not None]
        labeled_examples = [examples[index] for index in indices]
        if indices and self.detect_layout(labeled_examples) != "scored pairs":
            add_ranks([predictions[index] for index in indices], labeled_examples)
        return list(predictions)

    def combine(self, predictions: Sequence[Any]) -> Prediction:
        """Concatenate the members' unit vectors, so that a cosine is the mean of theirs."""
        if "embedding" in predictions[0]:
            vectors = [np.array(prediction["embedding"]) for prediction in predictions]
            return {"embedding": concatenate_vectors(vectors).round(7).tolist()}
        return PairPrediction(concatenate_vectors([member.vectors for member in predictions]))

    def metrics(self, predictions: Sequence[Prediction], examples: Sequence[Example]) -> Scores:
        metric_names = list_metric_names(self.detect_layout(examples))
        scores: Scores = {}
        if "mrr" in metric_names:
            if not any("rank" in prediction for prediction in predictions):  # from `combine`
                add_ranks(predictions, examples)
            ranks = [prediction["rank"] for prediction in predictions if "rank" in prediction]
            scores |= retrieval.compute_retrieval_scores(np.array(ranks))
        if "spearman" in metric_names:
            scores["spearman"] = compute_spearman(*list_cosines_and_scores(predictions, examples))
        return scores

    @staticmethod
    def parts(
        predictions: Sequence[Prediction], examples: Sequence[Example], metric_name: str
    ) -> np.ndarray:
        ranks = np.array([prediction.get("rank", np.inf) for prediction in predictions])
        terms = retrieval.RETRIEVAL_METRICS[metric_name](ranks)
        return np.stack([terms, np.isfinite(ranks)], axis=1).astype(np.float64)

    @classmethod
    def build_resample_scorer(
        cls,
        predictions: Sequence[Prediction],
        examples: Sequence[Example],
        metric_name: str,
        block_indices: np.ndarray,
    ) -> Callable[[np.ndarray], Any]:
        if metric_name != "spearman":
            return super().build_resample_scorer(predictions, examples, metric_name, block_indices)
        return build_spearman_scorer(*list_cosines_and_scores(predictions, examples), block_indices)

    def trivial(self, train: Sequence[Example], dev: Sequence[Example]) -> Scores:
        rows = embedding_data.list_inference_rows(dev)
        candidate_count = len({normalize_text(text) for row in rows for text in row[1:]})
        scores = retrieval.compute_chance_scores(candidate_count) | {"spearman": 0.0}
        return {name: scores[name] for name in self.metric_names}

    @staticmethod
    def find_errors(prediction: Prediction, example: Example) -> list[Misprediction]:
        rank = prediction.get("rank", 1)
        return [Misprediction(rank, "rank 1", f"rank {rank}")] if rank > 1 else []

    @staticmethod
    def get_scatter_points(prediction: Prediction, example: Example) -> list[tuple[float, float]]:
        return [(example.label, prediction["score"])] if isinstance(example.label, float) else []


def list_metric_names(layout: Layout) -> tuple[str, ...]:
    """Return the metrics of data in `layout`. The first is the default score."""
    retrieval_names = () if layout == "scored pairs" else tuple(retrieval.RETRIEVAL_METRICS)
    correlation_names = ("spearman",) if layout in ("scored pairs", "0/1 pairs") else ()
    return retrieval_names + correlation_names


def get_score(example: Example) -> float:
    return example.label if isinstance(example.label, float) else 1.0


def list_cosines_and_scores(
    predictions: Sequence[Prediction], examples: Sequence[Example]
) -> tuple[list[float], list[float]]:
    return [prediction["score"] for prediction in predictions], list(map(get_score, examples))


def find_negatives(text_ids: Tensor, mask: Tensor) -> Tensor:
    """Return `EmbeddingTargets.is_negative`, for `text_ids` [B, text_count] and `mask` [B].

    A row's negatives exclude its own pair's texts, and those of any pair that shares one of them.
    """
    pair_ids = text_ids[:, :2]
    candidate_ids = text_ids[:, 1:].T.flatten()
    shares_text = (pair_ids[:, None, :, None] == pair_ids[:, None]).flatten(2).any(2)  # [B, B]
    is_in_pair = (pair_ids[:, :, None] == candidate_ids).any(1)  # [B, candidates]
    is_duplicate = shares_text.float() @ is_in_pair.float() > 0
    is_present = (candidate_ids != 0) & mask.repeat(text_ids.shape[1] - 1)
    return is_present & ~is_duplicate


def normalize_vectors(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(min=1e-12)


def concatenate_vectors(members: Sequence[np.ndarray]) -> np.ndarray:
    return normalize_vectors(np.concatenate(list(map(normalize_vectors, members)), axis=-1))


def add_ranks(predictions: Sequence[Any], examples: Sequence[Example]) -> None:
    """Set `rank` in the `PairPrediction` of each positive pair of the labeled `examples`."""
    text_ids = embedding_data.assign_text_ids(embedding_data.list_inference_rows(examples))
    is_query = np.array(list(map(is_positive, examples)))
    vectors = np.stack([prediction.vectors for prediction in predictions])
    ranks = retrieval.compute_ranks(vectors, np.array(text_ids), is_query)
    for index, rank in zip(np.flatnonzero(is_query).tolist(), ranks.tolist(), strict=True):
        predictions[index]["rank"] = rank
