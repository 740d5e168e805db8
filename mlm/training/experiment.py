"""A config's pieces, built once and in order: model, objective, data, kernels and microbatches."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, Self, TypeAlias

import numpy as np

from mlm.config import Config, inherits_shape, resolve
from mlm.config.trust import trusts_its_configs
from mlm.distillation.teacher import Teacher, load_teacher
from mlm.files import cache_root
from mlm.hub.loaded_model import LoadedModel
from mlm.inference.pretrained import Pretrained
from mlm.models.architecture import Architecture, HeadSpec, generator_architecture
from mlm.models.compute import Compute
from mlm.models.model import ModelDef, Weights
from mlm.objectives import Objective, find_objective
from mlm.objectives.dataset import Dataset, DataSource
from mlm.objectives.evaluation import Measure
from mlm.objectives.informed_start import informed_weights
from mlm.runtime.choices import Sample, choose_compute, choose_precision
from mlm.runtime.hosts import Hosts
from mlm.runtime.mesh import Mesh, check_tensor
from mlm.training.costs.memory import MemoryModel
from mlm.training.init import first_weights, starting_model
from mlm.training.step import TrainStep

Maker: TypeAlias = type[Objective] | Teacher
"""Reads a run's data, loads its first model and creates its objective: that class, or a teacher of it."""


def find_maker(config: Config) -> tuple[Config, Maker]:
    """The config, with what it left to a teacher filled in, and the maker of its objective."""
    if teacher := load_teacher(config):
        return teacher.config, teacher
    objective = find_objective(config.objective)
    if not inherits_shape(config):
        resolve(config)  # Refuses bad settings before any text is read.
    return config, objective


