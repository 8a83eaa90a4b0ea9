"""What the training methods add to a task's loss, in a plain step and in the gradient cache."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from multitask_bert.model import MultitaskModel
from multitask_bert.training.methods import smart, uncertainty
from multitask_bert.training.state import TrainingState


def compute_smart_term(
    model: MultitaskModel, task_name: str, outputs: Any, forward: Callable[[], Any], seed: int
) -> Tensor:
    """Return SMART's weighted sum. `forward` gave `outputs` under the dropout `seed`."""

    def repeat_forward() -> Any:
        model.runtime.seed_generators(seed)
        return forward()

    divergence_fn = partial(model.tasks[task_name].divergence, outputs)
    divergence = smart.compute_smart_loss(model.bert.embeddings, repeat_forward, divergence_fn)
    return model.settings.smart * divergence


def apply_learned_weight(
    state: TrainingState, task_name: str, loss_sum: Tensor, count: Tensor | int
) -> Tensor:
    if not state.log_variances:
        return loss_sum
    return uncertainty.apply_uncertainty_weight(loss_sum, count, state.log_variances[task_name])
