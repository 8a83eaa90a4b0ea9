"""Loss weights that are learned from each task's uncertainty (Kendall, Gal and Cipolla, 2018)."""

from torch import Tensor

LR = 1e-2  # of the log variances


def apply_uncertainty_weight(loss_sum: Tensor, count: Tensor | int, log_variance: Tensor) -> Tensor:
    """Return the sum whose mean is L / σ² + log σ. At its minimum a task's weight is 1 / 2L."""
    return loss_sum * (-log_variance).exp() + count * log_variance / 2
