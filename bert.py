"""BERT (Devlin et al., 2019) from scratch. `base_bert.py` reads its pretrained weights.

The model runs on packed tokens: the real tokens of a batch, concatenated in one [T, H] matrix, so
that no arithmetic is spent on padding. Only attention needs to know where a sequence ends.

Shapes: B sequences, L tokens in the longest, T packed tokens, H hidden size, A heads of size D.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from base_bert import (
    ACTIVATIONS,
    BERT,
    FAMILIES,
    Checkpoint,
    CheckpointError,
    ModelFamily,
    get_family,
)


@dataclass(frozen=True)
class BertConfig:
    """Hyperparameters, named as in a BERT checkpoint's config.json. Defaults are bert-base's."""

    model_type: str = "bert"
    vocab_size: int = 30522
    hidden_size: int = 768
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    intermediate_size: int = 3072
    max_position_embeddings: int = 512
    type_vocab_size: int = 2
    hidden_dropout_prob: float = 0.1
    attention_probs_dropout_prob: float = 0.1
    layer_norm_eps: float = 1e-12
    pad_token_id: int = 0
    tie_word_embeddings: bool = True  # the masked LM's output weights are the word embeddings
    use_token_type_ids: bool = True  # false if the checkpoint's tokenizer gives every token type 0
    embedding_size: int | None = None  # of ELECTRA's and ALBERT's word embeddings
    uses_auto_model: bool = False  # transformers computes the layers
    hf_config: dict[str, Any] = field(default_factory=dict)  # for layers other than BERT's
    # How a sentence-transformers checkpoint embeds a text.
    embedding_pooling: str = "mean"
    normalize_embeddings: bool = False
    embedding_max_length: int | None = None
    unsupported_embedding: str | None = (
        None  # what `embed` cannot reproduce, such as a Dense module
    )

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> Self:
        names = {config_field.name for config_field in fields(cls)}
        return cls(**{key: value for key, value in checkpoint.config.items() if key in names})

    @property
    def family(self) -> ModelFamily:
        """A native encoder of no Hugging Face family, such as ELMo, follows BERT's conventions."""
        if self.uses_auto_model:
            return get_family(self.model_type)
        return FAMILIES.get(self.model_type, BERT)

    @property
    def has_bert_layers(self) -> bool:
        is_hf_family = FAMILIES.get(self.model_type) is not None
        return is_hf_family and not self.hf_config

    @property
    def head_activation(self) -> Callable[[Tensor], Tensor]:
        return ACTIVATIONS[self.hf_config.get(self.family.head_activation_key, "gelu")]

    @property
    def sequence_head_activation(self) -> Callable[[Tensor], Tensor]:
        return ACTIVATIONS.get(self.family.sequence_head_activation, self.head_activation)

    @property
    def position_offset(self) -> int:
        return self.pad_token_id + 1 if self.family.has_position_offset else 0

    @property
    def max_token_type_id(self) -> int:
        return max(self.type_vocab_size - 1, 0) if self.use_token_type_ids else 0

    @property
    def max_length(self) -> int:
        return self.max_position_embeddings - self.position_offset


@dataclass
class PackedSequences:
    """A batch of concatenated sequences."""

    ids: Tensor  # [T]
    token_type_ids: Tensor  # [T], 1 in the second text of a pair
    positions: Tensor  # [T]
    mask: Tensor  # [B, L], true at real tokens
    packed_indices: Tensor  # [B, L], the packed index of each padded position
    padded_indices: Tensor  # [T], the flattened padded index of each packed token

    @classmethod
    def from_padded(cls, ids: Tensor, mask: Tensor, token_type_ids: Tensor) -> Self:
        mask = mask.bool()
        padded_indices = mask.flatten().nonzero()[:, 0]
        packed_indices = (mask.flatten().cumsum(0) - 1).clamp(min=0).view_as(mask)
        positions = padded_indices % mask.shape[1]
        return cls(ids[mask], token_type_ids[mask], positions, mask, packed_indices, padded_indices)

    def append_padding(self, padding_count: int) -> Self:
        """Append padding tokens, so that kernels see fewer shapes. Their outputs are ignored."""
        names = "ids", "token_type_ids", "positions", "padded_indices"
        return replace(self, **{n: F.pad(getattr(self, n), (0, padding_count)) for n in names})

    def pad(self, x: Tensor) -> Tensor:
        """[T, ...] to [B, L, ...]. Positions outside the mask hold arbitrary tokens' values."""
        gathered = x.index_select(0, self.packed_indices.flatten())
        return gathered.unflatten(0, self.packed_indices.shape)

    def unpad(self, x: Tensor) -> Tensor:
        """[B, L, ...] to [T, ...]."""
        return x.flatten(0, 1).index_select(0, self.padded_indices)

    def sum_sequences(self, x: Tensor) -> Tensor:
        """[T, H] to [B, H], the sum over each sequence's tokens."""
        return (self.mask.to(x.dtype)[:, None] @ self.pad(x))[:, 0]

    def attend(self, qkv: Tensor, dropout: float, window: int | None = None) -> Tensor:
        """softmax(QKᵀ / √D) V within each sequence: [T, 3, A, D] to [T, A, D].

        With a `window`, a token attends only to those at most that many positions away.
        This is the definition. `multitask_bert.backends` overrides it with faster equivalents.
        """
        query, key, value = self.pad(qkv).permute(2, 0, 3, 1, 4)  # each [B, A, L, D]
        mask = self.mask[:, None, None, :]
        if window is not None:  # padding attends to itself, so that no row of the mask is empty
            distances = compute_distances(self.mask.shape[1], qkv.device)
            mask = mask & (distances <= window) | (distances == 0)
        context = F.scaled_dot_product_attention(query, key, value, mask, dropout)
        return self.unpad(context.transpose(1, 2))


