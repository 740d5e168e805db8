"""`metrics.jsonl` and TensorBoard events."""

import json
import math
import tempfile
import time
from pathlib import Path
from typing import Any, Self

from mlm.files import atomically, copy, is_remote, writing
from mlm.runtime.process import as_if_missing
from mlm.workdir.directory import Workdir

with as_if_missing("torch"):  # TensorboardX would spend over a second importing it, for a type annotation.
    from tensorboardX.event_file_writer import EventsWriter
    from tensorboardX.proto.event_pb2 import Event, SessionLog
    from tensorboardX.proto.summary_pb2 import Summary

_SECONDS_BETWEEN_FLUSHES = 5.0  # A flush of events waits for the disk, and the devices wait with it.
_SECONDS_BETWEEN_UPLOADS = 120.0


class Metrics:
    """A line per step that has news. Lines after `step`, left by a killed run, are dropped."""

    def __init__(self, workdir: Workdir, step: int) -> None:
        self.lines = workdir.metrics_until(step) if step else []

    def write(self, step: int, values: dict[str, float]) -> None:
        """Adds the line of one step."""
        finite = {name: value for name, value in values.items() if math.isfinite(value)}  # JSON has no NaN.
        self.lines.append({"step": step} | finite)

    def latest(self, name: str, default: Any = None) -> Any:
        """Gives the newest value of a metric."""
        return next((line[name] for line in reversed(self.lines) if name in line), default)

    def secure(self) -> None:
        """Sees that the lines so far would outlast this machine, as the checkpoint that follows will."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass


class MetricsLog(Metrics):
    """Also appends each line to the files of a work directory on disk."""

    def __init__(self, workdir: Workdir, step: int) -> None:
        super().__init__(workdir, step)
        self._workdir, self._flushed = workdir, -math.inf
        with atomically(workdir.metrics) as draft:
            draft.write_text("".join(json.dumps(line) + "\n" for line in self.lines))
        with writing(workdir.tensorboard):
            workdir.tensorboard.mkdir(exist_ok=True)
            # Not `SummaryWriter`: its thread would hide a full disk from us.
            self._events = EventsWriter(str(workdir.tensorboard.absolute() / "events"), f".{step}")
        self._event(step + bool(step), session_log=SessionLog(status=SessionLog.START))

    def write(self, step: int, values: dict[str, float]) -> None:
        super().write(step, values)
        line = self.lines[-1]
        with writing(self._workdir.metrics), self._workdir.metrics.open("a") as file:
            file.write(json.dumps(line) + "\n")
        scalars = [Summary.Value(tag=name, simple_value=line[name]) for name in values if name in line]
        self._event(step, summary=Summary(value=scalars))

    def _event(self, step: int, **content: Any) -> None:
        with writing(self._workdir.tensorboard):
            self._events.write_event(Event(wall_time=time.time(), step=step, **content))
            if time.monotonic() - self._flushed > _SECONDS_BETWEEN_FLUSHES:
                self._events.flush()
                self._flushed = time.monotonic()

    def __exit__(self, *_: object) -> None:
        with writing(self._workdir.tensorboard):
            self._events.close()


class UploadedMetricsLog(MetricsLog):
    """Nothing can be appended to in a bucket, so the files grow on disk and are copied there at intervals."""

    def __init__(self, bucket: Workdir, step: int) -> None:
        self._bucket, self._uploaded = bucket, time.monotonic()
        self._scratch = tempfile.TemporaryDirectory()
        local = Workdir(Path(self._scratch.name))
        if bucket.metrics.exists():
            copy(bucket.metrics, local.metrics)
        super().__init__(local, step)

    def write(self, step: int, values: dict[str, float]) -> None:
        super().write(step, values)
        if time.monotonic() - self._uploaded > _SECONDS_BETWEEN_UPLOADS:
            self.secure()

    def secure(self) -> None:
        with writing(self._bucket.path):
            self._events.flush()
            copy(self._workdir.path, self._bucket.path)
        self._uploaded = time.monotonic()

    def __exit__(self, *_: object) -> None:
        with self._scratch:
            self.secure()
            super().__exit__()


def open_metrics(workdir: Workdir, step: int, *, written: bool) -> Metrics:
    """Opens a run's metrics after `step`. Every host keeps the lines, and one has them `written`."""
    if not written:
        return Metrics(workdir, step)
    return (UploadedMetricsLog if is_remote(workdir.path) else MetricsLog)(workdir, step)
