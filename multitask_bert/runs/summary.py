"""Formats scores: the course's log lines, the per-class table and the summary of a run."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from unicodedata import east_asian_width

from multitask_bert import course
from multitask_bert.files import escape_control_characters
from multitask_bert.tasks.base import Scores, Task
from multitask_bert.tasks.examples import format_list

MAX_REPORTED_CLASSES = 20
MAX_CLASS_NAME_LENGTH = 40
COURSE_METRICS = {"sst": "accuracy", "para": "accuracy", "sts": "pearson"}  # of their log lines


def drop_class_scores(scores: Scores) -> Scores:
    return {name: value for name, value in scores.items() if name != "classes"}


def format_score(value: float | None) -> str:
    return "undefined" if value is None else f"{value:.3f}"


def format_scores(scores: Scores) -> str:
    descriptions = []
    for name, value in scores.items():
        if name not in ("examples", "f1_class", "classes"):
            suffix = (
                f" (class {scores['f1_class']})" if name == "f1" and "f1_class" in scores else ""
            )
            descriptions.append(f"{name} {format_score(value)}{suffix}")
    return ", ".join(descriptions)


def compute_mean_score(tasks: Sequence[Task], scores: Mapping[str, Scores]) -> float | None:
    """An undefined score counts as 0, unless all are undefined."""
    values = [scores[task.name][task.primary_metric] for task in tasks]
    if all(value is None for value in values):
        return None
    return sum(value or 0.0 for value in values) / len(values)


def get_display_width(text: str) -> int:
    """Return the number of terminal columns. A Chinese character takes two."""
    return sum(2 if east_asian_width(character) in ("W", "F") else 1 for character in text)


def pad_cell(text: str, width: int) -> str:
    return text + " " * (width - get_display_width(text))


def format_table(rows: Sequence[Sequence[str]]) -> list[str]:
    rows = [list(map(escape_control_characters, row)) for row in rows]
    widths = [max(map(get_display_width, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(pad_cell, row, widths)).rstrip() for row in rows]


def format_course_lines(tasks: Sequence[Task], dev_scores: Mapping[str, Scores]) -> Iterator[str]:
    """Yield the course's line of each of its tasks, and a line for any other primary metric."""
    for task in tasks:
        scores = dev_scores[task.name]
        line_names = {task.primary_metric: f"{task.name} {task.primary_metric}"}
        if task.name in COURSE_METRICS:
            line_names[COURSE_METRICS[task.name]] = course.TASKS[task.name].log_name
        for metric_name, value in scores.items():
            if metric_name not in line_names:
                continue
            yield f"dev {line_names[metric_name]} :: {format_score(value)}"
            if value is None:
                yield (
                    f"  {task.name}: {metric_name} is undefined, as the predictions or the labels "
                    "are constant"
                )


def format_class_report(task_name: str, scores: Scores) -> Iterator[str]:
    """Yield the table of per-class scores, if the kind has them, and the classes never predicted."""
    classes = scores.get("classes")
    if not classes:
        return
    names = list(classes)
    if len(names) > MAX_REPORTED_CLASSES:
        names = [name for name in names if classes[name]["f1"] is not None]
        names.sort(key=lambda name: (classes[name]["f1"], -classes[name]["support"]))
        names = names[:MAX_REPORTED_CLASSES]
    rows = [[f"{task_name} class", "precision", "recall", "f1", "support"]]
    for name in names:
        values = [classes[name][key] for key in ("precision", "recall", "f1")]
        cells = ["-" if value is None else format_score(value) for value in values]
        rows.append([shorten_class_name(name), *cells, f"{classes[name]['support']:,}"])
    yield from format_table(rows)
    if len(names) < len(classes):
        yield (
            f"These are the {len(names)} of {len(classes):,} classes with the lowest F1; "
            "metrics.json and `evaluate --output` have all."
        )
    unpredicted = [name for name in classes if not classes[name]["predicted"]]
    if unpredicted:
        unpredicted.sort(key=lambda name: -classes[name]["support"])
        descriptions = [
            f"{shorten_class_name(name)!r} (support {classes[name]['support']:,})"
            for name in unpredicted
        ]
        yield (
            f"warning: {task_name} never predicted {len(unpredicted):,} of its {len(classes):,} "
            f"classes: {format_list(descriptions, MAX_REPORTED_CLASSES)}"
        )


def shorten_class_name(name: object) -> str:
    text = str(name)
    return text if len(text) <= MAX_CLASS_NAME_LENGTH else f"{text[: MAX_CLASS_NAME_LENGTH - 3]}..."


def format_best_steps(metrics: dict[str, Any]) -> str:
    best_steps = metrics["best_steps"]
    if len(set(best_steps.values())) == 1:
        return f"at step {metrics['best_step']:,}"
    steps = ", ".join(f"{name} at step {step:,}" for name, step in best_steps.items())
    return f"for each head ({steps})"


def format_summary(tasks: Sequence[Task], metrics: dict[str, Any]) -> Iterator[str]:
    for task in tasks:
        if lines := list(format_class_report(task.name, metrics["dev"][task.name])):
            yield from [*lines, ""]
    yield from format_course_lines(tasks, metrics["dev"])
    yield ""
    rows = [["task", "metric", "dev", "trivial", "dev examples", "also in train"]]
    for task in tasks:
        rows.append(
            [
                task.name,
                task.primary_metric,
                format_score(metrics["dev"][task.name][task.primary_metric]),
                format_score(metrics["trivial"][task.name][task.primary_metric]),
                f"{metrics['dev'][task.name]['examples']:,}",
                f"{metrics['dev_in_train'][task.name]:,}",
            ]
        )
    yield from format_table([*rows, ["mean", "", format_score(metrics["mean"]), "", "", ""]])
    yield ""
    for name, scores in metrics["test"].items():
        yield f"test {name}: {format_scores(scores)} on {scores['examples']:,} labeled examples"
    evaluations = metrics["evaluations"]
    yield (
        f"Dev scores are the best of {len(evaluations)} evaluation(s), {format_best_steps(metrics)}; "
        f"the last one's mean was {format_score(evaluations[-1]['mean'])}."
    )
    if metrics["skipped_steps"]:
        yield f"{metrics['skipped_steps']} step(s) were skipped because of non-finite gradients."
    if metrics["caps"]:
        flags = " ".join(f"--{name} {value}" for name, value in metrics["caps"].items())
        yield f"Limited by {flags}."
