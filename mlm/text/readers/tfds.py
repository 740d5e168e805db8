"""TensorFlow Datasets as a source of records, read without TensorFlow."""

import contextlib
import dataclasses
import re
import struct
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mlm.errors import UserError
from mlm.files import on_disk, user_path
from mlm.text.digests import digest_of, file_digest
from mlm.text.readers.records import Record
from mlm.text.readers.sources import size_of
from mlm.text.readers.streams import ReadStats, reading
from mlm.text.readers.tfds_catalog import parse_source, prepared_builder

_ROLE_OR_SLICE = re.compile(r"\[.*?\]|-?\b(train|validation|test|all)\b|\+")
_RECORDS_AT_ONCE = 256
_HEADER, _CHECKSUM = struct.Struct("<QI"), struct.Struct("<I")


@dataclasses.dataclass(frozen=True)
class Shard:
    """The records of one file, from `start` to `stop`, that belong to `source`."""

    source: str
    path: Path
    start: int
    stop: int
    before: int
    """How many of the source's records lie in earlier shards."""
    info: Any = dataclasses.field(repr=False, compare=False)
    """The data set's `tfds.core.DatasetInfo`."""

    @property
    def fingerprint(self) -> str:
        """A hex digest of these records."""
        # The names of labels are kept beside the records, not in them.
        return digest_of([file_digest(self.path), self.start, self.stop, _label_names(self.info.features)])

    @property
    def subject(self) -> str:
        """The data set and config, and the split where it names a language, as those of `c4/multilingual` do.

        It is the same for the text to train on and the text to measure on.
        """
        language = _ROLE_OR_SLICE.sub("", parse_source(self.source)[1])
        return self.info.full_name.rpartition("/")[0] + (f"@{language}" if language else "")

    def records(self, stats: ReadStats, needed: Sequence[str] | None = None) -> Iterator[Record]:
        """Streams the records, with the `needed` features or all."""
        from google.protobuf.message import DecodeError

        decode = _make_decoder(self.info.features, needed)
        read = _READERS[_file_format(self.info)]
        bytes_before, size = stats.bytes_read, size_of(self.path)
        for count, serialised in enumerate(read(self.path, self.start, self.stop), 1):
            record = Record({}, self.source, self.before + count, "record")
            try:
                record = record._replace(fields=decode(serialised))
            except UnicodeDecodeError as error:
                raise UserError(f"{record.place}: its text is not UTF-8 ({error}).") from error
            except (DecodeError, LookupError, RuntimeError, ValueError) as error:
                raise UserError(
                    f"{record.place} does not fit the data set's features ({error}); prepare it again."
                ) from error
            stats.bytes_read = bytes_before + size * count // (self.stop - self.start)
            yield record


def is_tfds(source: str) -> bool:
    """Whether a source names a TFDS data set."""
    return source.startswith("tfds:")


def find_shards(source: str) -> list[Shard]:
    """The shards of a split, which is prepared first if need be."""
    data_set, split = parse_source(source)
    info = prepared_builder(data_set).info
    if _file_format(info) not in _READERS:
        raise UserError(
            f"{source} is kept as {_file_format(info)}; prepare it with --file_format=array_record."
        )
    if not hasattr(info.features, "items"):
        raise UserError(f"{source} has no named features to read text from.")
    try:
        instructions = info.splits[split].file_instructions
    except (AssertionError, KeyError, ValueError) as error:
        splits = ", ".join(f"{each.name} ({each.num_examples:,})" for each in info.splits.values())
        raise UserError(
            f"tfds:{data_set} has no records in {split}. It has {splits}; name one after an @, "
            "whole or as a slice such as @train[:10%] or @train[100:200]."
        ) from error
    shards, before = [], 0
    for part in instructions:
        if part.take:
            path = user_path(part.filename)
            shards.append(Shard(source, path, part.skip, part.skip + part.take, before, info))
            before += part.take
    if not shards:
        raise UserError(f"{source} holds no records.")
    return shards


def read_tfds(source: str) -> Iterator[Record]:
    """Streams the records of a split, in the order of its files."""
    for shard in find_shards(source):
        yield from shard.records(ReadStats())


def tfds_fingerprint(source: str) -> str:
    """A hex digest of the split's content, wherever it lies and however it was named."""
    return digest_of([shard.fingerprint for shard in find_shards(source)])


def _file_format(info: Any) -> str:
    return info.file_format.value if info.file_format else "tfrecord"  # Older releases knew no other.


def _make_decoder(features: Any, needed: Sequence[str] | None) -> Callable[[bytes], dict[str, Any]]:
    """Decodes the `needed` features, or all. Text comes as `str`, class labels as their names (-1 as None),
    a sequence as a list, and a sequence of dicts, as in TFDS, as a dict of lists. Media are left out.
    """
    from tensorflow_datasets.core.example_parser import ExampleParserNp

    converters = _converters({name: features[name] for name in needed or features})
    # The parser passes over features that it is not told of, unless they are sequences of sequences.
    specs = {
        name: spec
        for name, spec in features.get_serialized_info().items()
        if name in converters or _is_ragged(spec)
    }
    parser = ExampleParserNp(specs)
    return lambda record: _convert(converters, parser.parse_example(record))


def _is_ragged(spec: Any) -> bool:
    return any(map(_is_ragged, spec.values())) if isinstance(spec, dict) else spec.sequence_rank > 1


def _converters(feature: Any) -> Any:
    """For each feature that holds text, labels or numbers, the function that makes one value plain."""
    from tensorflow_datasets import features

    if isinstance(feature, features.Sequence):
        return _converters(feature.feature)
    if isinstance(feature, dict | features.FeaturesDict):
        return {name: found for name, inner in sorted(feature.items()) if (found := _converters(inner))}
    if isinstance(feature, features.ClassLabel):
        names = feature.names
        return lambda label: None if label < 0 else names[label]
    if type(feature) in (features.Text, features.Tensor, features.Scalar):
        return lambda value: value.decode() if isinstance(value, bytes) else value
    return None


def _convert(converter: Any, value: Any) -> Any:
    if isinstance(converter, dict):
        return {name: _convert(inner, value[name]) for name, inner in converter.items()}
    if isinstance(value, np.ndarray):
        value = value.tolist()
    return [_convert(converter, item) for item in value] if isinstance(value, list) else converter(value)


def _label_names(feature: Any) -> list[list[str]]:
    """The names of the classes of every label feature."""
    from tensorflow_datasets import features

    if isinstance(feature, features.Sequence):
        return _label_names(feature.feature)
    if isinstance(feature, features.FeaturesDict):
        return [names for _, inner in sorted(feature.items()) for names in _label_names(inner)]
    return [feature.names] if isinstance(feature, features.ClassLabel) else []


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


def _read_tfrecord(path: Path, start: int, stop: int) -> Iterator[bytes]:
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


_READERS = {"array_record": read_array_record, "tfrecord": _read_tfrecord}
