"""`metrics.jsonl` and TensorBoard events."""

import contextlib
import json
import math
import time
from typing import Any

from mlm.files import atomically, copy, is_remote, scratch, writing
from mlm.runtime.process import as_if_missing
from mlm.workdir.directory import Workdir

with as_if_missing("torch"):  # TensorboardX would spend over a second importing it, for a type annotation.
    from tensorboardX.event_file_writer import EventsWriter
    from tensorboardX.proto.event_pb2 import Event, SessionLog
    from tensorboardX.proto.summary_pb2 import Summary

_SECONDS_BETWEEN_FLUSHES = 5.0  # A flush of events waits for the disk, and the devices wait with it.
_SECONDS_BETWEEN_UPLOADS = 120.0


class Metrics(contextlib.ExitStack):
    """A line per step that has news. Every host keeps the lines, and one has them `written`.

    Lines after `step`, left by a killed run, are dropped.
    """

    def __init__(self, workdir: Workdir, step: int, *, written: bool) -> None:
        super().__init__()
        self.lines = workdir.metrics_until(step) if step else []
        self._written, self._bucket = written, workdir.path if written and is_remote(workdir.path) else None
        self._flushed, self._uploaded = -math.inf, time.monotonic()
        if not written:
            return
        # Nothing can be appended to in a bucket, so the files grow on disk and are copied there at intervals.
        self._local = local = Workdir(self.enter_context(scratch())) if self._bucket else workdir
        with atomically(local.metrics) as draft:
            draft.write_text("".join(json.dumps(line) + "\n" for line in self.lines))
        with writing(local.tensorboard):
            local.tensorboard.mkdir(exist_ok=True)
            # Not `SummaryWriter`: its thread would hide a full disk from us.
            self._events = EventsWriter(str(local.tensorboard.absolute() / "events"), f".{step}")
        self._event(step + bool(step), session_log=SessionLog(status=SessionLog.START))
        self.callback(self._finish)

    def write(self, step: int, values: dict[str, float]) -> None:
        """Adds the line of one step."""
        finite = {name: value for name, value in values.items() if math.isfinite(value)}  # JSON has no NaN.
        self.lines.append({"step": step} | finite)
        if not self._written:
            return
        with writing(self._local.metrics), self._local.metrics.open("a") as file:
            file.write(json.dumps(self.lines[-1]) + "\n")
        scalars = [Summary.Value(tag=name, simple_value=value) for name, value in finite.items()]
        self._event(step, summary=Summary(value=scalars))
        if time.monotonic() - self._uploaded > _SECONDS_BETWEEN_UPLOADS:
            self.secure()

    def latest(self, name: str, default: Any = None) -> Any:
        """Gives the newest value of a metric."""
        return next((line[name] for line in reversed(self.lines) if name in line), default)

    def secure(self) -> None:
        """Sees that the lines so far would outlast this machine, as the checkpoint that follows will."""
        if self._bucket:
            with writing(self._bucket):
                self._events.flush()
                copy(self._local.path, self._bucket)
            self._uploaded = time.monotonic()

    def _event(self, step: int, **content: Any) -> None:
        with writing(self._local.tensorboard):
            self._events.write_event(Event(wall_time=time.time(), step=step, **content))
            if time.monotonic() - self._flushed > _SECONDS_BETWEEN_FLUSHES:
                self._events.flush()
                self._flushed = time.monotonic()

    def _finish(self) -> None:
        self.secure()
        with writing(self._local.tensorboard):
            self._events.close()
