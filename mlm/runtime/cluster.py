"""Starts `jax.distributed`. Unless the `hosts` settings ask for it, nothing is detected or opened."""

import atexit
import contextlib
import dataclasses
import functools
import ipaddress
import os
import socket
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

import jax

from mlm.errors import UserError

_SLURM_VARIABLES = ("SLURM_JOB_ID", "SLURM_STEP_NODELIST", "SLURM_NTASKS", "SLURM_PROCID", "SLURM_LOCALID")
_GKE_VARIABLES = ("TPU_PROCESS_ADDRESSES", "TPU_WORKER_HOSTNAMES")
_SECONDS_TO_OUTLAST = 3_600  # One host may export after training. A dead one is known by its heartbeats.


@dataclasses.dataclass(frozen=True)
class Cluster:
    """The `hosts` settings."""

    detect: str = ""
    coordinator: str = ""
    count: int | None = None
    index: int | None = None
    timeout: int = 120

    def __post_init__(self) -> None:
        names = ("coordinator", "count", "index")
        given = [f"hosts.{name}" for name in names if getattr(self, name) not in ("", None)]
        if self.detect and given:
            raise UserError(f"hosts.detect={self.detect} finds {given[0]} by itself; set only one of them.")
        if missing := given and [f"hosts.{name}" for name in names if f"hosts.{name}" not in given]:
            raise UserError(f"{given[0]} needs {' and '.join(missing)} as well; or use hosts.detect alone.")
        if self.count and self.index and self.index >= self.count:
            raise UserError(
                f"hosts.index={self.index} must be below hosts.count={self.count}; the first is 0."
            )
        host, _, port = self.coordinator.rpartition(":")
        is_address = host and "/" not in host and port.isdecimal() and 0 < int(port) < 65_536
        if self.coordinator and not is_address:
            raise UserError(
                f"hosts.coordinator={self.coordinator} must be the address of host 0 and a free port on it, "
                "such as 10.0.0.1:8476."
            )

    def connect(self) -> None:
        """Waits for all hosts. A process that is connected already, even by its own call, stays as it is."""
        if jax.distributed.is_initialized() or not (self.detect or self.coordinator):
            return
        from jax._src import xla_bridge  # Private, so a run on one host must not depend on it.

        if xla_bridge.backends_are_initialized():
            raise UserError(
                "hosts must be joined before JAX computes anything; call mlm.train first, or begin the "
                "program with jax.distributed.initialize."
            )
        place = self._detection() if self.detect else self._address()
        # It would take SIGTERM for itself, even while the text is prepared and nothing can be saved.
        was_enabled = jax.config.values["jax_enable_preemption_service"]
        jax.config.update("jax_enable_preemption_service", False)
        try:
            self._initialize(
                **place,
                initialization_timeout=self.timeout + 30,  # At its own limit JAX aborts, so ours comes first.
                heartbeat_timeout_seconds=self.timeout,
                shutdown_timeout_seconds=_SECONDS_TO_OUTLAST,
            )
        finally:
            jax.config.update("jax_enable_preemption_service", was_enabled)
        with _collectives_bound_to(self._loopback()):
            jax.devices()

    def _detection(self) -> dict[str, Any]:
        if self.detect == "tpu":
            on_gke = any(name in os.environ for name in _GKE_VARIABLES)
            return {"cluster_detection_method": "gketpu" if on_gke else "gcetpu"}
        if unset := [name for name in _SLURM_VARIABLES if name not in os.environ]:
            raise UserError(f"hosts.detect=slurm finds no ${unset[0]}; start the command with srun.")
        return {"cluster_detection_method": "slurm"}

    def _address(self) -> dict[str, Any]:
        loopback, port = self._loopback(), int(self.coordinator.rpartition(":")[2])
        if self.index == 0:
            try:  # gRPC would share the port with another run, and the two would mix their hosts.
                family = socket.AF_INET6 if ":" in loopback else socket.AF_INET
                socket.create_server((loopback, port), family=family).close()
            except OSError as error:
                reason = os.strerror(error.errno or 0)
                raise UserError(
                    f"hosts.coordinator={self.coordinator}: {reason}; use another port."
                ) from error
        return {
            "cluster_detection_method": "deactivate",
            "coordinator_address": self.coordinator,
            "coordinator_bind_address": self.coordinator if loopback else None,  # None is every interface.
            "num_processes": self.count,
            "process_id": self.index,
        }

    def _loopback(self) -> str:
        """The coordinator's address if no other machine can reach it, and otherwise nothing."""
        host = self.coordinator.rpartition(":")[0].strip("[]")
        with contextlib.suppress(ValueError):
            address = ipaddress.ip_address("127.0.0.1" if host.lower() == "localhost" else host)
            return str(address) if address.is_loopback else ""
        return ""

    def _initialize(self, **options: Any) -> None:
        """On a thread, since the call itself hears neither Ctrl-C nor a time limit short of an abort."""
        joined: Future[None] = Future()

        def join() -> None:
            try:
                joined.set_result(jax.distributed.initialize(**options))
            except Exception as error:
                joined.set_exception(error)

        threading.Thread(target=join, daemon=True).start()
        try:
            error = joined.exception(self.timeout)
        except TimeoutError:
            leave_without_waiting(2)
            raise UserError(
                f"not all hosts joined within hosts.timeout={self.timeout} seconds. Start the command on "
                "each, with the same hosts.coordinator and hosts.count and a hosts.index of its own."
            ) from None
        except KeyboardInterrupt:
            leave_without_waiting(130)
            raise
        if error:
            setting = f"detect={self.detect}" if self.detect else f"coordinator={self.coordinator}"
            raise UserError(
                f"hosts.{setting} found no hosts to join ({str(error).partition(chr(10))[0].rstrip('.')}); "
                "check hosts.coordinator, hosts.count and hosts.index."
            ) from error


def leave_without_waiting(status: int) -> None:
    """Spares the process JAX's own exit, which waits for hosts that will never come and then aborts."""
    atexit.register(os._exit, status)
    atexit.register(sys.stdout.flush)  # The last to be registered runs first.


@contextlib.contextmanager
def _collectives_bound_to(address: str) -> Iterator[None]:
    """Gloo, which joins CPUs, listens on the machine's public address, and JAX has no option for another."""
    from jaxlib import _jax as jaxlib

    usual = jaxlib.make_gloo_tcp_collectives
    jaxlib.make_gloo_tcp_collectives = functools.partial(usual, hostname=address or None)
    try:
        yield
    finally:
        jaxlib.make_gloo_tcp_collectives = usual
