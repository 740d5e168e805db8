"""The work directory: its files, its format and its lock."""

import contextlib
import dataclasses
import itertools
import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import filelock
import numpy as np
import safetensors.numpy

from mlm.config.trust import check_trusted
from mlm.console import log
from mlm.errors import UserError
from mlm.files import atomically, copy, is_remote, on_disk, read_json, reading, remove, write_json, writing
from mlm.models.architecture import Architecture, HeadSpec
from mlm.text.tokenizers import Tokenizer, load_tokenizer
from mlm.workdir.checksums import DamagedCheckpoint, checksum, verify
from mlm.workdir.migrations import from_format_1

FORMAT_VERSION = 2
_COMMITTED = "commit_success.txt"  # Orbax writes it into a checkpoint last.

_T = TypeVar("_T")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Record:
    """What is settled when a run starts and holds to its end."""

    config: dict[str, Any]  # Resolved.
    steps: int
    architecture: Architecture
    heads: dict[str, HeadSpec]  # Those that are trained, and those that are only carried.
    data: dict[str, Any]  # `documents`, `tokens`, and the fingerprints of the `train` and `valid` text.
    origin: dict[str, Any]
    trained: list[str]  # The heads that it trains.
    extended_from: list[int] = dataclasses.field(default_factory=list)  # The steps of its earlier budgets.
    tokens_before: int = 0  # The `pretraining_tokens` of the model that it started from.
    init: dict[str, Any] = dataclasses.field(default_factory=dict)  # By which that model is known again.
    unit: str = "rows"  # What `train.batch` counts: packed "rows" of text, or a task's "examples".
    uses_best: bool = False  # Whether the directory stands for its best checkpoint, and not for its newest.
    caveat: str = ""  # Why the held-out figures mean little, if they do.
    carried_checksum: str = ""


def shortfall(line: Mapping[str, Any]) -> float | None:
    """What ranks checkpoints, lowest first: a task's held-out score, negated, or else the held-out loss."""
    return -line["valid_score"] if "valid_score" in line else line.get("valid_loss")


