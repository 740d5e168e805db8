"""The token store: a corpus as flat arrays on disk."""

import dataclasses
import mmap
from pathlib import Path
from typing import Any, cast

import numpy as np

from mlm.errors import UserError
from mlm.files import read_json
from mlm.text.digests import digest_of, file_digest
from mlm.text.store.sharded import ShardedArray

FORMAT_VERSION = 2
MANIFEST, TOKENS, OFFSETS, COUNTS = "manifest.json", "tokens.bin", "offsets.bin", "counts.bin"
INT64 = "<i8"


@dataclasses.dataclass(frozen=True)
class Report:
    """What went into a store, and what did not."""

    documents: int
    tokens: int
    unknown_share: float
    """The share of tokens that are the unknown token."""
    repeated_share: float
    """The share of bytes in lines that repeat an earlier line."""
    dropped: dict[str, int]

    def describe(self) -> str:
        """The figures in a line or two.

        >>> print(Report(1200, 345678, 0.0001, 0.023, {"empty records": 2}).describe())
        1,200 documents, 345,678 tokens; 0.01% unknown tokens, 2.3% repeated text.
        Dropped: empty records (2).
        """
        summary = (
            f"{self.documents:,} document{'s' * (self.documents != 1)}, {self.tokens:,} tokens; "
            f"{self.unknown_share:.2%} unknown tokens, {self.repeated_share:.1%} repeated text."
        )
        dropped = ", ".join(f"{reason} ({count:,})" for reason, count in self.dropped.items())
        return f"{summary}\nDropped: {dropped}." if dropped else summary


class TokenStore:
    """Document `i` is `tokens[offsets[i]:offsets[i + 1]]`: never empty, without opening or closing tokens."""

    tokens: ShardedArray
    """[tokens] ids, to be sliced: uint16 when the vocabulary fits, else uint32."""
    offsets: np.ndarray
    """[documents + 1] int64."""
    counts: np.ndarray
    """[vocabulary size] int64: how often each id occurs."""
    fingerprint: str
    """A hex digest of the three arrays, however the tokens are sharded."""

    def __init__(self, directory: Path | str) -> None:
        self.directory = Path(directory)
        manifest = read_json(self.directory / MANIFEST)
        try:
            if manifest["version"] > FORMAT_VERSION:
                raise UserError(
                    f"{self.directory} is a token store of format {manifest['version']}, and this release "
                    f"reads format {FORMAT_VERSION}; upgrade mlm, or prepare the text again."
                )
            self.report = Report(*(manifest["report"][field.name] for field in dataclasses.fields(Report)))
            self._digests = {name: manifest["digests"][name] for name in (TOKENS, OFFSETS, COUNTS)}
            self.fingerprint = digest_of(self._digests)
            length, vocabulary = self.report.tokens, manifest["vocabulary"]
            if manifest["version"] == 1:  # It has all tokens in one file.
                shard_tokens, self._shards = length, [self.directory / TOKENS]
            else:
                shard_tokens = manifest["shard_tokens"]
                self._shards = shard_paths(self.directory, length, shard_tokens)
            self.tokens = ShardedArray(self._shards, token_type(vocabulary), length, shard_tokens)
            self.offsets = self._map(OFFSETS, self.report.documents + 1)
            self.counts = np.array(self._map(COUNTS, vocabulary))
        except (OSError, ArithmeticError, KeyError, TypeError, ValueError) as error:
            raise self._damaged(str(error)) from error

    def verify(self) -> None:
        """Checks the arrays' content, which opening does not. Unchanged files are read only once."""
        for name, digest in self._digests.items():
            if file_digest(*(self._shards if name == TOKENS else [self.directory / name])) != digest:
                raise self._damaged(f"its {name.removesuffix('.bin')} have changed")

    def release_pages(self) -> None:
        """Unmaps the pages read so far. The system still caches them, but the process does not grow."""
        if hasattr(mmap, "MADV_DONTNEED"):
            cast(mmap.mmap, self.offsets.base).madvise(mmap.MADV_DONTNEED)

    def __reduce__(self) -> tuple[Any, ...]:
        # Another process maps the files for itself, where a pickled memory map would copy them.
        return type(self), (self.directory,)

    def _map(self, name: str, length: int) -> np.ndarray:
        array = np.memmap(self.directory / name, INT64, mode="r")
        if len(array) != length:
            raise ValueError(f"{name} holds {len(array):,} values, not {length:,}")
        return array

    def _damaged(self, cause: str) -> UserError:
        return UserError(f"the token store {self.directory} is damaged ({cause}); prepare the text again.")


def shard_paths(directory: Path, tokens: int, shard_tokens: int) -> list[Path]:
    """The files that so many tokens lie in."""
    return [directory / f"tokens-{number:05}.bin" for number in range(-(-tokens // shard_tokens))]


def token_type(vocabulary: int) -> str:
    """The smallest dtype that holds every id."""
    return "<u2" if vocabulary <= 1 << 16 else "<u4"
