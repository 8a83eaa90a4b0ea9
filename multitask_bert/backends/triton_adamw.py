"""AdamW that also writes the half-precision copy of the weights, in one pass over memory."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from optimizer import AdamW

BLOCK = 1024  # elements per program; the size of each parameter must be a multiple


class TritonAdamW(AdamW):
    """For `FlatParameters`' segments, which have a `cast_copy` and a tensor learning rate."""

    @torch.no_grad()
    def step(self, *, grad_scale: Tensor, skipped_groups: Tensor) -> None:  # type: ignore[override]
        groups = [
            (group, segment, index)
            for index, group in enumerate(self.param_groups)
            for segment in group["params"]
            if segment.grad is not None
        ]
        found_infs = skipped_groups.float()
        increments = 1 - found_infs
        steps = [self.get_state(segment, group)["t"] for group, segment, _ in groups]
        torch._foreach_add_(steps, [increments[index] for _, _, index in groups])
        for group, segment, index in groups:
            state = self.state[segment]
            buffers = segment, segment.cast_copy, segment.grad, state["m"], state["v"]
            scalars = state["t"], group["lr"], grad_scale, found_infs[index]
            constants = *group["betas"], group["eps"], float(group["weight_decay"])
            adamw_kernel[(len(segment) // BLOCK,)](*buffers, *scalars, *constants, BLOCK)


@triton.jit(do_not_specialize_on_alignment=["step", "lr", "found_inf"])
def adamw_kernel(
    weights: tl.tensor,
    cast_weights: tl.tensor,
    gradients: tl.tensor,
    first_moments: tl.tensor,
    second_moments: tl.tensor,
    step: tl.tensor,
    lr: tl.tensor,
    grad_scale: tl.tensor,
    found_inf: tl.tensor,
    beta1: tl.tensor,
    beta2: tl.tensor,
    eps: tl.tensor,
    weight_decay: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    if tl.load(found_inf) == 0:
        offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        g = tl.load(gradients + offsets) * (1 / tl.load(grad_scale))
        m = beta1 * tl.load(first_moments + offsets) + (1 - beta1) * g
        v = beta2 * tl.load(second_moments + offsets) + (1 - beta2) * g * g
        p = tl.load(weights + offsets)
        t = tl.load(step)
        m_correction = 1 / (1 - tl.exp(t * tl.log(beta1)))
        v_correction = 1 / (1 - tl.exp(t * tl.log(beta2)))
        p -= tl.load(lr) * (weight_decay * p + m * m_correction / (tl.sqrt(v * v_correction) + eps))
        tl.store(first_moments + offsets, m)
        tl.store(second_moments + offsets, v)
        tl.store(weights + offsets, p)
        tl.store(cast_weights + offsets, p)
