"""A corpus and its vectors in one Arrow file, which is mapped into memory rather than read."""

import contextlib
import dataclasses
import functools
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow
import xxhash

from mlm import files
from mlm.errors import UserError
from mlm.tasks.embed.vectors import Passages

FORMAT_VERSION = 2

_KEY, _CHECKSUM = b"mlm.index", b"mlm.checksum"
_TEXT = pyarrow.large_string()
_COLUMNS = dict.fromkeys(["id", "text", "fields"], _TEXT) | {
    "spans": pyarrow.list_(pyarrow.int32()),
    "vector": pyarrow.list_(pyarrow.float32()),
}
_SIZE_BYTES = 8  # Also Arrow's alignment.


@dataclasses.dataclass(frozen=True)
class Provenance:
    """What the vectors were made from."""

    model: str  # A fingerprint, as is the next. It is empty if there are no vectors.
    corpus: str
    size: int | None  # How many of a vector's dimensions were asked for.
    similarity: str = "cosine"  # For which the vectors have length 1; or "dot".
    prefix: str | None = None  # Format 1 has neither: they are those that the model stores.
    document_prefix: str | None = None
    passages: bool = False  # Otherwise a document has one vector, of its start.

    def embeds_as(self, other: "Provenance") -> bool:
        """Whether a document gets the same passages and vectors under both."""
        return dataclasses.replace(self, corpus=other.corpus, prefix=other.prefix) == other


class Entry(NamedTuple):
    id: str
    text: str
    fields: str  # The record's other columns, as a JSON object.
    spans: np.ndarray  # [passages, 2]: the characters at which each starts and ends.
    vectors: np.ndarray  # [passages, D]


def write_index(path: Path, provenance: Provenance, blocks: Iterable[Sequence[Entry]]) -> None:
    """The file replaces an older one only once it is whole."""
    with files.atomically(path) as draft, draft.open("wb") as file:
        _write(file, provenance, blocks)


def _write(file: Any, provenance: Provenance, blocks: Iterable[Sequence[Entry]]) -> None:
    notes = json.dumps({"format_version": FORMAT_VERSION, **dataclasses.asdict(provenance)})
    with pyarrow.ipc.new_file(file, schema := pyarrow.schema(_COLUMNS, {_KEY: notes})) as writer:
        for entries in blocks:
            *texts, spans, vectors = zip(*entries, strict=True)
            batch = pyarrow.record_batch([*texts, _lists(spans), _lists(vectors)], schema=schema)
            writer.write_batch(batch, custom_metadata={_CHECKSUM: _checksum(batch)})


def _lists(arrays: Sequence[np.ndarray]) -> pyarrow.ListArray:
    starts = np.cumsum([0, *(each.size for each in arrays)], dtype=np.int32)
    return pyarrow.ListArray.from_arrays(starts, np.concatenate(arrays, axis=None))


def _checksum(batch: pyarrow.RecordBatch) -> bytes:
    """Of the values alone, since Arrow may pad its buffers as it likes."""
    running = xxhash.xxh3_64(batch["vector"].values.to_numpy().data)
    for column in (each for each in batch.columns if each.type == _TEXT):
        _, offsets, data = column.buffers()
        running.update((ends := np.frombuffer(offsets, np.int64, len(batch) + 1)).data)
        running.update(memoryview(data)[: ends[-1]])
    if "spans" in batch.schema.names:
        for numbers in (batch["spans"].values, batch["spans"].offsets, batch["vector"].offsets):
            running.update(numbers.to_numpy().data)
    return running.hexdigest().encode()


def _checked_batches(reader: pyarrow.ipc.RecordBatchFileReader) -> Iterator[pyarrow.RecordBatch]:
    for number in range(reader.num_record_batches):
        batch, notes = reader.get_batch_with_custom_metadata(number)
        batch.validate(full=not notes)
        if notes and notes[_CHECKSUM] != _checksum(batch):
            raise ValueError(f"block {number} has changed")
        yield batch


def _mapped(path: Path) -> pyarrow.Buffer:
    with files.reading(path), pyarrow.memory_map(str(path)) as mapped:
        return mapped.read_buffer()


