"""The exception type for invalid input, which a user can correct."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from base_bert import CheckpointError
from datasets import DataFormatError


class UserError(Exception):
    """Invalid input. The message is one line that names the cause and the fix."""


@contextmanager
def translate_input_errors() -> Iterator[None]:
    """Raise the errors of the top-level modules, which cannot import this one, as UserError."""
    try:
        yield
    except (CheckpointError, DataFormatError) as error:
        raise UserError(str(error)) from error


def format_suggestion(name: str, known_names: Iterable[str]) -> str:
    """Return the hint for a misspelled name: the closest known one, or else all of them."""
    names = list(known_names)
    matches = difflib.get_close_matches(name, names, n=1)
    return f"did you mean {matches[0]!r}?" if matches else f"choose from {', '.join(names)}"
