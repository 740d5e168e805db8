"""The files that hold a split of a data set, and their records."""

import dataclasses
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from mlm.errors import UserError
from mlm.files import user_path
from mlm.text.digests import digest_of, file_digest
from mlm.text.readers.records import Record
from mlm.text.readers.streams import ReadStats, size_of
from mlm.text.readers.tfds.catalog import prepared_builder
from mlm.text.readers.tfds.features import label_names, make_decoder
from mlm.text.readers.tfds.formats import READERS
from mlm.text.readers.tfds.names import Name

_ROLE_OR_SLICE = re.compile(r"\[.*?\]|-?\b(train|validation|test|all)\b|\+")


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
        return digest_of([file_digest(self.path), self.start, self.stop, label_names(self.info.features)])

    @property
    def subject(self) -> str:
        """The data set and config, and the split where it names a language, as those of `c4/multilingual` do.

        It is the same for the text to train on and the text to measure on.
        """
        language = _ROLE_OR_SLICE.sub("", Name.parse(self.source).split)
        return self.info.full_name.rpartition("/")[0] + (f"@{language}" if language else "")

    def records(self, stats: ReadStats, needed: Sequence[str] | None = None) -> Iterator[Record]:
        """Streams the records, with the `needed` features or all."""
        from google.protobuf.message import DecodeError

        decode = make_decoder(self.info.features, needed)
        read = READERS[_file_format(self.info)]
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


def find_shards(source: str) -> list[Shard]:
    """The shards of a split, which is prepared first if need be."""
    name = Name.parse(source)
    info = prepared_builder(name).info
    if _file_format(info) not in READERS:
        raise UserError(
            f"{source} is kept as {_file_format(info)}; prepare it with --file_format=array_record."
        )
    if not hasattr(info.features, "items"):
        raise UserError(f"{source} has no named features to read text from.")
    try:
        instructions = info.splits[name.split].file_instructions
    except (AssertionError, KeyError, ValueError) as error:
        splits = ", ".join(f"{split.name} ({split.num_examples:,})" for split in info.splits.values())
        raise UserError(
            f"tfds:{name.data_set} has no records in {name.split}. It has {splits}; name one after an @, "
            "whole or as a slice such as @train[:10%] or @train[100:200]."
        ) from error
    shards, before = [], 0
    for part in instructions:
        if part.take:
            shards.append(
                Shard(source, user_path(part.filename), part.skip, part.skip + part.take, before, info)
            )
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
