"""Logging to the terminal, without breaking the progress bar, and to the run's log file."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

from tqdm import tqdm

from multitask_bert.files import escape_control_characters


class LogHandler(logging.Handler):
    def __init__(self, stream: TextIO) -> None:
        super().__init__()
        self.stream = stream
        self.pending_lines: list[str] = []  # not yet written to `path`
        self.path: Path | None = None  # set once the run has a directory

    def emit(self, record: logging.LogRecord) -> None:
        line = escape_control_characters(record.getMessage())
        tqdm.write(line, self.stream)
        self.stream.flush()
        self.pending_lines.append(line + "\n")
        if self.path:
            with suppress(OSError), self.path.open("a", encoding="utf-8", errors="replace") as file:
                file.writelines(self.pending_lines)
                self.pending_lines.clear()


@contextmanager
def configure_logging(stream: TextIO | None = None, quiet: bool = False) -> Iterator[LogHandler]:
    handler = LogHandler(stream or sys.stdout)
    logger = logging.getLogger("multitask_bert")
    logger.setLevel(logging.ERROR if quiet else logging.INFO)
    logger.propagate = False
    logger.addHandler(handler)
    try:
        yield handler
    finally:
        logger.removeHandler(handler)
        logger.setLevel(logging.NOTSET)
        logger.propagate = True
