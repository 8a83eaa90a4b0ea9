"""AdamW, gradient clipping and the learning-rate schedule."""

import inspect
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

FUSED_DEVICE_TYPES = ("cpu", "cuda")  # elsewhere torch's kernel neither unscales nor skips
UNCORRECTED_STEP = 1e9  # a step count at which the bias correction is 1


class AdamW(torch.optim.Optimizer):
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019). At a parameter's step t:

        m = β₁ m + (1 - β₁) g
        v = β₂ v + (1 - β₂) g²
        p = p - lr · weight_decay · p - lr · m / (1 - β₁ᵗ) / (√(v / (1 - β₂ᵗ)) + eps)

    A parameter without a gradient keeps its own t. That is a tensor on the parameter's device, and
    a group's `lr` may be one too, so a CUDA graph can replay `step`.
    """

    # torch's wrapper imports its compiler, which adds two seconds to every run.
    add_param_group = inspect.unwrap(torch.optim.Optimizer.add_param_group)

    def __init__(
        self,
        params: Iterable[Tensor] | Iterable[dict[str, Any]],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        correct_bias: bool = True,
    ) -> None:
        if min(lr, eps, weight_decay) < 0 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(
                f"{lr=}, {eps=} and {weight_decay=} must be at least 0, and {betas=} in [0, 1)"
            )
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults | {"correct_bias": correct_bias})

    @torch.no_grad()
    def step(  # type: ignore[override]
        self,
        closure: Callable[[], Tensor] | None = None,
        *,
        grad_scale: Tensor | None = None,
        skipped_groups: Tensor | None = None,
    ) -> Tensor | None:
        """Update with the gradients divided by `grad_scale`.

        `skipped_groups` has a boolean for each parameter group. Where it is true, nothing changes.
        """
        with torch.enable_grad():
            loss = closure() if closure else None
        found_infs: Any = [None] * len(self.param_groups)
        if skipped_groups is not None:
            found_infs = skipped_groups.float().unbind()
        for group, found_inf in zip(self.param_groups, found_infs, strict=True):
            if parameters := [p for p in group["params"] if p.grad is not None]:
                self.update_group(group, parameters, grad_scale, found_inf)
        return loss

    def get_state(self, parameter: Tensor, group: dict[str, Any]) -> dict[str, Tensor]:
        state = self.state[parameter]
        if not state:
            first_step = 0.0 if group["correct_bias"] else UNCORRECTED_STEP
            state["t"] = torch.full((), first_step, device=parameter.device)
            state["m"] = torch.zeros_like(parameter)
            state["v"] = torch.zeros_like(parameter)
        return state

    def update_group(
        self,
        group: dict[str, Any],
        parameters: list[Any],
        grad_scale: Tensor | None,
        found_inf: Tensor | None,
    ) -> None:
        beta1, beta2 = group["betas"]
        states = [self.get_state(parameter, group) for parameter in parameters]
        if parameters[0].device.type in FUSED_DEVICE_TYPES:  # the loop below, in one pass
            adamw(
                parameters,
                [parameter.grad for parameter in parameters],
                [state["m"] for state in states],
                [state["v"] for state in states],
                [],
                [state["t"] for state in states],
                fused=True,
                lr=group["lr"],
                beta1=beta1,
                beta2=beta2,
                weight_decay=group["weight_decay"],
                eps=group["eps"],
                amsgrad=False,
                maximize=False,
                grad_scale=grad_scale,
                found_inf=found_inf,
            )
            torch.autograd.graph.increment_version(parameters)  # cached copies are now stale
            return
        active = 1.0 if found_inf is None else 1 - found_inf
        for p, state in zip(parameters, states, strict=True):
            g = p.grad if grad_scale is None else p.grad / grad_scale
            g = g if found_inf is None else g.masked_fill(found_inf.bool(), 0)
            t = state["t"].add_(active).clamp(min=1)
            m = state["m"].lerp_(g, active * (1 - beta1)) / (1 - beta1**t)
            v = state["v"].lerp_(g * g, active * (1 - beta2)) / (1 - beta2**t)
            direction = m.div_(v.sqrt_().add_(group["eps"])).add_(p, alpha=group["weight_decay"])
            p.sub_(direction.mul_(active * group["lr"]))


def compute_grad_scale(norms: Tensor, loss_scale: Tensor, max_norm: Tensor | float) -> Tensor:
    """Return the divisor that undoes `loss_scale` and leaves a total norm of at most `max_norm`.

    `norms` are those of the gradient's parts. If one is not finite, neither is the result.
    """
    return torch.maximum(loss_scale, torch.linalg.vector_norm(norms) / max_norm)


def get_schedule_factor(step: int, step_count: int, schedule: str, warmup_ratio: float) -> float:
    """Return the fraction of the peak learning rate at a step counted from 0.

    It rises linearly during the warm-up, and then follows `schedule`: linear, cosine or constant.
    """
    warmup_steps = math.ceil(warmup_ratio * step_count)
    if step < warmup_steps:
        return (step + 1) / warmup_steps
    remaining = (step_count - step) / (step_count - warmup_steps)
    factors = {"linear": remaining, "cosine": math.sin(remaining * math.pi / 2) ** 2, "constant": 1}
    return factors[schedule]
