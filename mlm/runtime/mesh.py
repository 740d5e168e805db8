"""The devices of all hosts as one mesh, and how arrays get on and off it. One device is a mesh of one."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, NamedSharding

from mlm.errors import UserError
from mlm.models.architecture import Architecture
from mlm.models.layout import AXES, BY_ROW, Layout

_STATE_BYTES = 16  # For each weight: itself, its gradient and Adam's two moments.
_STATE_SHARE = 0.25  # Of a device's memory. The rest is for activations.


class Mesh:
    def __init__(self, devices: Sequence[Any] | None = None, layout: Layout | None = None) -> None:
        """Without a `layout`, each device has its own rows and a copy of the weights."""
        self.devices = list(devices or jax.devices())
        self.layout = layout or Layout(data=len(self.devices))
        self.size = self.layout.rows
        """The ways in which rows are split."""
        # Explicit axes, the default, refuse a table lookup with sharded ids.
        self._mesh = jax.sharding.Mesh(_grid(self.devices, self.layout), AXES, (AxisType.Auto,) * len(AXES))
        self.device, self.per_host = self._mesh.local_devices[0], len(self._mesh.local_devices)
        self.by_row = NamedSharding(self._mesh, BY_ROW)
        self.everywhere = NamedSharding(self._mesh, jax.P())

    @property
    def memory_limit(self) -> int | None:
        """The bytes that JAX may use of one device. A CPU has no limit to read."""
        return (self.device.memory_stats() or {}).get("bytes_limit")

    def laid_out(self, parameters: int, shards: int | None, tensor: int | None) -> "Mesh":
        """The same devices, arranged to train so many `parameters`."""
        memory = self.memory_limit
        layout = choose_layout(
            len(self.devices),
            per_host=self.per_host,
            memory=memory and memory >> 30 << 30,  # Hosts must agree, and their limits may differ a little.
            parameters=parameters,
            shards=shards,
            tensor=tensor,
        )
        return type(self)(self.devices, layout)

    def active(self) -> Any:
        """A context in which traced code can see the mesh."""
        return jax.set_mesh(self._mesh)

    def sharding(self, name: str, shape: Sequence[int]) -> NamedSharding:
        """How the weight of this name and shape lies on the devices."""
        return NamedSharding(self._mesh, self.layout.stored(name, shape))

    def shardings(self, tree: Any) -> Any:
        """For weights, or any tree that keeps arrays under their names, as an optimiser's state does."""
        return jax.tree.map_with_path(
            lambda path, x: self.sharding(getattr(path[-1], "key", ""), x.shape), tree
        )

    def place(self, weights: Any) -> Any:
        """Hands each device its part, and no more."""
        return jax.tree.map(_put, weights, self.shardings(weights))

    def replicate(self, tree: Any) -> Any:
        """Puts a whole copy of each array on every device."""
        return jax.tree.map(lambda x: _put(x, self.everywhere), tree)

    def split(self, rows: Any) -> Any:
        """Places a whole batch, of which each host takes its own rows. Placed rows stay as they are."""
        return jax.tree.map(lambda x: _put(x, self.by_row), rows)

    def local_rows(self, batch: int) -> np.ndarray:
        """The places in a batch of the rows that this host's devices hold, in order."""
        parts = self.by_row.addressable_devices_indices_map((batch,)).values()
        return np.unique(np.concatenate([np.arange(batch)[part] for part in parts]))

    def split_local(self, rows: Any) -> Any:
        """As `split`, for arrays that hold only the `local_rows`."""
        return jax.make_array_from_process_local_data(self.by_row, rows)

    def fetch(self, tree: Any) -> Any:
        """Whole NumPy arrays, on every host. All hosts must ask together."""
        if not self.everywhere.is_fully_addressable:
            tree = self.replicate(tree)
        return jax.device_get(tree)

    def round_up(self, rows: int) -> int:
        """The least number, from `rows` on, that divides among the devices."""
        return -(-rows // self.size) * self.size

    def check_divides(self, rows: int, setting: str) -> None:
        """Refuses a number of `rows` that does not divide among the devices."""
        if rows % self.size:
            near = [n for n in (self.round_up(rows) - self.size, self.round_up(rows)) if n]
            groups = f"groups of mesh.tensor={self.layout.tensor} " if self.layout.tensor > 1 else ""
            raise UserError(
                f"{setting}={rows} does not divide among {self.size} {groups}devices; "
                f"use {' or '.join(map(str, near))}."
            )

    def describe(self) -> str:
        """Names the devices and their layout, for messages."""
        layout = self.layout.describe()
        return f"{len(self.devices)} x {self.device.device_kind}" + (layout and f" (mesh: {layout})")


def choose_layout(
    devices: int,
    *,
    per_host: int,
    memory: int | None,
    parameters: int,
    shards: int | None = None,
    tensor: int | None = None,
) -> Layout:
    """Chooses the mesh's axes, following `shards` and `tensor` if set. `memory` is one device's, in bytes.

    A state that fits easily is copied. Another gets FSDP over a host, whose own links are the fastest,
    or over as few hosts as it takes.

    >>> choose_layout(32, per_host=8, memory=16 << 30, parameters=400_000_000)
    Layout(data=4, shards=8, tensor=1)
    """
    tensor = tensor or 1
    if devices % tensor:
        raise UserError(
            f"for tensor parallelism, mesh.tensor={tensor} must divide {_count(devices)}; "
            f"use {_divisors(devices)}."
        )
    ways = devices // tensor
    if shards and ways % shards:
        beside = f" with mesh.tensor={tensor}" if tensor > 1 else ""
        raise UserError(
            f"for FSDP, mesh.shards={shards}{beside} must divide {_count(devices)}; use {_divisors(ways)}."
        )
    if not shards:
        needed = _STATE_BYTES * parameters / (_STATE_SHARE * memory) if memory else 1
        least = 1 if needed <= tensor else max(needed, per_host)
        shards = next((n for n in range(1, ways) if ways % n == 0 and n * tensor >= least), ways)
    return Layout(ways // shards, shards, tensor)


def check_tensor(layout: Layout, stacks: Sequence[Architecture]) -> None:
    """Each device must get whole heads, of the model and of any generator that follows it in `stacks`."""
    sizes = [size for stack in stacks for size in (stack.heads, stack.ffn_width)]
    if any(size % layout.tensor for size in sizes):
        parts = [f"{stack.heads} heads and feed-forward width of {stack.ffn_width}" for stack in stacks]
        owners = ", and the generator's ".join(parts)
        raise UserError(
            f"for tensor parallelism, mesh.tensor={layout.tensor} must divide the model's {owners}; use "
            f"{_divisors(int(np.gcd.reduce([layout.devices, *sizes])))}, and mesh.shards (FSDP) to save more."
        )


def _count(devices: int) -> str:
    return "the one device" if devices == 1 else f"the {devices} devices"


def _divisors(number: int) -> str:
    *others, last = (str(n) for n in range(1, number + 1) if number % n == 0)
    return f"{', '.join(others)} or {last}" if others else last


def _grid(devices: Sequence[Any], layout: Layout) -> np.ndarray:
    """The later an axis, the more it communicates, and the closer its devices lie."""
    shape = dataclasses.astuple(layout)
    if devices[0].platform == "tpu" and len({getattr(device, "slice_index", 0) for device in devices}) == 1:
        return mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    # `jax.make_mesh` refuses several slices, and each host of GPUs may count as one.
    ordered = sorted(devices, key=lambda d: (getattr(d, "slice_index", 0), d.process_index, d.id))
    return np.reshape(ordered, shape)


def _put(x: Any, sharding: NamedSharding) -> jax.Array:
    if sharding.is_fully_addressable or (isinstance(x, jax.Array) and not x.is_fully_addressable):
        return jax.device_put(x, sharding)
    # Here `device_put` would first have the hosts compare their copies.
    return jax.make_array_from_callback(np.shape(x), sharding, np.asarray(x).__getitem__)
