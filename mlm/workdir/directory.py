"""The work directory: its files, its format and its lock."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import safetensors.numpy

from mlm.errors import UserError
from mlm.files import (
    atomically,
    is_remote,
    on_disk,
    read_json,
    reading,
    remove_directory,
    write_json,
    writing,
)
from mlm.models.architecture import Architecture, HeadSpec
from mlm.text.tokenizers import Tokenizer, load_tokenizer

FORMAT_VERSION = 1
_COMMITTED = "commit_success.txt"  # Orbax writes it into a checkpoint last.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Record:
    """What is settled when a run starts and holds to its end."""

    config: dict[str, Any]  # Resolved.
    steps: int
    architecture: Architecture
    heads: dict[str, HeadSpec]  # Those that are trained, and those that are only carried.
    data: dict[str, Any]  # `documents`, `tokens`, and the fingerprints of the `train` and `valid` text.
    origin: dict[str, Any]
    tokens_before: int = 0  # The `pretraining_tokens` of the model that it started from.


def shortfall(line: Mapping[str, Any]) -> float | None:
    """What ranks checkpoints, lowest first: a task's held-out score, negated, or else the held-out loss."""
    return -line["valid_score"] if "valid_score" in line else line.get("valid_loss")


class Workdir:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = path / "checkpoints"
        self.metrics = path / "metrics.jsonl"
        self.tensorboard, self.profiles = path / "tensorboard", path / "profiles"
        self._config, self._run = path / "config.json", path / "run.json"
        self._tokenizer, self._carried = path / "tokenizer", path / "carried.safetensors"
        self._lock, self._kernels = path / ".lock", path / "attention.json"

    def has_run(self) -> bool:
        with reading(self.path):
            return self._run.is_file()

    def saved_steps(self) -> list[int]:
        """The complete checkpoints, oldest first."""
        if is_remote(self.path):  # Nothing is renamed there. On a disk a bare number means that it is whole.
            with reading(self.checkpoints):
                found = [mark.parent for mark in self.checkpoints.glob(f"*/{_COMMITTED}")]
        else:
            found = list(self.checkpoints.glob("*"))
        return sorted(int(path.name) for path in found if path.name.isdecimal())

    def step_to_use(self) -> int:
        """The checkpoint that the directory stands for: a task's best, and otherwise the newest."""
        steps = self.saved_steps()
        scores = {line["step"]: line.get("valid_score") for line in self.metrics_until(steps[-1])}
        scored = [step for step in reversed(steps) if scores.get(step) is not None]
        wanted = scored and self._settings()["checkpoint"]["keep_best"]
        return max(scored, key=lambda step: scores[step] or 0) if wanted else steps[-1]

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other runs out. The system lets go of the lock however the process ends.

        A bucket has no locks, and there the lock's file only marks the directory as ours.
        """
        ours = (
            self._config,
            self._tokenizer,
            self._carried,
            self.checkpoints,
            self.metrics,
            self.tensorboard,
        )
        if not (self.has_run() or self._lock.exists()) and (found := [p.name for p in ours if p.exists()]):
            raise UserError(
                f"{self.path} holds {found[0]} but is no work directory; choose another --workdir."
            )
        is_new = not self.path.exists()
        with self._take_lock():
            try:
                yield
            finally:
                if not any(path.exists() for path in (*ours, self._run)):  # A refused run leaves nothing.
                    with contextlib.suppress(OSError):
                        self._lock.unlink()
                        if is_new:
                            self.path.rmdir()

    def _take_lock(self) -> contextlib.AbstractContextManager[Any]:
        with writing(self.path):
            if is_remote(self.path):
                self._lock.write_bytes(b"")
                return contextlib.nullcontext()
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                return filelock.FileLock(self._lock, blocking=False).acquire()
            except filelock.Timeout:
                raise UserError(
                    f"another run is using {self.path}; stop it, or choose another --workdir."
                ) from None

    def begin(self, record: Record, tokenizer: Tokenizer, carried: dict[str, np.ndarray]) -> None:
        """Writes a new run's files, over those of one that never reached a checkpoint."""
        with writing(self.path):
            for file in (self._run, self._carried, self._kernels):
                file.unlink(missing_ok=True)
            for directory in (self._tokenizer, self.tensorboard):
                remove_directory(directory)
        with atomically(self._tokenizer) as draft:
            tokenizer.save(draft)
        if carried:
            with atomically(self._carried) as draft:
                draft.write_bytes(safetensors.numpy.save(carried))
        fields = dataclasses.asdict(record)
        write_json(self._config, fields.pop("config"))
        write_json(self._run, {"format_version": FORMAT_VERSION} | fields)  # Last: it marks the rest whole.

    def record(self) -> Record:
        fields = read_json(self._run)
        try:
            if (version := fields.pop("format_version")) > FORMAT_VERSION:
                raise UserError(
                    f"{self.path} has format {version}, and this release reads {FORMAT_VERSION}; upgrade mlm."
                )
            fields["architecture"] = Architecture(**fields["architecture"])
            fields["heads"] = {name: HeadSpec(**head) for name, head in fields["heads"].items()}
            return Record(config=self._settings(), **fields)
        except (AttributeError, KeyError, TypeError) as error:
            raise UserError(f"{self._run} is damaged: {error!r}.") from error

    def _settings(self) -> dict[str, Any]:
        match config := read_json(self._config):
            case {"data": {"length": int()}, "train": {"batch": int()}}:
                return config
        raise UserError(f"{self._config} is damaged: it does not hold a run's settings.")

    def kernels(self) -> dict[str, str]:
        """The attention kernel that the run chose, for each kind of device and precision that it has met."""
        kept = read_json(self._kernels) if self._kernels.exists() else {}
        if not isinstance(kept, dict):
            raise UserError(f"{self._kernels} is damaged; delete it, and the kernels are timed again.")
        return kept

    def keep_kernel(self, conditions: str, kernel: str) -> None:
        write_json(self._kernels, self.kernels() | {conditions: kernel})

    def tokenizer(self) -> Tokenizer:
        with on_disk(self._tokenizer) as directory:
            return load_tokenizer(directory)

    def carried(self) -> dict[str, np.ndarray]:
        """The tensors that came with `init` and are not trained."""
        if not self._carried.exists():
            return {}
        try:
            with on_disk(self._carried) as file:
                return safetensors.numpy.load_file(file)
        except safetensors.SafetensorError as error:
            raise UserError(f"{self._carried} is damaged: {error}.") from error

    def metrics_until(self, step: int) -> list[dict[str, Any]]:
        """The lines of `metrics.jsonl` up to `step`, less one that a kill cut short."""
        lines = []
        for text in self.metrics.read_bytes().splitlines() if self.metrics.exists() else []:
            with contextlib.suppress(KeyError, TypeError, ValueError):
                if (line := json.loads(text))["step"] <= step:
                    lines.append(line)
        return lines