@dataclasses.dataclass(frozen=True)
class Experiment:
    """All that a training loop needs. `Experiment.of(config)` makes one."""

    config: Config
    """With every open setting filled in."""
    start: LoadedModel
    """The architecture and the tokenizer, and any weights and heads of `init`."""
    heads: dict[str, HeadSpec]
    objective: Objective
    """Corrupts rows, and gives the terms of the loss."""
    data: Dataset
    """`data.batches[step]` is a batch of packed rows."""
    mesh: Mesh
    model_def: ModelDef
    """The model without its weights: `model_def.bind(weights)` is a Flax NNX module."""
    memory: MemoryModel
    micro_batch: int = 0  # What `train.batch` counts, at a time and over all devices.
    microbatches: int = 1  # Their number in a batch, for gradient accumulation.

    @classmethod
    @trusts_its_configs
    def of(cls, config: Config, mesh: Mesh | None = None) -> Self:
        """Reads the data, loads or trains the tokenizer, and lays the model out on the devices."""
        config, maker = find_maker(config)
        source, mesh = maker.read_data(config), mesh or Mesh()
        config, start, _ = starting_model(config, maker, source, mesh)
        return cls.build(config, maker, source, start, mesh, Hosts())

    @classmethod
    def build(
        cls,
        config: Config,
        maker: Maker,
        source: DataSource,
        start: LoadedModel,
        mesh: Mesh,
        hosts: Hosts,
        kernels: Mapping[str, str] = {},
    ) -> Self:
        """As `of`, from a resolved config and its first model. `kernels` are a resumed run's choices."""
        architecture = start.architecture
        objective = maker.create(config, start, source, mesh.device)
        heads = objective.adopt_heads(start)

        parameters = ModelDef.of(architecture, heads).parameters
        mesh = mesh.laid_out(parameters, config.mesh.shards, config.mesh.tensor)
        hosts.check_same({"the mesh": mesh.layout.describe()}, "set mesh.shards.")
        check_tensor(mesh.layout, _stacks(architecture, heads))
        source.check_batch(config, mesh)

        with hosts.filling(cache_root()):
            data = objective.dataset(source, start, mesh)
        objective = objective.fitted(data)
        objective = objective.holding(mesh.place(objective.frozen))

        compute = _choose_compute(config, architecture, data, mesh, hosts, kernels)
        memory = MemoryModel(objective, architecture, heads, compute, mesh)
        micro_batch = config.train.micro_batch or data.largest_micro_batch(memory.max_rows)
        micro_batch = min(config.train.batch, *hosts.gather(micro_batch))  # Their free memory differs.
        model_def = ModelDef.of(architecture, heads, compute)
        return cls(config, start, heads, objective, data, mesh, model_def, memory).at_a_time(micro_batch)

    def at_a_time(self, micro_batch: int) -> Self:
        """The same experiment, accumulating gradients over microbatches of another size."""
        data, microbatches = self.data.split(micro_batch)
        return dataclasses.replace(self, data=data, micro_batch=micro_batch, microbatches=microbatches)

    @property
    def compute(self) -> Compute:
        return self.model_def.compute

    @property
    def stacks(self) -> list[Architecture]:
        return _stacks(self.start.architecture, self.heads)

    def first_weights(self) -> Weights:
        """A flat dict of arrays by name: those of `init`, and new ones for the rest."""
        informed = informed_weights(self.config, self.start.architecture, self.heads, self.data)
        head_start = self.objective.head_start() | informed
        return first_weights(self.model_def, self.config.seed, head_start, self.start.weights, self.mesh)

    def step(self) -> TrainStep:
        """The sharded update that `mlm.train` runs."""
        objective, microbatches = self.objective.accumulating(self.microbatches)
        subset = objective.embedding_subset(self.data)
        return TrainStep(self.config, objective, self.model_def, self.mesh, microbatches, subset)

    def evaluator(self) -> Measure | None:
        """A function from weights to held-out metrics, or None if nothing is held out."""
        if not self.data.valid_rows:
            return None
        return self.objective.evaluator(self.data, self.model_def, self.mesh, self.micro_batch)

    def model(self, weights: Weights) -> Pretrained:
        """The model with these `weights`, as `mlm.load` gives one: to fill, predict, encode or export."""
        own: dict = {"heads": self.heads, "weights": dict(weights), "history": {}, "last_run": None}
        return Pretrained(dataclasses.replace(self.start, **own))

    def describe(self) -> str:
        """The model, the batches and the devices, in a line."""
        arch, batch = self.start.architecture, self.config.train.batch
        at_a_time = f" ({self.micro_batch} at a time)" if self.micro_batch < batch else ""
        return (
            f"{arch.layers} x {arch.width} model with {self.model_def.parameters / 1e6:,.1f}M weights and "
            f"{arch.vocab_size:,} pieces; batches of {batch} {self.data.unit}{at_a_time} on "
            f"{self.mesh.describe()}, {self.compute.describe()}."
        )


def kernel_conditions(device: Any, compute: Compute) -> str:
    """A kernel that was chosen under others says nothing about these."""
    return f"{device.device_kind}, {np.dtype(compute.dtype).name}"


def _stacks(own: Architecture, heads: Mapping[str, HeadSpec]) -> list[Architecture]:
    """The model's architecture, and then any generator's."""
    return [own, *(generator_architecture(own, head) for head in heads.values() if head.kind == "generator")]


def _choose_compute(
    config: Config, arch: Architecture, data: Dataset, mesh: Mesh, hosts: Hosts, kernels: Mapping[str, str]
) -> Compute:
    asked, device = config.compute, mesh.device
    timed = data.phases if data.times_kernels and device.platform != "cpu" else []
    samples = [Sample(each.share, each.batches[0]["segments"][:: mesh.size]) for each in timed]
    settings = arch, config.data.length, device, asked.precision, asked.attention
    choose = functools.partial(choose_compute, *settings, samples=samples)
    kept = kernels.get(kernel_conditions(device, choose_precision(asked.precision, device)), "")
    # Timings differ, so the other hosts take the first one's kernel, if it passes their own trial.
    own = choose(kept=kept) if hosts.is_first else None
    agreed = hosts.agreed(own.attention if own else "")
    compute = dataclasses.replace(own or choose(kept=agreed), scan=asked.scan, remat=asked.remat)
    hosts.check_same({"the arithmetic": compute.describe()}, "set compute.precision and compute.attention.")
    return compute
