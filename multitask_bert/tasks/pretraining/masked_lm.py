"""Masked language modeling, with next-sentence prediction and span boundaries as options."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field, StrictBool
from torch import Tensor

from base_bert import Checkpoint
from bert import Encoder, PackedSequences
from datasets import Example
from multitask_bert.data.batching import (
    Batch,
    Items,
    concatenate_ranges,
    pack_sequences,
    pad_rows,
    pad_sequences,
    pad_targets,
    round_up_to_bucket,
)
from multitask_bert.data.corpus import WORD_START, Corpus
from multitask_bert.data.tokenizer import lengths_to_spans
from multitask_bert.errors import UserError
from multitask_bert.tasks.base import Head, Prediction, Scores
from multitask_bert.tasks.losses import sum_unpadded
from multitask_bert.tasks.pretraining import masking
from multitask_bert.tasks.pretraining.base import CorpusTask
from multitask_bert.tasks.pretraining.heads import Logits, MaskedLMHead

TOP_K = 5  # the number of tokens that `predict` returns per mask


class MaskedLM(CorpusTask):
    """Input: plain text. Loss: cross-entropy at the masked tokens.

    The span-boundary and next-sentence losses are added per masked token, so all share one count.
    """

    architecture = "ForMaskedLM"
    options: ClassVar[dict[str, Any]] = {
        "masking": Literal["token", "word", "span"],
        "phrases": Annotated[Path, Field(description="a path")],
        "next_sentence": StrictBool,
    }

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        if "phrases" in self.spec.options and self.masking == "token":
            raise UserError(
                f'task {self.name}: `phrases` has no effect with masking = "token"; add masking = "word"'
            )

    @property
    def masking(self) -> str:
        return self.spec.options.get("masking", "token")

    @classmethod
    def infer_spec_from_hf(cls, checkpoint: Checkpoint) -> dict[str, Any] | None:
        names = checkpoint.family.masked_lm_head_names
        if names["bias"] not in checkpoint.tensors:
            return None
        has_next_sentence = f"{names.get('next_sentence')}.bias" in checkpoint.tensors
        return {"options": {"next_sentence": has_next_sentence}}

    def make_example_texts(self, first: str, second: str) -> tuple[str, ...]:
        return (f"{first} [MASK] {second}",)

    def example(self, texts: Sequence[str]) -> Example:
        is_pair = len(texts) == 2 and self.next_sentence
        if not is_pair and (len(texts) != 1 or not re.search(r"\[MASK\]|<mask>", texts[0])):
            raise UserError(
                f"task {self.name} takes a text with [MASK], or two if it has next_sentence = true, "
                f"but got {list(texts)!r:.80}"
            )
        return Example("0", tuple(texts))

    def encode(self, examples: Sequence[Example], training: bool = False) -> Items:
        """Tokenize the inputs of `predict`, in which `[MASK]` or `<mask>` is the mask token."""
        self.check_text_counts(examples)
        text_ids = [
            self.tokenize_with_masks(text) for example in examples for text in example.texts
        ]
        spans = lengths_to_spans([len(ids) for ids in text_ids]).reshape(len(examples), -1, 2)
        content_lengths = spans[:, -1, 1] - spans[:, 0, 0]
        max_length = content_lengths.max() + self.tokenizer.count_special_tokens(spans.shape[1])
        if max_length > self.model_max_length:
            raise UserError(
                f"an input of {max_length} tokens is longer than the encoder's limit of "
                f"{self.model_max_length}; shorten it"
            )
        return Items(np.concatenate(text_ids), spans)

    def tokenize_with_masks(self, text: str) -> np.ndarray:
        ids, spans = self.tokenizer.encode(re.split(r" ?(?:\[MASK\]|<mask>)", text))
        return np.insert(ids, spans[1:, 0], self.tokenizer.mask_token_id)

    def batch(self, items: Items, indices: np.ndarray, seeds: np.ndarray | None = None) -> Batch:
        spans = items.spans[indices]
        corpus = items.metadata.get("corpus")
        if corpus is None:  # the inputs of `predict`, which already contain their masks
            tokens = pack_sequences(items.ids, spans, self.tokenizer)
            masked_indices = np.flatnonzero(tokens.ids.numpy() == self.tokenizer.mask_token_id)
            return self.build_batch(tokens, masked_indices[:, None] + [0, 1])
        if seeds is None:  # in evaluation, a window's start index in the corpus fixes its masks
            seeds = spans[:, 0, 0]
        rngs = [np.random.default_rng(seed) for seed in seeds]
        extras = {}
        if self.next_sentence:
            spans, extras["not_next"] = sample_sentence_pairs(corpus, spans, rngs)
        tokens = pack_sequences(items.ids, spans, self.tokenizer)
        original_ids = tokens.ids.numpy().copy()
        masked_spans = self.mask_tokens(tokens, corpus, spans, rngs)
        batch = self.build_batch(tokens, masked_spans, original_ids)
        batch.extras = extras | batch.extras
        return batch

    def mask_tokens(
        self,
        tokens: PackedSequences,
        corpus: Corpus,
        spans: np.ndarray,
        rngs: Sequence[np.random.Generator],
    ) -> np.ndarray:
        """Mask `tokens.ids` in place. Return the masked spans [N, 2] as packed indices."""
        ids = tokens.ids.numpy()
        is_maskable = ~np.isin(ids, self.tokenizer.special_token_ids)
        boundary_flags = pack_sequences(
            corpus.tokens["boundary_flags"], spans, self.tokenizer
        ).ids.numpy()
        is_word_start = (boundary_flags & WORD_START) > 0
        sequence_starts = tokens.packed_indices[:, 0].numpy()
        sequence_ends = [*sequence_starts[1:], len(ids)]
        masked_spans = []
        for start, end, rng in zip(sequence_starts, sequence_ends, rngs, strict=True):
            sequence_spans = start + masking.sample_mask_spans(
                is_maskable[start:end], is_word_start[start:end], self.masking, rng
            )
            masking.apply_masking(ids, sequence_spans, self.tokenizer, rng)
            masked_spans.append(sequence_spans)
        return np.concatenate(masked_spans)

    def build_batch(
        self,
        tokens: PackedSequences,
        masked_spans: np.ndarray,
        original_ids: np.ndarray | None = None,
    ) -> Batch:
        """Select the rows that `MaskedLMHead` reads. Without `original_ids`, there are no targets."""
        cls_indices = tokens.packed_indices[:, 0].numpy()
        span_lengths = masked_spans[:, 1] - masked_spans[:, 0]
        masked_indices = concatenate_ranges(masked_spans[:, 0], span_lengths)
        span_starts, span_ends = np.repeat(masked_spans, span_lengths, axis=0).T  # per masked token
        output_indices = [masked_indices, cls_indices]
        targets = None
        if original_ids is not None:
            targets = torch.from_numpy(original_ids[masked_indices])
            if self.masking == "span":
                output_indices += [span_starts - 1, span_ends]
        sequence_indices = np.searchsorted(cls_indices, masked_indices, "right") - 1
        mask_counts = np.bincount(sequence_indices, minlength=len(cls_indices))
        extras = {
            "offsets": masked_indices - span_starts,  # each masked token's position in its span
            "mask_counts": mask_counts,
            # The permutation that sorts the mask rows and [CLS] rows into token order.
            "row_order": np.argsort(np.append(masked_indices, cls_indices)),
        }
        return Batch(
            tokens,
            targets,
            output_indices=torch.from_numpy(np.concatenate(output_indices)),
            output_counts=(mask_counts + 1).tolist(),
            extras={name: torch.from_numpy(value) for name, value in extras.items()},
        )

    def pad_batch(self, batch: Any, slot_count: int) -> Any:
        mask_count = len(batch.targets)
        sequence_count = len(batch.tokens.mask)
        target_count = round_up_to_bucket(mask_count)
        padded = pad_targets(batch, target_count)
        padded.tokens = pad_sequences(batch.tokens, slot_count)
        masked_indices, cls_indices, boundary_indices = batch.output_indices.tensor_split(
            [mask_count, mask_count + sequence_count]
        )
        output_indices = [pad_rows(masked_indices, target_count), pad_rows(cls_indices, slot_count)]
        if self.masking == "span":
            for indices in boundary_indices.view(2, mask_count):  # left, then right
                output_indices.append(pad_rows(indices, target_count))
        padded.output_indices = torch.cat(output_indices)
        padded.extras = {
            "offsets": pad_rows(batch.extras["offsets"], target_count),
            "mask_counts": F.pad(batch.extras["mask_counts"], (0, slot_count - sequence_count)),
        }
        if self.next_sentence:
            padded.extras["not_next"] = pad_rows(batch.extras["not_next"], slot_count)
        return padded

    def count_tokens(self, items: Items, indices: np.ndarray) -> int:
        token_count = super().count_tokens(items, indices)
        if self.next_sentence:  # `batch` splits each window into two texts
            token_count += self.tokenizer.separator_count * len(indices)
        return token_count

    def make_head(self, encoder: Encoder) -> Head:
        if not encoder.is_transformer:
            raise UserError(
                f'task {self.name}: an ELMo encoder is pre-trained by kind = "language_model"'
            )
        return MaskedLMHead(encoder, self.next_sentence, self.masking == "span")

    def loss(self, outputs: Logits, batch: Any) -> tuple[Tensor, Tensor | int]:
        losses = F.cross_entropy(outputs.token_logits, batch.targets, reduction="none")
        if outputs.boundary is not None:
            losses = losses + F.cross_entropy(outputs.boundary, batch.targets, reduction="none")
        total, count = sum_unpadded(losses, batch.target_mask)
        if outputs.next_sentence is not None:
            next_sentence_losses = F.cross_entropy(
                outputs.next_sentence, batch.extras["not_next"], reduction="none"
            )
            total = total + (next_sentence_losses * batch.extras["mask_counts"]).sum()
        return total, count

    def gauges(self, outputs: Logits, batch: Any) -> dict[str, Any]:
        gauges: dict[str, Any] = {"accuracy": outputs.token_logits.argmax(1) == batch.targets}
        if outputs.next_sentence is not None:
            is_correct = outputs.next_sentence.argmax(1) == batch.extras["not_next"]
            gauges["next_sentence_accuracy"] = sum_unpadded(
                is_correct, batch.extras["mask_counts"] > 0
            )
        return gauges

    def summarize(self, outputs: Logits, batch: Any) -> Tensor:
        """Return, for each sequence, a row for [CLS] and then a row for each mask.

        With targets, a row is (loss, is_correct). Without, a [CLS] row repeats the probability of
        "next", and a mask row holds the `TOP_K` highest probabilities and then their token ids.
        """
        next_sentence_logits = self.get_next_sentence_logits(outputs, batch)
        if batch.targets is None:
            top_k = outputs.token_logits.softmax(1).topk(TOP_K)
            mask_rows = torch.cat([top_k.values, top_k.indices], dim=1)
            cls_rows = next_sentence_logits.softmax(1)[:, :1].expand(-1, 2 * TOP_K)
        else:
            not_next = batch.extras.get("not_next", next_sentence_logits.argmax(1))
            mask_rows = compute_loss_and_accuracy(outputs.token_logits, batch.targets)
            cls_rows = compute_loss_and_accuracy(next_sentence_logits, not_next)
        return torch.cat([mask_rows, cls_rows])[batch.extras["row_order"]]

    def get_next_sentence_logits(self, outputs: Logits, batch: Any) -> Tensor:
        """Return logits [B, 2], which are zero if next-sentence prediction is disabled."""
        if outputs.next_sentence is not None:
            return outputs.next_sentence
        if self.next_sentence:
            raise UserError(
                f"task {self.name}: the model has no next-sentence head; remove `next_sentence`"
            )
        return outputs.token_logits.new_zeros(len(batch.output_counts), 2)

    def decode(
        self, examples: Sequence[Example], items: Items, results: list[np.ndarray]
    ) -> list[Prediction]:
        has_targets = "corpus" in items.metadata
        is_pair = items.spans.shape[1] == 2
        predictions = []
        for rows in results:
            cls_row, *mask_rows = rows.astype(np.float64).round(7).tolist()
            if has_targets:
                predictions.append(self.decode_metrics(cls_row, mask_rows))
            else:
                predictions.append(self.decode_masks(cls_row, mask_rows, is_pair))
        return predictions

    def decode_metrics(self, cls_row: list[float], mask_rows: list[list[float]]) -> Prediction:
        loss, accuracy = np.mean(mask_rows or [[0, 0]], axis=0).tolist()
        prediction = {"tokens": len(mask_rows), "loss": loss, "accuracy": accuracy}
        if self.next_sentence:
            prediction["next_sentence_accuracy"] = cls_row[1]
        return prediction

    def decode_masks(
        self, cls_row: list[float], mask_rows: list[list[float]], is_pair: bool
    ) -> Prediction:
        prediction: Prediction = {"fillers": [self.decode_top_k(row) for row in mask_rows]}
        if is_pair:
            prediction["next_sentence"] = cls_row[0]
        return prediction

    def decode_top_k(self, row: list[float]) -> list[dict[str, Any]]:
        candidates = []
        for probability, token_id in zip(row[:TOP_K], row[TOP_K:], strict=True):
            token = self.tokenizer.backend.decode([int(token_id)], skip_special_tokens=False)
            candidates.append({"token": token.strip(), "probability": probability})
        return candidates

    def metrics(self, predictions: Sequence[Prediction], examples: Sequence[Example]) -> Scores:
        scores = super().metrics(predictions, examples)
        if self.next_sentence:
            accuracies = [prediction["next_sentence_accuracy"] for prediction in predictions]
            scores["next_sentence_accuracy"] = float(np.mean(accuracies))
        return scores


def sample_sentence_pairs(
    corpus: Corpus, spans: np.ndarray, rngs: Sequence[np.random.Generator]
) -> tuple[np.ndarray, Tensor]:
    """Convert window `spans` [B, 1, 2] to pair spans [B, 2, 2] and `not_next` labels [B]."""
    pair_spans = []
    labels = []
    for (start, end), rng in zip(spans[:, 0], rngs, strict=True):
        pair, not_next = masking.sample_sentence_pair(corpus, start, end, rng)
        pair_spans.append(pair)
        labels.append(not_next)
    return np.array(pair_spans), torch.from_numpy(np.array(labels, np.int64))


def compute_loss_and_accuracy(logits: Tensor, targets: Tensor) -> Tensor:
    """Return [N, 2] rows of (cross-entropy, is_correct), for `logits` [N, class_count]."""
    losses = F.cross_entropy(logits, targets, reduction="none")
    return torch.stack([losses, logits.argmax(1) == targets], dim=1)
