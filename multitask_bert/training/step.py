"""One training step, for every device.

`forward_backward` and `update_weights` take device tensors and return device tensors. They never
read from the device, and no Python value in them changes between steps. So CUDA replays them as
graphs, while other devices call them. The other methods prepare their inputs on the host.
"""

import gc
import logging
import math
from dataclasses import dataclass
from itertools import compress
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from multitask_bert.backends.cpu_memory import release_memory
from multitask_bert.backends.device import is_out_of_memory
from multitask_bert.backends.transfer import copy_to_device
from multitask_bert.data.batching import MixedBatch
from multitask_bert.distributed import SINGLE_PROCESS, DistributedContext
from multitask_bert.errors import UserError
from multitask_bert.model import MultitaskModel
from multitask_bert.tasks import is_loss_separable
from multitask_bert.tasks.losses import compute_metric_totals
from multitask_bert.training.collator import Collator, count_min_micro_batches, split_batch
from multitask_bert.training.cuda_graph import Call, GraphRunner
from multitask_bert.training.gradient_cache import GradientCache, derive_seed
from multitask_bert.training.methods import pcgrad
from multitask_bert.training.objective import apply_learned_weight, compute_smart_term
from multitask_bert.training.sampler import TaskBatchIndices
from multitask_bert.training.state import TrainingState
from optimizer import compute_grad_scale, get_schedule_factor

log = logging.getLogger(__name__)
RELEASE_MEMORY_INTERVAL = 32  # steps
GRAPH_CHECK_INTERVAL = 1000  # replays of a forward_backward graph between checks
CACHE_ENTROPY = 2**31  # separates the gradient cache's dropout seeds from the micro-batches'


@dataclass
class MicroBatch:
    batch: MixedBatch
    task_weights: Tensor  # [tasks], the weight of each task's mean loss
    accumulate: bool  # add to the gradient of the earlier micro-batches
    is_whole_batch: bool  # otherwise each loss is divided by its entry in `target_counts`


@dataclass
class Schedule:
    """The values of `update_weights` that change between steps."""

    lr_factor: Tensor
    ema_update_weight: Tensor
    task_weights: Tensor  # [tasks]


@dataclass
class MetricTotals:
    names: tuple[tuple[str, str], ...]  # task and metric, such as ("sst", "loss")
    values: Tensor  # [names, 2], a sum and a count

    @classmethod
    def stack(cls, metrics_by_task: dict[str, dict[str, tuple[Tensor, Tensor]]]) -> Self:
        totals = {
            (task, metric): sum_and_count
            for task, metrics in metrics_by_task.items()
            for metric, sum_and_count in metrics.items()
        }
        values = [value.detach() for sum_and_count in totals.values() for value in sum_and_count]
        return cls(tuple(totals), torch.stack(values).view(-1, 2))


@dataclass
class StepResult:
    totals: list[MetricTotals]  # of this rank's micro-batches
    is_skipped: Tensor  # the gradient was not finite


