"""A profiler trace of a few steps."""

import contextlib
import shlex
from pathlib import Path
from typing import Any

import jax

from mlm.console import log
from mlm.files import atomically, remove

WARM_UP_STEPS = 5


class Profile(contextlib.ExitStack):
    """Traces `count` of the steps after `done`, once a few have warmed up; or a short run's last ones."""

    def __init__(self, directory: Path, count: int, done: int, steps: int) -> None:
        super().__init__()
        self._last = min(done + WARM_UP_STEPS + count, steps)
        self._first = max(self._last - count, done) + 1
        self._directory, self._wanted = directory / str(self._first), count > 0

    def before(self, step: int, state: Any) -> None:
        """Starts tracing if `step` is the first to be traced."""
        if self._wanted and step == self._first:
            jax.block_until_ready(state)
            remove(self._directory)
            draft = self.enter_context(atomically(self._directory))
            options = jax.profiler.ProfileOptions()
            options.python_tracer_level = 0  # Tracing each Python call would make the host look slow.
            self.enter_context(jax.profiler.trace(draft, profiler_options=options))

    def after(self, step: int, state: Any) -> None:
        """Writes the trace if `step` is the last to be traced."""
        if self._wanted and step == self._last:
            jax.block_until_ready(state)
            self.close()
            log.info(
                f"Traced steps {self._first:,} to {step:,}. Run `pip install xprof` and `xprof --logdir="
                f"{shlex.quote(str(self._directory))}`, or open the trace.json.gz in it at ui.perfetto.dev."
            )
