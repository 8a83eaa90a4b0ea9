"""An ELMo-style encoder (Peters et al., 2018) over word pieces, with the `Encoder` interface.

A hidden state concatenates a forward LSTM's half and a backward LSTM's half. The two stacks share
no activations, so each is a unidirectional language model.
"""

import torch
from torch import Tensor, nn

from bert import BertConfig, Encoder, Linear, PackedSequences


class WordEmbeddings(nn.Module):
    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        self.word_embeddings = nn.Embedding(config.vocab_size, config.hidden_size // 2)
        self.norm = nn.LayerNorm(config.hidden_size // 2)
        self.dropout = nn.Dropout(config.hidden_dropout_prob)

    def forward(self, tokens: PackedSequences) -> Tensor:
        return self.dropout(self.norm(self.word_embeddings(tokens.ids))).repeat(1, 2)


class LstmLayer(nn.Module):
    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        lstm_size = config.hidden_size // 2
        self.forward_lstm = nn.LSTM(lstm_size, lstm_size, batch_first=True)
        self.backward_lstm = nn.LSTM(lstm_size, lstm_size, batch_first=True)
        self.dropout = nn.Dropout(config.hidden_dropout_prob)

    def forward(
        self, x: Tensor, tokens: PackedSequences, output_indices: Tensor | None = None
    ) -> Tensor:
        forward_states, backward_states = tokens.pad(x).float().chunk(2, dim=2)  # [B, L, H / 2]
        # Reverse each sequence within its own length, so that padding still comes last.
        positions = torch.arange(forward_states.shape[1], device=x.device)
        lengths = tokens.mask.sum(1, keepdim=True)
        reverse_indices = (lengths - 1 - positions).clamp(min=0)
        reverse_indices = reverse_indices[..., None].expand_as(backward_states)
        with torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False):
            forward_states = self.forward_lstm(forward_states)[0]
            reversed_states = self.backward_lstm(backward_states.gather(1, reverse_indices))[0]
            backward_states = reversed_states.gather(1, reverse_indices)
        x = x + self.dropout(tokens.unpad(torch.cat([forward_states, backward_states], dim=2)))
        return x if output_indices is None else x[output_indices]


class Elmo(Encoder):
    is_transformer = False

    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        self.config = config
        self.embeddings = WordEmbeddings(config)
        self.layers = nn.ModuleList(LstmLayer(config) for _ in range(config.num_hidden_layers))
        self.pooler = Linear(config.hidden_size, config.hidden_size)
