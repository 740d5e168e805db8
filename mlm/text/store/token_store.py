"""The token store: a corpus as flat arrays on disk, written so that another process can carry on."""

import dataclasses
import io
import json
import mmap
import os
import shutil
import threading
import weakref
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
import xxhash

from mlm.errors import UserError
from mlm.files import atomically, read_json, remove, write_json
from mlm.text.cache import CHECKPOINT
from mlm.text.digests import digest_of, file_digest, hash_content

FORMAT_VERSION = 2
MANIFEST, TOKENS, OFFSETS, COUNTS = "manifest.json", "tokens.bin", "offsets.bin", "counts.bin"
INT64 = "<i8"
MAX_OPEN_FILES = 128
SHARD_TOKENS = 1 << 30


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


class ShardedArray:
    """Gives slices of the files' values as if they lay end to end. All but the last hold `shard_length`.

    Slices are read, not mapped: the page tables of a map that is read all over grow with its size.
    """

    def __init__(self, paths: Sequence[Path], dtype: str, length: int, shard_length: int) -> None:
        self.dtype = np.dtype(dtype)
        self._paths, self._length, self._shard_bytes = paths, length, shard_length * self.dtype.itemsize
        for number, path in enumerate(paths):
            expected = min(shard_length, length - number * shard_length) * self.dtype.itemsize
            if (size := path.stat().st_size) != expected:
                raise ValueError(f"{path.name} holds {size:,} bytes, not {expected:,}")
        self._files: dict[int, io.FileIO] = {}
        self._lock = threading.Lock()  # Batches are made on one thread while evaluation reads on another.
        weakref.finalize(self, _close_all, self._files)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, span: slice) -> np.ndarray:
        start, stop, step = span.indices(self._length)
        assert step == 1, span
        at, end, data = start * self.dtype.itemsize, stop * self.dtype.itemsize, bytearray()
        while at + len(data) < end:
            number, offset = divmod(at + len(data), self._shard_bytes)
            data += self._read(number, offset, min(end - at - len(data), self._shard_bytes - offset))
        return np.frombuffer(data, self.dtype)

    def _read(self, number: int, offset: int, most: int) -> bytes:
        try:
            with self._lock:
                if number not in self._files:
                    if len(self._files) >= MAX_OPEN_FILES:
                        self._files.pop(next(iter(self._files))).close()
                    self._files[number] = io.FileIO(self._paths[number])
                self._files[number].seek(offset)
                if data := self._files[number].read(most):
                    return data
                raise OSError("it was cut short")
        except OSError as error:
            raise UserError(
                f"cannot read {self._paths[number]}: {error.strerror or error}. Run again to prepare it anew."
            ) from error


def _close_all(files: dict[int, io.FileIO]) -> None:
    for file in files.values():
        file.close()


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


class StoreWriter:
    """Appends to the store in `directory`. Call `resume` first, unless the directory is empty."""

    def __init__(self, directory: Path, vocabulary: int) -> None:
        self._directory, self._dtype = directory, np.dtype(token_type(vocabulary))
        self.counts = np.zeros(vocabulary, INT64)
        self.documents = self.tokens = 0
        self._hashes = {TOKENS: xxhash.xxh3_128(), OFFSETS: xxhash.xxh3_128()}

    @property
    def full_shards(self) -> int:
        """How many files of tokens are complete."""
        return self.tokens // SHARD_TOKENS

    def add(self, ids: np.ndarray, starts: np.ndarray) -> None:
        """Appends `ids`, among which documents begin at `starts`."""
        self._append(OFFSETS, self._directory / OFFSETS, starts.astype(INT64) + self.tokens)
        self.documents += len(starts)
        self.counts += np.bincount(ids, minlength=len(self.counts))
        while len(ids):
            room = SHARD_TOKENS - self.tokens % SHARD_TOKENS
            fitting, ids = ids[:room], ids[room:]
            self.tokens += len(fitting)
            self._append(TOKENS, self._shards(self.tokens)[-1], fitting.astype(self._dtype))

    def checkpoint(self, notes: Any, arrays: Mapping[str, Any]) -> None:
        """Marks a place to `resume` from, with the caller's `arrays` and `notes` that JSON can spell."""
        facts = {"documents": self.documents, "digests": _digests(self._hashes), "notes": notes}
        with atomically(self._directory / CHECKPOINT) as draft, draft.open("wb") as file:
            np.savez(file, facts=json.dumps(facts), counts=self.counts, **arrays)

    def resume(self) -> tuple[Any, dict[str, np.ndarray]] | None:
        """Goes back to the last checkpoint and gives what was kept with it, or else empties the directory."""
        try:
            with np.load(io.BytesIO((self._directory / CHECKPOINT).read_bytes())) as saved:
                arrays = dict(saved)
            facts, counts = json.loads(arrays.pop("facts").item()), arrays.pop("counts")
            hashes = self._cut_back(int(counts.sum()), facts["documents"])
            # Nothing is synced, so after a power cut the files may hold less than the checkpoint says.
            if _digests(hashes) == facts["digests"]:
                self.counts, self._hashes = counts, hashes
                self.documents, self.tokens = facts["documents"], int(counts.sum())
                return facts["notes"], arrays
        except (FileNotFoundError, EOFError, KeyError, ValueError, zipfile.BadZipFile):
            pass  # Any other failure to read may pass, and is no reason to throw hours of work away.
        shutil.rmtree(self._directory, ignore_errors=True)
        self._directory.mkdir(parents=True)
        return None

    def finish(self, report: Report) -> None:
        """Completes the store with its counts and manifest."""
        self._append(OFFSETS, self._directory / OFFSETS, np.array([self.tokens], INT64))
        (self._directory / COUNTS).write_bytes(self.counts.data)
        manifest = {
            "version": FORMAT_VERSION,
            "vocabulary": len(self.counts),
            "shard_tokens": SHARD_TOKENS,
            "report": dataclasses.asdict(report),
            "digests": _digests(self._hashes | {COUNTS: xxhash.xxh3_128(self.counts.data)}),
        }
        write_json(self._directory / MANIFEST, manifest)

    def _append(self, name: str, path: Path, values: np.ndarray) -> None:
        with path.open("ab") as file:
            file.write(values.data)
        self._hashes[name].update(values.data)

    def _shards(self, tokens: int) -> list[Path]:
        return shard_paths(self._directory, tokens, SHARD_TOKENS)

    def _cut_back(self, tokens: int, documents: int) -> dict[str, xxhash.xxh3_128]:
        """Removes what was written after so many tokens and documents, and hashes what is left."""
        shards, offsets = self._shards(tokens), self._directory / OFFSETS
        for path in set(self._directory.iterdir()) - {*shards, offsets, self._directory / CHECKPOINT}:
            remove(path)
        if shards:
            os.truncate(shards[-1], (tokens - SHARD_TOKENS * (len(shards) - 1)) * self._dtype.itemsize)
        os.truncate(offsets, documents * np.dtype(INT64).itemsize)
        return {TOKENS: hash_content(shards), OFFSETS: hash_content([offsets])}


def _digests(hashes: Mapping[str, xxhash.xxh3_128]) -> dict[str, str]:
    return {name: running.hexdigest() for name, running in hashes.items()}
