"""Predicts with a finished run, a Hugging Face checkpoint, an ONNX export, or an ensemble of them."""

import json
import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from pydantic import PositiveInt
from tqdm import tqdm

from datasets import Example
from multitask_bert.backends.device import Runtime
from multitask_bert.config import Precision, Settings
from multitask_bert.course_model import CourseModel
from multitask_bert.data.records import is_records
from multitask_bert.errors import UserError, format_suggestion, translate_input_errors
from multitask_bert.inference.batches import predict_splits
from multitask_bert.inference.columns import PassedColumns, merge_cells
from multitask_bert.inference.inputs import check_signature, open_as_file, parse_input
from multitask_bert.inference.onnx_model import OnnxModel, is_onnx_export
from multitask_bert.inference.selection import (
    build_examples,
    iterate_chunks,
    open_readers,
    select_labeled_tasks,
)
from multitask_bert.inference.shared_pass import InferenceModel, share_tokenization
from multitask_bert.runs.ensemble import expand_grid_directories
from multitask_bert.runs.loading import load_model
from multitask_bert.runs.predictions import pause_garbage_collection
from multitask_bert.tasks.base import Prediction, Scores, Task
from multitask_bert.tasks.splits import Split, encode_inputs, encode_split, load_dev_split
from multitask_bert.validation import validate_value

log = logging.getLogger(__name__)
CHUNK_SIZE = 8192  # examples that are sorted by length and held in memory together


def select_task(tasks: Mapping[str, Task], name: str | None) -> Task:
    if name is None and len(tasks) > 1:
        raise UserError(
            f"the model has {len(tasks)} tasks; name one of {', '.join(tasks)} with --task"
        )
    if not isinstance(name, str | None):
        raise UserError(f"task cannot be {name!r:.60}; name one of {', '.join(tasks)}")
    if name is not None and name not in tasks:
        raise UserError(f"this model has no task {name!r}; {format_suggestion(name, tasks)}")
    return tasks[name or next(iter(tasks))]


def check_onnx_settings(name: str | Path, settings: Settings) -> None:
    if settings.device not in ("auto", "cpu") or settings.precision not in ("auto", "fp32"):
        raise UserError(
            f"{name} runs on the CPU in the precision of its export; remove --device and --precision"
        )


