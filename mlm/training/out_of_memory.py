"""Turns a failed allocation into the settings that would help this very run."""

import contextlib
import re
from collections.abc import Iterator

import jax
import jax.numpy as jnp

from mlm.config import longest_row
from mlm.errors import UserError
from mlm.runtime.choices import has_bfloat16
from mlm.training.setup import Setup

# The status RESOURCE_EXHAUSTED alone would not do: a full disk has it too.
_NO_MEMORY = re.compile(r"out of memory|(failed|attempting|unable) to (allocate|reserve)", re.IGNORECASE)


@contextlib.contextmanager
def explain_out_of_memory(setup: Setup) -> Iterator[None]:
    try:
        yield
    except (
        jax.errors.JaxRuntimeError,
        ValueError,
        MemoryError,
    ) as error:  # JAX raises either of the first two.
        if not (isinstance(error, MemoryError) or _NO_MEMORY.search(str(error))):
            raise
        listed = "".join(f"\n  {remedy}" for remedy in remedies(setup))
        raise UserError(f"out of memory on {setup.mesh.describe()}. These would help:{listed}") from error


def remedies(setup: Setup) -> list[str]:
    """Flags with values, those that leave the result as it is first."""
    config, mesh, found = setup.config, setup.mesh, []
    rows = setup.micro_batch // mesh.size
    if rows > 1:
        fewer = mesh.size * max(
            n for n in range(1, rows // 2 + 1) if config.train.batch // mesh.size % n == 0
        )
        found.append(
            f"--config.train.micro_batch={fewer} (now {setup.micro_batch}): the same update in more parts"
        )
    if not config.compute.remat:
        found.append("--config.compute.remat=true: keeps few activations, for a third more arithmetic")
    if (config.mesh.shards or 1) < mesh.size:
        found.append(
            f"--config.mesh.shards={mesh.size}: splits weights and optimiser state among the devices"
        )
    if setup.compute.dtype == jnp.float32 and has_bfloat16(mesh.device):
        found.append("--config.compute.precision=bfloat16: narrows most activations")
    if longest_row(config) > config.data.length:
        found.append(f"--config.train.long_share=0: leaves out the rows of {longest_row(config):,} tokens")
    found.append(
        f"--config.data.length={config.data.length // 2} (now {config.data.length}), or a smaller model"
    )
    return found
