"""The heads that task kinds share."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from base_bert import ModelFamily
from bert import BertConfig, Encoder
from multitask_bert.config import Settings
from multitask_bert.data.batching import Batch
from multitask_bert.encoders.defaults import get_hf_poolings
from multitask_bert.tasks import pooling
from multitask_bert.tasks.base import Head

FROZEN_HIDDEN_SIZE = 256  # the hidden size of a head on a frozen encoder


class LargeLinear(nn.Linear):
    """A head's fp32 layer over [B, input_size], large enough for a backend to replace."""

    is_large = True


class ScaledLinear(nn.Linear):
    """An output layer. Regression sets `scale` and `shift` to the labels' std and mean."""

    scale: Tensor
    shift: Tensor

    def __init__(self, input_size: int, output_size: int) -> None:
        super().__init__(input_size, output_size)
        nn.init.normal_(self.weight, std=0.02)
        nn.init.zeros_(self.bias)
        self.register_buffer("scale", torch.ones(()))
        self.register_buffer("shift", torch.zeros(()))

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input) * self.scale + self.shift


def build_head_dense(config: BertConfig, input_size: int, output_size: int) -> nn.Linear:
    return nn.Linear(input_size, output_size, bias=config.hf_config.get("classifier_bias", True))


def build_head_norm(config: BertConfig, size: int) -> nn.LayerNorm:
    return nn.LayerNorm(size, config.layer_norm_eps, bias=config.hf_config.get("norm_bias", True))


class BaselineHead(Head):
    """The course's baseline: each text's `pooler_output`, concatenated, into one linear layer."""

    storable = True

    def __init__(
        self, encoder: Encoder, output_size: int, tower_count: int, dropout: float
    ) -> None:
        super().__init__()
        self.pool = encoder.pool
        self.tower_count = tower_count
        self.dropout = nn.Dropout(dropout)
        self.output = nn.Linear(tower_count * encoder.config.hidden_size, output_size)

    def get_output_indices(self, batch: Batch) -> Tensor:
        return batch.tokens.packed_indices[:, 0]

    def features(self, states: list[Tensor], batch: Batch) -> Tensor:
        return self.pool(states[-1]).unflatten(0, (-1, self.tower_count)).flatten(1)

    def forward(self, features: Tensor) -> Tensor:
        return self.output(self.dropout(features))


class StandardHead(Head):
    """A pooled vector, a dense layer, dropout and a linear layer. On [CLS], it is BERT's own head."""

    def __init__(
        self,
        encoder: Encoder,
        output_size: int,
        tower_count: int,
        dropout: float,
        pooling_mode: str,
    ) -> None:
        super().__init__()
        config = encoder.config
        hidden_size = config.hidden_size
        has_norm = "norm" in config.family.sequence_head_names
        self.tower_count = tower_count
        self.pooling_mode = pooling_mode
        self.is_exportable = tower_count == 1 and pooling_mode in get_hf_poolings(config)
        self.activation = config.sequence_head_activation
        self.dense = build_head_dense(
            config, hidden_size * (4 if tower_count == 2 else 1), hidden_size
        )
        if tower_count == 1 and pooling_mode == "cls" and not has_norm:
            # Each task trains a separate copy of the pretrained pooler.
            self.dense.load_state_dict(encoder.pooler.state_dict())
        self.norm = build_head_norm(config, hidden_size) if has_norm else nn.Identity()
        self.dropout = nn.Dropout(dropout)
        self.output = ScaledLinear(hidden_size, output_size)

    def get_output_indices(self, batch: Batch) -> Tensor | None:
        return batch.tokens.packed_indices[:, 0] if self.pooling_mode == "cls" else None

    def features(self, states: list[Tensor], batch: Batch) -> Tensor:
        vectors = states[-1]
        if self.pooling_mode == "mean":
            vectors = pooling.mean(vectors, batch.tokens)
        elif self.pooling_mode == "mean_cls":
            vectors = pooling.mean_cls(vectors, batch.tokens)
        return pooling.combine_pair_embeddings(vectors) if self.tower_count == 2 else vectors

    def forward(self, features: Tensor) -> Tensor:
        return self.output(self.dropout(self.norm(self.activation(self.dense(features)))))

    def get_hf_names(self, family: ModelFamily) -> dict[str, str]:
        return family.sequence_head_names if self.is_exportable else {}


