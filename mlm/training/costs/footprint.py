"""The memory of a run's step on one device: from the compiler where that is at hand, and else estimated."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from mlm.config import longest_row
from mlm.console import log
from mlm.pipeline.packing import Rows
from mlm.runtime.devices import GIB
from mlm.training.costs.memory import CPU_ACTIVATION_BYTES, Memory, resized
from mlm.training.costs.out_of_memory import fewer_rows, is_out_of_memory
from mlm.training.experiment import Setup
from mlm.training.step import TrainStep, count_microbatches
from mlm.training.tuning import TaskSetup

_USABLE = 0.95  # Of a device's limit; the rest is for batches, and for the allocator's gaps.
_WORTH_HALVING = 0.99  # Half the rows must take less than this share of the memory.
_SURE_SHARE = 1 / 3  # An estimate under this share of the room is trusted, and the run starts sooner.


class Phase(NamedTuple):
    share: float  # Of the steps.
    rows: int  # For each device.
    sample: Rows


def phases_of(setup: Setup) -> list[Phase]:
    """The run's phases: one, or a second with longer rows."""
    config, mesh = setup.config, setup.mesh

    def phase(share: float, rows: int, length: int) -> Phase:
        return Phase(share, mesh.round_up(rows) // mesh.size, setup.sample_rows(length))

    if isinstance(setup, TaskSetup):
        return [phase(1, setup.data.batches.shape.rows, config.data.length)]
    if longest_row(config) == config.data.length:
        return [phase(1, config.train.batch, config.data.length)]
    return [
        phase(1 - config.train.long_share, config.train.batch, config.data.length),
        phase(config.train.long_share, setup.long_rows, longest_row(config)),
    ]


def estimated_memory(setup: Setup, phase: Phase) -> Memory:
    """Estimates one device's memory in a phase, without compiling."""
    parts = setup.parts
    if not isinstance(setup, TaskSetup):  # Which pads its rows to suit.
        parts = count_microbatches(phase.rows, parts)
    return setup.memory.estimate(phase.sample, -(-phase.rows // parts), parts > 1)


def compiled_memory(setup: Setup, step: TrainStep, phases: Sequence[Phase]) -> Memory | None:
    """In the phase that needs most, or None if the compiler itself finds too little, as a TPU's does.

    `activations` is what XLA reserves beyond the arrays that are counted from their shapes.
    """

    def of(phase: Phase) -> Memory:
        memory = estimated_memory(setup, phase)
        if (total := reserved_bytes(step.compile(whole_batch(setup, phase)))) is None:
            return memory
        return memory._replace(activations=max(0, total - (sum(memory) - memory.activations)))

    try:
        return max(map(of, phases), key=sum)
    except jax.errors.JaxRuntimeError as error:
        if not is_out_of_memory(error):
            raise
        return None


def whole_batch(setup: Setup, phase: Phase) -> Mapping[str, Any]:
    """Arrays or shapes, as the step that was made last will be given them."""
    if isinstance(setup, TaskSetup):  # Making a step may pad its rows further.
        return setup.data.batches.largest()
    return resized(phase.sample, phase.rows * setup.mesh.size)


def reserved_bytes(program: jax.stages.Compiled) -> int | None:
    """Arguments, the results that do not reuse them, and temporaries. Not every backend tells."""
    if (found := program.memory_analysis()) is None:
        return None
    results = found.output_size_in_bytes - found.alias_size_in_bytes
    return found.argument_size_in_bytes + results + found.temp_size_in_bytes


def fitted_step(setup: Setup, gather: Callable[[bool], list[bool]] = lambda own: [own]) -> TrainStep:
    """The run's step, once an open `setup.micro_batch` has been lowered to what the compiler says will fit.

    Several hosts must compile the same programs, so they `gather` their verdicts.
    """
    step = setup.step()
    if setup.config.train.micro_batch:
        return step
    phases = phases_of(setup)
    if not any(gather(any(_may_not_fit(setup, phase) for phase in phases))):
        return step
    memory = compiled_memory(setup, step, phases)
    while not all(gather(_fits(memory, setup.mesh.memory_limit))) and (fewer := fewer_rows(setup)):
        before, setup.micro_batch = setup.micro_batch, fewer
        less = compiled_memory(setup, step := setup.step(), phases)
        # One long row, or the state itself, may be what takes the room.
        if all(gather(bool(memory and less and sum(less) > _WORTH_HALVING * sum(memory)))):
            setup.micro_batch = before
            return setup.step()
        needed = f"{sum(memory) / GIB:.1f} GiB" if memory else "more than there is"
        log.info(f"{before} at a time would take {needed}; taking {fewer}.")
        memory = less
    return step


def _may_not_fit(setup: Setup, phase: Phase) -> bool:
    if setup.memory.is_small(phase.sample, phase.rows):
        return False
    memory = estimated_memory(setup, phase)
    return memory.activations > _SURE_SHARE * setup.memory.room(memory)


def _fits(memory: Memory | None, limit: int | None) -> bool:
    if memory is None:
        return False
    # A CPU's figure is an aim and no limit, so a near miss is not worth compiling again.
    return sum(memory) <= _USABLE * limit if limit else memory.activations <= 2 * CPU_ACTIVATION_BYTES
