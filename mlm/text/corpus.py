"""A corpus: some files, and the way to read documents from them."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

from mlm.console import log
from mlm.errors import UserError, listed, suggest
from mlm.files import is_remote
from mlm.text.digests import digest_of, file_digest
from mlm.text.readers.columns import TEXT_NAMES, has_letters, is_phrase
from mlm.text.readers.plain import LAYOUTS, Part, guess_layout, read_plain, split_document
from mlm.text.readers.records import Record, read_records
from mlm.text.readers.sources import find_files, format_of, size_of, split_list
from mlm.text.readers.splits import without
from mlm.text.readers.streams import ReadStats, check_encoding
from mlm.text.readers.tfds import Shard, find_shards, is_tfds

_ROWS_TO_CHOOSE_A_COLUMN = 100
_REQUESTS_AT_ONCE = 32

File = Path | Shard


@dataclasses.dataclass(frozen=True)
class Corpus:
    """Streams documents from files, as often as asked. Make one with `Corpus.find`."""

    source: str
    files: tuple[File, ...]
    column: str
    layout: str
    encoding: str
    _said: set[str] = dataclasses.field(default_factory=set, repr=False, compare=False)
    _columns: dict[File, str | None] = dataclasses.field(default_factory=dict, repr=False, compare=False)

    @classmethod
    def find(cls, source: str, *, column: str = "", documents: str = "auto", encoding: str = "utf-8") -> Self:
        """Finds the files of a path, URL, glob, data set or list of them, and tries the first document.

        `column` holds the text in files that have columns; `documents` is what counts as one in plain text
        (`line`, `paragraph` or `file`). Left alone, both are worked out for each file.
        """
        if documents not in (known := ["auto", *LAYOUTS]):
            raise UserError(f"data.documents={documents} is not known; {suggest(documents, known)}")
        corpus = cls(source, _find(source), column, documents, check_encoding(encoding))
        if next(corpus.documents(), None) is None:
            raise UserError(f"{source} holds no text" + (f" in column {column!r}." if column else "."))
        return corpus

    @property
    def fingerprint(self) -> str:
        """A hex digest of the files' content and the reading options, whatever their names and dates."""
        return digest_of([self._ask_each(_content), self.column, self.layout, self.encoding])

    @property
    def size(self) -> int:
        """In bytes, as the files lie on disk."""
        return sum(self._ask_each(lambda file: size_of(_path(file))))

    def shared_with(self, other: Self) -> set[File]:
        """The files of which `other` holds all or a part."""
        return set(self.files) - set(without(self.files, other.files))

    def documents(self) -> Iterator[str]:
        """The documents in order, none empty. One of over a million characters comes in several parts."""
        return (part.text for file in self.files for part in self.parts_of(file, ReadStats()))

    def parts_of(self, file: File, stats: ReadStats) -> Iterator[Part]:
        """As `documents`, for one file, but tells which parts belong together and counts what is left out."""
        if isinstance(file, Shard) or format_of(file) != "text":
            parts = self._read_column(file, stats)
        else:
            parts = self._read_plain(file, stats)
        if first := next(parts, None):
            yield first
            yield from parts
        else:
            stats.dropped["files without text"] += 1

    def _ask_each(self, ask: Callable[[File], Any]) -> list[Any]:
        if not all(is_remote(_path(file)) for file in self.files):
            return list(map(ask, self.files))
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:  # Each waits for a bucket's reply.
            return list(pool.map(ask, self.files))

    def _read_plain(self, path: Path, stats: ReadStats) -> Iterator[Part]:
        layout = self.layout
        if layout == "auto":
            layout = guess_layout(path, self.encoding)
            self._say_once(path.name, f"{LAYOUTS[layout]} (--config.data.documents={layout})")
        return read_plain(path, layout, self.encoding, stats)

    def _records(self, file: File, stats: ReadStats, needed: Sequence[str] | None = None) -> Iterator[Record]:
        if isinstance(file, Shard):
            return file.records(stats, needed)
        wanted = [self.column] if self.column else []
        return read_records(file, encoding=self.encoding, stats=stats, wanted=wanted)

    def _column_of(self, file: File) -> str | None:
        if isinstance(file, Shard):  # The first shard speaks for all.
            source = file.source
            file = next(each for each in self.files if isinstance(each, Shard) and each.source == source)
        if file not in self._columns:
            self._columns[file] = self._choose_column(file)
        return self._columns[file]

    def _choose_column(self, file: File) -> str | None:
        """The one that is set, or has a known name, or alone has text; None if there are no rows."""
        rows = list(itertools.islice(self._records(file, ReadStats()), _ROWS_TO_CHOOSE_A_COLUMN))
        if not (names := list(dict.fromkeys(name for row in rows for name in row.fields))):
            return None

        def called(*choices: str) -> list[str]:
            return [name for name in names if name.strip().casefold() in choices]

        def holding(test: Callable[[Any], bool], among: list[str]) -> list[str]:
            return [name for name in among if any(test(row.peek(name)) for row in rows)]

        if wanted := self.column:
            found = [wanted] if wanted in names else called(wanted.strip().casefold())
        else:
            found = called("text") or holding(has_letters, called(*TEXT_NAMES))
            found = found or holding(is_phrase, names) or holding(has_letters, names)
        if len(found) != 1:
            problem = f"has no column {wanted!r}" if wanted else "has no one column that is clearly the text"
            cure = "choose one with --config.data.column=NAME"
            raise UserError(f"{rows[0].file} {problem}. It has {listed(names, 30)}; {cure}.")
        if not wanted:
            name = file.source if isinstance(file, Shard) else file.name
            self._say_once(name, f"the text is in column {found[0]!r} (--config.data.column)")
        return found[0]

    def _read_column(self, file: File, stats: ReadStats) -> Iterator[Part]:
        if (column := self._column_of(file)) is None:
            return
        for record in self._records(file, stats, [column]):
            value = record.fields.get(column)
            if value is not None and not isinstance(value, str):
                raise UserError(
                    f"{record.place}: column {column!r} holds {type(value).__name__}, not text. "
                    "Mend the record, or choose another column with --config.data.column=NAME."
                )
            if value is None:
                stats.dropped[f"records without {column!r}"] += 1
            elif not (text := value.strip()):
                stats.dropped["empty records"] += 1
            elif not _is_unicode(text):
                stats.dropped["records with half a surrogate pair"] += 1
            else:
                yield from split_document(text)

    def _say_once(self, name: str, choice: str) -> None:
        if choice not in self._said:
            self._said.add(choice)
            log.info(f"{name}: {choice}.")


def _find(source: str) -> tuple[File, ...]:
    files: list[File] = []
    for are_data_sets, group in itertools.groupby(split_list(source), is_tfds):
        names = list(group)
        files += itertools.chain(*map(find_shards, names)) if are_data_sets else find_files(",".join(names))
    return tuple(dict.fromkeys(files))


def _path(file: File) -> Path:
    return file.path if isinstance(file, Shard) else file


def _content(file: File) -> tuple[str, str]:
    return ("tfds", file.fingerprint) if isinstance(file, Shard) else (format_of(file), file_digest(file))


def _is_unicode(text: str) -> bool:
    """JSON can spell half an emoji, as scrapers that cut text short do, and no tokenizer accepts it."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True
