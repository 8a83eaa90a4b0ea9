"""Attention with public operators only, for training on a T4, on MPS or in fp32 on a GPU."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from bert import PackedSequences, compute_distances
from multitask_bert.data.batching import argsort_by_length, concatenate_ranges, round_up

ROW_LENGTH_MULTIPLE = 128


@dataclass
class RowPackedSequences(PackedSequences):
    """Several sequences share each attention row, under a block-diagonal mask."""

    row_tokens: Tensor  # [rows, row_length], the packed index of each cell
    row_sequences: Tensor  # [rows, row_length], the sequence of each cell; -1 in padding
    token_cells: Tensor  # [T], the flattened cell of each packed token

    @classmethod
    def from_packed(cls, tokens: PackedSequences, lengths: np.ndarray) -> Self:
        """`lengths` are those of the real sequences. The tokens after them are padding."""
        row_length = round_up(tokens.mask.shape[1], ROW_LENGTH_MULTIPLE)
        cells = concatenate_ranges(assign_first_cells(lengths, row_length), lengths)
        row_count = max(int(cells.max()), len(tokens.ids)) // row_length + 1
        # Padding cells read distinct tokens, so that their zero gradients do not contend.
        row_tokens = np.arange(row_count * row_length) % len(tokens.ids)
        row_tokens[cells] = np.arange(len(cells))
        row_sequences = np.full(row_count * row_length, -1)
        row_sequences[cells] = np.repeat(np.arange(len(lengths)), lengths)
        return cls(
            **vars(tokens),
            row_tokens=torch.from_numpy(row_tokens).view(row_count, row_length),
            row_sequences=torch.from_numpy(row_sequences).view(row_count, row_length),
            token_cells=torch.from_numpy(np.resize(cells, len(tokens.ids))),
        )

    def attend(self, qkv: Tensor, dropout: float, window: int | None = None) -> Tensor:
        rows = qkv.index_select(0, self.row_tokens.flatten()).unflatten(0, self.row_tokens.shape)
        query, key, value = rows.permute(2, 0, 3, 1, 4)  # each [rows, A, row_length, D]
        mask = self.row_sequences[:, None, :, None] == self.row_sequences[:, None, None, :]
        if window is not None:
            mask &= compute_distances(mask.shape[2], qkv.device) <= window
        context = F.scaled_dot_product_attention(query, key, value, mask, dropout)
        return context.transpose(1, 2).flatten(0, 1).index_select(0, self.token_cells)


def assign_first_cells(lengths: np.ndarray, row_length: int) -> np.ndarray:
    """Return each sequence's first flattened cell, by first-fit decreasing bin packing."""
    row_fill_counts = np.zeros(len(lengths), np.int64)
    first_cells = np.empty_like(row_fill_counts)
    for index in argsort_by_length(lengths).tolist():
        row_index = int((row_fill_counts <= row_length - lengths[index]).argmax())
        first_cells[index] = row_index * row_length + row_fill_counts[row_index]
        row_fill_counts[row_index] += lengths[index]
    return first_cells
