"""SMART's smoothness-inducing regularizer (Jiang et al., 2020), without its proximal term."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

# Larger than the paper's 1e-5, which bf16 would round away.
NOISE_STD = 0.005
EPSILON = 0.02


def compute_smart_loss(
    embeddings: nn.Module, forward: Callable[[], Tensor], divergence_fn: Callable[[Tensor], Tensor]
) -> Tensor:
    """Return the outputs' divergence under an adversarial perturbation of the embeddings.

    The perturbation is one gradient ascent step from random noise, clamped to ±EPSILON.
    `forward` must use the same dropout masks in every call.
    """
    perturbation: Tensor | None = None

    def perturb_embeddings(_module: nn.Module, _inputs: object, states: Tensor) -> Tensor:
        nonlocal perturbation
        if perturbation is None:
            rng = torch.Generator(states.device).manual_seed(torch.initial_seed())
            perturbation = torch.empty_like(states).normal_(0, NOISE_STD, generator=rng)
            perturbation.requires_grad_()
        return states + perturbation

    with embeddings.register_forward_hook(perturb_embeddings):
        initial_divergence = divergence_fn(forward())
        assert perturbation is not None
        (gradient,) = torch.autograd.grad(initial_divergence, perturbation)
        gradient_inf_norm = gradient.abs().amax(-1, keepdim=True).clamp(min=1e-30)
        ascent_step = EPSILON * gradient / gradient_inf_norm
        perturbation = (perturbation.detach() + ascent_step).clamp(-EPSILON, EPSILON)
        return divergence_fn(forward())
