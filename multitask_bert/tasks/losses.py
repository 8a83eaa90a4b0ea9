"""The table of losses, which a task file selects from with `loss`, and their reduction."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from multitask_bert.data.batching import AnyBatch
from multitask_bert.tasks.base import Task

FOCAL_GAMMA = 2
COSINE_SCALE = 20.0  # the inverse of the contrastive losses' temperature
# Outputs, targets and class weights or None, to the unreduced losses.
LossFunction = Callable[[Tensor, Any, Tensor | None], Tensor]


class EmbeddingTargets(NamedTuple):
    """The targets of an embedding loss, whose outputs are vectors [B, text_count, H].

    The candidates are every row's second text, and then every row's third text, if it has one.
    """

    scores: Tensor  # [B], the similarity of a row's first two texts, from 0 to 1
    is_negative: Tensor  # [B, candidates], whether a candidate is a negative of a row's first text
    mask: Tensor  # [B], false at padding rows


def compute_cross_entropy(
    logits: Tensor, targets: Tensor, weights: Tensor | None, smoothing: float = 0.0
) -> Tensor:
    """-w log p, for logits [N, classes] and class indices [N]."""
    return F.cross_entropy(logits, targets, weights, reduction="none", label_smoothing=smoothing)


def compute_focal_loss(
    logits: Tensor, targets: Tensor, weights: Tensor | None, smoothing: float = 0.0
) -> Tensor:
    """-w (1 - p)² log p (Lin et al., 2017), which lowers the weight of easy examples."""
    probabilities = logits.softmax(1).gather(1, targets[:, None])[:, 0]
    losses = compute_cross_entropy(logits, targets, weights, smoothing)
    return (1 - probabilities) ** FOCAL_GAMMA * losses


def compute_binary_cross_entropy(
    logits: Tensor, targets: Tensor, weights: Tensor | None, smoothing: float = 0.0
) -> Tensor:
    """One logistic loss per class, for logits and 0/1 targets [N, classes]. Weights scale positives."""
    if smoothing:
        targets = targets * (1 - smoothing) + smoothing / 2
    return F.binary_cross_entropy_with_logits(logits, targets, pos_weight=weights, reduction="none")


def compute_squared_error(scores: Tensor, targets: Tensor, _weights: Tensor | None) -> Tensor:
    return (scores - targets).square()


def compute_absolute_error(scores: Tensor, targets: Tensor, _weights: Tensor | None) -> Tensor:
    return (scores - targets).abs()


def compute_cosent_loss(vectors: Tensor, targets: EmbeddingTargets, _weights: object) -> Tensor:
    """CoSENT: log(1 + Σ exp(20 (cos_i - cos_j))), over the rows where score_i < score_j.

    This is one loss for the batch, so each row gets that value.
    """
    cosines = COSINE_SCALE * F.cosine_similarity(vectors[:, 0], vectors[:, 1])
    is_ordered = (targets.scores[:, None] < targets.scores) & targets.mask[:, None] & targets.mask
    differences = (cosines[:, None] - cosines).masked_fill(~is_ordered, -torch.inf)
    return F.pad(differences.flatten(), (1, 0)).logsumexp(0).expand(len(vectors))


def compute_cosine_error(vectors: Tensor, targets: EmbeddingTargets, _weights: object) -> Tensor:
    """(cos - score)², as in Sentence-BERT (Reimers and Gurevych, 2019)."""
    return (F.cosine_similarity(vectors[:, 0], vectors[:, 1]) - targets.scores).square()


def compute_ranking_loss(vectors: Tensor, targets: EmbeddingTargets, _weights: object) -> Tensor:
    """The cross-entropy of each row's second text among its negatives, with logits of 20 cos.

    This is multiple-negatives ranking (Henderson et al., 2017). On two dropout masks of one text,
    it is SimCSE (Gao et al., 2021).
    """
    vectors = F.normalize(vectors, dim=2)
    candidates = vectors[:, 1:].transpose(0, 1).flatten(0, 1)
    logits = COSINE_SCALE * vectors[:, 0] @ candidates.T
    is_positive = torch.eye(*logits.shape, dtype=torch.bool, device=logits.device)
    is_excluded = ~(is_positive | targets.is_negative)
    return logits.masked_fill(is_excluded, -torch.inf).logsumexp(1) - logits.diagonal()


# By `Task.target_type`, then by name. The first of each is the default, unless `Task.fit` sets one.
LOSSES: dict[str, dict[str, LossFunction]] = {
    "class": {"cross_entropy": compute_cross_entropy, "focal": compute_focal_loss},
    "class_set": {"binary_cross_entropy": compute_binary_cross_entropy},
    "score": {"squared_error": compute_squared_error, "absolute_error": compute_absolute_error},
    "embedding": {
        "cosent": compute_cosent_loss,
        "cosine_squared_error": compute_cosine_error,
        "multiple_negatives_ranking": compute_ranking_loss,
        "simcse": compute_ranking_loss,
    },
}
# Those that take --label_smoothing.
SMOOTHED_LOSSES = {compute_cross_entropy, compute_focal_loss, compute_binary_cross_entropy}
# Those in which no row's loss depends on another row. Any other loss gets the whole batch.
SEPARABLE_LOSSES = {
    *SMOOTHED_LOSSES,
    *(compute_squared_error, compute_absolute_error, compute_cosine_error),
}


def get_loss_name(task: Task) -> str:
    default_name = task.spec.learned.get("loss") or next(iter(LOSSES[task.target_type]))
    return task.spec.options.get("loss") or default_name


def get_loss_function(task: Task) -> LossFunction:
    return LOSSES[task.target_type][get_loss_name(task)]


def compute_task_loss(
    task: Task, outputs: Tensor, targets: Any, target_mask: Tensor | None
) -> tuple[Tensor, Tensor | int]:
    """Return the sum and the count of the task's loss. A class counts as much as its weight."""
    loss_function: Callable[..., Tensor] = get_loss_function(task)
    if loss_function in SMOOTHED_LOSSES:
        loss_function = partial(loss_function, smoothing=task.settings.label_smoothing)
    weights = get_class_weights(task, outputs.device)
    total, count = sum_unpadded(loss_function(outputs, targets, weights), target_mask)
    if weights is not None and task.target_type == "class":
        count, _ = sum_unpadded(weights[targets], target_mask)
    return total, count


