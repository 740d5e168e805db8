"""The device mesh: rows are split over it and weights are copied. One device is a mesh of one."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import AxisType, NamedSharding

from mlm.errors import UserError
from mlm.models.compute import DATA_AXIS


class Mesh:
    def __init__(self, devices: Sequence[Any] | None = None) -> None:
        devices = devices or jax.devices()
        self.size, self.device = len(devices), devices[0]
        # Explicit axes, the default, refuse a table lookup with sharded ids.
        self._mesh = jax.make_mesh((self.size,), (DATA_AXIS,), (AxisType.Auto,), devices=devices)
        self.by_row = NamedSharding(self._mesh, jax.P(DATA_AXIS))
        self.everywhere = NamedSharding(self._mesh, jax.P())

    def active(self) -> Any:
        """A context in which traced code can see the mesh."""
        return jax.set_mesh(self._mesh)

    def split(self, rows: Any) -> Any:
        return jax.device_put(rows, self.by_row)

    def replicate(self, tree: Any) -> Any:
        return jax.device_put(tree, self.everywhere)

    def round_up(self, rows: int) -> int:
        return -(-rows // self.size) * self.size

    def check_divides(self, rows: int, setting: str) -> None:
        if rows % self.size:
            near = [n for n in (self.round_up(rows) - self.size, self.round_up(rows)) if n]
            raise UserError(
                f"{setting}={rows} does not divide among {self.size} devices; "
                f"use {' or '.join(map(str, near))}."
            )

    def describe(self) -> str:
        return f"{self.size} x {self.device.device_kind}"
