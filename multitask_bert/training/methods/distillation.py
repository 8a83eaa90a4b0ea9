"""Distillation: the teachers' outputs and labels become part of each task's training data.

A teacher tokenizes the examples itself. Its outputs have one row per text, pair or word, so they
apply to a student with any tokenizer. `Task.compute_training_loss` has the loss.
"""

import hashlib
import logging
import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from multitask_bert.backends.device import Runtime
from multitask_bert.course_model import CourseModel
from multitask_bert.data.batching import FeatureBatch
from multitask_bert.data.cache import get_cache_directory
from multitask_bert.distributed import DistributedContext, get_local_rank
from multitask_bert.errors import UserError
from multitask_bert.files import write_atomically
from multitask_bert.inference.batches import iterate_outputs, list_pair_orders
from multitask_bert.runs.directory import RunDirectory
from multitask_bert.runs.ensemble import expand_grid_directories
from multitask_bert.runs.loading import hash_state_dict, load_model
from multitask_bert.tasks.base import Prediction, Task
from multitask_bert.tasks.examples import format_list
from multitask_bert.tasks.spec import TaskSpec
from multitask_bert.tasks.splits import Split, TaskData, encode_split
from multitask_bert.training.feature_cache import compute_cache_key

log = logging.getLogger(__name__)


@dataclass
class TeacherTargets:
    """One teacher's results for one task."""

    teacher_hash: str
    outputs: list[np.ndarray] = field(default_factory=list)  # of the labeled, then the unlabeled
    predictions: list[Prediction] = field(default_factory=list)  # of the unlabeled examples


class Teacher:
    def __init__(self, model: CourseModel, runtime: Runtime, distributed: DistributedContext):
        self.weights_hash = hash_state_dict(model)
        self.model = model.set_runtime(runtime).optimize_for_inference()
        self.distributed = distributed

    def compute_targets(self, data: TaskData) -> TeacherTargets:
        task = self.model.tasks[data.task.name]
        targets = TeacherTargets(self.weights_hash)
        if has_soft_targets(data.task):
            items = data.task.encode_for_teacher(task, data.train.examples)
            rows, _ = self.load_outputs(task, Split(data.train.examples, items))
            targets.outputs.append(rows)
        if data.unlabeled:
            split = encode_split(task, data.unlabeled)
            rows, row_counts = self.load_outputs(task, split)
            targets.outputs.append(rows)
            outputs = torch.from_numpy(rows)
            summaries = task.summarize(outputs, FeatureBatch(outputs)).numpy()
            results = np.split(summaries, row_counts.cumsum()[:-1])
            targets.predictions = task.decode(split.examples, split.items, results)
        return targets

    def load_outputs(self, task: Task, split: Split) -> tuple[np.ndarray, np.ndarray]:
        """Return `compute_outputs`' result from the cache, to which it is added if it is missing."""
        key_fields = self.weights_hash, self.model.output_edits, task.spec, split.fingerprint
        key = compute_cache_key(self.model, task, split, repr(key_fields))
        path = get_cache_directory() / f"{key}.npy"
        result = None
        with suppress(OSError, ValueError, EOFError), path.open("rb") as file:
            result = np.load(file), np.load(file)
            os.utime(path)  # mark as recently used for trim_cache
        is_cached = all(self.distributed.all_gather_object(result is not None))
        if result and is_cached:
            return result
        result = self.compute_outputs(task, split)
        if get_local_rank() == 0:  # one copy per machine; a failed cache write is not an error
            with suppress(UserError), write_atomically(path) as temporary_path:
                save_arrays(temporary_path, result)
        return result

    def compute_outputs(self, task: Task, split: Split) -> tuple[np.ndarray, np.ndarray]:
        """Return the head's outputs [row_count, k] in item order, and each item's row count."""
        orders = list_pair_orders(task, split)
        forward = partial(self.model.forward_task, task.name)
        item_rows: list[Any] = [0] * len(split.items)
        with tqdm(
            desc=f"{task.name}: teacher",
            total=len(orders) * len(split.items),
            disable=None if self.distributed.is_main_process else True,
            leave=False,
        ) as bar:
            for order in orders:
                for outputs in iterate_outputs(self.model, task, order, forward, self.distributed):
                    for index, rows in zip(outputs.indices, outputs.split_by_item(), strict=True):
                        item_rows[index] = item_rows[index] + rows
                    bar.update(len(outputs.indices))
        return np.concatenate(item_rows) / len(orders), np.array(list(map(len, item_rows)))


def save_arrays(path: Path, arrays: Sequence[np.ndarray]) -> None:
    with path.open("wb") as file:
        for array in arrays:
            np.save(file, array)


