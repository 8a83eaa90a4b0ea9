"""Writes a finished run's predictions and metrics.json."""

import logging
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from multitask_bert import course
from multitask_bert.config import Settings
from multitask_bert.errors import UserError
from multitask_bert.files import format_json_line, write_text
from multitask_bert.runs.directory import RunDirectory
from multitask_bert.runs.summary import compute_mean_score, drop_class_scores
from multitask_bert.tasks.base import Prediction, Scores
from multitask_bert.tasks.overlap import count_overlap
from multitask_bert.tasks.spec import TaskSpec
from multitask_bert.tasks.splits import Split, TaskData
from multitask_bert.training.trainer import Trainer, compute_dev_scores

log = logging.getLogger(__name__)

LIMIT_SETTINGS = ("max_train_examples", "max_dev_examples", "max_steps")
Predictions = dict[str, list[Prediction]]


def get_caps(settings: Settings) -> dict[str, int]:
    return {name: getattr(settings, name) for name in LIMIT_SETTINGS if getattr(settings, name)}


def get_csv_paths(
    settings: Settings, specs: Sequence[TaskSpec], use_default_paths: bool
) -> dict[str, Path]:
    """Return where to copy the course's prediction files, by flag."""
    default_paths = {
        f"{spec.name}_{split_name}_out": Path(
            "predictions", course.get_output_name(spec.name, split_name)
        )
        for spec in specs
        for split_name in ("dev", "test")
        if use_default_paths and spec.name in course.TASKS
    }
    return default_paths | course.get_output_paths(settings.files)


def write_results(
    run: RunDirectory,
    trainer: Trainer,
    dev_predictions: Predictions,
    test_predictions: Predictions,
    is_sample: bool,
    csv_paths: dict[str, Path],
) -> dict[str, Any]:
    """Write and return the metrics, write the predictions, and copy the course's to `csv_paths`."""
    start_time = time.perf_counter()
    csv_copies = {}
    for data in trainer.data:
        task_name = data.task.name
        for split_name, split, predictions_by_task in (
            ("dev", data.dev, dev_predictions),
            ("test", data.test, test_predictions),
        ):
            if split is None:
                continue
            predictions = predictions_by_task[task_name]
            lines = format_prediction_lines(split, predictions)
            run.write_text(f"{split_name}/{task_name}.jsonl", "".join(lines))
            if task_name in course.TASKS:
                file_name = course.get_output_name(task_name, split_name)
                text = course.format_prediction_csv(task_name, split.examples, predictions)
                run.write_text(file_name, text)
                if copy_path := csv_paths.get(f"{task_name}_{split_name}_out"):
                    csv_copies[copy_path] = text
    metrics = collect_metrics(trainer, dev_predictions, test_predictions, is_sample)
    metrics["phase_seconds"]["write_results"] = time.perf_counter() - start_time
    run.write_metrics(metrics)
    if run.is_writable:
        for path, text in csv_copies.items():
            try:
                write_text(path, text)
                log.info(f"wrote {path}")
            except UserError as error:  # the run is saved, and the summary must still be logged
                log.info(f"warning: {error}")
    final_scores = {
        prefix: {name: drop_class_scores(scores) for name, scores in metrics[split_name].items()}
        for prefix, split_name in (("best", "dev"), ("test", "test"))
    }
    trainer.logger.publish_metrics(trainer.state.step, final_scores)
    return metrics


def format_prediction_lines(split: Split, predictions: list[Prediction]) -> Iterator[str]:
    for example, prediction in zip(split.examples, predictions, strict=True):
        yield format_json_line(
            {
                "id": example.id,
                "texts": example.texts,
                "gold": example.label,
                "prediction": prediction,
            }
        )


def compute_test_scores(data: TaskData, predictions: list[Prediction]) -> Scores | None:
    """Return the scores on the labeled test examples, or None if there are none."""
    examples = data.test.examples if data.test else ()
    labeled_pairs = [
        (prediction, example)
        for prediction, example in zip(predictions, examples, strict=True)
        if example.label is not None
    ]
    return data.task.compute_scores(*zip(*labeled_pairs, strict=True)) if labeled_pairs else None


def collect_metrics(
    trainer: Trainer, dev_predictions: Predictions, test_predictions: Predictions, is_sample: bool
) -> dict[str, Any]:
    state = trainer.state
    settings = trainer.settings
    tasks = [data.task for data in trainer.data]
    dev_scores = compute_dev_scores(trainer.data, dev_predictions)
    test_scores = {}
    trivial_scores = {}
    for data in trainer.data:
        task = data.task
        if scores := compute_test_scores(data, test_predictions.get(task.name, [])):
            test_scores[task.name] = scores
        trivial_scores[task.name] = drop_class_scores(
            task.trivial(data.train.examples, data.dev.examples)
        )
    dev_examples = {data.task.name: data.dev.examples for data in trainer.data}
    train_examples = (example for data in trainer.data for example in data.train.examples)
    best_steps = trainer.best_weights.steps
    return {
        "dev": dev_scores,
        "mean": compute_mean_score(tasks, dev_scores),
        "scored_by": {task.name: task.primary_metric for task in tasks},
        "test": test_scores,
        "trivial": trivial_scores,
        "dev_in_train": count_overlap(dev_examples, train_examples),
        "best_step": max(best_steps.values()),
        "best_steps": best_steps,
        "evaluations": state.evaluations,
        "train_tokens": state.train_tokens,
        "train_seconds": state.train_seconds,
        "phase_seconds": state.phase_seconds | {"train": state.train_seconds},
        "skipped_steps": state.skipped_steps,
        "caps": get_caps(settings),
        "sample": is_sample,
    }
