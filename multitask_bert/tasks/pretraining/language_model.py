"""ELMo's objective: predict each token from those before it, and from those after it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bert import Encoder
from datasets import Example
from multitask_bert.data.batching import (
    Batch,
    Items,
    pack_sequences,
    pad_rows,
    pad_sequences,
    pad_targets,
    round_up_to_bucket,
)
from multitask_bert.errors import UserError
from multitask_bert.tasks.base import Head, Prediction
from multitask_bert.tasks.losses import sum_unpadded
from multitask_bert.tasks.pretraining.base import CorpusTask


class LanguageModelHead(Head):
    """Predicts a token from the previous token's forward state and the next one's backward state."""

    use_autocast = True

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self.get_output_weight = lambda: encoder.word_embedding_weight
        self.norm = nn.LayerNorm(encoder.config.hidden_size // 2)
        self.bias = nn.Parameter(torch.zeros(encoder.config.vocab_size))

    def features(self, states: list[Tensor], batch: Batch) -> Tensor:
        previous_states, next_states = states[-1].chunk(2)
        forward_states = previous_states.chunk(2, dim=1)[0]
        backward_states = next_states.chunk(2, dim=1)[1]
        return torch.stack([forward_states, backward_states], dim=1)

    def forward(self, features: Tensor) -> Tensor:
        """Return logits [target_count, 2, vocab_size], for the two directions."""
        return F.linear(self.norm(features), self.get_output_weight(), self.bias).float()


class LanguageModel(CorpusTask):
    """Input: plain text. Loss: cross-entropy of every token, the mean of the two directions."""

    def example(self, texts: Sequence[str]) -> Example:
        return Example("0", (" ".join(texts),))

    def encode(self, examples: Sequence[Example], training: bool = False) -> Items:
        ids, spans = self.tokenizer.encode([example.texts[0] for example in examples])
        return Items(ids, spans[:, None])

    def batch(self, items: Items, indices: np.ndarray, seeds: np.ndarray | None = None) -> Batch:
        tokens = pack_sequences(items.ids, items.spans[indices], self.tokenizer)
        ids = tokens.ids.numpy()
        is_target = (ids != self.tokenizer.cls_token_id) & (ids != self.tokenizer.sep_token_id)
        target_indices = np.flatnonzero(is_target)
        cls_indices = tokens.packed_indices[:, 0].numpy()
        sequence_starts = np.searchsorted(target_indices, cls_indices)
        target_counts = np.diff(sequence_starts, append=len(target_indices))
        targets = torch.from_numpy(ids[target_indices])
        neighbor_indices = torch.from_numpy(np.append(target_indices - 1, target_indices + 1))
        return Batch(tokens, targets, neighbor_indices, target_counts.tolist())

    def pad_batch(self, batch: Any, slot_count: int) -> Any:
        target_count = round_up_to_bucket(len(batch.targets))
        padded = pad_targets(batch, target_count)
        padded.tokens = pad_sequences(batch.tokens, slot_count)
        padded.output_indices = torch.cat(
            [pad_rows(indices, target_count) for indices in batch.output_indices.view(2, -1)]
        )
        return padded

    def make_head(self, encoder: Encoder) -> Head:
        if encoder.is_transformer:
            raise UserError(
                f"task {self.name}: kind={self.spec.kind!r} requires an ELMo encoder, because a "
                "BERT attends to the target token; add --scratch elmo-2x512"
            )
        return LanguageModelHead(encoder)

    def compute_token_losses(self, outputs: Tensor, batch: Any) -> Tensor:
        targets = batch.targets[:, None].expand(-1, 2).flatten()
        return F.cross_entropy(outputs.flatten(0, 1), targets, reduction="none").view(-1, 2).mean(1)

    def loss(self, outputs: Tensor, batch: Any) -> tuple[Tensor, Tensor | int]:
        return sum_unpadded(self.compute_token_losses(outputs, batch), batch.target_mask)

    def gauges(self, outputs: Tensor, batch: Any) -> dict[str, Tensor]:
        return {"accuracy": outputs.argmax(2) == batch.targets[:, None]}

    def summarize(self, outputs: Tensor, batch: Any) -> Tensor:
        accuracy = self.gauges(outputs, batch)["accuracy"].float().mean(1)
        return torch.stack([self.compute_token_losses(outputs, batch), accuracy], dim=1)

    def decode(
        self, examples: Sequence[Example], items: Items, results: list[np.ndarray]
    ) -> list[Prediction]:
        means = [(rows.sum(0) / max(len(rows), 1)).tolist() for rows in results]
        return [
            {"tokens": len(rows), "loss": loss, "accuracy": accuracy}
            for rows, (loss, accuracy) in zip(results, means, strict=True)
        ]
