"""The training loop: step, evaluate, keep the best weights, and save checkpoints."""

import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict

from multitask_bert.distributed import DistributedContext
from multitask_bert.inference.batches import predict_split
from multitask_bert.model import MultitaskModel
from multitask_bert.runs.directory import STATE
from multitask_bert.runs.summary import compute_mean_score, drop_class_scores
from multitask_bert.tasks.base import Prediction, Scores
from multitask_bert.tasks.splits import TaskData
from multitask_bert.training.best_weights import BestWeights
from multitask_bert.training.checkpoint_writer import CheckpointWriter
from multitask_bert.training.dev_loss import DevLoss
from multitask_bert.training.head_groups import find_head_groups
from multitask_bert.training.metrics_logger import Callback, MetricsLogger, TrainerState
from multitask_bert.training.progress import Progress
from multitask_bert.training.sampler import MultitaskSampler
from multitask_bert.training.step import TrainStep
from multitask_bert.training.timer import PhaseTimer

log = logging.getLogger(__name__)
METRICS_FLUSH_INTERVAL = 50  # steps; between flushes the host builds batches ahead of the device
RANK_SYNC_INTERVAL = 10  # steps between all-gathers of the stop and save flags


class Trainer:
    def __init__(
        self,
        model: MultitaskModel,
        sampler: MultitaskSampler,
        writer: CheckpointWriter,
        progress: Progress,
        distributed: DistributedContext,
        timer: PhaseTimer,
        callback: Callback | None = None,
    ) -> None:
        self.model = model
        self.sampler = sampler
        self.writer = writer
        self.progress = progress
        self.distributed = distributed
        self.timer = timer
        self.settings = model.settings
        self.data = sampler.data
        self.run = writer.run
        self.state = TrainerState()
        self.best_predictions: dict[str, list[Prediction]] = {}  # those that this process made
        with timer.measure("load_model"):
            self.step = TrainStep(model, sampler.step_count, distributed)
            self.load_checkpoint()
            self.best_weights = BestWeights(model.tasks, find_head_groups(model, self.data), writer)
        for group in self.best_weights.groups:
            if self.settings.frozen and self.settings.best_per_head and len(group.task_names) > 1:
                log.info(
                    f"{', '.join(group.task_names)}: their mean dev score selects one checkpoint, "
                    "as these heads may share layers"
                )
        self.state.phase_seconds = timer.seconds
        self.logger = MetricsLogger(
            model, self.run, self.state, distributed, self.step.get_lr_factor, callback
        )

    def load_checkpoint(self) -> None:
        if not (checkpoint := self.run.load_state()):
            return
        tensors, metadata = checkpoint
        if tensors:
            self.step.state.load_state_dict(tensors)
        self.state = TrainerState(**metadata)
        self.timer.add_seconds(self.state.phase_seconds)
        log.info(f"resuming after step {self.state.step:,} of {self.sampler.step_count:,}")
        for step in range(self.state.step):
            for batch in self.sampler.get_batch_indices(step):
                self.progress.skip_completed_work(batch.data.train, batch.indices)
        for _ in self.state.evaluations:
            for data in self.data:
                self.progress.skip_completed_work(data.dev, slice(None))

    def train(self) -> dict[str, list[Prediction]]:
        """Train to the end, leave the best weights in the model, and return their dev predictions."""
        state = self.state
        last_save_time = time.monotonic()
        try:
            while True:
                evaluated_step = state.evaluations[-1]["step"] if state.evaluations else 0
                if self.sampler.should_evaluate(state.step) and evaluated_step < state.step:
                    with self.step.state.use_evaluation_weights():
                        self.evaluate()
                if state.step == self.sampler.step_count or self.should_stop_early():
                    break
                self.train_step()
                if self.distributed.world_size == 1 or state.step % RANK_SYNC_INTERVAL == 0:
                    self.progress.signals.raise_if_interrupted()
                    is_due = time.monotonic() - last_save_time >= 60 * self.settings.save_minutes
                    if self.distributed.all_gather_object(is_due)[0]:
                        self.save_checkpoint()
                        last_save_time = time.monotonic()
        except KeyboardInterrupt:
            self.save_checkpoint()
            raise
        finally:
            self.logger.tensorboard.close()
        self.writer.save(STATE, {}, asdict(state))  # resuming now needs only the best weights
        self.load_best_weights()
        # Evaluate the saved weights again if merging LoRA changed their rounding, or if edited
        # methods read another group's tensors only on examples that `find_head_groups` did not trace.
        may_differ = self.step.state.lora or (
            self.model.padded_tasks and len(self.best_weights.groups) > 1
        )
        if self.has_best_predictions and not may_differ:
            return self.best_predictions
        return self.predict_dev()

    @property
    def has_best_predictions(self) -> bool:
        return len(self.best_predictions) == len(self.data)

    def load_best_weights(self) -> None:
        self.step.graph_runner.release_graphs()
        self.step.state.finish_training()
        best_steps = set(self.best_weights.steps.values())
        is_last_step = self.has_best_predictions and best_steps == {self.state.step}
        if is_last_step and not (self.step.state.ema or self.step.state.lora):
            return
        with self.timer.measure("checkpoint"):
            self.writer.wait()
            self.distributed.barrier()  # wait until rank 0 has written the weights
            self.model.load_weights(self.run.open_weights())

    @contextmanager
    def measure_train_time(self) -> Iterator[None]:
        start_time = time.perf_counter()
        yield
        self.state.train_seconds += time.perf_counter() - start_time

    def train_step(self) -> None:
        state = self.state
        with self.measure_train_time():
            batches = self.sampler.get_batch_indices(state.step)
            self.logger.pending_results[state.step + 1] = self.step.run_step(state.step, batches)
            state.step += 1
            self.progress.set_description(f"epoch {self.epoch}")
            for batch in batches:
                state.train_tokens += batch.data.task.count_tokens(
                    batch.data.train.items, batch.indices
                )
                self.progress.on_train_batch(batch.data.train, batch.indices)
        if state.step % METRICS_FLUSH_INTERVAL == 0:
            self.flush_metrics()

    def flush_metrics(self) -> None:
        with self.measure_train_time():  # this waits for the queued steps
            self.logger.flush()

    @property
    def epoch(self) -> int:
        return (self.state.step - 1) // self.sampler.epoch_steps

    def predict_dev(
        self, losses: Mapping[str, DevLoss] | None = None
    ) -> dict[str, list[Prediction]]:
        """Return the dev predictions by task, and add each batch to its task's entry in `losses`."""
        self.progress.set_description("evaluating")
        predictions = {}
        with self.timer.measure("evaluate"):
            for data in self.data:
                loss = (losses or {}).get(data.task.name)
                predictions[data.task.name] = predict_split(
                    self.model,
                    data.task,
                    data.dev,
                    self.distributed,
                    self.progress.on_eval_batch,
                    loss.add_batch if loss else None,
                )
        return predictions

    def evaluate(self) -> None:
        self.flush_metrics()
        step = self.state.step
        losses = {
            data.task.name: DevLoss(data.task)
            for data in self.data
            if data.dev.items.targets is not None
        }
        predictions = self.predict_dev(losses)
        with self.timer.measure("evaluate"):
            dev_scores = compute_dev_scores(self.data, predictions)
            scores = {name: drop_class_scores(values) for name, values in dev_scores.items()}
            for name, loss in losses.items():
                scores[name] = {"loss": loss.compute_mean(self.distributed)} | scores[name]
        mean_score = compute_mean_score([data.task for data in self.data], scores)
        with self.timer.measure("checkpoint"):
            best_tasks = self.best_weights.update(step, scores, self.step.state.get_model_weights)
        self.best_predictions |= {name: predictions[name] for name in best_tasks}
        ends_epoch = step % self.sampler.epoch_steps == 0 or step == self.sampler.step_count
        heading = f"Epoch {self.epoch}" if ends_epoch else f"Step {step}"
        self.logger.log_evaluation(heading, scores, mean_score, best_tasks)
        self.state.evaluations.append(
            {"step": step, "epoch": self.epoch, "mean": mean_score, "dev": scores}
        )

    def should_stop_early(self) -> bool:
        evaluations = self.state.evaluations
        if not (self.settings.patience and evaluations):
            return False
        if evaluations[-1]["step"] != self.state.step:  # only an evaluation changes the result
            return False
        if self.best_weights.count_evaluations_since_best(evaluations) < self.settings.patience:
            return False
        log.info(f"stopping early: no new best in {self.settings.patience} evaluation(s)")
        return True

    def save_checkpoint(self) -> None:
        self.flush_metrics()
        with self.timer.measure("checkpoint"):
            self.writer.save(STATE, self.step.state.state_dict(), asdict(self.state))


def compute_dev_scores(
    data: Sequence[TaskData], predictions: dict[str, list[Prediction]]
) -> dict[str, Scores]:
    scores = {}
    for task_data in data:
        task = task_data.task
        scores[task.name] = task.compute_scores(predictions[task.name], task_data.dev.examples)
    return scores
