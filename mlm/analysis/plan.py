"""What a config would cost on some devices."""

import copy
import dataclasses
from typing import Any, cast

from mlm.analysis.dry_run import NamedMesh, TextlessSetup, word_tokenizer
from mlm.config import Config, architecture_of, inherits_shape, is_task, resolve, scale_of
from mlm.distillation.teacher import Teacher
from mlm.hub.load import find_architecture, find_tokenizer
from mlm.hub.loaded_model import LoadedModel
from mlm.models.compute import DATA_AXIS
from mlm.models.model import ModelDef
from mlm.objectives import find_objective
from mlm.optim.muon import muon_flops
from mlm.runtime.devices import measure_flops, peak_flops
from mlm.runtime.mesh import Mesh
from mlm.tasks.dataset import sample_file
from mlm.training.budget import MAX_STEPS, count_steps
from mlm.training.costs.flops import model_flops
from mlm.training.costs.footprint import compiled_memory, estimated_memory, fitted_step, phases_of
from mlm.training.costs.memory import Memory, resized
from mlm.training.experiment import Setup
from mlm.training.init import adapt, added_words
from mlm.training.setups import setup_for
from mlm.training.tuning import TaskSetup

UTILISATION = 0.4


@dataclasses.dataclass(frozen=True)
class Plan:
    setup: Setup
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
    setup = planned_setup(config, mesh)
    config, mesh, phases = setup.config, setup.mesh, phases_of(setup)
    at_hand = not isinstance(mesh, NamedMesh)
    compiled = compiled_memory(setup, fitted_step(setup), phases) if at_hand else None
    memory = compiled or max((estimated_memory(setup, phase) for phase in phases), key=sum)
    limit, is_refused = mesh.memory_limit, at_hand and compiled is None
    plain = ModelDef.of(setup.start.architecture, setup.heads)
    flops = sum(
        phase.share * model_flops(setup.objective, plain, resized(phase.sample, phase.rows * mesh.size))
        for phase in phases
    )
    peak = peak_flops(mesh.device, setup.compute.dtype) or measure_flops(mesh.device, setup.compute)
    seconds = (flops + _optimiser_flops(setup)) / (utilisation * peak * len(mesh.devices))
    return Plan(
        setup,
        memory=memory,
        memory_limit=limit,
        fits=None if limit is None else sum(memory) <= limit and not is_refused,
        tokens_per_step=_tokens_per_step(setup),
        flops_per_step=round(flops),
        peak_flops=peak,
        utilisation=utilisation,
        seconds_per_step=seconds,
        steps=_count_steps(setup, seconds),
    )


def planned_setup(config: Config, mesh: Mesh) -> Setup:
    """As `Setup.of`, but never of a demonstration, and with stand-ins for all that is slow to come by."""
    teacher = Teacher.of(config)
    config = copy.deepcopy(teacher.config if teacher else config)
    config.data.train = config.data.train or (
        sample_file(config, "train") if is_task(config) else "some text"
    )
    if teacher:
        student = teacher.student()
        config = resolve(config, student.architecture)
        return _with_stand_ins(config, adapt(student, config), mesh, teacher)
    pretrained = find_architecture(config.init) if config.init else None
    config = resolve(config, pretrained)
    # A task's rows follow the lengths of its examples, so there the real tokenizer matters.
    source = config.tokenizer.path or (config.init if is_task(config) else "")
    found = find_tokenizer(source) if source else word_tokenizer()
    tokenizer = find_objective(config.objective).fit_tokenizer(found)
    pieces = found.size if source else config.tokenizer.size or scale_of(config).vocabulary
    added = len(added_words(config))
    if pretrained:
        architecture = dataclasses.replace(pretrained, vocab_size=pretrained.vocab_size + added)
    else:
        architecture = architecture_of(
            config, pieces + tokenizer.size - found.size + added, tokenizer.special.pad
        )
    start = LoadedModel(architecture=architecture, heads={}, weights={}, tokenizer=tokenizer)
    config.tokenizer.add_words = ""  # They are counted, and there are no weights to grow.
    return _with_stand_ins(config, adapt(start, config) if pretrained else start, mesh, None)


def _with_stand_ins(config: Config, start: LoadedModel, mesh: Mesh, teacher: Teacher | None) -> Setup:
    if is_task(config):
        return setup_for(config)(config, setup_for(config).read(config), start, mesh, teacher)
    return TextlessSetup(config, cast(Any, None), start, mesh, teacher)


def _optimiser_flops(setup: Setup) -> int:
    """Over all devices. Copies of the weights each repeat the work, unless it is dealt out among them."""
    settings, layout = setup.config.optimizer, setup.mesh.layout
    each = muon_flops(setup.model_def.shapes, settings.iterations) if settings.kind == "muon" else 0
    return each if layout.map_axis == DATA_AXIS else each * layout.data


def _tokens_per_step(setup: Setup) -> int:
    if isinstance(setup, TaskSetup):
        return setup.data.batches.shape.rows * setup.data.batches.shape.length
    return setup.config.train.batch * setup.config.data.length


def _count_steps(setup: Setup, seconds_per_step: float) -> int | None:
    config, train = setup.config, setup.config.train
    if isinstance(setup, TaskSetup):
        rows_per_epoch = setup.data.batches.rows_per_epoch
    elif train.epochs or (inherits_shape(config) and not (train.steps or train.tokens or train.minutes)):
        return None
    else:
        rows_per_epoch = MAX_STEPS * train.batch  # Text enough for any budget.
    tokens = setup.data.sizes["tokens"] if is_task(config) else 0
    return count_steps(config, rows_per_epoch, lambda seconds: int(seconds / seconds_per_step), tokens)
