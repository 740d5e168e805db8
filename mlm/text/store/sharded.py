"""One long array that lies in several files."""

import io
import threading
import weakref
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mlm.errors import UserError

MAX_OPEN_FILES = 128


class ShardedArray:
    """Gives slices of the files' values as if they lay end to end. All but the last hold `shard_length`.

    Slices are read, not mapped: the page tables of a map that is read all over grow with its size.
    """

    def __init__(self, paths: Sequence[Path], dtype: str, length: int, shard_length: int) -> None:
        self.dtype = np.dtype(dtype)
        self._paths, self._length, self._shard_bytes = paths, length, shard_length * self.dtype.itemsize
        for number, path in enumerate(paths):
            expected = min(shard_length, length - number * shard_length) * self.dtype.itemsize
            if (size := path.stat().st_size) != expected:
                raise ValueError(f"{path.name} holds {size:,} bytes, not {expected:,}")
        self._files: dict[int, io.FileIO] = {}
        self._lock = threading.Lock()  # Batches are made on one thread while evaluation reads on another.
        weakref.finalize(self, _close_all, self._files)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, span: slice | int) -> np.ndarray:
        if not isinstance(span, slice):
            place = range(self._length)[span]
            return self[place : place + 1][0]
        start, stop, step = span.indices(self._length)
        assert step == 1, span
        at, end, data = start * self.dtype.itemsize, stop * self.dtype.itemsize, bytearray()
        while at + len(data) < end:
            number, offset = divmod(at + len(data), self._shard_bytes)
            data += self._read(number, offset, min(end - at - len(data), self._shard_bytes - offset))
        return np.frombuffer(data, self.dtype)

    def _read(self, number: int, offset: int, most: int) -> bytes:
        try:
            with self._lock:
                if number not in self._files:
                    if len(self._files) >= MAX_OPEN_FILES:
                        self._files.pop(next(iter(self._files))).close()
                    self._files[number] = io.FileIO(self._paths[number])
                self._files[number].seek(offset)
                if data := self._files[number].read(most):
                    return data
                raise OSError("it was cut short")
        except OSError as error:
            raise UserError(
                f"cannot read {self._paths[number]}: {error.strerror or error}. Run again to prepare it anew."
            ) from error


def _close_all(files: dict[int, io.FileIO]) -> None:
    for file in files.values():
        file.close()
