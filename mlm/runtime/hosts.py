"""The processes of one run: how they agree, take turns, and end together. One process needs no others."""

import contextlib
import itertools
import json
import logging
import os
import re
import signal
import sys
import threading
import time
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self, TypeVar

import jax
import numpy as np
from jax.experimental.compilation_cache import compilation_cache

from mlm.console import log
from mlm.errors import Stopped, UserError
from mlm.files import reading, writing
from mlm.runtime.cluster import Cluster, leave_without_waiting

_T = TypeVar("_T")
_SECONDS_TO_FAIL_ALIKE = 2.0  # Most mistakes strike every host, and then each should tell its own.
_BROKEN_COLLECTIVE = re.compile(r"Gloo .* failed|NCCL .* remote process exited|stopped sending heartbeats")
_runs = itertools.count()  # One process may train several times, and keys are never taken back.
_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Hosts:
    """Every host must make the same calls in the same order.

    They go through the coordinator's store of keys, not through the devices, so a wait has no time limit.
    """

    def __init__(self, index: int = 0, count: int = 1, store: Any = None, run: int = 0) -> None:
        self.index, self.count, self.is_first = index, count, index == 0
        self._store, self._prefix, self._rounds = store, f"mlm/{run}", itertools.count()

    def gather(self, value: _T) -> list[_T]:
        """Each host's `value`, which must suit JSON."""
        if self.count == 1:
            return [value]
        folder, began = f"{self._prefix}/{next(self._rounds)}", time.monotonic()
        self._store.key_value_set(f"{folder}/{self.index}", json.dumps(value))
        failure = ""
        while len(values := self._read(folder)) < self.count:
            if failure:  # Heard before the last reading, so the host failed before this round and not in it.
                raise UserError(failure)
            time.sleep(min(0.001 + (time.monotonic() - began) / 10, 0.5))
            failure = self.failure()
        return [values[index] for index in range(self.count)]

    def agreed(self, value: _T) -> _T:
        """The first host's `value`."""
        return self.gather(value)[0]

    def wait(self) -> None:
        """Returns once every host has come this far."""
        self.gather(None)

    def check_same(self, facts: Mapping[str, Any], cure: str) -> None:
        """Refuses to go on unless all hosts have the same `facts`."""
        first, *others = self.gather(dict(facts))
        for index, theirs in enumerate(others, 1):
            for name in first | theirs:
                if first.get(name) != theirs.get(name):
                    values = f"{first.get(name)} on host 0 and {theirs.get(name)} on host {index}"
                    raise UserError(f"{name} is {values}; {cure}")

    def sharing(self, directory: Path) -> list[bool]:
        """For each host, whether its `directory` is the very one that the first host has."""
        if self.count == 1:
            return [True]
        mark = directory / self.agreed(f".hosts-{uuid.uuid4().hex}")
        if self.is_first:
            with writing(directory):
                directory.mkdir(parents=True, exist_ok=True)
                mark.write_bytes(b"")
        self.wait()
        with reading(directory):
            seen = mark.exists()
        everywhere = self.gather(seen)
        if self.is_first:
            mark.unlink()
        return everywhere

    @contextlib.contextmanager
    def filling(self, cache: Path) -> Iterator[None]:
        """Hosts that share the first one's `cache` enter the block after it has left, and find the work done.

        Locks would not do: many network file systems hold them for one machine only.
        """
        follows = self.sharing(cache)[self.index] and not self.is_first
        if follows:
            self.wait()
        yield
        if not follows:
            self.wait()
        self.wait()

    def announce_failure(self, reason: str) -> None:
        """Tells the other hosts that this one has failed."""
        if not self.failure():  # Those that follow from the first would only hide it.
            self._store.key_value_set(f"{self._prefix}/failed/{self.index}", json.dumps(reason))

    def failure(self) -> str:
        """What another host has announced, if any has."""
        failed = self._read(f"{self._prefix}/failed")
        return f"host {min(failed)} has failed: {failed[min(failed)]}" if failed else ""

    def _read(self, folder: str) -> dict[int, Any]:
        entries = self._store.key_value_dir_get(folder)
        return {int(key.rpartition("/")[2]): json.loads(value) for key, value in entries}


