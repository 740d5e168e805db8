"""Runs the parts of `benchmarks/accelerator.py` in processes of their own, against a deadline."""

import contextlib
import dataclasses
import multiprocessing
import multiprocessing.connection
import os
import signal
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

_HEADER = "| Second | What | Found | |\n|---|---|---|---|"
OK, FAILED, LATE = "ok", "FAILED", "OUT OF TIME"


@dataclasses.dataclass(frozen=True)
class Results:
    """A Markdown table that any process adds to. A row is on disk and on the screen at once."""

    path: Path
    began: float = dataclasses.field(default_factory=time.time)

    def start(self, title: str) -> None:
        """Earlier tables stay, since a run may be spread over several commands."""
        self._write(f"\n{title}\n\n{_HEADER}")

    def add(self, what: str, found: str, verdict: str = OK) -> None:
        self._write(f"| {time.time() - self.began:.0f} | {what} | {found.replace('|', '/')} | {verdict} |")

    @contextlib.contextmanager
    def trying(self, what: str) -> Iterator[None]:
        """A failure becomes a row, since the other parts still tell much."""
        try:
            yield
        except Exception as failure:
            traceback.print_exc()
            self.add(what, " ".join(f"{type(failure).__name__}: {failure}".split())[:300], FAILED)

    def all_ok(self) -> bool:
        table = self.path.read_text("utf-8").rpartition(_HEADER)[2]
        return not any(f"| {verdict} |\n" in table for verdict in (FAILED, LATE))

    def _write(self, line: str) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write(line + "\n")
        print(line, flush=True)


class Job(NamedTuple):
    name: str
    function: Callable[..., None]  # Called with the `Results`, and then the `arguments`.
    arguments: tuple[Any, ...]


def run_jobs(jobs: Sequence[Job], results: Results, workers: int, seconds: float) -> None:
    """Returns by so many `seconds` after the results began. A process gives an accelerator back by ending."""
    waiting, running = list(jobs), {}
    try:
        while (waiting or running) and (left := results.began + seconds - time.time()) > 0:
            while waiting and len(running) < workers:
                job = waiting.pop(0)
                process = multiprocessing.get_context("spawn").Process(target=_work, args=(job, results))
                process.start()
                running[process] = job
            multiprocessing.connection.wait([each.sentinel for each in running], min(left, 1))
            for process in [each for each in running if each.exitcode is not None]:
                job = running.pop(process)
                _end(process)
                if process.exitcode:
                    results.add(job.name, f"its process ended with status {process.exitcode}", FAILED)
    finally:
        for process in running:
            _end(process)
    for job in [*running.values(), *waiting]:
        results.add(job.name, "not finished; run it alone with --only, --recipes or --lengths", LATE)


def _work(job: Job, results: Results) -> None:
    os.setpgid(0, 0)  # So that it can be ended with all that it started.
    with results.trying(job.name):
        job.function(results, *job.arguments)


def _end(process: Any) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.join()
