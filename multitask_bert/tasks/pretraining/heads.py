"""The masked language model's head, with optional next-sentence and span-boundary outputs."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from base_bert import ModelFamily
from bert import BertConfig, Encoder
from multitask_bert.data.batching import Batch
from multitask_bert.tasks.base import Head
from multitask_bert.tasks.heads import build_head_dense, build_head_norm

MAX_OFFSET = 64  # the number of position embeddings within a span; larger offsets are clamped
OFFSET_EMBEDDING_SIZE = 200


class Logits(NamedTuple):
    token_logits: Tensor  # [mask_count, vocab_size]
    next_sentence: Tensor | None  # [B, 2]; class 0 is "next"
    boundary: Tensor | None  # [mask_count, vocab_size], from the span's two boundary tokens


class Transform(nn.Module):
    def __init__(self, config: BertConfig, input_size: int, output_size: int) -> None:
        super().__init__()
        self.dense = build_head_dense(config, input_size, output_size)
        self.activation = config.head_activation
        self.norm = build_head_norm(config, output_size)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.activation(self.dense(x)))


class MaskedLMHead(Head):
    """Computes logits only at masked tokens. Its output weights may be the word embeddings."""

    use_autocast = True
    optional_prefixes = ("next_sentence.", "boundary.", "offsets.")

    def __init__(self, encoder: Encoder, next_sentence: bool, boundary: bool) -> None:
        super().__init__()
        config = encoder.config
        hidden_size = config.hidden_size
        vocab_size, embedding_size = encoder.word_embedding_weight.shape
        self.pool = encoder.pool
        self.get_embedding_weight = lambda: encoder.word_embedding_weight
        self.untied_weight = None
        if not config.tie_word_embeddings:
            self.untied_weight = nn.Parameter(encoder.word_embedding_weight.detach().clone())
        self.transform = Transform(config, hidden_size, embedding_size)
        self.bias = nn.Parameter(torch.zeros(vocab_size))
        self.next_sentence = nn.Linear(hidden_size, 2) if next_sentence else None
        self.boundary = None
        if boundary:  # SpanBERT (Joshi et al., 2020), section 3.2
            self.offsets = nn.Embedding(MAX_OFFSET, OFFSET_EMBEDDING_SIZE)
            self.boundary = nn.Sequential(
                Transform(config, 2 * hidden_size + OFFSET_EMBEDDING_SIZE, hidden_size),
                Transform(config, hidden_size, embedding_size),
            )

    def features(self, states: list[Tensor], batch: Batch) -> tuple[Tensor, ...]:  # type: ignore[override]
        """Split the rows into masked tokens, [CLS] tokens, and left then right span boundaries."""
        offsets = batch.extras["offsets"]
        mask_count = len(offsets)
        sequence_count = len(batch.tokens.mask)
        boundary_count = len(states[-1]) - mask_count - sequence_count
        return *states[-1].split([mask_count, sequence_count, boundary_count]), offsets

    def forward(self, features: tuple[Tensor, ...]) -> Logits:
        masked_states, cls_states, boundary_states, offsets = features
        token_logits = self.compute_token_logits(self.transform(masked_states))
        boundary_logits = None
        if self.boundary and len(boundary_states):
            offset_embeddings = self.offsets(offsets.clamp(max=MAX_OFFSET - 1))
            boundary_inputs = torch.cat([*boundary_states.chunk(2), offset_embeddings], dim=1)
            boundary_logits = self.compute_token_logits(self.boundary(boundary_inputs))
        next_sentence_logits = None
        if self.next_sentence:
            next_sentence_logits = self.next_sentence(self.pool(cls_states)).float()
        return Logits(token_logits, next_sentence_logits, boundary_logits)

    def get_output_weight(self) -> Tensor:
        return self.get_embedding_weight() if self.untied_weight is None else self.untied_weight

    def compute_token_logits(self, hidden_states: Tensor) -> Tensor:
        return F.linear(hidden_states, self.get_output_weight(), self.bias).float()

    def forward_all_tokens(self, states: list[Tensor], batch: Batch) -> Tensor:
        return F.linear(self.transform(states[-1]), self.get_output_weight(), self.bias)

    def get_hf_names(self, family: ModelFamily) -> dict[str, str]:
        if not family.masked_lm_head_names:
            return {}
        return family.masked_lm_head_names | {"untied_weight": f"{family.decoder_name}.weight"}
