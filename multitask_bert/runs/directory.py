"""A run's directory. docs/runs.md describes its files; none of them is a pickle."""

import json
import os
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from base_bert import LazyStateDict
from multitask_bert.config import Settings
from multitask_bert.errors import UserError
from multitask_bert.files import format_json_line, write_atomically, write_json, write_text
from multitask_bert.runs.migration import (
    FORMAT,
    migrate_manifest,
    migrate_tensor_name,
    migrate_trainer_state,
)
from multitask_bert.tasks.spec import SPLITS, TaskSpec

MANIFEST = "run.json"
WEIGHTS = "model.safetensors"
STATE = "state.safetensors"
HISTORY = "history.jsonl"
METRICS = "metrics.json"
LOG = "log.txt"
CONFIG = "config.toml"
DATA = "data"  # a directory, with the data that `train` received in memory
LOCK = ".lock"


class RunDirectory:
    """Only one rank opens the directory as writable. On the others, the write methods are no-ops."""

    def __init__(self, directory: Path, is_writable: bool = False) -> None:
        self.path = directory
        self.is_writable = is_writable

    @classmethod
    def open(cls, directory: str | Path) -> Self:
        if not isinstance(directory, str | os.PathLike):
            raise UserError(f"a run must be a path, got {directory!r:.60}")
        if not (Path(directory) / MANIFEST).is_file():
            member = min(Path(directory).glob(f"*/{MANIFEST}"), default=None)
            hint = f"name one of its runs, such as {member.parent}" if member else "check the path"
            raise UserError(f"{directory} is not a run's directory (it has no {MANIFEST}); {hint}")
        run = cls(Path(directory))
        with run.translate_read_errors(MANIFEST):
            if (version := run.manifest["format"]) > FORMAT:
                raise UserError(
                    f"{directory} has format {version}, newer than {FORMAT}; upgrade multitask-bert"
                )
        return run

    @staticmethod
    def create_directory(requested_path: str | None, label: str) -> Path:
        """Create `requested_path`, or by default a new runs/TIMESTAMP-`label` directory."""
        try:
            if requested_path:
                Path(requested_path).mkdir(parents=True, exist_ok=True)
                return Path(requested_path)
            stem = f"{time.strftime('%Y%m%d-%H%M%S')}-{label}"
            for attempt in count(1):
                directory = Path("runs", stem if attempt == 1 else f"{stem}-{attempt}")
                directory.parent.mkdir(exist_ok=True)
                try:
                    directory.mkdir()
                    break
                except FileExistsError:
                    continue
        except OSError as error:
            raise UserError(
                f"cannot create {error.filename}: {error.strerror}; choose another --run_dir"
            ) from None
        return directory

    @contextmanager
    def acquire_lock(self, require_empty: bool) -> Iterator[None]:
        """Lock the directory exclusively. The OS releases the lock even if the process is killed."""
        if not self.is_writable:
            yield
            return
        try:
            lock = FileLock(self.path / LOCK).acquire(timeout=0)
        except Timeout:
            raise UserError(
                f"another run is using {self.path}; wait, or choose another --run_dir"
            ) from None
        except OSError as error:
            raise UserError(
                f"cannot write in {self.path}: {error.strerror}; choose another --run_dir"
            ) from None
        with lock:
            temporary_paths = list(self.path.rglob(".*.partial"))
            if require_empty and set(self.path.iterdir()) - {self.path / LOCK, *temporary_paths}:
                raise UserError(
                    f"{self.path} is not empty; choose another --run_dir, or continue a run with --resume"
                )
            for temporary_path in temporary_paths:
                shutil.rmtree(temporary_path)
            yield

    @contextmanager
    def translate_read_errors(self, file_name: str) -> Iterator[Path]:
        try:
            yield self.path / file_name
        except FileNotFoundError:
            raise UserError(
                f"{self.path} has no {file_name} yet; finish it with --resume {self.path}"
            ) from None
        except (OSError, ValueError, KeyError, TypeError, SafetensorError) as error:
            raise UserError(
                f"{self.path / file_name} is corrupt ({error}); restore it or train again"
            ) from None

    def read_json(self, file_name: str) -> Any:
        with self.translate_read_errors(file_name) as path:
            return json.loads(path.read_bytes())

    def read_jsonl(self, file_name: str) -> list[Any]:
        with self.translate_read_errors(file_name) as path:
            return [json.loads(line) for line in path.read_bytes().splitlines()]

    @property
    def manifest(self) -> dict[str, Any]:
        with self.translate_read_errors(MANIFEST):
            manifest = migrate_manifest(self.read_json(MANIFEST))
            if saved_directory := manifest["directory"]:
                for spec in manifest["tasks"]:
                    for split in SPLITS:
                        spec[split] = [self.relocate(file, saved_directory) for file in spec[split]]
                manifest["base_model"] = self.relocate(manifest["base_model"], saved_directory)
            return manifest

    def relocate(self, saved_path: str, saved_directory: str) -> str:
        """Return `saved_path` or, if it moved with the run from `saved_directory`, its new path."""
        if Path(saved_path).is_absolute() and not Path(saved_path).exists():
            moved_path = (self.path / os.path.relpath(saved_path, saved_directory)).resolve()
            if moved_path.exists():
                return str(moved_path)
        return saved_path

    @property
    def settings(self) -> Settings:
        with self.translate_read_errors(MANIFEST):
            return Settings(**self.manifest["settings"])

    @property
    def specs(self) -> list[TaskSpec]:
        with self.translate_read_errors(MANIFEST):
            return [TaskSpec.from_json(spec) for spec in self.manifest["tasks"]]

    @property
    def is_finished(self) -> bool:
        return (self.path / METRICS).exists()

    def write_text(self, file_name: str, text: str) -> None:
        if self.is_writable:
            write_text(self.path / file_name, text)

    def write_manifest(self, manifest: dict[str, Any]) -> None:
        if self.is_writable:
            directory = {"directory": str(self.path.resolve())}
            write_json(self.path / MANIFEST, {"format": FORMAT} | manifest | directory)

    def check_space(self, weights: Mapping[str, Tensor]) -> None:
        # The best weights, and the state with Adam's two moments, twice while it is replaced.
        required_bytes = 7 * sum(tensor.nbytes for tensor in weights.values())
        required_bytes -= sum(path.stat().st_size for path in self.path.glob("*.safetensors"))
        free_bytes = shutil.disk_usage(self.path).free
        if required_bytes > free_bytes:
            raise UserError(
                f"{self.path} requires {required_bytes / 1e9:.1f} GB free but has {free_bytes / 1e9:.1f} GB; "
                "free disk space or choose another --run_dir"
            )

    def save_tensors(self, file_name: str, tensors: Mapping[str, Tensor], metadata: Any) -> None:
        if self.is_writable:
            with write_atomically(self.path / file_name) as temporary_path:
                save_file(
                    {key: tensor.detach() for key, tensor in tensors.items()},
                    temporary_path,
                    {"note": json.dumps(metadata), "format": str(FORMAT)},
                )

    def read_metadata(self, file_name: str) -> Any:
        if not (self.path / file_name).exists():
            return None
        with self.translate_read_errors(file_name) as path, safe_open(path, "pt") as file:
            return json.loads(file.metadata()["note"])

    def open_tensors(self, file_name: str) -> tuple[Mapping[str, Tensor], int]:
        """Return a file's tensors under their current names, and the file's own format.

        That may be older than run.json's, if an earlier release started the run.
        """
        with self.translate_read_errors(file_name) as path:
            with safe_open(path, "pt") as file:
                version = int((file.metadata() or {}).get("format", 1))
                stored_names = set(file.keys())
            tensors = LazyStateDict(
                path, lambda key: migrate_tensor_name(key, version, stored_names)
            )
        return tensors, version

    def open_weights(self) -> Mapping[str, Tensor]:
        return self.open_tensors(WEIGHTS)[0]

    def load_state(self) -> tuple[Mapping[str, Tensor], dict[str, Any]] | None:
        if not (trainer_state := self.read_metadata(STATE)):
            return None
        tensors, version = self.open_tensors(STATE)
        return tensors, migrate_trainer_state(trainer_state, version)

    def append_history(self, records: list[dict[str, Any]]) -> int:
        """Return the history's new size in bytes."""
        if not self.is_writable:
            return 0
        try:
            with (self.path / HISTORY).open("ab") as file:
                file.write("".join(map(format_json_line, records)).encode())
                return file.tell()
        except OSError as error:
            raise UserError(
                f"cannot write in {self.path}: {error.strerror}; free disk space"
            ) from None

    def truncate_history(self, byte_count: int) -> None:
        """Discard the records after the last checkpoint, as a resumed run repeats those steps."""
        path = self.path / HISTORY
        if self.is_writable and path.exists():
            os.truncate(path, min(byte_count, path.stat().st_size))

    def write_metrics(self, metrics: dict[str, Any]) -> None:
        if self.is_writable:
            write_json(self.path / METRICS, metrics)
            (self.path / STATE).unlink(missing_ok=True)
