"""Messages and progress, all on standard error. Silence them through `logging.getLogger("mlm")`."""

import contextlib
import logging
import os
import sys
import time
from collections.abc import Iterator
from typing import Self

from tqdm import tqdm

SECONDS_BETWEEN_PLAIN_LINES = 10.0

_BAR_AT_ITS_NARROWEST = len(" 100%|#####| 00:00:00 left, ")


class _AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + record.getMessage(), file=sys.stderr)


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


def _terminal_columns() -> int:
    try:
        return os.get_terminal_size(sys.stderr.fileno()).columns
    except (OSError, ValueError):
        return 0


class Progress:
    """A bar on a terminal; elsewhere a plain line every few seconds."""

    def __init__(self, label: str, total: int, *, done: int = 0, unit: str = "") -> None:
        self._label, self._total, self._unit = label, total, unit
        self._first = self._done = done
        self._started = self._last_line = time.monotonic()
        sized = _terminal_columns() > 0  # On a terminal that gives no size, tqdm would draw nothing.
        self._bar = tqdm(
            desc=label,
            total=total,
            initial=done,
            file=sys.stderr,
            disable=not (sys.stderr.isatty() and log.isEnabledFor(logging.INFO)),
            leave=False,
            dynamic_ncols=sized,
            ncols=None if sized else 79,
            nrows=None if sized else 24,
            bar_format="{desc} {percentage:3.0f}%|{bar}| {remaining} left{postfix}",
        )

    def update(self, done: int, note: str = "", extra: str = "") -> None:
        """Records that `done` of the total are finished. A narrow bar drops the count, and then `extra`."""
        count = f"{done:,}/{self._total:,} {self._unit}".strip()
        status, shorter = (", ".join(filter(None, parts)) for parts in ([count, note, extra], [note, extra]))
        now = time.monotonic()
        if not self._bar.disable:
            room = (_terminal_columns() or 80) - len(self._label) - _BAR_AT_ITS_NARROWEST
            fitting = (text for text in (status, shorter) if 0 < len(text) < room)
            self._bar.set_postfix_str(next(fitting, note or status), refresh=False)
            self._bar.update(done - self._done)
        elif now - self._last_line >= SECONDS_BETWEEN_PLAIN_LINES and done > self._first:
            left = (now - self._started) * max(self._total - done, 0) / (done - self._first)
            log.info(f"{self._label}: {status}, {tqdm.format_interval(left)} left")
            self._last_line = now
        self._done = done

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()
