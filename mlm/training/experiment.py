"""Puts a config's pieces together. Training, `prepare`, `show` and the benchmarks all start here."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Self, TypeVar, cast

import numpy as np

from mlm.config import Config, architecture_of, inherits_shape, is_task, longest_row, resolve
from mlm.distillation.base import PROJECTION, Distillation
from mlm.distillation.masked import MaskedDistillation
from mlm.distillation.teacher import Teacher
from mlm.errors import UserError
from mlm.hub.load import load_model
from mlm.hub.loaded_model import LoadedModel
from mlm.models.architecture import Architecture, HeadSpec, generator_architecture
from mlm.models.compute import Compute
from mlm.models.model import ModelDef, Weights
from mlm.objectives import Objective, find_objective, make_objective
from mlm.objectives.evaluation import Evaluation
from mlm.objectives.informed_start import informed_weights
from mlm.objectives.text_data import Data, Texts
from mlm.pipeline.batches import Batches, TwoPhases
from mlm.pipeline.packing import Rows
from mlm.runtime.choices import choose_compute, choose_precision
from mlm.runtime.kernel_trials import Sample
from mlm.runtime.mesh import Mesh, check_tensor
from mlm.tasks.dataset import Examples
from mlm.training.costs.memory import MemoryModel
from mlm.training.init import adapt, added_words, check_heads, first_weights, forget_head, seed_after
from mlm.training.step import TrainStep

AnObjective = TypeVar("AnObjective", bound=Objective)
Measure = Callable[[Weights | None], dict[str, float]]
"""Gives held-out figures for some weights; without any, only the baselines."""


@dataclasses.dataclass
class Setup:
    config: Config  # Resolved, and with the seed that `seed_after` gives.
    texts: Texts
    start: LoadedModel  # Its weights and heads are those of `init`, or none.
    mesh: Mesh  # Only its devices count; the config and the model's size lay them out.
    teacher: Teacher | None = None
    kept_attention: str = ""  # The kernel that this run, or its first host, has chosen already.
    init_fingerprint: str = ""

    @staticmethod
    def read(config: Config) -> Texts:
        return Texts.of(config)

    @classmethod
    def of(
        cls,
        config: Config,
        texts: Texts | None = None,
        mesh: Mesh | None = None,
        teacher: Teacher | None = None,
    ) -> Self:
        """Checks what it can before the slow parts: loading `init`, and training a tokenizer."""
        mesh = (mesh or Mesh()).laid_out(0, config.mesh.shards, config.mesh.tensor)
        if teacher := teacher or Teacher.of(config):
            config = teacher.config
        objective = find_objective(config.objective)
        if inherits_shape(config):
            texts = texts or cls.read(config)
            pretrained = teacher.student() if teacher else load_model(config.init, on_host=True)
            config = resolve(config, pretrained.architecture, pretrained.pretraining_tokens)
            fingerprint = ""
            if config.init:
                fingerprint, config.seed = pretrained.fingerprint, seed_after(config, pretrained)
            return cls(config, texts, adapt(pretrained, config), mesh, teacher, init_fingerprint=fingerprint)
        config = resolve(config)
        check_batches(config, mesh)
        texts, words = texts or cls.read(config), added_words(config)
        tokenizer = objective.fit_tokenizer(texts.tokenizer(config))
        tokenizer = tokenizer.with_words(words) if words else tokenizer
        architecture = architecture_of(config, tokenizer.size, tokenizer.special.pad)
        return cls(
            config,
            texts,
            LoadedModel(architecture=architecture, heads={}, weights={}, tokenizer=tokenizer),
            mesh,
        )

    def __post_init__(self) -> None:
        self._choose_heads()
        self.mesh = self.mesh.laid_out(self.parameters, self.config.mesh.shards, self.config.mesh.tensor)
        check_tensor(self.mesh.layout, self.stacks)
        check_batches(self.config, self.mesh)

    def _choose_heads(self) -> None:
        self._objective = (
            self.teacher.on_text(self.config, self.mesh.device)
            if self.teacher
            else make_objective(self.config, self.start.tokenizer)
        )
        wanted = self._objective.heads(self.start.architecture)
        self._renew_projection(wanted)
        if "masked_lm" in wanted and "mask_decoder" in self.start.heads:  # The one was trained on the other.
            wanted["mask_decoder"] = self.start.heads["mask_decoder"]
        self.heads = {name: self.start.heads.get(name, head).without_usage() for name, head in wanted.items()}
        check_heads(self.config, wanted, self.heads)

    def _renew_projection(self, wanted: dict[str, HeadSpec]) -> None:
        """One that was made for a teacher of another width starts anew."""
        if PROJECTION in wanted and self.start.heads.get(PROJECTION) != wanted[PROJECTION]:
            forget_head(self.start, PROJECTION)

    @functools.cached_property
    def data(self) -> Data:
        return Data.of(self.config, self.texts, self._objective, self.start.architecture.vocab_size)

    @functools.cached_property
    def objective(self) -> Objective:
        return self.with_teachers_weights(self._objective.knowing(self.data.log_frequencies))

    def with_teachers_weights(self, objective: AnObjective) -> AnObjective:
        if not (self.teacher and isinstance(objective, Distillation)):
            return objective
        return objective.holding(self.mesh.place(self.teacher.weights(objective.teacher, self.mesh.device)))

    @functools.cached_property
    def long_batches(self) -> Batches | None:
        """Those of the second phase, if there is one: fewer rows, which hold about as many tokens."""
        if (length := longest_row(self.config)) == self.config.data.length:
            return None
        rows = self.long_rows
        return self.data.batches_of(length, rows, filler=self.mesh.round_up(rows) - rows)

    @property
    def long_rows(self) -> int:
        """In a batch of the longest rows."""
        return -(-self.config.train.batch * self.config.data.length // longest_row(self.config))

    def sample_rows(self, length: int) -> Rows:
        """One or more, for their shapes."""
        batches = self.data.batches if length == self.config.data.length else self.long_batches
        assert batches is not None
        return batches.part(0, lambda _: np.arange(1))

    def batches(self, steps: int) -> Batches:
        switch = steps - math.ceil(round(self.config.train.long_share * steps, 6))
        return (
            TwoPhases(self.data.batches, switch, self.long_batches)
            if self.long_batches
            else self.data.batches
        )

    @functools.cached_property
    def plain_compute(self) -> Compute:
        """`compute` but for the attention kernel, whose choice takes trials on the device."""
        asked = self.config.compute
        precision = choose_precision(asked.precision, self.mesh.device)
        return dataclasses.replace(precision, scan=asked.scan, remat=asked.remat)

    @functools.cached_property
    def compute(self) -> Compute:
        asked, device = self.config.compute, self.mesh.device
        chosen = choose_compute(
            self.start.architecture,
            self.config.data.length,
            device,
            asked.precision,
            asked.attention,
            samples=self._samples() if device.platform != "cpu" else (),
            kept=self.kept_attention,
        )
        return dataclasses.replace(self.plain_compute, attention=chosen.attention)

    def _samples(self) -> list[Sample]:
        """One device's rows in each phase, for the kernels to be timed on."""
        long_share = self.config.train.long_share if self.long_batches else 0
        phases = (1 - long_share, self.data.batches), (long_share, self.long_batches)
        return [Sample(share, each[0]["segments"][:: self.mesh.size]) for share, each in phases if each]

    @functools.cached_property
    def model_def(self) -> ModelDef:
        return ModelDef.of(self.start.architecture, self.heads, self.compute)

    @property
    def stacks(self) -> list[Architecture]:
        """The model's architecture, and then any generator's."""
        own = self.start.architecture
        return [own, *(generator_architecture(own, h) for h in self.heads.values() if h.kind == "generator")]

    @property
    def parameters(self) -> int:
        shapes = ModelDef.of(self.start.architecture, self.heads, self.plain_compute).shapes
        return sum(map(math.prod, shapes.values()))

    @functools.cached_property
    def memory(self) -> MemoryModel:
        return MemoryModel(self.objective, self.start.architecture, self.heads, self.compute, self.mesh)

    @functools.cached_property
    def micro_batch(self) -> int:
        """Rows at a time over all devices: as set, or the largest part of the batch that should fit."""
        train, length = self.config.train, longest_row(self.config)
        if train.micro_batch:
            return min(train.micro_batch, train.batch)
        long_rows = self.mesh.round_up(self.long_rows) // self.mesh.size
        fit = self.memory.most_rows(self.sample_rows(length), divisors(long_rows))
        fit *= length // self.config.data.length  # Short rows that hold as many tokens as the long ones.
        return self.mesh.size * max(n for n in divisors(train.batch // self.mesh.size) if n <= fit)

    @property
    def parts(self) -> int:
        """The micro-batches in a batch."""
        return -(-self.config.train.batch // self.micro_batch)

    @property
    def caveat(self) -> str:
        """Why the held-out figures mean little, if they do."""
        return cast(Examples, self.texts).caveat if is_task(self.config) else self.data.caveat

    def step(self) -> TrainStep:
        return TrainStep(self.config, self.objective, self.model_def, self.mesh, self.parts)

    def evaluation(self) -> Measure:
        return Evaluation(self.objective, self.model_def, self.data.held_out, self.mesh, self.micro_batch)

    def teachers_metrics(self) -> dict[str, float]:
        """On the held-out text, under the names that the student's have."""
        objective = self.objective
        assert self.teacher is not None
        if not (isinstance(objective, MaskedDistillation) and self.teacher.heads):
            return {"likeness": 1.0}
        measure = Evaluation(
            objective.alone, objective.teacher, self.data.held_out, self.mesh, self.micro_batch
        )
        metrics = measure(dict(objective.frozen))
        return {"masked_loss": metrics["loss"], "accuracy": metrics["accuracy"]} if metrics else {}

    def first_weights(self) -> Weights:
        informed = informed_weights(self.config, self.stacks, self.heads, self.data)
        head_start = self.objective.head_start() | informed
        return first_weights(self.model_def, self.config.seed, head_start, self.start.weights, self.mesh)

    def describe(self) -> str:
        arch, batch = self.start.architecture, self.config.train.batch
        unit = "examples" if is_task(self.config) else "rows"
        at_a_time = f" ({self.micro_batch} at a time)" if self.micro_batch < batch else ""
        return (
            f"{arch.layers} x {arch.width} model with {self.parameters / 1e6:,.1f}M weights and "
            f"{arch.vocab_size:,} pieces; batches of {batch} {unit}{at_a_time} on {self.mesh.describe()}, "
            f"{self.compute.describe()}."
        )


def divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


def check_batches(config: Config, mesh: Mesh) -> None:
    if is_task(config):  # Its examples are packed, and rows of padding make up the number.
        return
    batch, micro_batch = config.train.batch, config.train.micro_batch
    mesh.check_divides(batch, "train.batch")
    if micro_batch and micro_batch < batch:
        mesh.check_divides(micro_batch, "train.micro_batch")
        if batch % micro_batch:
            raise UserError(f"train.micro_batch={micro_batch} must divide train.batch={batch}.")