def add_teacher_targets(
    data: list[TaskData],
    model_class: type[CourseModel],
    runtime: Runtime,
    distributed: DistributedContext,
) -> list[TaskData]:
    """Return `data` with the targets of --teacher, if any. One teacher is in memory at a time."""
    if not (paths := data[0].task.settings.teacher):
        return data
    students = select_students(data)
    assignments = {path: match_tasks(path, students) for path in expand_grid_directories(paths)}
    taught_names = {student.task.name for matches in assignments.values() for student in matches}
    for student in students:
        if student.task.name not in taught_names:
            raise UserError(
                f"no --teacher has the task {student.task.name}; add a run that has it, or remove "
                "it from --tasks"
            )
    targets: dict[str, list[TeacherTargets]] = defaultdict(list)
    for path, matches in assignments.items():
        teacher = Teacher(load_model(path, model_class), runtime, distributed)
        for student in matches:
            log.info(
                f"{student.task.name}: distilling {path}, with {len(student.unlabeled):,} "
                "unlabeled examples"
            )
            targets[student.task.name].append(teacher.compute_targets(student))
        del teacher
    return [
        replace(task_data, train=build_train_split(task_data, targets[task_data.task.name]))
        if task_data.task.name in targets
        else task_data
        for task_data in data
    ]


def has_soft_targets(task: Task) -> bool:
    return type(task).divergence is not Task.divergence and not task.self_supervised


def select_students(data: Sequence[TaskData]) -> list[TaskData]:
    """Return the tasks that a teacher can teach. Answer spans are taught only as labels."""
    students = []
    messages = []
    for task_data in data:
        task = task_data.task
        is_span_task = task.architecture == "ForQuestionAnswering"
        if task.target_type == "embedding" and task.spec.unlabeled:
            raise UserError(
                f"task {task.name}: an embedding task needs no labels; move its `unlabeled` "
                "sentences to `train`"
            )
        if has_soft_targets(task) or (is_span_task and task_data.unlabeled):
            students.append(task_data)
            continue
        message = f"task {task.name} (kind={task.spec.kind!r}) cannot be distilled"
        messages.append(f"{message} without `unlabeled` files" if is_span_task else message)
        if task.spec.unlabeled:
            raise UserError(f"{message}; remove its `unlabeled`")
    if not students:
        raise UserError(f"{messages[0]}; remove --teacher")
    for message in messages:
        log.info(f"{message}, so it trains on its own data alone")
    return students


def match_tasks(path: str, students: Sequence[TaskData]) -> list[TaskData]:
    """Return the `students` that the run at `path` has a task for."""
    specs = {spec.name: spec for spec in RunDirectory.open(path).specs}
    matches = [student for student in students if student.task.name in specs]
    if not matches:
        names = ", ".join(student.task.name for student in students)
        raise UserError(
            f"--teacher {path} has the tasks {', '.join(specs)}, and none of {names}; tasks are "
            "matched by name"
        )
    for student in matches:
        check_same_task(path, specs[student.task.name], student.task)
    return matches


def check_same_task(path: str, teacher_spec: TaskSpec, task: Task) -> None:
    def format_value(value: Any) -> str:
        return f"[{format_list(value, max_count=20)}]" if isinstance(value, tuple) else str(value)

    spec = task.spec
    descriptions = {"kind": "kind", "texts": "number of texts", "labels": "labels"}
    if task.target_type == "score" and spec.range and teacher_spec.range:
        descriptions["range"] = "range"
    for key, description in descriptions.items():
        teacher_value = getattr(teacher_spec, key)
        value = getattr(spec, key)
        if teacher_value != value:
            raise UserError(
                f"task {spec.name} has the {description} {format_value(value)}, but --teacher {path} "
                f"has {format_value(teacher_value)}; make the task file agree, or use another teacher"
            )


def build_train_split(data: TaskData, members: Sequence[TeacherTargets]) -> Split:
    """Append the unlabeled examples with the ensemble's labels, and attach its outputs."""
    task = data.task
    examples = list(data.train.examples)
    member_predictions = zip(*(member.predictions for member in members), strict=True)
    for example, predictions in zip(data.unlabeled, member_predictions, strict=True):
        examples.append(replace(example, label=get_label(task, task.combine(predictions))))
    split = encode_split(task, examples, training=True)
    if has_soft_targets(task):
        outputs = [np.concatenate(member.outputs) for member in members]
        split.items.teacher_outputs = task.combine_teacher_outputs(outputs, split.items)
    # It covers the teachers and not their labels, which may differ in rounding on another device.
    digest = hashlib.sha256(data.train.fingerprint.encode())
    digest.update(Split(data.unlabeled, split.items).fingerprint.encode())
    digest.update("".join(sorted(member.teacher_hash for member in members)).encode())
    split.fingerprint = digest.hexdigest()[:16]
    return split


def get_label(task: Task, prediction: Prediction) -> Any:
    """Return the `Example.label` that equals `prediction`."""
    match prediction:
        case {"answer": answer, "start": start}:
            return ((answer, start),) if answer else ()
        case {"tags": names} | {"labels": names}:
            return tuple(names)
        case {"label": label} | {"score": label}:
            return label
    raise UserError(
        f"task {task.name}: its predictions have no `label` or `score` to train on; remove `unlabeled`"
    )
