"""Messages and progress, all on standard error. Silence them through `logging.getLogger("mlm")`."""

import logging
import sys
import time
from typing import Self

from tqdm import tqdm

SECONDS_BETWEEN_PLAIN_LINES = 10.0


class _AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + record.getMessage(), file=sys.stderr)


log = logging.getLogger("mlm")
log.setLevel(logging.INFO)
log.addHandler(_AboveTheBar())
log.propagate = False


class Progress:
    """A bar on a terminal; elsewhere a plain line every few seconds."""

    def __init__(self, label: str, total: int, *, done: int = 0, unit: str = "") -> None:
        self._label, self._total, self._unit = label, total, unit
        self._first = self._done = done
        self._started = self._last_line = time.monotonic()
        self._bar = tqdm(
            desc=label,
            total=total,
            initial=done,
            file=sys.stderr,
            disable=not (sys.stderr.isatty() and log.isEnabledFor(logging.INFO)),
            leave=False,
            dynamic_ncols=True,
            bar_format="{desc} {percentage:3.0f}%|{bar}| {remaining} left{postfix}",
        )

    def update(self, done: int, note: str = "") -> None:
        """Records that `done` of the total are finished; `note` is shown beside the count."""
        status = ", ".join(filter(None, [f"{done:,}/{self._total:,} {self._unit}".strip(), note]))
        now = time.monotonic()
        if not self._bar.disable:
            self._bar.set_postfix_str(status, refresh=False)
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
