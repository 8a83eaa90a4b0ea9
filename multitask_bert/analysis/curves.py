"""A run's learning curves, as (step, value) points [N, 2]."""

from collections import defaultdict

import numpy as np

from multitask_bert.analysis.grouping import RunResult
from multitask_bert.runs.directory import HISTORY

MAX_LOSS_POINTS = 40


def read_loss_curves(result: RunResult) -> dict[str, np.ndarray]:
    """Return each task's training loss, averaged over at most `MAX_LOSS_POINTS` bins."""
    task_points = defaultdict(list)
    for record in result.run.read_jsonl(HISTORY):
        if "task" in record and "loss" in record:
            task_points[record["task"]].append((record["step"], record["loss"]))
    curves = dict.fromkeys(result.specs, np.empty((0, 2)))  # a task may never have been sampled
    for task, points in task_points.items():
        bins = np.array_split(np.array(points), min(len(points), MAX_LOSS_POINTS))
        curves[task] = np.array([bin_points.mean(0) for bin_points in bins])
    return curves


def get_dev_curve(result: RunResult, task: str, metric_name: str) -> np.ndarray:
    """Leave out the evaluations in which the metric is absent or undefined."""
    points = [
        (evaluation["step"], value)
        for evaluation in result.metrics["evaluations"]
        if (value := evaluation["dev"][task].get(metric_name)) is not None
    ]
    return np.array(points).reshape(-1, 2)
