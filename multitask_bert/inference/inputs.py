"""Checks and converts the arguments that Python callers pass."""

import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, ParamSpec, TypeVar

import numpy as np

from multitask_bert.data.records import is_records, write_records
from multitask_bert.errors import UserError, format_suggestion, translate_input_errors

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def check_signature(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Raise UserError, and not TypeError, for an unknown, missing or extra argument of a method."""
    signature = inspect.signature(function)
    known_names = list(signature.parameters)[1:]
    name = function.__qualname__.removesuffix(".__init__")

    @wraps(function)
    def call_checked(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        for key in kwargs:
            if key not in known_names:
                suggestion = format_suggestion(key, known_names)
                raise UserError(f"{name} has no parameter {key!r}; {suggestion}")
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            raise UserError(f"{name}: {error}; it takes {', '.join(known_names)}") from None
        return function(*args, **kwargs)

    return call_checked


def parse_input(value: Any, index: int) -> list[str]:
    if isinstance(value, str):
        return [value]
    is_sequence = isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim)
    if not is_sequence or not all(isinstance(text, str) for text in value):
        raise UserError(
            f"input {index} is {value!r:.60}; expected a string, or a tuple or list of strings"
        )
    return list(value)


@contextmanager
def open_as_file(data: Any) -> Iterator[Path]:
    """Yield the path `data`, or a temporary file with the rows of a DataFrame or a list of dicts."""
    if isinstance(data, str | os.PathLike):
        with translate_input_errors():
            yield Path(data)
        return
    if not is_records(data):
        raise UserError(f"expected a path, a DataFrame or a list of dicts, got {data!r:.60}")
    with TemporaryDirectory() as directory:
        path = Path(directory, "rows.jsonl")
        write_records(data, path)
        try:
            with translate_input_errors():
                yield path
        except UserError as error:
            message = str(error).replace(f"{path}, line 1: no ", f"{path}: no ")
            message = message.replace(f"{path}, line", f"{path}, row")
            raise UserError(message.replace(str(path), "the input")) from None