class TrainStep:
    def __init__(
        self,
        model: MultitaskModel,
        step_count: int,
        distributed: DistributedContext = SINGLE_PROCESS,
    ) -> None:
        self.model = model
        self.step_count = step_count
        self.distributed = distributed
        self.runtime = model.runtime
        self.settings = model.settings
        self.state = TrainingState(model)
        self.collator = Collator(model)
        self.graph_runner = GraphRunner(self.runtime.device, enabled=self.runtime.cuda_graphs)
        if self.settings.smart:
            self.graph_runner.disable("--smart reseeds the generator within a step")
            self.collator.use_static_shapes = False  # a task's `divergence` would count padding
        self.task_indices = {name: index for index, name in enumerate(model.tasks)}
        self.target_counts = torch.zeros(len(model.tasks), device=self.runtime.device)
        self.has_target_counts = False
        self.head_buffers = list(model.heads.buffers())
        self.micro_batch_count = self.settings.grad_accum
        self.dropout_seed = 0

    # On the device.

    def forward_backward(self, micro_batch: MicroBatch) -> MetricTotals:
        """Write the gradient of the weighted mean losses, times the loss scale, to the buffer."""
        batch = micro_batch.batch
        self.state.flat.begin_backward(micro_batch.accumulate)
        outputs = self.model.forward_tasks(batch)
        objectives = []
        metrics = {}
        for name, task_batch in batch.batches.items():
            task = self.model.tasks[name]
            index = self.task_indices[name]
            metrics[name] = compute_metric_totals(
                task, outputs[name], task_batch, self.runtime.device
            )
            objective, count = metrics[name]["loss"]
            if self.settings.smart:
                objective = objective + self.compute_smart_loss(name, outputs[name], batch)
            objective = apply_learned_weight(self.state, name, objective, count)
            target_count = count if micro_batch.is_whole_batch else self.target_counts[index]
            objectives.append(
                objective * (micro_batch.task_weights[index] / target_count.clamp(min=1e-9))
            )
        scaled_loss = torch.stack(objectives).sum() * self.state.loss_scale
        if scaled_loss.requires_grad:  # a head without parameters, on a frozen encoder, does not
            scaled_loss.backward()
        self.state.flat.end_backward()
        return MetricTotals.stack(metrics)

    @torch.no_grad()
    def update_weights(self, schedule: Schedule) -> Tensor:
        """Clip and apply the gradient. Return whether it was skipped as not finite."""
        state = self.state
        norms = state.flat.compute_gradient_norms()
        max_norm = self.get_max_grad_norm(schedule.task_weights)
        grad_scale = compute_grad_scale(norms, state.loss_scale, max_norm)
        is_skipped = ~grad_scale.isfinite()
        torch.mul(state.peak_lrs, schedule.lr_factor, out=state.lrs)
        # A group without a gradient, such as an idle head, keeps its weights and its moments.
        state.optimizer.step(grad_scale=grad_scale, skipped_groups=is_skipped | (norms == 0))
        if not self.runtime.use_triton:  # the Triton kernel writes the cast copy itself
            state.flat.mark_modified()
        if self.runtime.precision == "fp16":  # halve on overflow; double per 1,000 finite steps
            state.loss_scale.mul_(torch.where(is_skipped, 0.5, 2**0.001))
        if state.ema:
            state.ema.update(schedule.ema_update_weight)
        return is_skipped

    def get_max_grad_norm(self, task_weights: Tensor) -> Tensor | float:
        """The bound scales with the batch's mean task weight, which clipping would otherwise undo."""
        max_norm = self.settings.max_grad_norm or math.inf
        if self.settings.pcgrad:
            return max_norm
        if self.state.log_variances:
            task_weights = task_weights / torch.stack([*self.state.log_variances.values()]).exp()
        return max_norm * task_weights.sum()

    def compute_smart_loss(self, name: str, outputs: Tensor, batch: MixedBatch) -> Tensor:
        def forward() -> Any:
            return self.model.forward_tasks(batch)[name]

        return compute_smart_term(self.model, name, outputs, forward, self.dropout_seed)

    # On the host.

    def run_step(self, step: int, batches: list[TaskBatchIndices]) -> StepResult:
        if not self.model.training:
            self.model.train()
        is_cpu_finetune = self.runtime.device.type == "cpu" and not self.settings.frozen
        if is_cpu_finetune and step % RELEASE_MEMORY_INTERVAL == 0:
            release_memory()
        # A graph detects idle heads by their zero gradients. Edited methods may call any head.
        if not (self.runtime.cuda_graphs or self.model.padded_tasks):
            active_tasks = {batch.data.task.name for batch in batches}
            self.state.exclude_idle_heads(self.task_indices.keys() - active_tasks)
        if self.settings.pcgrad:
            totals = self.compute_pcgrad_gradients(step, batches)
        else:
            totals = self.compute_gradients(step, batches)
        schedule = Schedule(
            lr_factor=torch.tensor(self.get_lr_factor(step)),
            ema_update_weight=torch.tensor(
                self.state.ema.get_update_weight(step) if self.state.ema else 0.0
            ),
            task_weights=self.get_task_weights(batches),
        )
        call = Call(self.update_weights, schedule, updated=self.state.get_updated_tensors())
        return StepResult(totals, self.graph_runner.run(call))

    def get_lr_factor(self, step: int) -> float:
        settings = self.settings
        return get_schedule_factor(step, self.step_count, settings.schedule, settings.warmup_ratio)

    def get_task_weights(self, batches: list[TaskBatchIndices]) -> Tensor:
        """Return each task's `weight` times its fraction of the batch's examples."""
        example_count = sum(len(batch.indices) for batch in batches)
        weights = [0.0] * len(self.task_indices)
        for batch in batches:
            task = batch.data.task
            fraction = len(batch.indices) / example_count
            weights[self.task_indices[task.name]] = task.spec.weight * fraction
        return torch.tensor(weights)

    def compute_gradients(
        self, step: int, batches: list[TaskBatchIndices], stream_index: int = 0
    ) -> list[MetricTotals]:
        """Leave the whole batch's gradient, summed over the ranks, in the gradient buffer.

        Dropout is a function of the seed, `step`, `stream_index`, the micro-batch and the rank.
        """
        self.has_target_counts = False
        while True:
            try:
                totals = self.accumulate_gradients(
                    batches, [self.settings.seed, step, stream_index]
                )
                break
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
            self.handle_out_of_memory(batches)
        self.distributed.all_reduce_sum(self.state.flat.gradients)
        return totals

    def count_micro_batches(self, batches: list[TaskBatchIndices], fraction: float = 1.0) -> int:
        """Return this rank's micro-batch count for `batches`, which are `fraction` of the examples."""
        min_count = count_min_micro_batches(batches) / self.distributed.world_size
        return math.ceil(max(self.micro_batch_count * fraction, min_count))

    def accumulate_gradients(
        self, batches: list[TaskBatchIndices], entropy: list[int]
    ) -> list[MetricTotals]:
        """Run this rank's part of the batch. If that is not all, in-batch losses use the cache."""
        task_weights = self.get_task_weights(batches)
        total_count = self.distributed.world_size * self.count_micro_batches(batches)
        needs_cache = [
            total_count > 1 and not is_loss_separable(batch.data.task) for batch in batches
        ]
        plain_batches = list(compress(batches, np.logical_not(needs_cache)))
        totals = self.run_micro_batches(plain_batches, total_count, task_weights, entropy)
        example_count = sum(len(batch.indices) for batch in batches)
        for batch in compress(batches, needs_cache):
            name = batch.data.task.name
            index = self.task_indices[name]
            chunk_count = self.count_micro_batches([batch], len(batch.indices) / example_count)
            task_entropy = [*entropy, CACHE_ENTROPY, index]
            cache = GradientCache(self.state, self.distributed, batch, chunk_count, task_entropy)
            metrics = cache.accumulate_gradient(float(task_weights[index]))
            totals.append(MetricTotals.stack({name: metrics}))
        return totals

    def collate_micro_batches(
        self, batches: list[TaskBatchIndices], total_count: int = 1
    ) -> list[MixedBatch]:
        world_size = self.distributed.world_size
        local_micro_batches = split_batch(batches, total_count)[self.distributed.rank :: world_size]
        slot_count = math.ceil((self.settings.batch_size or 1) / total_count)
        return [
            self.collator.collate(indices, slot_count) for indices in local_micro_batches if indices
        ]

    def run_micro_batches(
        self,
        batches: list[TaskBatchIndices],
        total_count: int,
        task_weights: Tensor,
        entropy: list[int],
    ) -> list[MetricTotals]:
        """Overwrite the gradient buffer, from this rank's share of `total_count` micro-batches."""
        gradients = self.state.flat.gradients
        micro_batches = self.collate_micro_batches(batches, total_count)
        if batches and total_count > 1 and not self.has_target_counts:  # not again in a retry
            self.count_targets(micro_batches)
        if not micro_batches:
            gradients.zero_()
        totals = []
        for index, batch in enumerate(micro_batches):
            self.dropout_seed = derive_seed([*entropy, index, self.distributed.rank])
            self.runtime.seed_generators(self.dropout_seed)
            accumulate = index > 0
            call = Call(
                self.forward_backward,
                MicroBatch(batch, task_weights, accumulate, is_whole_batch=total_count == 1),
                updated=[*self.head_buffers, gradients] if accumulate else self.head_buffers,
                overwritten=[] if accumulate else [gradients],
                check_interval=GRAPH_CHECK_INTERVAL,
            )
            totals.append(self.graph_runner.run(call))
        return totals

    @torch.no_grad()
    def count_targets(self, micro_batches: list[MixedBatch]) -> None:
        """Set `target_counts` to each loss's count over all micro-batches and ranks.

        A count depends on the batch and not on the outputs, so the heads run on zero states.
        """
        self.target_counts.zero_()
        self.model.heads.eval()
        for micro_batch in micro_batches:
            batch = copy_to_device(micro_batch, self.runtime.device)
            for name, outputs in self.model.forward_tasks(batch, skip_encoder=True).items():
                _, count = self.model.tasks[name].loss(outputs, batch.batches[name])
                self.target_counts[self.task_indices[name]].add_(count)
        self.model.heads.train(self.model.training)
        self.distributed.all_reduce_sum(self.target_counts)
        self.has_target_counts = True

    def compute_pcgrad_gradients(
        self, step: int, batches: list[TaskBatchIndices]
    ) -> list[MetricTotals]:
        gradients = self.state.flat.gradients
        task_gradients = gradients.new_empty(len(batches), len(gradients))
        totals = []
        for index, batch in enumerate(batches):
            totals += self.compute_gradients(step, [batch], stream_index=index)
            torch.div(gradients, self.state.loss_scale, out=task_gradients[index])
        rng = np.random.default_rng([self.settings.seed, step])
        projected_sum = pcgrad.project_gradients(task_gradients, rng)
        torch.mul(projected_sum, self.state.loss_scale, out=gradients)
        return totals

    def handle_out_of_memory(self, batches: list[TaskBatchIndices]) -> None:
        example_count = sum(len(batch.indices) for batch in batches)
        micro_batch_count = self.count_micro_batches(batches)
        if micro_batch_count * self.distributed.world_size < example_count:
            self.micro_batch_count = 2 * micro_batch_count
            log.info(
                f"out of GPU memory: each batch is now split into {self.micro_batch_count} "
                "micro-batches"
            )
        elif self.graph_runner.enabled:
            self.graph_runner.disable("the graphs do not fit in GPU memory")
        else:
            raise UserError(
                f"one example does not fit in GPU memory with --model {self.settings.model}; "
                "lower max_length or use a smaller model"
            )
        self.graph_runner.release_graphs()
        gc.collect()  # the error's traceback holds activations
        torch.cuda.empty_cache()
