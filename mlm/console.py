"""Messages and progress, all on standard error. Silence them through `logging.getLogger("mlm")`."""

import contextlib
import functools
import logging
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console

SECONDS_BETWEEN_PLAIN_LINES = 10.0
_SECONDS_BETWEEN_DRAWINGS = 0.1


@functools.cache
def _terminal() -> "Console":
    from rich.console import Console  # Late, since pipes, files and notebooks get plain lines.

    return Console(stderr=True, force_jupyter=False, highlight=False)


def _has_bars() -> bool:
    return sys.stderr.isatty() and _terminal().is_interactive


class _AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        line = "warning: " * (record.levelno >= logging.WARNING) + record.getMessage()
        if _has_bars():
            _terminal().out(line)  # Unlike `print`, it neither wraps nor reads markup.
        else:
            sys.stderr.write(f"{line}\n")


log = logging.getLogger("mlm")
if log.level == logging.NOTSET:  # This module is imported late, often after the user has chosen a level.
    log.setLevel(logging.INFO)
log.addHandler(_AboveTheBar())
log.propagate = False


@contextlib.contextmanager
def root_logger_kept() -> Iterator[None]:
    """Orbax logs through Abseil, which would configure a bare root logger and so void `basicConfig`."""
    if logging.root.handlers or not (stand_in := logging.lastResort):
        yield
        return
    logging.root.addHandler(stand_in)
    try:
        yield
    finally:
        logging.root.removeHandler(stand_in)


class Progress(contextlib.ExitStack):
    """A bar on a terminal; elsewhere a plain line every few seconds."""

    def __init__(self, label: str, total: int, *, done: int = 0, unit: str = "") -> None:
        super().__init__()
        self._label, self._total, self._unit, self._first = label, total, unit, done
        self._started = self._shown = time.monotonic()
        self._bar = None
        if _has_bars() and log.isEnabledFor(logging.INFO):
            from rich import progress

            text = progress.TextColumn("{task.description}", markup=False)
            self._bar = progress.Progress(
                progress.BarColumn(None),
                text,
                console=_terminal(),
                auto_refresh=False,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._task = self.enter_context(self._bar).add_task(label, total=total, completed=done)
            _terminal().show_cursor()  # Or a killed run would leave it hidden.

    def update(self, done: int, note: str = "", extra: str = "") -> None:
        """Records that `done` of the total are finished. A narrow bar drops the count, and then `extra`."""
        now, pause = time.monotonic(), _SECONDS_BETWEEN_DRAWINGS if self._bar else SECONDS_BETWEEN_PLAIN_LINES
        if now - self._shown < pause or done <= self._first:
            return
        self._shown, count = now, f"{done:,}/{self._total:,} {self._unit}".strip()
        seconds = int((now - self._started) * max(self._total - done, 0) / (done - self._first))
        left = f"{seconds // 3600}:{seconds // 60 % 60:02}:{seconds % 60:02} left".removeprefix("0:")
        choices = [count, note, extra, left], [note or count, extra, left], [note or count, left]
        lines = [f"{self._label}: {', '.join(filter(None, parts))}" for parts in choices]
        if self._bar:
            fitting = next((line for line in lines if len(line) + 6 < _terminal().width), lines[-1])
            self._bar.update(self._task, completed=done, description=fitting, refresh=True)
        else:
            log.info(lines[0])
