"""Writing a token store, in a way that another process can carry on."""

import dataclasses
import io
import json
import os
import shutil
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from mlm.files import atomically, remove, write_json
from mlm.text.cache import CHECKPOINT
from mlm.text.digests import hash_content
from mlm.text.store.token_store import (
    COUNTS,
    FORMAT_VERSION,
    INT64,
    MANIFEST,
    OFFSETS,
    TOKENS,
    Report,
    shard_paths,
    token_type,
)

SHARD_TOKENS = 1 << 30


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
