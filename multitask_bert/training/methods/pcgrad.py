"""PCGrad (Yu et al., 2020): project out the conflicting components of the tasks' gradients."""

import numpy as np
import torch
from torch import Tensor


def project_gradients(gradients: Tensor, rng: np.random.Generator) -> Tensor:
    """Sum `gradients` [tasks, parameters], each projected orthogonally to those it conflicts with.

    A projected gradient is a linear combination of the inputs, so their Gram matrix suffices.
    """
    gram_matrix = gradients @ gradients.T
    coefficients = torch.eye(len(gradients), device=gradients.device)
    for task_index, task_coefficients in enumerate(coefficients):
        for other_index in rng.permutation(len(gradients)).tolist():
            if other_index != task_index:
                negative_dot_product = (task_coefficients @ gram_matrix[:, other_index]).clamp(
                    max=0
                )
                squared_norm = gram_matrix[other_index, other_index].clamp(min=1e-30)
                task_coefficients[other_index] -= negative_dot_product / squared_norm
    return coefficients.sum(0) @ gradients
