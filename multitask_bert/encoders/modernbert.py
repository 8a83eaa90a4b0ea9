"""ModernBERT (Warner et al., 2024) from scratch, on packed tokens. Shapes are named as in bert.py.

It differs from BERT in five ways: rotary positions, normalization before each sublayer, a gated
feed-forward network, no biases, and layers whose attention is local between those with global.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bert import BertConfig, Encoder, Linear, PackedSequences, build_embedding

LOCAL_LAYER_TYPE = "sliding_attention"


class Rotation(NamedTuple):
    """RoPE (Su et al., 2021): dimensions i and i + D/2 rotate by an angle that grows with position.

    Both factors are [T, 3, 1, D]. They rotate the query and the key, and leave the value as it is.
    """

    cos: Tensor
    sin: Tensor

    @classmethod
    def from_positions(cls, positions: Tensor, head_size: int, theta: float) -> "Rotation":
        exponents = torch.arange(0, head_size, 2, device=positions.device) / head_size
        angles = positions[:, None] * (1 / theta**exponents)
        angles = torch.cat([-angles, angles], dim=1)
        angles = torch.stack([angles, angles, torch.zeros_like(angles)], dim=1)[:, :, None]
        return cls(angles.cos(), angles.sin())

    def apply(self, qkv: Tensor) -> Tensor:
        swapped = qkv.roll(qkv.shape[3] // 2, dims=3)
        return torch.addcmul(qkv * self.cos, swapped, self.sin)


class LayerInputs(NamedTuple):
    tokens: PackedSequences
    rotations: dict[str, Rotation]  # by layer type


def build_norm(config: BertConfig) -> nn.LayerNorm:
    return nn.LayerNorm(config.hidden_size, config.layer_norm_eps, bias=False)


class ModernBertEmbeddings(nn.Module):
    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        self.word_embeddings = build_embedding(config.vocab_size, config.hidden_size)
        self.norm = build_norm(config)
        self.dropout = nn.Dropout(config.hf_config["embedding_dropout"])

    def forward(self, tokens: PackedSequences) -> Tensor:
        return self.dropout(self.norm(self.word_embeddings(tokens.ids)))


class ModernBertLayer(nn.Module):
    def __init__(self, config: BertConfig, index: int) -> None:
        super().__init__()
        hidden_size = config.hidden_size
        self.num_attention_heads = config.num_attention_heads
        self.layer_type = config.hf_config["layer_types"][index]
        is_local = self.layer_type == LOCAL_LAYER_TYPE
        self.window = config.hf_config["local_attention"] // 2 if is_local else None
        # The embeddings are already normalized.
        self.attention_norm = build_norm(config) if index else nn.Identity()
        self.qkv = Linear(hidden_size, 3 * hidden_size, bias=False)
        self.attention_dense = Linear(hidden_size, hidden_size, bias=False)
        self.attention_dropout = nn.Dropout(config.attention_probs_dropout_prob)
        self.feed_forward_norm = build_norm(config)
        self.intermediate_dense = Linear(hidden_size, 2 * config.intermediate_size, bias=False)
        self.intermediate_dropout = nn.Dropout(config.hidden_dropout_prob)
        self.output_dense = Linear(config.intermediate_size, hidden_size, bias=False)

    def forward(
        self, x: Tensor, inputs: LayerInputs, output_indices: Tensor | None = None
    ) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(1, (3, self.num_attention_heads, -1))
        qkv = inputs.rotations[self.layer_type].apply(qkv)
        dropout = self.attention_dropout.p if self.training else 0.0
        context = inputs.tokens.attend(qkv, dropout, self.window).flatten(1)
        if output_indices is not None:  # the other tokens were needed only as keys and values
            x = x.index_select(0, output_indices)
            context = context.index_select(0, output_indices)
        x = x + self.attention_dropout(self.attention_dense(context))
        gate, values = self.intermediate_dense(self.feed_forward_norm(x)).chunk(2, dim=1)
        return x + self.output_dense(self.intermediate_dropout(F.gelu(gate) * values))  # GeGLU


class ModernBert(Encoder):
    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        self.config = config
        self.embeddings = ModernBertEmbeddings(config)
        self.layers = nn.ModuleList(
            ModernBertLayer(config, index) for index in range(config.num_hidden_layers)
        )
        self.final_norm = build_norm(config)
        self.pooler = Linear(config.hidden_size, config.hidden_size)

    def prepare_layer_inputs(self, tokens: PackedSequences) -> LayerInputs:
        head_size = self.config.hidden_size // self.config.num_attention_heads
        device_type = tokens.ids.device.type
        is_cast = torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(
            device_type
        )
        dtype = torch.get_autocast_dtype(device_type) if is_cast else torch.float32
        rotations = {}
        for layer_type, parameters in self.config.hf_config["rope_parameters"].items():
            cos, sin = Rotation.from_positions(
                tokens.positions, head_size, parameters["rope_theta"]
            )
            rotations[layer_type] = Rotation(cos.to(dtype), sin.to(dtype))
        return LayerInputs(tokens, rotations)

    def encode(
        self,
        tokens: PackedSequences,
        output_indices: Tensor | None = None,
        depths: Sequence[float] = (1.0,),
    ) -> list[Tensor]:
        """Lower depths are normalized too, as the residual stream's scale grows with depth."""
        return [self.final_norm(x) for x in super().encode(tokens, output_indices, depths)]