def _parse(content: pyarrow.Buffer, path: Path) -> tuple[Provenance, pyarrow.Table]:
    try:
        reader = pyarrow.ipc.open_file(content)
        notes = json.loads(reader.schema.metadata[_KEY])
        if (version := notes.pop("format_version")) > FORMAT_VERSION:
            raise UserError(
                f"{path} has format {version}, and this release reads {FORMAT_VERSION}; upgrade mlm."
            )
        return Provenance(**notes), pyarrow.Table.from_batches(_checked_batches(reader))
    except (pyarrow.ArrowException, OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(
            f"{path} is no index, or is damaged; remove it to have it made anew, or name another."
        ) from error


class Entries:
    """Documents by row or by text. In format 1 each is one passage, and has no other columns."""

    def __init__(self, table: pyarrow.Table) -> None:
        self._columns = dict(zip(table.column_names, table.columns, strict=True))

    def __len__(self) -> int:
        return len(self._columns["id"])

    def __getitem__(self, row: int) -> Entry:
        own = {name: column[row] for name, column in self._columns.items()}
        text, fields = own["text"].as_py(), own["fields"].as_py() if "fields" in own else "{}"
        spans = own["spans"].values.to_numpy() if "spans" in own else np.array([0, len(text)], np.int32)
        vectors = own["vector"].values.to_numpy().reshape(len(spans) // 2, -1)
        return Entry(own["id"].as_py(), text, fields, spans.reshape(-1, 2), vectors)

    def column(self, name: str) -> Iterator[str]:
        """Streams `id`, `text` or `fields`."""
        if name not in self._columns:
            return ("{}" for _ in range(len(self)))
        return (value for chunk in self._columns[name].chunks for value in chunk.to_pylist())

    def blocks(self) -> Iterator[Passages]:
        """The vectors in order, as views of the file."""
        for number, chunk in enumerate(self._columns["vector"].chunks):
            spans = self._columns["spans"].chunk(number) if "spans" in self._columns else None
            starts = np.arange(len(chunk) + 1) if spans is None else spans.offsets.to_numpy() // 2
            yield Passages(chunk.values.to_numpy().reshape(starts[-1], -1), starts[:-1])

    def with_text(self, text: str) -> Entry | None:
        digests, rows = self._by_digest
        place = min(int(digests.searchsorted(digest := np.uint64(_digest(text)))), len(rows) - 1)
        return entry if digests[place] == digest and (entry := self[rows[place]]).text == text else None

    @functools.cached_property
    def _by_digest(self) -> tuple[np.ndarray, np.ndarray]:
        digests = np.fromiter(map(_digest, self.column("text")), np.uint64, len(self))
        return digests[order := digests.argsort()], order


def _digest(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode())


class IndexFile(Entries):
    def __init__(self, path: Path) -> None:
        self.path = path
        self.provenance, table = _parse(_mapped(path), path)
        super().__init__(table)


class Journal:
    """What has been embedded for an index that is not written yet: small indexes, each behind its size."""

    def __init__(self, index: Path, provenance: Provenance) -> None:
        self.path, self._provenance = index.with_name(f".{index.name}.resume"), provenance

    def recover(self) -> Entries | None:
        """The blocks that are whole and still apply. The file is cut off behind them."""
        if not self.path.is_file():
            return None
        content, tables, end = _mapped(self.path), list[pyarrow.Table](), 0
        with contextlib.suppress(UserError):
            while size := int.from_bytes(content[end : end + _SIZE_BYTES].to_pybytes(), "little"):
                start = min(end + _SIZE_BYTES, len(content))
                provenance, table = _parse(content[start : min(start + size, len(content))], self.path)
                stop = start + size + -size % _SIZE_BYTES
                if stop > len(content) or not provenance.embeds_as(self._provenance):
                    break
                tables.append(table)
                end = stop
        with files.writing(self.path):
            os.truncate(self.path, end)
        return Entries(pyarrow.concat_tables(tables)) if tables else None

    def add(self, entries: Sequence[Entry]) -> None:
        _write(sink := pyarrow.BufferOutputStream(), self._provenance, [entries])
        block = sink.getvalue().to_pybytes()
        with files.writing(self.path), self.path.open("ab") as file:
            file.write(len(block).to_bytes(_SIZE_BYTES, "little") + block + bytes(-len(block) % _SIZE_BYTES))
