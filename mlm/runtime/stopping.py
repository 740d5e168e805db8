"""Turns Ctrl-C and SIGTERM into a request to stop, and lets all hosts act on one at the same step."""

import signal
import threading
from typing import Any, Self

import jax
import numpy as np

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class StopRequest:
    """After the first signal the usual handlers are back, so a second one ends the process at once."""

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
