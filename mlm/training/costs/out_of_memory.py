"""Turns a failed allocation into the settings that would help this very run."""

import contextlib
import re
from collections.abc import Iterator

import jax
import jax.numpy as jnp

from mlm.config import longest_row
from mlm.errors import UserError
from mlm.runtime.choices import has_bfloat16
from mlm.training.experiment import Experiment

# The status RESOURCE_EXHAUSTED alone would not do: a full disk has it too.
_NO_MEMORY = re.compile(r"out of memory|(failed|attempting|unable) to (allocate|reserve)", re.IGNORECASE)
_ALLOCATION_ERRORS = jax.errors.JaxRuntimeError, ValueError, MemoryError


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether `error` reports a failed allocation."""
    return isinstance(error, MemoryError) or bool(_NO_MEMORY.search(str(error)))


@contextlib.contextmanager
def explain_out_of_memory(experiment: Experiment) -> Iterator[None]:
    """Raises a failed allocation as a `UserError` that lists the `remedies`."""
    try:
        yield
    except (*_ALLOCATION_ERRORS, UserError) as error:
        cause = error.__cause__ if isinstance(error, UserError) else error  # Checkpoints word any failure.
        if not is_out_of_memory(cause):
            raise
        listed = "".join(f"\n  {remedy}" for remedy in remedies(experiment))
        raise UserError(
            f"out of memory on {experiment.mesh.describe()}. These would help:{listed}"
        ) from error


def remedies(experiment: Experiment) -> list[str]:
    """Flags with values, those that leave the result as it is first."""
    config, mesh, length = experiment.config, experiment.mesh, experiment.config.data.length
    layout, fewer = mesh.layout, experiment.data.smaller_micro_batch(experiment.micro_batch)
    can_pair = (
        layout.tensor == 1 and layout.shards % 2 == 0 and all(s.heads % 2 == 0 for s in experiment.stacks)
    )
    remat, recomputes = "compute.remat=true", config.compute.remat
    if mesh.device.platform == "cpu":  # There XLA puts off no work, unless a loop makes it.
        remat, recomputes = f"{remat} --config.compute.scan=true", recomputes and config.compute.scan
    helps = {
        f"train.micro_batch={fewer} (now {experiment.micro_batch}): more gradient accumulation": fewer > 0,
        f"{remat}: keeps few activations, for a third more arithmetic": not recomputes,
        f"mesh.shards={layout.rows} (now {layout.shards}): FSDP, which shards weights and optimiser state": (
            layout.data > 1
        ),
        f"mesh.tensor=2 --config.mesh.shards={layout.rows // 2}: tensor parallelism, in each layer": (
            can_pair and not fewer
        ),
        "compute.precision=bfloat16: mixed precision, which narrows most activations": (
            experiment.compute.dtype == jnp.float32 and has_bfloat16(mesh.device)
        ),
        f"train.long_share=0: leaves out the rows of {longest_row(config):,}": longest_row(config) > length,
        f"data.length={length // 2} (now {length}), or a smaller model": True,
    }
    return [f"--config.{remedy}" for remedy, applies in helps.items() if applies]
