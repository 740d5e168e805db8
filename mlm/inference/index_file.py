"""A corpus and its vectors in one Arrow file, which is mapped into memory rather than read."""

import dataclasses
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow
import xxhash

from mlm import files
from mlm.errors import UserError
from mlm.text.readers.examples import Document

FORMAT_VERSION = 1

_KEY, _CHECKSUM = b"mlm.index", b"mlm.checksum"


@dataclasses.dataclass(frozen=True)
class Provenance:
    """What the vectors were made from."""

    model: str  # A fingerprint, as is the next.
    corpus: str
    size: int | None  # How many of a vector's dimensions were asked for.
    similarity: str = "cosine"  # For which the vectors have length 1; or "dot".


def write_index(
    path: Path, provenance: Provenance, blocks: Iterable[tuple[Sequence[Document], np.ndarray]]
) -> None:
    """Takes documents with their vectors, [N, D]. The file replaces an older one only once it is whole."""
    notes = json.dumps({"format_version": FORMAT_VERSION, **dataclasses.asdict(provenance)})
    text, vector = pyarrow.large_string(), pyarrow.list_(pyarrow.float32())
    schema = pyarrow.schema({"id": text, "text": text, "vector": vector}, {_KEY: notes})
    with (
        files.atomically(path) as draft,
        draft.open("wb") as file,
        pyarrow.ipc.new_file(file, schema) as writer,
    ):
        for documents, vectors in blocks:
            starts = np.arange(0, vectors.size + 1, vectors.shape[1], dtype=np.int32)
            column = pyarrow.ListArray.from_arrays(starts, vectors.astype(np.float32).ravel())
            batch = pyarrow.record_batch([*zip(*documents, strict=True), column], schema=schema)
            writer.write_batch(batch, custom_metadata={_CHECKSUM: _checksum(batch)})


def _checksum(batch: pyarrow.RecordBatch) -> bytes:
    """Of the values alone, since Arrow may pad its buffers as it likes."""
    running = xxhash.xxh3_64(batch["vector"].values.to_numpy().data)
    for column in Document._fields:
        _, offsets, data = batch[column].buffers()
        running.update((ends := np.frombuffer(offsets, np.int64, len(batch) + 1)).data)
        running.update(memoryview(data)[: ends[-1]])
    return running.hexdigest().encode()


def _checked_batches(reader: pyarrow.ipc.RecordBatchFileReader) -> Iterator[pyarrow.RecordBatch]:
    for number in range(reader.num_record_batches):
        batch, notes = reader.get_batch_with_custom_metadata(number)
        batch.validate(full=not notes)
        if notes and notes[_CHECKSUM] != _checksum(batch):
            raise ValueError(f"block {number} has changed")
        yield batch


class IndexFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        with files.reading(path), pyarrow.memory_map(str(path)) as mapped:
            content = mapped.read_buffer()
        try:
            reader = pyarrow.ipc.open_file(content)
            notes = json.loads(reader.schema.metadata[_KEY])
            if (version := notes.pop("format_version")) > FORMAT_VERSION:
                raise UserError(
                    f"{path} has format {version}, and this release reads {FORMAT_VERSION}; upgrade mlm."
                )
            self.provenance = Provenance(**notes)
            self._table = pyarrow.Table.from_batches(_checked_batches(reader))
        except (pyarrow.ArrowException, OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise UserError(
                f"{path} is no index, or is damaged; remove it to have it made anew, or name another."
            ) from error

    def __len__(self) -> int:
        return self._table.num_rows

    def blocks(self) -> Iterator[np.ndarray]:
        """The vectors in order, as views [N, D] of the file."""
        return (chunk.values.to_numpy().reshape(len(chunk), -1) for chunk in self._table["vector"].chunks)

    def document(self, row: int) -> Document:
        """The id and the text in one row."""
        return Document(*(self._table[column][row].as_py() for column in Document._fields))
