"""The multitask-bert worker. With the job name `examples`, it writes the examples for the peers."""

import json
import sys
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

from worker import serve_requests

from multitask_bert import Predictor
from multitask_bert.backends.device import Runtime
from multitask_bert.config import Settings
from multitask_bert.course import resolve_data_paths
from multitask_bert.data.batching import Items
from multitask_bert.encoders.defaults import resolve_encoder_defaults
from multitask_bert.inference.batches import predict_split
from multitask_bert.model import ModelConfig, MultitaskModel
from multitask_bert.runs.loading import open_source
from multitask_bert.tasks.base import Task
from multitask_bert.tasks.sentence import SentenceTask
from multitask_bert.tasks.splits import TaskData, load_run_data
from multitask_bert.tasks.task_file import load_task_specs
from multitask_bert.training.sampler import MultitaskSampler
from multitask_bert.training.step import TrainStep
from multitask_bert.training.trainer import compute_dev_scores


def build_peer_rows(task: Task, items: Items) -> list[dict[str, Any]]:
    """Return the items in the input format of transformers' models."""
    rows = []
    for item_index in range(len(items)):
        batch = task.batch(items, np.array([item_index]), np.array([2 * item_index]))
        row = {
            "input_ids": batch.tokens.ids.tolist(),
            "token_type_ids": batch.tokens.token_type_ids.tolist(),
        }
        if task.architecture == "ForQuestionAnswering":
            row["start_positions"], row["end_positions"] = batch.targets[0].tolist()
        elif batch.output_indices is None:
            row["labels"] = batch.targets.item()
        else:
            labels = np.full(len(batch.tokens.ids), -100)
            labels[batch.output_indices[: len(batch.targets)].numpy()] = batch.targets.numpy()
            row["labels"] = labels.tolist()
        rows.append(row)
    return rows


def build_peer_task(data: TaskData) -> dict[str, Any]:
    task = data.task
    class_count = len(task.spec.labels) or 1
    if task.architecture == "ForQuestionAnswering":
        class_count = 2  # start and end
    train_rows = build_peer_rows(task, data.train.items)
    dev_rows = []
    if isinstance(task, SentenceTask):
        dev_rows = build_peer_rows(task, task.encode(data.dev.examples, True))
    return {
        "name": task.name,
        "architecture": task.architecture,
        "classes": class_count,
        "train": train_rows,
        "dev": dev_rows,
        "texts": [example.texts for example in data.train.examples],
    }


def iterate_train_steps(model: MultitaskModel, data: list[TaskData]) -> Iterator[int]:
    """Run one step per item, and yield its token count."""
    sampler = MultitaskSampler(data, model.settings)
    train_step = TrainStep(model, sampler.step_count)
    for step in range(sampler.step_count):
        batches = sampler.get_batch_indices(step)
        train_step.run_step(step, batches)
        yield sum(
            batch.data.task.count_tokens(batch.data.train.items, batch.indices) for batch in batches
        )


def iterate_prediction_passes(model: MultitaskModel, data: list[TaskData]) -> Iterator[int]:
    """Predict every training split once per item, and yield the token count."""
    while True:
        token_count = 0
        for task_data in data:
            predict_split(model, task_data.task, task_data.train)
            items = task_data.train.items
            token_count += task_data.task.count_tokens(items, np.arange(len(items)))
        yield token_count


def compute_scores(model: MultitaskModel, data: list[TaskData]) -> dict[str, float]:
    predictions = {
        task_data.task.name: predict_split(model, task_data.task, task_data.dev)
        for task_data in data
    }
    scores = compute_dev_scores(data, predictions)
    return {name: scores[name][task.score] for name, task in model.tasks.items()}


def main(job: dict[str, Any]) -> None:
    # The peers score a pair in one order, and see each example once per epoch.
    peer_equivalent_settings = {"pair_orders": "one", "sampling": "proportional"}
    settings = Settings(option="finetune", **peer_equivalent_settings | job["settings"])
    if job["work"] == "score" and job["name"] != "examples":
        predictor = Predictor(job["model"], device=settings.device, precision=settings.precision)
        pairs = json.loads(Path(job["examples"]).read_text())[0]["texts"]
        serve_requests(len(predictor.predict(pairs)) for _ in count())
        return
    source = open_source(settings.model)
    settings = resolve_encoder_defaults(settings, source.encoder.config)
    specs = resolve_data_paths(load_task_specs(settings.tasks), settings)
    data = load_run_data([source.make_task(spec, settings) for spec in specs])
    if job["name"] == "examples":
        Path(job["examples"]).write_text(
            json.dumps([build_peer_task(task_data) for task_data in data])
        )
        return
    tasks = [task_data.task for task_data in data]
    model = MultitaskModel(ModelConfig(settings, source.encoder, tasks))
    model.set_runtime(Runtime.from_settings(settings))
    if job["work"] == "train":
        step_sizes = iterate_train_steps(model, data)
    else:
        step_sizes = iterate_prediction_passes(model.optimize_for_inference(), data)
    serve_requests(step_sizes, lambda: compute_scores(model, data))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
