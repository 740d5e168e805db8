"""From a file's bytes, compressed or not, to numbered lines of text."""

import bz2
import codecs
import collections
import contextlib
import dataclasses
import functools
import io
import lzma
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from isal import igzip, isal_zlib

from mlm import files
from mlm.errors import UserError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

SAMPLE_CHARACTERS = 1_000_000
"""How much of a file's start is examined to learn its layout."""


# Corpora packed with `zstd --long=31` need a larger window than is allowed by default.
_open_zstd = functools.partial(zstd.open, options={zstd.DecompressionParameter.window_log_max: 31})
DECOMPRESSORS: dict[str, Callable[[Any], Any]] = {
    ".gz": igzip.open,  # With zlib, inflating would take a tenth of the time of preparing.
    ".gzip": igzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
    ".zstd": _open_zstd,
}
# UTF-32 comes first because its little-endian mark begins with that of UTF-16.
_MARKED_ENCODINGS = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be", "utf-8")
_BYTE_ORDER_MARK = "\ufeff"


@dataclasses.dataclass
class ReadStats:
    """What a pass over some files has come across so far."""

    bytes_read: int = 0
    """Bytes as they lie on disk, before any decompression."""
    dropped: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)


class _CountedFile(io.RawIOBase):
    def __init__(self, file: BinaryIO, stats: ReadStats) -> None:
        self._file, self._stats = file, stats

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(len(buffer))
        buffer[: len(data)] = data
        self._stats.bytes_read += len(data)
        return len(data)


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns a failure to read or decompress `path` into a message that names it."""
    with files.reading(path):
        try:
            yield
        except (OSError, EOFError, isal_zlib.error, lzma.LZMAError, zstd.ZstdError) as error:  # type: ignore[misc]
            if isinstance(error, OSError) and files.is_remote(path):
                raise  # A bucket's client gives its errors no number.
            if isinstance(error, OSError) and error.errno:
                raise UserError(f"cannot read {error.filename or path}: {error.strerror}.") from error
            raise UserError(
                f"{path} is damaged, cut short or misnamed ({error}); get a fresh copy."
            ) from error


def check_encoding(encoding: str) -> str:
    """The standard name of a text encoding.

    >>> check_encoding("UTF8")
    'utf-8'
    """
    try:
        "a".encode(encoding)  # Unlike `lookup`, this turns down codecs such as base64.
    except (LookupError, ValueError) as error:
        raise UserError(f"data.encoding={encoding} is not an encoding; try utf-8 or cp1252.") from error
    return codecs.lookup(encoding).name


def read_lines(path: Path, encoding: str, stats: ReadStats, *, limit: int) -> Iterator[tuple[int, str]]:
    """Yields each line with its number. A line of over `limit` characters comes in parts of that size.

    Only LF, CRLF and CR end a line, and each arrives as LF. A byte-order mark overrules `encoding`.
    """
    decompress = DECOMPRESSORS.get(path.suffix.lower(), contextlib.nullcontext)
    with (
        reading(path),
        path.open("rb") as raw,
        io.BufferedReader(_CountedFile(raw, stats)) as file,
        decompress(file) as stream,
    ):
        yield from decode_lines(stream, path, encoding, limit=limit)
        if file.read(1):  # The bzip2 and xz readers stop without a word at a damaged later stream.
            raise EOFError("unreadable data follows the last whole stream")


def decode_lines(stream: Any, path: Path, encoding: str, *, limit: int) -> Iterator[tuple[int, str]]:
    """As `read_lines`, from an open binary `stream` that can `peek`. It is left open."""
    marked = (name for name in _MARKED_ENCODINGS if stream.peek(4).startswith(_BYTE_ORDER_MARK.encode(name)))
    encoding = next(marked, encoding)
    text, number = io.TextIOWrapper(stream, encoding), 1
    try:
        while line := text.readline(limit):
            # Files joined with `cat` keep a mark at the start of each part.
            yield number, line.removeprefix(_BYTE_ORDER_MARK)
            number += line[-1] == "\n"
    except UnicodeDecodeError as error:
        number += error.object[: error.start].decode(error.encoding, "replace").count("\n")
        raise UserError(
            f"{path}, line {number}: byte 0x{error.object[error.start]:02x} is not valid {encoding}. "
            "Mend the line, or name the file's encoding, as in --config.data.encoding=cp1252."
        ) from error
    except UnicodeError as error:
        raise UserError(f"{path} is not {encoding} ({error}); check data.encoding.") from error
    finally:
        if not stream.closed:
            text.detach()


def stream_start(path: Path, encoding: str) -> Iterator[str]:
    """The lines at the start of a file, about `SAMPLE_CHARACTERS` in all."""
    size = 0
    for _, line in read_lines(path, encoding, ReadStats(), limit=SAMPLE_CHARACTERS):
        yield line
        if (size := size + len(line)) >= SAMPLE_CHARACTERS:
            return
