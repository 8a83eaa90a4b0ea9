"""The cache directory, its LRU eviction, and the files of cached features."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from multitask_bert.errors import UserError


class FeatureFile:
    """One split's cached features, in a memory-mapped .npy file that is written incrementally.

    Rows are in encoding order, so the file size gives the number that an interrupted run wrote.
    The file is opened once, so deleting it does not affect this run. Concurrent runs write the same
    rows in the same order, so they need no lock.
    """

    def __init__(self, path: Path, order: np.ndarray) -> None:
        self.path = path
        self.order = order  # the item index of each row
        self.row_indices = np.argsort(order)  # the row index of each item
        with self.translate_write_errors():
            path.parent.mkdir(parents=True, exist_ok=True)
            self.free_bytes = shutil.disk_usage(path.parent).free
            path.touch()  # this also marks it as recently used for trim_cache
            self.file = path.open("rb+")
        self.written_row_count = self.count_rows()

    def read_header(self) -> tuple[tuple[int, ...], np.dtype]:
        self.file.seek(0)
        np.lib.format.read_magic(self.file)
        shape, _, dtype = np.lib.format.read_array_header_1_0(self.file)
        return shape, dtype

    def count_rows(self) -> int:
        try:
            shape, dtype = self.read_header()
        except ValueError:  # a new file
            return 0
        data_bytes = os.fstat(self.file.fileno()).st_size - self.file.tell()
        return data_bytes // (shape[1] * dtype.itemsize)

    def open(self) -> None:
        with self.file:
            if self.count_rows() < len(self.order):  # another rank opened a different file
                raise UserError(f"{self.path} was deleted while the run started; use --resume")
            shape, dtype = self.read_header()
            self.rows = np.memmap(self.file, dtype, "r", self.file.tell(), shape)

    def __getitem__(self, item_indices: np.ndarray | slice) -> np.ndarray:
        return self.rows[self.row_indices[item_indices]]

    def write(self, batches: Iterator[tuple[np.ndarray, np.ndarray]]) -> None:
        """Append each batch, given as its item indices and their [item_count, feature_count] array."""
        with self.translate_write_errors():
            data_offset = 0
            for item_indices, features in batches:
                row_bytes = features[0].nbytes
                if not data_offset:
                    self.check_disk_space((len(self.order) - self.written_row_count) * row_bytes)
                    shape = len(self.order), features.shape[1]
                    header = {"descr": features.dtype.str, "fortran_order": False, "shape": shape}
                    self.file.seek(0)
                    np.lib.format.write_array_header_1_0(self.file, header)
                    data_offset = self.file.tell()
                self.file.seek(data_offset + self.row_indices[item_indices[0]] * row_bytes)
                self.file.write(np.ascontiguousarray(features).data)
                self.file.flush()
            os.fsync(self.file.fileno())

    @contextmanager
    def translate_write_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(
                f"cannot write {self.path}: {error.strerror}; free disk space, "
                "or set MULTITASK_BERT_CACHE"
            ) from None

    def check_disk_space(self, byte_count: int) -> None:
        if byte_count > self.free_bytes:
            raise UserError(
                f"{self.path.parent} needs {byte_count / 1e9:.1f} GB free for cached features; free disk "
                "space, set MULTITASK_BERT_CACHE to another directory, or use fewer examples"
            )


def get_cache_directory() -> Path:
    return Path(os.environ.get("MULTITASK_BERT_CACHE") or Path.home() / ".cache" / "multitask-bert")


def trim_cache(max_bytes: float) -> None:
    """Delete the least recently used files until the rest total at most `max_bytes`.

    A run that has a deleted file open can still use it.
    """
    total_bytes = 0
    with suppress(OSError):  # another run deleted the file, or Windows locks a mapped one
        cache_files = [
            path
            for path in get_cache_directory().iterdir()
            if re.fullmatch(r"[0-9a-f]{32}\.(npy|tokens|ends|faiss)", path.name)
        ]
        for path in sorted(cache_files, key=os.path.getmtime, reverse=True):
            total_bytes += path.stat().st_size
            if total_bytes > max_bytes:
                path.unlink()
