"""Reads a finished run's stored dev and test predictions."""

import gc
import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pydantic_core import from_json

from datasets import Example
from multitask_bert.runs.directory import RunDirectory
from multitask_bert.tasks.base import Prediction


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Predictions have no reference cycles, and each collection would traverse all of them."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def parse_json_line(line: bytes) -> Any:
    try:
        return from_json(line)  # faster than json.loads, and rows share their keys
    except ValueError:  # it rejects a lone surrogate, which a text from JSON may have
        return json.loads(line)


def iterate_predictions(
    run: RunDirectory, split_name: str, task: str
) -> Iterator[tuple[Prediction, Example]]:
    with run.translate_read_errors(f"{split_name}/{task}.jsonl") as path, path.open("rb") as file:
        for row in map(parse_json_line, file):
            yield row["prediction"], Example(row["id"], tuple(row["texts"]), row["gold"])
