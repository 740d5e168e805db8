"""What a config would cost on some devices."""

import dataclasses

from mlm.analysis.dry_run import NamedMesh, dry_run
from mlm.config import Config
from mlm.models.compute import DATA_AXIS
from mlm.models.model import ModelDef
from mlm.optim.muon import muon_flops
from mlm.runtime.devices import measure_flops, peak_flops
from mlm.runtime.mesh import Mesh
from mlm.training.budget import count_steps
from mlm.training.costs.flops import model_flops
from mlm.training.costs.footprint import compiled_memory, estimated_memory, fit_to_memory
from mlm.training.costs.memory import Memory, resized
from mlm.training.experiment import Experiment

UTILISATION = 0.4


@dataclasses.dataclass(frozen=True)
class Plan:
    experiment: Experiment
    memory: Memory  # In the phase that needs the most.
    memory_limit: int | None  # A CPU has none to read.
    fits: bool | None
    tokens_per_step: int
    flops_per_step: int  # The mean, if there are two phases.
    peak_flops: float  # Of one device.
    utilisation: float
    seconds_per_step: float
    steps: int | None  # None if it depends on how much text there is.


def make_plan(config: Config, mesh: Mesh, utilisation: float = UTILISATION) -> Plan:
    """Nothing is trained and no corpus is read, though a task's examples are, and a teacher.

    The step is compiled if the devices are at hand.
    """
    experiment = dry_run(config, mesh)
    at_hand = not isinstance(mesh, NamedMesh)
    experiment, step = fit_to_memory(experiment) if at_hand else (experiment, None)
    mesh, phases = experiment.mesh, experiment.data.phases
    compiled = step and compiled_memory(experiment, step)
    memory = compiled or max((estimated_memory(experiment, phase) for phase in phases), key=sum)
    limit, is_refused = mesh.memory_limit, at_hand and compiled is None
    plain = ModelDef.of(experiment.start.architecture, experiment.heads)
    flops = sum(
        phase.share * model_flops(experiment.objective, plain, resized(phase.sample, phase.rows))
        for phase in phases
    )
    peak = peak_flops(mesh.device, experiment.compute.dtype) or measure_flops(mesh.device, experiment.compute)
    seconds = (flops + _optimiser_flops(experiment)) / (utilisation * peak * len(mesh.devices))
    return Plan(
        experiment,
        memory=memory,
        memory_limit=limit,
        fits=None if limit is None else sum(memory) <= limit and not is_refused,
        tokens_per_step=phases[0].rows * phases[0].sample["tokens"].shape[1],
        flops_per_step=round(flops),
        peak_flops=peak,
        utilisation=utilisation,
        seconds_per_step=seconds,
        steps=count_steps(experiment.config, experiment.data, lambda budget: int(budget / seconds)),
    )


def _optimiser_flops(experiment: Experiment) -> int:
    """Over all devices. Copies of the weights each repeat the work, unless it is dealt out among them."""
    settings, layout = experiment.config.optimizer, experiment.mesh.layout
    each = muon_flops(experiment.model_def.shapes, settings.iterations) if settings.kind == "muon" else 0
    return each if layout.map_axis == DATA_AXIS else each * layout.data