def compute_distances(length: int, device: torch.device) -> Tensor:
    """Return |i - j| for all positions i and j: [length, length]."""
    positions = torch.arange(length, dtype=torch.int32, device=device)
    return (positions[:, None] - positions).abs()


def build_embedding(row_count: int, embedding_size: int) -> nn.Embedding:
    """The weights are uninitialized."""
    return nn.Embedding.from_pretrained(torch.empty(row_count, embedding_size), freeze=False)


class BertEmbeddings(nn.Module):
    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        embedding_size = config.embedding_size or config.hidden_size
        self.position_offset = config.position_offset
        self.max_token_type_id = config.max_token_type_id
        self.word_embeddings = build_embedding(config.vocab_size, embedding_size)
        self.position_embeddings = build_embedding(config.max_position_embeddings, embedding_size)
        self.token_type_embeddings = None
        if config.type_vocab_size:  # RoBERTa has one token type, and DistilBERT none
            self.token_type_embeddings = build_embedding(config.type_vocab_size, embedding_size)
        self.norm = nn.LayerNorm(embedding_size, config.layer_norm_eps)
        self.dropout = nn.Dropout(config.hidden_dropout_prob)
        self.projection = None
        if embedding_size != config.hidden_size:
            self.projection = Linear(embedding_size, config.hidden_size)

    def forward(self, tokens: PackedSequences) -> Tensor:
        x = self.word_embeddings(tokens.ids)
        if self.token_type_embeddings is not None:
            token_type_ids = tokens.token_type_ids.clamp(max=self.max_token_type_id)
            x = x + self.token_type_embeddings(token_type_ids)
        x = x + self.position_embeddings(tokens.positions + self.position_offset)
        x = self.dropout(self.norm(x))
        return x if self.projection is None else self.projection(x).float()


class Linear(nn.Linear):
    """A linear layer together with its activation, which a backend may fuse into it."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        activation: nn.Module | None = None,
        bias: bool = True,
    ) -> None:
        super().__init__(in_features, out_features, bias, device="meta")
        # Uninitialized, because a checkpoint or `Encoder.init_weights` sets the values.
        self.weight = nn.Parameter(torch.empty(out_features, in_features))
        if bias:
            self.bias = nn.Parameter(torch.empty(out_features))
        self.activation = nn.Identity() if activation is None else activation

    def forward(self, input: Tensor) -> Tensor:
        return self.activation(super().forward(input))


class AddNorm(nn.LayerNorm):
    """Dropout on a sublayer's output, the residual connection, and layer normalization."""

    def __init__(self, config: BertConfig) -> None:
        super().__init__(config.hidden_size, config.layer_norm_eps)
        self.dropout = nn.Dropout(config.hidden_dropout_prob)

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(residual + self.dropout(x))


