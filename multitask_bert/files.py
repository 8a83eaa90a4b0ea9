"""Paths, atomic writes, JSON formatting, and escaping for spreadsheets and terminals."""

import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from safetensors import SafetensorError

from multitask_bert.errors import UserError


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write. On success, it is synced to disk and renamed to `path`."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # Use a directory, because safetensors creates its own temporary files next to the target.
        with TemporaryDirectory(".partial", f".{path.name}.", path.parent) as temporary_directory:
            temporary_path = Path(temporary_directory, path.name)
            yield temporary_path
            # safetensors creates files with mode 0600. The mode of a new file is that of the probe.
            written_paths = list(filter(Path.is_file, Path(temporary_directory).rglob("*")))
            probe_path = Path(temporary_directory, f"{path.name}.mode")
            probe_path.touch()
            for written_path in written_paths:
                with written_path.open("rb+") as file:
                    os.fsync(file.fileno())
                shutil.copymode(path if path.is_file() else probe_path, written_path)
            temporary_path.replace(path)
    except (OSError, SafetensorError) as error:
        reason = getattr(error, "strerror", None) or error
        raise UserError(
            f"cannot write {path}: {reason}; free disk space or use another path"
        ) from error


def resolve_paths(paths: Iterable[str]) -> list[str]:
    return [str(Path(path).resolve()) for path in paths]


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(text.encode(errors="backslashreplace"))


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def format_json_line(value: Any) -> str:
    """json.dumps escapes the control characters below U+0020. This also escapes the others."""
    text = json.dumps(value, ensure_ascii=False)
    return re.sub("[\x7f-\x9f]", lambda match: f"\\u{ord(match[0]):04x}", text) + "\n"


def escape_control_characters(text: str) -> str:
    """Return `text` as one line that a terminal displays, and does not interpret."""
    return re.sub("[\x00-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)


def escape_csv_formula(text: str) -> str:
    """Prefix `text` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r"))
    return "'" + text if is_formula and not re.fullmatch(r"[+-]?\d+(\.\d+)?", text) else text