def sum_unpadded(values: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | int]:
    """Return the sum and the count of `values`, in the rows where `mask` is true or is None."""
    if mask is None:
        return values.sum(), values.numel()
    mask = mask.view(-1, *[1] * (values.ndim - 1)).expand_as(values)
    return (values * mask).sum(dtype=torch.float32), mask.sum(dtype=torch.float32)


@cache
def make_constant(values: tuple[float, ...], device: torch.device) -> Tensor:
    """Copy `values` to the device once, so that later steps transfer nothing."""
    with torch.inference_mode(False):
        return torch.tensor(values, device=device)


def get_class_weights(task: Task, device: torch.device) -> Tensor | None:
    weights = task.spec.class_weights
    if isinstance(weights, str):  # "balanced"
        weights = task.spec.learned["class_weights"]
    if not weights:
        return None
    return make_constant(tuple(float(weights.get(name, 1)) for name in task.spec.labels), device)


def compute_symmetric_kl(logits: Tensor, other_logits: Tensor) -> Tensor:
    p, q = logits.log_softmax(-1), other_logits.log_softmax(-1)
    return ((p.exp() - q.exp()) * (p - q)).sum()


def compute_metric_totals(
    task: Task, outputs: Any, batch: AnyBatch, device: torch.device
) -> dict[str, tuple[Tensor, Tensor]]:
    """Return the sum and the count of the loss and of each gauge, as fp32 scalars on `device`."""

    def to_scalar(value: Tensor | float) -> Tensor:
        if isinstance(value, Tensor):
            return value.float().reshape(())
        return torch.full((), float(value), device=device)

    totals = {"loss": task.compute_training_loss(outputs, batch)}
    with torch.no_grad():
        for name, values in task.gauges(outputs, batch).items():
            is_reduced = isinstance(values, tuple)
            totals[name] = values if is_reduced else sum_unpadded(values, batch.target_mask)
    return {
        name: (to_scalar(total), to_scalar(count).detach())
        for name, (total, count) in totals.items()
    }