class BertLayer(nn.Module):
    """Self-attention, then a feed-forward network, each followed by add-and-normalize."""

    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        hidden_size = config.hidden_size
        self.num_attention_heads = config.num_attention_heads
        self.attention_dropout = config.attention_probs_dropout_prob
        self.qkv = Linear(hidden_size, 3 * hidden_size)  # the query, key and value projections
        self.attention_dense = Linear(hidden_size, hidden_size)
        self.attention_norm = AddNorm(config)
        self.intermediate_dense = Linear(hidden_size, config.intermediate_size, nn.GELU())
        self.output_dense = Linear(config.intermediate_size, hidden_size)
        self.output_norm = AddNorm(config)

    def forward(
        self, x: Tensor, tokens: PackedSequences, output_indices: Tensor | None = None
    ) -> Tensor:
        qkv = self.qkv(x).unflatten(1, (3, self.num_attention_heads, -1))
        context = tokens.attend(qkv, self.attention_dropout if self.training else 0.0).flatten(1)
        if output_indices is not None:  # the other tokens were needed only as keys and values
            x = x.index_select(0, output_indices)
            context = context.index_select(0, output_indices)
        x = self.attention_norm(self.attention_dense(context), x)
        return self.output_norm(self.output_dense(self.intermediate_dense(x)), x)


class Encoder(nn.Module):
    """Embeddings under a stack of layers. A subclass is built from a config, with these attributes."""

    config: BertConfig
    embeddings: nn.Module
    layers: nn.ModuleList
    pooler: nn.Linear
    is_transformer: ClassVar[bool] = True

    @property
    def word_embedding_weight(self) -> Tensor:
        return self.embeddings.get_parameter("word_embeddings.weight")

    def encode(
        self,
        tokens: PackedSequences,
        output_indices: Tensor | None = None,
        depths: Sequence[float] = (1.0,),
    ) -> list[Tensor]:
        """Return the hidden states at each of `depths`: 0 is the embeddings, and 1 the top layer.

        Each is [T, H], or has only the tokens at `output_indices`.
        """
        requested_layers = [round(depth * len(self.layers)) for depth in depths]
        last_layer = max(requested_layers)
        x = self.embeddings(tokens)
        layer_inputs = self.prepare_layer_inputs(tokens)
        hidden_states = {}
        for index in range(last_layer):
            if index in requested_layers:
                hidden_states[index] = x if output_indices is None else x[output_indices]
            is_last = index + 1 == last_layer
            x = self.layers[index](x, layer_inputs, output_indices if is_last else None)
        hidden_states[last_layer] = x if last_layer or output_indices is None else x[output_indices]
        return [hidden_states[index] for index in requested_layers]

    def prepare_layer_inputs(self, tokens: PackedSequences) -> Any:
        """Return what every layer receives beside the hidden states."""
        return tokens

    def pool(self, cls_states: Tensor) -> Tensor:
        return torch.tanh(self.pooler(cls_states))

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None
    ) -> dict[str, Tensor]:
        """Encode padded [B, L] tensors. Hidden states at padding are zero."""
        if token_type_ids is None:
            token_type_ids = torch.zeros_like(input_ids)
        tokens = PackedSequences.from_padded(input_ids, attention_mask, token_type_ids)
        (packed_states,) = self.encode(tokens)
        states = tokens.pad(packed_states.to(self.pooler.weight.dtype)) * tokens.mask[..., None]
        return {"last_hidden_state": states, "pooler_output": self.pool(states[:, 0])}

    def init_weights(self) -> Self:
        for module in self.modules():
            if isinstance(module, nn.Linear | nn.Embedding):
                nn.init.normal_(module.weight, std=0.02)
            if isinstance(module, nn.Linear) and module.bias is not None:
                nn.init.zeros_(module.bias)
        return self

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint, config: BertConfig | None = None) -> Self:
        model = cls(config or BertConfig.from_checkpoint(checkpoint))
        loaded_names = checkpoint.load_into(model)
        for name, module in model.named_modules():  # layers that a user added to this file
            if isinstance(module, Linear) and f"{name}.weight" not in loaded_names:
                module.reset_parameters()
        return model.eval()


class BertModel(Encoder):
    def __init__(self, config: BertConfig) -> None:
        """The weights are uninitialized: call `init_weights`, or use `from_pretrained`."""
        super().__init__()
        self.config = config
        # Saved frozen runs hash the weights in this order.
        self.embeddings = BertEmbeddings(config)
        self.layers = nn.ModuleList(BertLayer(config) for _ in range(config.num_hidden_layers))
        self.pooler = Linear(config.hidden_size, config.hidden_size)

    @classmethod
    def from_pretrained(cls, name: str | Path) -> Self:
        """Load a checkpoint with BERT's layers, from a hub name or a directory."""
        checkpoint = Checkpoint.open(name)
        config = BertConfig.from_checkpoint(checkpoint)
        if not config.has_bert_layers:
            raise CheckpointError(
                f"{name} does not have BERT's layers; use multitask_bert.encoders.load_encoder"
            )
        return cls.from_checkpoint(checkpoint, config)