class Predictor:
    """Predictions and scores from one run, or from an ensemble of several."""

    @check_signature
    @translate_input_errors()
    @torch.inference_mode(False)  # inference tensors have no version counter
    def __init__(
        self,
        *runs: str | Path,
        model_class: type[CourseModel],
        device: str = "auto",
        precision: Precision = "auto",
        encoding: str | None = None,
        pair_orders: str | None = None,
        model: str | Path | None = None,
    ) -> None:
        if not runs or not all(isinstance(run, str | os.PathLike) for run in runs):
            raise UserError(
                f"runs must be one or more paths, got {runs!r:.60}; pass each as a separate "
                'argument: Predictor("runs/a", "runs/b")'
            )
        if not (isinstance(model_class, type) and issubclass(model_class, CourseModel)):
            raise UserError(f"model_class must derive from MultitaskBERT, got {model_class!r:.60}")
        if not isinstance(model, str | Path | None):
            raise UserError(f"model must be a hub name or a path, got {model!r:.60}")
        runs = tuple(expand_grid_directories(os.fspath(run) for run in runs))
        settings = Settings(device=device, precision=precision)
        if all(map(is_onnx_export, runs)):
            check_onnx_settings(runs[0], settings)
        runtime = Runtime.from_settings(settings)
        self.models: list[InferenceModel] = []
        for run in runs:
            if is_onnx_export(run):
                self.models.append(OnnxModel(run, encoding, pair_orders))
            else:
                loaded = load_model(run, model_class, encoding, pair_orders, base_model=model)
                self.models.append(loaded.set_runtime(runtime).optimize_for_inference())
        self.tasks: dict[str, Task] = {}
        self.encodings: dict[str, str | None] = {}  # by file, the --encoding of its run
        for run, member in zip(runs, self.models, strict=True):
            for name, task in member.tasks.items():
                for file in task.spec.train + task.spec.dev:
                    self.encodings[file] = member.settings.encoding
                first_spec = self.tasks.setdefault(name, task).spec
                if (first_spec.kind, first_spec.labels) != (task.spec.kind, task.spec.labels):
                    raise UserError(
                        f"task {name} has a different kind or other labels in {run} than in "
                        f"{runs[0]}; remove one of these runs"
                    )

    def get_task(self, name: str | None = None) -> Task:
        return select_task(self.tasks, name)

    def copy_task(self, name: str, new_name: str) -> None:
        """Add a task `new_name` that shares the heads of task `name`."""
        for model in self.models:
            if name in model.tasks:
                task = model.tasks[new_name] = copy(model.tasks[name])
                task.name = new_name
                if isinstance(model, OnnxModel):
                    model.output_names[new_name] = model.output_names[name]
                else:
                    model.heads.add_module(f"task_{new_name}", model.get_head(name))
                self.tasks.setdefault(new_name, task)

    def list_tasks(self, name: str | None) -> list[Task]:
        return list(self.tasks.values()) if name is None else [self.get_task(name)]

    @check_signature
    def predict(
        self, inputs: Any, task: str | None = None, columns: str | Sequence[str] = ()
    ) -> list[Prediction]:
        """Return one prediction per input.

        Args:
            inputs: Texts, pairs of texts, or questions with their passages. A DataFrame or a list
                of dicts is read as `predict_file` reads a table.
            task: By default, a model with several tasks gives {task: prediction} for each task that
                accepts the inputs.
            columns: The table's columns to copy into each prediction.
        """
        if not is_records(inputs):
            if isinstance(inputs, str | bytes | Mapping) or not isinstance(inputs, Iterable):
                raise UserError(
                    f"inputs must be a list, got {type(inputs).__name__}; wrap it in a list"
                )
            inputs = list(inputs)
        tasks = self.list_tasks(task)
        if len(inputs) == 0:
            return []
        if is_records(inputs):
            return list(self.predict_file(inputs, task, columns))
        if columns:
            raise UserError(f"columns={columns!r:.60} requires a table as the input, but got texts")
        texts = [parse_input(value, index) for index, value in enumerate(inputs)]
        examples = build_examples(tasks, texts)
        predictions = []
        for start in range(0, len(texts), CHUNK_SIZE):
            chunk = {name: values[start : start + CHUNK_SIZE] for name, values in examples.items()}
            predictions += self.predict_chunk(chunk, is_nested=len(tasks) > 1)
        return predictions

    @check_signature
    def predict_file(
        self, path: Any, task: str | None = None, columns: str | Sequence[str] = ()
    ) -> Iterator[Prediction]:
        """Yield each example's ids, `columns` and prediction, in file order. See `predict`."""
        tasks = self.list_tasks(task)
        names = [columns] if isinstance(columns, str) else columns
        if not isinstance(names, Iterable):
            raise UserError(f"columns must be a list of column names, got {columns!r:.60}")
        with open_as_file(path) as file:
            readers = open_readers(tasks, file)
            if not readers[0].first_examples:
                return
            first_task = readers[0].tasks[0]
            first_example = readers[0].first_examples[0]
            passed_columns = PassedColumns(file, list(map(str, names)), first_task, first_example)
            for chunk in iterate_chunks(readers, file, CHUNK_SIZE):
                cells = map(passed_columns.read_cells, chunk[first_task.name])
                yield from map(merge_cells, cells, self.predict_chunk(chunk, len(tasks) > 1))

    @check_signature
    @translate_input_errors()
    def evaluate(
        self, path: Any = None, task: str | None = None, max_examples: int | None = None
    ) -> Scores:
        """Return the scores on labeled data, or by default on the task's dev data.

        Args:
            path: A file, a DataFrame or a list of dicts.
            task: By default, a model with several tasks gives {task: scores} for each task that
                the data has labels for.
            max_examples: The size of a fixed sample to score.
        """
        tasks = self.list_tasks(task)
        max_examples = validate_value("max_examples", max_examples, PositiveInt | None)
        with nullcontext() if path is None else open_as_file(path) as file:
            if len(tasks) == 1:
                return self.evaluate_task(tasks[0], file, max_examples)
            if file:
                tasks = self.find_labeled_tasks(file)
            return {member.name: self.evaluate_task(member, file, max_examples) for member in tasks}

    def find_labeled_tasks(self, path: Path) -> list[Task]:
        readers = [self.make_reader(task, [str(path)]) for task in self.tasks.values()]
        return [self.tasks[reader.name] for reader in select_labeled_tasks(readers, path)]

    def evaluate_task(self, task: Task, path: Path | None, max_examples: int | None) -> Scores:
        files = [str(path)] if path else task.spec.dev
        model, *other_models = [model for model in self.models if task.name in model.tasks]
        if not files:
            warn_of_dev_overlap(task, [other.tasks[task.name] for other in other_models])
        members = model.run_tasks if isinstance(model, OnnxModel) else model.tasks.values()
        run_tasks = [self.make_reader(member, member.spec.train) for member in members]
        reader = self.make_reader(task, files or task.spec.train)
        split = load_dev_split(reader, files, max_examples, run_tasks)
        predictions = self.predict_split(split, task, show_progress=True)
        return task.compute_scores(predictions, split.examples)

    def make_reader(self, task: Task, files: Sequence[str]) -> Task:
        """Return a copy of `task` that reads `files` in the encoding that their run used."""
        reader = copy(task)
        for file in files:
            encoding = reader.settings.encoding or self.encodings.get(file)
            reader.settings = replace(reader.settings, encoding=encoding)
        return reader

    def predict_chunk(
        self, examples: Mapping[str, Sequence[Example]], is_nested: bool
    ) -> list[Prediction]:
        """`examples` has the same rows for each task. If `is_nested`, a row is {task: prediction}."""
        tasks = share_tokenization(task for task in self.tasks.values() if task.name in examples)
        with pause_garbage_collection():
            splits = {name: encode_inputs(task, examples[name]) for name, task in tasks.items()}
        predictions = self.predict_splits(splits)
        if not is_nested:
            return predictions.popitem()[1]
        rows = zip(*predictions.values(), strict=True)
        with pause_garbage_collection():
            return [dict(zip(predictions, row, strict=True)) for row in rows]

    def predict_split(
        self, split: Split, task: Task, show_progress: bool = False
    ) -> list[Prediction]:
        return self.predict_splits({task.name: split}, show_progress)[task.name]

    def predict_splits(
        self, splits: Mapping[str, Split], show_progress: bool = False
    ) -> dict[str, list[Prediction]]:
        """Return each task's predictions, combined over the models that have the task."""
        members: dict[str, list[list[Prediction]]] = {name: [] for name in splits}
        for model in self.models:
            tasks = share_tokenization(model.tasks[name] for name in splits if name in model.tasks)
            task_splits = []
            for name, task in tasks.items():
                split = splits[name]
                if model.tasks[name] is not self.tasks[name]:  # its tokenizer may differ
                    split = encode_split(task, split.examples)
                task_splits.append((task, split))
            with tqdm(
                desc=", ".join(splits),
                total=sum(len(split.items) for _, split in task_splits),
                disable=None if show_progress else True,
                leave=False,
            ) as bar:
                results = predict_splits(
                    model, task_splits, on_batch_end=lambda _, indices: bar.update(len(indices))
                )
            for name, predictions in results.items():
                members[name].append(predictions)
        return {name: combine_members(self.tasks[name], members[name]) for name in splits}


def warn_of_dev_overlap(task: Task, other_members: Sequence[Task]) -> None:
    """Warn if another member may have trained on the examples that `task` held out."""

    def read_held_out_ids(member: Task) -> set[str] | None:
        if not member.held_out_file:
            return None
        return {json.loads(line)["id"] for line in member.held_out_file.read_bytes().splitlines()}

    for member in other_members:
        if set(member.spec.train) & set(task.spec.train) and (
            member.spec.dev or read_held_out_ids(member) != read_held_out_ids(task)
        ):
            log.warning(
                f"warning: the runs did not all hold out the same examples of task {task.name}, so "
                "the ensemble's score may include training data; use --input with other data"
            )
            return


def combine_members(task: Task, members: Sequence[list[Prediction]]) -> list[Prediction]:
    if len(members) == 1:
        return members[0]
    return list(map(task.combine, zip(*members, strict=True)))
