"""Training metrics: read from the device periodically, for the history, the log and the callbacks."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from multitask_bert.distributed import DistributedContext
from multitask_bert.errors import UserError
from multitask_bert.model import MultitaskModel
from multitask_bert.runs.directory import RunDirectory
from multitask_bert.runs.summary import format_score, format_scores
from multitask_bert.tasks.base import Scores
from multitask_bert.training.step import StepResult
from multitask_bert.training.tensorboard_logger import TensorBoardLogger

log = logging.getLogger(__name__)
MAX_CONSECUTIVE_SKIPPED_STEPS = 50
Totals = dict[str, dict[str, list[float]]]  # by task and metric, a sum and a count
# Receives metrics by name, such as "dev/sst/loss", and the step. Only the main process calls it.
Callback = Callable[[dict[str, float], int], object]


@dataclass
class TrainerState:
    """A run's progress. Resuming needs this, the weights and the optimizer state."""

    step: int = 0
    train_tokens: int = 0
    train_seconds: float = 0.0
    skipped_steps: int = 0
    history_bytes: int = 0
    evaluations: list[dict[str, Any]] = field(default_factory=list)
    metric_totals: Totals = field(default_factory=dict)  # since the last evaluation
    phase_seconds: dict[str, float] = field(default_factory=dict)


def add_total(totals: Totals, task: str, metric: str, total: float, count: float) -> None:
    sum_and_count = totals.setdefault(task, {}).setdefault(metric, [0.0, 0.0])
    sum_and_count[0] += total
    sum_and_count[1] += count


def compute_means(task_totals: dict[str, list[float]]) -> dict[str, float]:
    return {metric: total / count for metric, (total, count) in task_totals.items()}


def flatten_metrics(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    """Yield each float in the nested `values`, with its keys joined by slashes."""
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from flatten_metrics(value, f"{prefix}{name}/")
        elif isinstance(value, float):
            yield prefix + name, value


class MetricsLogger:
    def __init__(
        self,
        model: MultitaskModel,
        run: RunDirectory,
        state: TrainerState,
        distributed: DistributedContext,
        get_lr_factor: Callable[[int], float],
        callback: Callback | None = None,
    ) -> None:
        self.model = model
        self.run = run
        self.state = state
        self.distributed = distributed
        self.get_lr_factor = get_lr_factor
        self.callback = callback if distributed.is_main_process else None
        self.pending_results: dict[int, StepResult] = {}  # by step, counted from 1
        self.consecutive_skipped_steps = 0
        run.truncate_history(state.history_bytes)
        self.tensorboard = TensorBoardLogger(run, model.settings.tensorboard, state.step)

    def read_pending_totals(self) -> dict[int, Totals]:
        """Return each pending step's totals, summed over micro-batches and ranks."""
        keys = []
        tensors = []
        for step, result in self.pending_results.items():
            for micro_batch_totals in result.totals:
                keys += [(step, *name) for name in micro_batch_totals.names]
                tensors.append(micro_batch_totals.values)
        values = torch.cat(tensors).tolist() if tensors else []
        totals: dict[int, Totals] = defaultdict(dict)
        for rank_keys, rank_values in self.distributed.all_gather_object((keys, values)):
            for (step, task, metric), (total, count) in zip(rank_keys, rank_values, strict=True):
                add_total(totals[step], task, metric, total, count)
        return totals

    def flush(self) -> None:
        """Wait for the pending steps, and append their metrics to the history."""
        if not self.pending_results:
            return
        totals = self.read_pending_totals()
        skipped_flags = torch.stack(
            [result.is_skipped for result in self.pending_results.values()]
        ).tolist()
        records: list[dict[str, Any]] = []

        for step, is_skipped in zip(self.pending_results, skipped_flags, strict=True):
            self.state.skipped_steps += is_skipped
            self.consecutive_skipped_steps = self.consecutive_skipped_steps + 1 if is_skipped else 0
            step_records = list(self.build_records(step, totals[step]))
            records += step_records
            self.publish_metrics(
                step, {"train": {record["task"]: record for record in step_records}}
            )
        self.pending_results.clear()
        self.state.history_bytes = self.run.append_history(records)
        if self.consecutive_skipped_steps >= MAX_CONSECUTIVE_SKIPPED_STEPS:
            raise UserError(
                f"the last {MAX_CONSECUTIVE_SKIPPED_STEPS} steps had non-finite gradients; "
                f"lower --lr (currently {self.model.settings.lr}) or use --precision fp32"
            )

    def build_records(self, step: int, totals: Totals) -> Iterator[dict[str, Any]]:
        lr = self.model.settings.lr * self.get_lr_factor(step - 1)
        for task in self.model.tasks:
            if task not in totals:
                continue
            record = {"step": step, "task": task, "lr": lr}
            for metric, (total, count) in totals[task].items():
                if count and math.isfinite(total):
                    record[metric] = total / count
                    add_total(self.state.metric_totals, task, metric, total, count)
            yield record

    def log_evaluation(
        self,
        heading: str,
        scores: dict[str, Scores],
        mean_score: float | None,
        best_tasks: Sequence[str],
    ) -> None:
        """Log the dev scores beside the training metrics since the last evaluation.

        `best_tasks` are those whose weights this evaluation saved.
        """
        train_means = {
            task: compute_means(task_totals)
            for task, task_totals in self.state.metric_totals.items()
        }
        self.state.metric_totals = {}
        losses = [means["loss"] for means in train_means.values() if "loss" in means]
        mean_loss = sum(losses) / len(losses) if losses else None
        primary_task = "sst" if "sst" in scores else next(iter(scores))
        message = f"train loss :: {format_score(mean_loss)}"
        if "accuracy" in scores[primary_task]:
            train_accuracy = train_means.get(primary_task, {}).get("accuracy")
            message += f", train acc :: {format_score(train_accuracy)}"
            message += f", dev acc :: {format_score(scores[primary_task]['accuracy'])}"
        log.info(f"{heading}: {message}")
        for task in scores:
            loss = format_score(train_means.get(task, {}).get("loss"))
            log.info(f"  {task}: train loss {loss}, dev {format_scores(scores[task])}")
        suffix = ", the best so far" if best_tasks else ""
        if 0 < len(best_tasks) < len(scores):
            suffix = f"; the best so far for {', '.join(best_tasks)}"
        log.info(f"  mean dev score {format_score(mean_score)}{suffix}")
        step = self.state.step
        records = [
            {"step": step, "task": task} | dict(flatten_metrics(task_scores, prefix="dev_"))
            for task, task_scores in scores.items()
        ]
        self.state.history_bytes = self.run.append_history(records)
        self.publish_metrics(step, {"dev": scores, "mean_dev_score": mean_score})

    def publish_metrics(self, step: int, values: Mapping[str, Any]) -> None:
        """Pass the floats in the nested `values` to TensorBoard and to the callback."""
        metrics = dict(flatten_metrics(values))
        self.tensorboard.add_scalars(metrics, step)
        if self.callback:
            self.callback(metrics, step)