class FrozenHead(Head):
    """A two-layer MLP over standardized features from several layers of a frozen encoder."""

    depths = pooling.DEPTHS
    storable = True
    feature_mean: Tensor
    feature_inverse_std: Tensor

    def __init__(
        self, encoder: Encoder, output_size: int, tower_count: int, dropout: float, is_pair: bool
    ) -> None:
        super().__init__()
        self.tower_count = tower_count
        self.similarity_count = 0
        if tower_count == 2:
            vector_count = 8
        elif is_pair:
            vector_count = 7
            self.similarity_count = pooling.SIMILARITY_FEATURE_COUNT
        else:
            vector_count = 5
        feature_size = vector_count * encoder.config.hidden_size + self.similarity_count
        self.register_buffer("feature_mean", torch.zeros(feature_size))
        self.register_buffer("feature_inverse_std", torch.ones(feature_size))
        self.dropout = nn.Dropout(dropout)
        self.dense = LargeLinear(feature_size, FROZEN_HIDDEN_SIZE)
        self.output = ScaledLinear(FROZEN_HIDDEN_SIZE, output_size)

    def features(self, states: list[Tensor], batch: Batch) -> Tensor:
        if self.tower_count == 2:
            return pooling.extract_tower_features(states, batch.tokens)
        if self.similarity_count:
            return pooling.extract_pair_features(states, batch.tokens)
        return pooling.extract_text_features(states, batch.tokens)

    def fit_normalization(self, features: Tensor) -> None:
        self.feature_mean.copy_(features.mean(0))
        self.feature_inverse_std.copy_(1 / features.std(0, correction=0).clamp(min=1e-2))
        # Scale the 30 cosine features by 5, as they are concatenated with 7 * hidden_size others.
        similarity_start = len(self.feature_inverse_std) - self.similarity_count
        self.feature_inverse_std[similarity_start:] *= 5

    def forward(self, features: Tensor) -> Tensor:
        standardized = (features - self.feature_mean) * self.feature_inverse_std
        hidden = self.dense(self.dropout(standardized))
        return self.output(self.dropout(F.gelu(hidden)))


class TokenHead(Head):
    """The standard head for tags and spans: dropout and a linear layer at each token.

    ModernBERT's has a dense layer and a normalization before them.
    """

    def __init__(self, encoder: Encoder, output_size: int, dropout: float, hf_name: str) -> None:
        super().__init__()
        config = encoder.config
        self.hf_name = hf_name
        self.dense = None
        if config.family.token_head_names:
            self.dense = build_head_dense(config, config.hidden_size, config.hidden_size)
            self.activation = config.head_activation
            self.norm = build_head_norm(config, config.hidden_size)
        self.dropout = nn.Dropout(dropout)
        self.output = ScaledLinear(config.hidden_size, output_size)

    def forward(self, features: Tensor) -> Tensor:
        if self.dense is not None:
            features = self.norm(self.activation(self.dense(features)))
        return self.output(self.dropout(features))

    def get_hf_names(self, family: ModelFamily) -> dict[str, str]:
        if not family.sequence_head_names:  # the family has no record
            return {}
        return family.token_head_names or {"output": self.hf_name}


class FrozenTokenHead(Head):
    """A two-layer MLP over a learned weighted sum of layers, as in ELMo (Peters et al., 2018)."""

    depths = pooling.DEPTHS

    def __init__(self, encoder: Encoder, output_size: int, dropout: float) -> None:
        super().__init__()
        self.layer_weights = nn.Parameter(torch.zeros(len(self.depths)))
        self.dropout = nn.Dropout(dropout)
        self.dense = nn.Linear(encoder.config.hidden_size, FROZEN_HIDDEN_SIZE)
        self.output = ScaledLinear(FROZEN_HIDDEN_SIZE, output_size)

    def features(self, states: list[Tensor], batch: Batch) -> Tensor:
        return F.layer_norm(torch.stack(states), states[0].shape[1:])  # [depths, rows, H]

    def forward(self, features: Tensor) -> Tensor:
        # The factor of 10 lets `layer_weights` change enough at the head's learning rate.
        mixed = torch.tensordot((10 * self.layer_weights).softmax(0), features, dims=1)
        return self.output(self.dropout(F.gelu(self.dense(mixed))))


def build_token_head(encoder: Encoder, output_size: int, settings: Settings, hf_name: str) -> Head:
    if settings.frozen and not settings.baseline:
        return FrozenTokenHead(encoder, output_size, settings.hidden_dropout_prob)
    return TokenHead(encoder, output_size, settings.hidden_dropout_prob, hf_name)
