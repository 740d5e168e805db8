"""A corpus: some files, and the way to read documents from them."""

import dataclasses
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from mlm.console import log
from mlm.errors import UserError, suggest
from mlm.text.columns import choose_column
from mlm.text.digests import digest_of, file_digest
from mlm.text.parts import Part, split_document
from mlm.text.plain import LAYOUTS, guess_layout, read_plain
from mlm.text.records import read_records
from mlm.text.sources import find_files, format_of
from mlm.text.streams import Tally, check_encoding

_ROWS_TO_CHOOSE_A_COLUMN = 100


@dataclasses.dataclass(frozen=True)
class Corpus:
    """Streams documents from files, as often as asked. Make one with `Corpus.find`."""

    source: str
    files: tuple[Path, ...]
    column: str
    layout: str
    encoding: str
    _said: set[str] = dataclasses.field(default_factory=set, repr=False, compare=False)

    @classmethod
    def find(cls, source: str, *, column: str = "", documents: str = "auto", encoding: str = "utf-8") -> Self:
        """Finds the files of a path, directory, glob or comma-separated list, and tries the first document.

        `column` holds the text in files that have columns; `documents` is what counts as one in plain text
        (`line`, `paragraph` or `file`). Left alone, both are worked out for each file.
        """
        if documents not in (known := ["auto", *LAYOUTS]):
            raise UserError(f"data.documents={documents} is not known; {suggest(documents, known)}")
        corpus = cls(source, find_files(source), column, documents, check_encoding(encoding))
        if next(corpus.documents(), None) is None:
            raise UserError(f"{source} holds no text" + (f" in column {column!r}." if column else "."))
        return corpus

    @property
    def fingerprint(self) -> str:
        """A hex digest of the files' content and the reading options, whatever their names and dates."""
        contents = [(format_of(path), file_digest(path)) for path in self.files]
        return digest_of([contents, self.column, self.layout, self.encoding])

    def documents(self) -> Iterator[str]:
        """The documents in order, none empty. One of over a million characters comes in several parts."""
        return (part.text for part in self.parts(Tally()))

    def parts(self, tally: Tally) -> Iterator[Part]:
        """As `documents`, but tells which parts belong together and keeps count of what is left out."""
        for path in self.files:
            read = self._read_plain if format_of(path) == "text" else self._read_column
            parts = read(path, tally)
            if first := next(parts, None):
                yield first
                yield from parts
            else:
                tally.dropped["files without text"] += 1

    def _read_plain(self, path: Path, tally: Tally) -> Iterator[Part]:
        layout = self.layout
        if layout == "auto":
            layout = guess_layout(path, self.encoding)
            self._say_once(path, f"{LAYOUTS[layout]} (--config.data.documents={layout})")
        return read_plain(path, layout, self.encoding, tally)

    def _read_column(self, path: Path, tally: Tally) -> Iterator[Part]:
        sample = itertools.islice(read_records(path, encoding=self.encoding), _ROWS_TO_CHOOSE_A_COLUMN)
        column = choose_column(path, (record.fields for record in sample), self.column)
        if column is None:
            return
        if not self.column:
            self._say_once(path, f"the text is in column {column!r} (--config.data.column)")
        for record in read_records(path, encoding=self.encoding, tally=tally, needed=[column]):
            value = record.fields.get(column)
            if value is not None and not isinstance(value, str):
                raise UserError(
                    f"{record.place}: column {column!r} holds {type(value).__name__}, not text. "
                    "Mend the record, or choose another column with --config.data.column=NAME."
                )
            if value is None:
                tally.dropped[f"records without {column!r}"] += 1
            elif not (text := value.strip()):
                tally.dropped["empty records"] += 1
            elif not _is_unicode(text):
                tally.dropped["records with half a surrogate pair"] += 1
            else:
                yield from split_document(text)

    def _say_once(self, path: Path, choice: str) -> None:
        if choice not in self._said:
            self._said.add(choice)
            log.info(f"{path.name}: {choice}.")


def _is_unicode(text: str) -> bool:
    """JSON can spell half an emoji, as scrapers that cut text short do, and no tokenizer accepts it."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True
