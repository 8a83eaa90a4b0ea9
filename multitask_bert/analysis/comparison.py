"""Compare runs: scores, bootstrap confidence intervals, differing hyperparameters and errors."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from multitask_bert.analysis.bootstrap import RESAMPLE_COUNT, Scorer, assign_blocks, resample_scores
from multitask_bert.analysis.error_analysis import ErrorAnalysis, analyze_errors
from multitask_bert.analysis.grouping import RunResult, SeedGroup, get_primary_metrics
from multitask_bert.runs.predictions import pause_garbage_collection
from multitask_bert.tasks import KINDS
from multitask_bert.tasks.base import Task


@dataclass
class ScoreCell:
    mean: float  # over seeds
    deviation: float | None  # None for one seed
    interval: list[float] | None  # the 95% interval of the difference from the first row


@dataclass
class Row:
    group: SeedGroup
    cells: list[ScoreCell | None]  # by task, then the mean; None if the group lacks a task
    differences: str  # the hyperparameters that differ from the first row, or from any other


@dataclass
class Comparison:
    """One table, of groups with the same dev data."""

    metric_names: dict[str, str]  # by task
    rows: list[Row] = field(default_factory=list)
    errors: dict[tuple[RunResult, str], ErrorAnalysis] = field(
        default_factory=dict
    )  # by run and task

    @property
    def score_names(self) -> list[str]:
        return [*map(" ".join, self.metric_names.items()), "mean"]


def compare_groups(groups: Sequence[SeedGroup], include_errors: bool) -> Comparison:
    """With `include_errors`, also analyze the errors of each group's first run."""
    comparison = Comparison(get_primary_metrics(groups))
    resampled_columns = []
    for seed, task in enumerate(comparison.metric_names):
        scorers = scan_dev_predictions(comparison, groups, task, include_errors)
        resampled_columns.append(bootstrap_scores(groups, task, scorers, seed))
    resampled_columns.append(np.mean(resampled_columns, axis=0))
    for group_index, group in enumerate(groups):
        is_reference = group_index == 0
        scores = np.array([result.get_scores(comparison.metric_names) for result in group.results])
        cells = []
        for seed_scores, resampled in zip(
            [*scores.T, scores.mean(1)], resampled_columns, strict=True
        ):
            score_differences = None if is_reference else resampled[group_index] - resampled[0]
            cells.append(summarize_scores(seed_scores, score_differences))
        other_groups = groups[1:] if is_reference else groups[:1]
        differences = dict.fromkeys(
            text for other_group in other_groups for text in list_differences(group, other_group)
        )
        comparison.rows.append(Row(group, cells, " ".join(differences)))
    return comparison


@pause_garbage_collection()
def scan_dev_predictions(
    comparison: Comparison, groups: Sequence[SeedGroup], task: str, include_errors: bool
) -> dict[RunResult, Scorer]:
    """Return each run's scorer for the bootstrap, and fill `comparison.errors` for `task`.

    A predictions file is read at most once, and only one is in memory at a time.
    """
    scoring_class = find_scoring_class(groups, task)
    first_results = [group.first_result for group in groups]
    scorers = {}
    for result in (result for group in groups for result in group.results if task in result.specs):
        is_analyzed = include_errors and result in first_results
        if not (scoring_class or is_analyzed):
            continue
        predictions, examples = result.read_dev_predictions(task)
        if scoring_class:
            scorers[result] = scoring_class.build_resample_scorer(
                predictions, examples, comparison.metric_names[task], assign_blocks(len(examples))
            )
        if is_analyzed and (errors := analyze_errors(result, task, predictions, examples)):
            comparison.errors[result, task] = errors
        del predictions, examples
    return scorers


def find_scoring_class(groups: Sequence[SeedGroup], task: str) -> type[Task] | None:
    """Return the class that bootstraps `task`, or None if no interval can be computed.

    A custom kind whose script is not loaded may redefine its base kind's metric, so it is skipped.
    """
    specs = [group.first_result.specs.get(task) for group in groups]
    kinds = [spec.kind for spec in specs if spec]
    if not specs[0] or len(kinds) == 1:
        return None
    return next((KINDS[kind] for kind in kinds if kind in KINDS), None)


def bootstrap_scores(
    groups: Sequence[SeedGroup], task: str, scorers: dict[RunResult, Scorer], seed: int
) -> np.ndarray:
    """Return scores [group_count, RESAMPLE_COUNT]. The row of a group without `task` is NaN."""
    run_scores = {}
    if scorers:
        example_count = groups[0].first_result.get_dev_size(task)
        scores = resample_scores(list(scorers.values()), example_count, seed)
        run_scores = dict(zip(scorers, scores, strict=True))
    missing_scores = np.full(RESAMPLE_COUNT, np.nan)
    group_scores = []
    for group in groups:
        seed_scores = [run_scores.get(result, missing_scores) for result in group.results]
        group_scores.append(np.mean(seed_scores, axis=0))
    return np.array(group_scores)


def summarize_scores(scores: np.ndarray, score_differences: np.ndarray | None) -> ScoreCell | None:
    """Summarize `scores` [seed_count] and `score_differences` [RESAMPLE_COUNT]."""
    if np.isnan(scores).any():
        return None
    deviation = float(scores.std(ddof=1)) if len(scores) > 1 else None
    interval = None
    if score_differences is not None and not np.isnan(score_differences).any():
        interval = np.quantile(score_differences, [0.025, 0.975]).tolist()
    return ScoreCell(float(scores.mean()), deviation, interval)


def list_differences(group: SeedGroup, other_group: SeedGroup) -> list[str]:
    """Return the hyperparameters of `group` that differ from `other_group`, as `key=value`."""
    result = group.first_result
    other = other_group.first_result
    differences = {
        key: value
        for key, value in result.hyperparameters.items()
        # A task that the other group lacks is no difference, but a script's own setting is.
        if other.hyperparameters.get(key, None if key in result.settings.custom else value) != value
    }
    if "model" in differences:
        if result.settings.model == other.settings.model:  # only the weights' hash differs
            differences["model"] = f"{result.settings.model}@{differences['model']}"
        else:
            differences["model"] = result.settings.model
    if "max_train_examples" in differences:
        for task in result.specs.keys() & other.specs.keys():
            # With the same files, the data hash differs only because of `max_train_examples`.
            if result.specs[task].train == other.specs[task].train:
                differences.pop(f"{task}.train", None)
    return [f"{key}={value}" for key, value in differences.items()]
