"""The rows of a Parquet file. A column is read only once a value of it is asked for."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from mlm.errors import UserError
from mlm.text.readers.sources import size_of
from mlm.text.readers.streams import ReadStats, reading

_BATCH_BYTES = 1 << 22


@contextlib.contextmanager
def open_parquet(path: Path, metadata: Any = None) -> Iterator[Any]:
    """Opens a Parquet file, whose footer is not parsed again if its `metadata` is given."""
    import pyarrow.parquet  # Slow to import, and most corpora do without it.

    # Given a URL, Arrow would reach the bucket with a client and credentials of its own.
    with reading(path), path.open("rb") as source:
        try:
            # With a buffer, a row group is read page by page and not whole.
            yield pyarrow.parquet.ParquetFile(
                source, metadata=metadata, buffer_size=1 << 20, pre_buffer=False
            )
        except (pyarrow.ArrowException, UnicodeDecodeError) as error:
            raise UserError(
                f"{path} is damaged, cut short or not Parquet ({error}); get a fresh copy."
            ) from error


def parquet_rows(path: Path, stats: ReadStats) -> Iterator[Mapping[str, Any]]:
    """Streams the rows of a file."""
    import pyarrow.types

    with open_parquet(path) as file:
        schema, metadata = file.schema_arrow, file.metadata
    size, before, rows = size_of(path), stats.bytes_read, metadata.num_rows
    batch_rows = min(1024, 1 + _BATCH_BYTES * rows // size)
    columns = {name: _Column(path, metadata, name, batch_rows) for name in schema.names}
    scalars = {field.name for field in schema if pyarrow.types.is_primitive(field.type)}
    for number in range(rows):
        stats.bytes_read = before + size * (number + 1) // rows
        yield ParquetRow(columns, scalars, number)


class _Column:
    """Holds one batch of values. Rows are asked for in order, but for a look at the first few."""

    def __init__(self, path: Path, metadata: Any, name: str, batch_rows: int) -> None:
        self._path, self._metadata, self._name, self._batch_rows = path, metadata, name, batch_rows
        self._batches, self._first, self._values = self._read(), 0, list[Any]()

    def __getitem__(self, row: int) -> Any:
        if row < self._first:
            self._batches, self._first, self._values = self._read(), 0, []
        while row >= self._first + len(self._values):
            self._first, self._values = self._first + len(self._values), next(self._batches)
        return self._values[row - self._first]

    def _read(self) -> Iterator[list[Any]]:
        with open_parquet(self._path, self._metadata) as file:
            for batch in file.iter_batches(self._batch_rows, columns=[self._name], use_threads=False):
                try:
                    values = batch.column(self._name).to_pylist()
                except (ValueError, OverflowError) as error:  # A time that Python cannot hold is no text.
                    if isinstance(error, UnicodeError):
                        raise
                    values = [b""] * len(batch)
                yield values


class ParquetRow(Mapping[str, Any]):
    def __init__(self, columns: dict[str, _Column], scalars: set[str], number: int) -> None:
        self._columns, self.scalars, self._number = columns, scalars, number

    def __getitem__(self, name: str) -> Any:
        return self._columns[name][self._number]

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)
