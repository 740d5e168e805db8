"""Fits a run's step into a device's memory, or says which settings would."""

import contextlib
import re
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp

from mlm.config import longest_row
from mlm.console import log
from mlm.errors import UserError
from mlm.objectives.dataset import Phase
from mlm.runtime.choices import has_bfloat16
from mlm.runtime.devices import GIB
from mlm.training.costs.memory import CPU_ACTIVATION_BYTES, Memory, resized
from mlm.training.experiment import Experiment
from mlm.training.step import TrainStep, count_microbatches

_USABLE = 0.95  # Of a device's limit; the rest is for batches, and for the allocator's gaps.
_WORTH_HALVING = 0.99  # Half the rows must take less than this share of the memory.
_SURE_SHARE = 1 / 3  # An estimate under this share of the room is trusted, and the run starts sooner.
# The status RESOURCE_EXHAUSTED alone would not do: a full disk has it too.
_NO_MEMORY = re.compile(r"out of memory|(failed|attempting|unable) to (allocate|reserve)", re.IGNORECASE)
_ALLOCATION_ERRORS = jax.errors.JaxRuntimeError, ValueError, MemoryError


def estimated_memory(experiment: Experiment, phase: Phase) -> Memory:
    """From a trace of one microbatch, with no compiler."""
    rows = phase.rows // experiment.mesh.size
    count = count_microbatches(rows, experiment.microbatches)
    return experiment.memory.estimate(phase.sample, rows // count, count > 1)


def compiled_memory(experiment: Experiment, step: TrainStep) -> Memory | None:
    """In the phase that needs most, or None if the compiler itself finds too little, as a TPU's does.

    `activations` is what XLA reserves beyond the arrays that are counted from their shapes.
    """

    def of(phase: Phase) -> Memory:
        memory = estimated_memory(experiment, phase)
        if (total := reserved_bytes(step.compile(resized(phase.sample, phase.rows)))) is None:
            return memory
        return memory._replace(activations=max(0, total - (sum(memory) - memory.activations)))

    try:
        return max(map(of, experiment.data.phases), key=sum)
    except jax.errors.JaxRuntimeError as error:
        if not is_out_of_memory(error):
            raise
        return None


def reserved_bytes(program: jax.stages.Compiled) -> int | None:
    """Arguments, the results that do not reuse them, and temporaries. Not every backend tells."""
    if (found := program.memory_analysis()) is None:
        return None
    results = found.output_size_in_bytes - found.alias_size_in_bytes
    return found.argument_size_in_bytes + results + found.temp_size_in_bytes


def fit_to_memory(
    experiment: Experiment, gather: Callable[[bool], list[bool]] = lambda own: [own]
) -> tuple[Experiment, TrainStep]:
    """The experiment with an open microbatch lowered to what the compiler says will fit, and its step.

    Several hosts must compile the same programs, so they `gather` their verdicts.
    """
    step, limit = experiment.step(), experiment.mesh.memory_limit
    if experiment.config.train.micro_batch:
        return experiment, step
    if not any(gather(any(_may_not_fit(experiment, phase) for phase in experiment.data.phases))):
        return experiment, step
    memory, smaller_than = compiled_memory(experiment, step), experiment.data.smaller_micro_batch
    while not all(gather(_fits(memory, limit))) and (fewer := smaller_than(experiment.micro_batch)):
        smaller = experiment.at_a_time(fewer)
        less = compiled_memory(smaller, smaller_step := smaller.step())
        # One long row, or the state itself, may be what takes the room.
        if all(gather(bool(memory and less and sum(less) > _WORTH_HALVING * sum(memory)))):
            break
        needed = f"{sum(memory) / GIB:.1f} GiB" if memory else "more than there is"
        log.info(f"{experiment.micro_batch} at a time would take {needed}; taking {fewer}.")
        experiment, step, memory = smaller, smaller_step, less
    return experiment, step


def _may_not_fit(experiment: Experiment, phase: Phase) -> bool:
    if experiment.memory.is_small(phase.sample, phase.rows // experiment.mesh.size):
        return False
    memory = estimated_memory(experiment, phase)
    return memory.activations > _SURE_SHARE * experiment.memory.room(memory)


def _fits(memory: Memory | None, limit: int | None) -> bool:
    if memory is None:
        return False
    # A CPU's figure is an aim and no limit, so a near miss is not worth compiling again.
    return sum(memory) <= _USABLE * limit if limit else memory.activations <= 2 * CPU_ACTIVATION_BYTES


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
