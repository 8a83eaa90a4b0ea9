"""In-memory data as files, of which each run keeps a copy, so that it resumes and evaluates."""

import hashlib
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from multitask_bert.data.records import is_records, write_records
from multitask_bert.errors import UserError
from multitask_bert.files import resolve_paths, write_atomically
from multitask_bert.runs.directory import DATA, RunDirectory
from multitask_bert.tasks.spec import SPLITS, TaskSpec

FILE_KEYS = (*SPLITS, "unlabeled")
FILE_NAME_PATTERN = re.compile(r"records-[0-9a-f]{16}\.jsonl")


def identify_files(paths: Iterable[str]) -> list[str]:
    """Return each file's absolute path or, for any copy of in-memory data, its content's name."""
    return [
        Path(path).name if FILE_NAME_PATTERN.fullmatch(Path(path).name) else path
        for path in resolve_paths(paths)
    ]


@dataclass
class SavedData:
    """The files that hold in-memory data. They are named by content, so equal data has one file."""

    directory: Path | None = None  # a temporary one
    paths: dict[int, str] = field(default_factory=dict)  # by the id of the in-memory table

    def save(self, value: Any) -> Any:
        """Return `value`, with a path in place of each in-memory table in it."""
        if is_records(value):
            if id(value) not in self.paths:
                self.paths[id(value)] = str(self.write_file(value))
            return self.paths[id(value)]
        if isinstance(value, Mapping):
            return {key: self.save(item) for key, item in value.items()}
        return [self.save(item) for item in value] if isinstance(value, list | tuple) else value

    def write_file(self, records: Any) -> Path:
        assert self.directory
        path = self.directory / "records.jsonl"
        write_records(records, path)
        with path.open("rb") as file:
            name = f"records-{hashlib.file_digest(file, 'sha256').hexdigest()[:16]}.jsonl"
        return path.replace(self.directory / name)

    def relocate_path(self, text: str, run_directory: Path = Path()) -> str:
        """Replace the files' paths in `text` with those of their copies in `run_directory`."""
        for path in set(self.paths.values()):
            text = text.replace(path, (run_directory / DATA / Path(path).name).as_posix())
        return text

    def relocate_spec(self, spec: TaskSpec, run_directory: Path = Path()) -> TaskSpec:
        paths: dict[str, Any] = {
            key: tuple(self.relocate_path(file, run_directory) for file in getattr(spec, key))
            for key in FILE_KEYS
        }
        return replace(spec, **paths)

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Do not name the temporary files, which no longer exist when the error is read."""
        try:
            yield
        except UserError as error:
            message = str(error)
            for path in self.paths.values():
                message = message.replace(f"{path}, line", "the in-memory data, row")
                message = message.replace(path, "the in-memory data")
            error.args = (message,)
            raise

    def copy_files(self, run: RunDirectory) -> None:
        for path in set(self.paths.values()) if run.is_writable else ():
            with write_atomically(run.path / DATA / Path(path).name) as temporary_path:
                shutil.copyfile(path, temporary_path)
