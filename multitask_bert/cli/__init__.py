"""The command line. Each command's module is imported on use, so that it starts quickly."""

import atexit
import gc
import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType

from multitask_bert.errors import UserError, translate_input_errors
from multitask_bert.files import escape_control_characters

COMMANDS = ("download", "evaluate", "predict", "embed", "search", "compare", "export", "submit")


def load_command(name: str) -> ModuleType:
    return import_module(f"{__name__}.{name}")


def skip_final_collection() -> None:
    """Collecting the objects that torch imports would delay the exit by a quarter of a second."""
    if "triton" not in sys.modules:  # whose bindings would report the objects as leaks
        gc.freeze()


@contextmanager
def exit_on_error() -> Iterator[None]:
    """Turn invalid input into one line and an exit status. Any other error keeps its traceback."""
    atexit.register(skip_final_collection)
    if isinstance(sys.stdout, io.TextIOWrapper):  # the same bytes in every locale
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        with translate_input_errors():
            yield
    except UserError as error:
        sys.exit(escape_control_characters(f"error: {error}"))
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # as in `predict ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
