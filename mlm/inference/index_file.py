"""A corpus and its vectors in one Arrow file, which is mapped into memory rather than read."""

import dataclasses
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow

from mlm import files
from mlm.errors import UserError
from mlm.text.tasks import Document

FORMAT_VERSION = 1

_KEY = b"mlm.index"


@dataclasses.dataclass(frozen=True)
class Provenance:
    """What the vectors were made from."""

    model: str  # A fingerprint, as is the next.
    corpus: str
    size: int | None  # How many of a vector's dimensions were asked for.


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
            writer.write_batch(pyarrow.record_batch([*zip(*documents, strict=True), column], schema=schema))


class IndexFile:
    def __init__(self, path: Path) -> None:
        try:
            with files.reading(path), pyarrow.memory_map(str(path)) as mapped:
                self._table = pyarrow.ipc.open_file(mapped).read_all()
            notes = json.loads(self._table.schema.metadata[_KEY])
            if (version := notes.pop("format_version")) > FORMAT_VERSION:
                raise UserError(
                    f"{path} has format {version}, and this release reads {FORMAT_VERSION}; upgrade mlm."
                )
            self.provenance = Provenance(**notes)
            self._table.validate()
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise UserError(f"{path} is no index, or is damaged; remove it or name another.") from error

    def __len__(self) -> int:
        return self._table.num_rows

    def blocks(self) -> Iterator[np.ndarray]:
        """The vectors in order, as views [N, D] of the file."""
        return (chunk.values.to_numpy().reshape(len(chunk), -1) for chunk in self._table["vector"].chunks)

    def document(self, row: int) -> Document:
        return Document(*(self._table[column][row].as_py() for column in Document._fields))