@contextlib.contextmanager
def joined(cluster: Cluster) -> Iterator[Hosts]:
    """Within the block only the first host logs, and an error on any host ends them all."""
    cluster.connect()
    if jax.process_count() == 1:
        yield Hosts()
        return
    if not jax.distributed.is_initialized():
        raise UserError(f"this TPU has {jax.process_count()} hosts; add --config.hosts.detect=tpu on each.")
    from jax._src import distributed  # Private, so a run on one host must not depend on it.

    hosts = Hosts(jax.process_index(), jax.process_count(), distributed.global_state.client, next(_runs))
    with _compiling_alike(), _one_voice(hosts), _failing_together(hosts):
        yield hosts
        hosts.wait()


@contextlib.contextmanager
def _compiling_alike() -> Iterator[None]:
    """Only the first CPU host finds programs in JAX's cache, and in 0.12 those deadlock with fresh ones."""
    was_enabled = jax.config.values["jax_enable_compilation_cache"]
    jax.config.update("jax_enable_compilation_cache", was_enabled and jax.default_backend() != "cpu")
    compilation_cache.reset_cache()  # JAX reads the setting once.
    try:
        yield
    finally:
        jax.config.update("jax_enable_compilation_cache", was_enabled)
        compilation_cache.reset_cache()


@contextlib.contextmanager
def _one_voice(hosts: Hosts) -> Iterator[None]:
    level, stdout = log.level, os.dup(1)
    log.setLevel(level if hosts.is_first else logging.ERROR)
    sys.stdout.flush()
    os.dup2(2, 1)  # Gloo reports each connection on standard output, which is for results.
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(stdout, 1)
        os.close(stdout)
        log.setLevel(level)


@contextlib.contextmanager
def _failing_together(hosts: Hosts) -> Iterator[None]:
    """A host that falls silent is JAX's affair: when its heartbeats have stopped, JAX ends the others."""
    left = threading.Event()
    watcher = threading.Thread(target=_watch, args=(hosts, left), daemon=True)
    watcher.start()
    try:
        yield
    except Stopped:  # All hosts have agreed to it.
        raise
    except BaseException as error:
        if _is_lost_connection(error):
            leave_without_waiting(2)
            raise UserError(
                f"host {hosts.index} has lost its connection to another host. The same command resumes from "
                "the newest checkpoint, on any number of hosts."
            ) from error
        hosts.announce_failure(str(error) if isinstance(error, UserError) else repr(error))
        raise
    finally:
        left.set()
        watcher.join()


def _watch(hosts: Hosts, left: threading.Event) -> None:
    """Ends the process if another host fails, as the main thread may be in a collective and hear nothing."""
    with contextlib.suppress(jax.errors.JaxRuntimeError):  # The coordinator is gone, and JAX will say so.
        while not left.wait(1):
            if (failure := hosts.failure()) and not left.wait(_SECONDS_TO_FAIL_ALIKE):
                print(f"error: {failure}", file=sys.stderr, flush=True)
                try:
                    jax.distributed.shutdown()  # The failed host waits for this, to end with its own status.
                finally:
                    os._exit(2)


def _is_lost_connection(error: BaseException | None) -> bool:
    while error is not None:
        if not isinstance(error, UserError) and _BROKEN_COLLECTIVE.search(str(error)):
            return True
        error = error.__cause__
    return False


class StopRequest:
    """Turns a first Ctrl-C or SIGTERM into a request. A second ends the process, by the usual handlers."""

    def __init__(self) -> None:
        self.signal: int | None = None
        self._usual: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # No other thread may set handlers.
            self._usual = {number: signal.signal(number, self._note) for number in _SIGNALS}
        return self

    def _note(self, number: int, _: object) -> None:
        self.signal = number
        self.__exit__()

    def __exit__(self, *_: object) -> None:
        for number, handler in self._usual.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


class Poll:
    """Tells every host, at the same step, the largest of each number that any host has put to it.

    The numbers travel over the devices behind the step in hand and are read a step later, so nothing waits.
    """

    def __init__(self) -> None:
        mesh = jax.sharding.Mesh(jax.devices(), "devices")
        self._by_device = jax.NamedSharding(mesh, jax.P("devices"))
        self._largest = jax.jit(lambda x: x.max(axis=0), out_shardings=jax.NamedSharding(mesh, jax.P()))
        self._on_its_way: jax.Array | None = None

    def __call__(self, *numbers: int) -> list[int]:
        """One host hears its own `numbers` at once. Several hear zeros in answer to the first call."""
        if jax.process_count() == 1:
            return list(numbers)
        own = np.tile(np.array(numbers, np.int32), (jax.local_device_count(), 1))
        earlier = self._on_its_way
        self._on_its_way = self._largest(jax.make_array_from_process_local_data(self._by_device, own))
        return [0] * len(numbers) if earlier is None else earlier.tolist()
