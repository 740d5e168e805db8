"""The serialised records of ArrayRecord and TFRecord files."""

import contextlib
import struct
from collections.abc import Iterator
from pathlib import Path

from mlm.files import on_disk
from mlm.text.readers.streams import reading

_RECORDS_AT_ONCE = 256
_HEADER, _CHECKSUM = struct.Struct("<QI"), struct.Struct("<I")


def read_array_record(path: Path, start: int, stop: int) -> Iterator[bytes]:
    """Streams the records from `start` to `stop`."""
    from array_record.python.array_record_module import ArrayRecordReader

    # The library reads few kinds of URL, and those with a client and credentials of its own.
    with reading(path), on_disk(path) as local:
        try:
            with contextlib.closing(ArrayRecordReader(str(local))) as reader:
                if reader.num_records() < stop:
                    raise EOFError(f"it holds {reader.num_records():,} records")
                for first in range(start, stop, _RECORDS_AT_ONCE):
                    yield from reader.read(first, min(first + _RECORDS_AT_ONCE, stop))
        except RuntimeError as error:
            raise EOFError(error) from error


def read_tfrecord(path: Path, start: int, stop: int) -> Iterator[bytes]:
    """A record is its length in 8 bytes and then its data, each followed by a checksum."""
    with reading(path), path.open("rb") as file:
        for number in range(stop):
            try:
                header = file.read(_HEADER.size)
                length, checksum = _HEADER.unpack(header)
                _check(header[:8], checksum)
                record = file.read(length)
                _check(record, *_CHECKSUM.unpack(file.read(_CHECKSUM.size)))
            except struct.error as error:
                raise EOFError(f"it holds {number:,} records") from error
            if number >= start:
                yield record


def _check(data: bytes, checksum: int) -> None:
    import google_crc32c

    crc = google_crc32c.value(data)
    if ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF != checksum:
        raise EOFError("a checksum does not match")


READERS = {"array_record": read_array_record, "tfrecord": read_tfrecord}
