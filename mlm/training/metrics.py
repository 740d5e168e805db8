"""`metrics.jsonl` and TensorBoard events."""

import json
import math
import time
from typing import Any, Self

from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary

from mlm.files import atomically, writing
from mlm.workdir.directory import Workdir

_SECONDS_BETWEEN_FLUSHES = 5.0  # A flush of events waits for the disk, and the devices wait with it.


class MetricsLog:
    """Appends a line per step that has news. Lines after `step`, left by a killed run, are dropped."""

    def __init__(self, workdir: Workdir, step: int) -> None:
        self._workdir, self._flushed = workdir, -math.inf
        self.lines = workdir.metrics_until(step) if step else []
        with atomically(workdir.metrics) as draft:
            draft.write_text("".join(json.dumps(line) + "\n" for line in self.lines))
        with writing(workdir.tensorboard):
            workdir.tensorboard.mkdir(exist_ok=True)
            # Not `SummaryWriter`: its thread would hide a full disk from us.
            self._events = EventsWriter(str(workdir.tensorboard.absolute() / "events"), f".{step}")
        self._event(step + bool(step), session_log=SessionLog(status=SessionLog.START))

    def write(self, step: int, values: dict[str, float]) -> None:
        finite = {name: value for name, value in values.items() if math.isfinite(value)}  # JSON has no NaN.
        self.lines.append({"step": step} | finite)
        with writing(self._workdir.metrics), self._workdir.metrics.open("a") as file:
            file.write(json.dumps(self.lines[-1]) + "\n")
        scalars = [Summary.Value(tag=name, simple_value=value) for name, value in finite.items()]
        self._event(step, summary=Summary(value=scalars))

    def latest(self, name: str, default: Any = None) -> Any:
        return next((line[name] for line in reversed(self.lines) if name in line), default)

    def _event(self, step: int, **content: Any) -> None:
        with writing(self._workdir.tensorboard):
            self._events.write_event(Event(wall_time=time.time(), step=step, **content))
            if time.monotonic() - self._flushed > _SECONDS_BETWEEN_FLUSHES:
                self._events.flush()
                self._flushed = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with writing(self._workdir.tensorboard):
            self._events.close()
