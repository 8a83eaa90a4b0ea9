"""Dropout masks as a hash of (seed, row, column), which a backward kernel recomputes."""

import torch
import triton
import triton.language as tl
from torch import Tensor


def draw_seed(probability: float, device: torch.device) -> Tensor:
    """Draw a seed on the device from torch's generator, so that each graph replay gets a new one."""
    if not probability:
        return torch.empty(1, dtype=torch.int32, device=device)
    return torch.randint(2**31 - 1, (1,), dtype=torch.int32, device=device)


@triton.jit
def mix_bits(x: tl.tensor) -> tl.tensor:
    """MurmurHash3's 32-bit finalizer, without its last shift, which changes only the low bits."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    return (x ^ (x >> 13)) * 0xC2B2AE35


@triton.jit
def compute_keep_mask(
    seed: tl.tensor, rows: tl.tensor, columns: tl.tensor, PROBABILITY: tl.constexpr
) -> tl.tensor:
    """Return true with probability 1 - PROBABILITY. `rows` and `columns` broadcast."""
    row_hashes = mix_bits(mix_bits(rows.to(tl.uint32)) ^ seed.to(tl.uint32))
    hashes = mix_bits(row_hashes + columns.to(tl.uint32) * 0x9E3779B1)
    return hashes >= tl.full([], int(PROBABILITY * 2**32), tl.uint32)