def held_out(line: Mapping[str, Any], *, baselines: bool = False) -> dict[str, float]:
    """A line's held-out metrics, named as an objective names them."""
    starts = ("valid_", "baseline_") if baselines else "valid_"
    return {name.removeprefix("valid_"): x for name, x in line.items() if name.startswith(starts)}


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

    def preferred_steps(self) -> list[int]:
        """The checkpoints, first the one that the directory stands for: a task's best, or else the newest."""
        steps = self.saved_steps()[::-1]
        if not self.record().uses_best:
            return steps

        def rank(step: int) -> float:
            saved = self._saved_metrics(step).get("valid_loss")
            known = shortfall(self.metrics_at(step)) if saved is None else saved
            return math.inf if known is None else known

        return sorted(steps, key=rank)

    def step_to_use(self) -> int:
        """The first of the `preferred_steps` whose weights pass their checksums."""
        return self.first_intact(self.preferred_steps(), lambda path: verify(path, "weights"))[0]

    def first_intact(self, steps: Sequence[int], read: Callable[[Path], _T]) -> tuple[int, _T]:
        """The first of `steps` whose checkpoint `read` does not find damaged, and what it gave."""
        faults = []
        for step in steps:
            try:
                result = read(self.checkpoints / str(step))
            except DamagedCheckpoint as error:
                faults.append(f"{self.checkpoints / str(step)} is damaged ({error.cause})")
                continue
            if faults:
                log.warning(f"the checkpoint {'; '.join(faults)}; using step {step:,} instead.")
            return step, result
        raise UserError(
            f"{self.path} has no intact checkpoint: {'; '.join(faults)}. Restore one from a copy, or train "
            "again in another --workdir."
        )

    def set_aside(self, step: int) -> None:
        """Renames a damaged checkpoint, so that its step can be saved again."""
        checkpoint = self.checkpoints / str(step)
        names = (f"{step}.damaged{number or ''}" for number in itertools.count())
        with writing(checkpoint):
            target = next(path for name in names if not (path := self.checkpoints / name).exists())
            if is_remote(checkpoint):
                copy(checkpoint, target)
                remove(checkpoint)
            else:
                checkpoint.rename(target)
        log.info(f"The damaged checkpoint is kept as {target}.")

    def metrics_at(self, step: int) -> dict[str, Any]:
        """A checkpoint's line of metrics: its own copy, or else that in `metrics.jsonl`, or nothing."""
        if metrics := self._saved_metrics(step).get("figures"):
            return metrics
        return next((line for line in reversed(self.metrics_until(step)) if line["step"] == step), {})

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other runs out. The system lets go of the lock however the process ends.

        A bucket has no locks, and there the lock's file only marks the directory as ours.
        """
        ours = self._config, self._tokenizer, self._carried, self.checkpoints, self.metrics, self.tensorboard
        if not (self.has_run() or self._lock.exists()) and (found := [p.name for p in ours if p.exists()]):
            raise UserError(
                f"{self.path} holds {found[0]} but is no work directory; choose another --workdir."
            )
        is_new = not self.path.exists()
        with self._take_lock():
            self._sweep()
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

    def _sweep(self) -> None:
        """Removes what killed runs left. In a bucket, Orbax clears its own drafts."""
        for pattern in () if is_remote(self.path) else (".hosts-*", "checkpoints/*.orbax-checkpoint-tmp*"):
            for path in self.path.glob(pattern):
                with contextlib.suppress(OSError):
                    remove(path)

    def begin(self, record: Record, tokenizer: Tokenizer, carried: dict[str, np.ndarray]) -> None:
        """Writes a new run's files, over those of one that never reached a checkpoint."""
        with writing(self.path):
            for file in (self._run, self._carried, self._kernels):
                file.unlink(missing_ok=True)
            for directory in (self._tokenizer, self.tensorboard, self.checkpoints / "0"):
                remove(directory)
        with atomically(self._tokenizer) as draft:
            tokenizer.save(draft)
        if carried:
            with atomically(self._carried) as draft:
                draft.write_bytes(safetensors.numpy.save(carried))
                record = dataclasses.replace(record, carried_checksum=checksum(draft))
        write_json(self._config, record.config)
        self.rewrite(record)  # `run.json` marks the rest whole.

    def rewrite(self, record: Record) -> None:
        """Writes `run.json` first, so that a new budget which a kill cuts short can be given again."""
        fields = dataclasses.asdict(record)
        config = fields.pop("config")
        write_json(self._run, {"format_version": FORMAT_VERSION} | fields)
        write_json(self._config, config)

    def record(self) -> Record:
        fields = read_json(self._run)
        try:
            if (version := fields.pop("format_version")) > FORMAT_VERSION:
                raise UserError(
                    f"{self.path} has format {version}, and this release reads {FORMAT_VERSION}; upgrade mlm."
                )
            config = self._settings()
            if version == 1:
                from_format_1(fields, config)
            fields["architecture"] = Architecture(**fields["architecture"])
            fields["heads"] = {name: HeadSpec(**head) for name, head in fields["heads"].items()}
            check_trusted(self.path, fields["architecture"], fields["heads"])
            return Record(config=config, **fields)
        except (AttributeError, KeyError, TypeError) as error:
            raise UserError(f"{self._run} is damaged: {error!r}.") from error

    def _settings(self) -> dict[str, Any]:
        match config := read_json(self._config):
            case {"data": {"length": int()}, "train": {"batch": int()}}:
                return config | {"trust_code": False}  # Only the user can grant that.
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
        if not (expected := self.record().carried_checksum) and not self._carried.exists():
            return {}
        try:
            with on_disk(self._carried) as file:
                if expected and checksum(file) != expected:
                    raise UserError(
                        f"{self._carried} is damaged: it fails its checksum; restore it from a copy."
                    )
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

    def _saved_metrics(self, step: int) -> dict[str, Any]:
        """What `Checkpoints.save` was given, unless that is lost or damaged."""
        checkpoint = self.checkpoints / str(step)
        try:
            verify(checkpoint, "metrics")
            return dict(read_json(checkpoint / "metrics" / "metrics"))
        except (UserError, TypeError, ValueError):
            return {}
