"""What a config would cost, from a dry run that stands in for the devices, the tokenizer and the text."""

import copy
import dataclasses
import tempfile
from pathlib import Path
from typing import Any

from mlm.config import Config, architecture_of, resolve, scale_of
from mlm.hub.load import find_architecture, find_tokenizer
from mlm.hub.loaded_model import LoadedModel
from mlm.models.compute import DATA_AXIS
from mlm.models.layout import Layout
from mlm.models.model import ModelDef
from mlm.objectives import find_objective
from mlm.objectives.dataset import DataSource
from mlm.objectives.text_data import MadeUpTexts
from mlm.optim.muon import muon_flops
from mlm.runtime.devices import Accelerator, measure_flops, peak_flops
from mlm.runtime.hosts import Hosts
from mlm.runtime.mesh import Mesh
from mlm.text.tokenizers import Tokenizer, load_tokenizer
from mlm.text.tokenizers.spec import CONTROL_TOKENS
from mlm.training.budget import count_steps
from mlm.training.costs.flops import model_flops
from mlm.training.costs.footprint import compiled_memory, estimated_memory, fit_to_memory
from mlm.training.costs.memory import Memory, resized
from mlm.training.experiment import Experiment, find_maker
from mlm.training.init import adapt, added_words, starting_model
from mlm.training.sizing import UTILISATION, with_size


class NamedMesh(Mesh):
    """Devices that are not at hand. They can be laid out and described, but hold nothing."""

    def __init__(self, devices: list[Accelerator], layout: Layout | None = None) -> None:
        self.devices, self.device = devices, devices[0]
        self.layout = layout or Layout(data=len(devices))
        self.size, self.per_host = self.layout.rows, self.device.per_host(len(devices))

    def place(self, weights: Any) -> Any:
        return weights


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

    @property
    def all_steps(self) -> int:
        """With those of any cross-validation."""
        return (self.steps or 0) * (1 + self.experiment.data.folds)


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
        steps=count_steps(
            experiment.config,
            experiment.data,
            lambda budget: int(budget / seconds / (1 + experiment.data.folds)),
        ),
    )


def _optimiser_flops(experiment: Experiment) -> int:
    """Over all devices. Copies of the weights each repeat the work, unless it is dealt out among them."""
    settings, layout = experiment.config.optimizer, experiment.mesh.layout
    each = muon_flops(experiment.model_def.shapes, settings.iterations) if settings.kind == "muon" else 0
    return each if layout.map_axis == DATA_AXIS else each * layout.data


def dry_run(config: Config, mesh: Mesh) -> Experiment:
    """As `Experiment.of`, but never of a demonstration, and making up all that is slow to come by."""
    config, maker = find_maker(config)
    source, config = maker.read_data(config, dry_run=True), copy.deepcopy(config)
    config.data.train = config.data.train or "some text"
    if config.teacher:
        config, start, _ = starting_model(config, maker, source, mesh)
    else:
        config, start = _weightless(with_size(config, source, mesh), source)
    return Experiment.build(config, maker, source, start, mesh, Hosts())


def _weightless(config: Config, source: DataSource) -> tuple[Config, LoadedModel]:
    pretrained = find_architecture(config.init) if config.init else None
    config = resolve(config, pretrained)
    # Rows of real examples follow their lengths in tokens, so only there does init's tokenizer matter.
    named = config.tokenizer.path or ("" if isinstance(source, MadeUpTexts) else config.init)
    found = find_tokenizer(named) if named else word_tokenizer()
    tokenizer, added = find_objective(config.objective).fit_tokenizer(found), len(added_words(config))
    config.tokenizer.add_words = ""  # They are counted, and there are no weights to grow.
    if pretrained:
        architecture = dataclasses.replace(pretrained, vocab_size=pretrained.vocab_size + added)
    else:
        pieces = found.size if named else config.tokenizer.size or scale_of(config).vocabulary
        vocab_size = pieces + tokenizer.size - found.size + added
        architecture = architecture_of(config, vocab_size, tokenizer.special.pad)
    start = LoadedModel(architecture=architecture, heads={}, weights={}, tokenizer=tokenizer)
    return config, adapt(start, config) if pretrained else start


def word_tokenizer() -> Tokenizer:
    """It has every control token, and makes one token of each word, most often the unknown one."""
    with tempfile.TemporaryDirectory() as directory:
        (file := Path(directory, "vocab.txt")).write_text("\n".join([*CONTROL_TOKENS.values(), "A", "."]))
        tokenizer = load_tokenizer(file)
    # Here that token stands for words which a real vocabulary would have, so no text is refused for it.
    tokenizer.special = dataclasses.replace(tokenizer.special, unknown=None)
    return tokenizer
