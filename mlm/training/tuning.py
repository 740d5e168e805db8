"""Puts a fine-tuning config's pieces together."""

import copy
import dataclasses
import functools
from typing import Any

import numpy as np

from mlm.config import Config
from mlm.console import log
from mlm.errors import UserError
from mlm.hub.task_heads import projection_head, task_head
from mlm.models.architecture import USAGE, Architecture, HeadSpec
from mlm.models.model import ModelDef, Weights
from mlm.objectives import Objective
from mlm.objectives.span_corruption import writing_head
from mlm.optim.embedding_subset import WHOLE_TABLE, EmbeddingSubset
from mlm.pipeline.items import Item
from mlm.pipeline.packing import Rows
from mlm.pipeline.task_batches import TaskBatches
from mlm.runtime.choices import length_unit
from mlm.tasks.base import Task
from mlm.tasks.dataset import Examples, TaskData
from mlm.tasks.embed.objective import MEAN_POOLED
from mlm.tasks.runner import Runner
from mlm.tasks.shipped import predictor_for
from mlm.text.readers.examples import Collection, Reading
from mlm.training.experiment import Measure, Setup
from mlm.training.step import TrainStep

_UNNUMBERED = (("labels", ""),)  # The classes were sorted, so their order says nothing of a file's numbers.


class TaskSetup(Setup):
    """`train.batch` and `train.micro_batch` count examples here, not the rows that hold them."""

    texts: Examples  # type: ignore[assignment]
    long_batches = None

    @staticmethod
    def read(config: Config) -> Examples:  # type: ignore[override]
        return Examples.of(config)

    def _choose_heads(self) -> None:
        config, task = self.config, self.texts.task
        spec, usage = self._head_and_usage()
        usage["reading"] = self._remembered(spec, dict(usage.get("reading", spec.reading)))
        if config.task.prefix is not None:
            usage["prefix"] = config.task.prefix
        elif spec.prefix:
            log.info(f"Keeping the model's prefix {spec.prefix!r}; --config.task.prefix= would drop it.")
        spec = dataclasses.replace(spec, **usage | {"length": config.data.length})
        if spec.pooling and config.task.pooling not in ("auto", spec.pooling):
            if spec.labels:
                log.warning(
                    f"with task.pooling={config.task.pooling}, transformers may have no class to export to."
                )
            spec = dataclasses.replace(spec, pooling=config.task.pooling)
        self.heads = {task.head: spec, **task.other_heads}
        self.task = task(config, self.start.tokenizer, spec)
        if config.train.freeze_body and not (spec.outputs or spec.dense_width):
            raise UserError(
                f"train.freeze_body leaves nothing to train: this {task.head} head has no weights."
            )

    def _remembered(self, spec: HeadSpec, before: dict[str, str]) -> tuple[tuple[str, str], ...]:
        """How the examples were read. A head that keeps its classes keeps their numbering too."""
        reading = self.texts.reading
        given = {name: value for name, value in reading.settings.items() if value != getattr(Reading, name)}
        given.pop("encoding", None)  # It is the file's, not the task's.
        numbering = {"labels": before["labels"]} if "labels" in before and spec.labels else {}
        return tuple(sorted((numbering | given | reading.remembered).items()))

    def _head_and_usage(self) -> tuple[HeadSpec, dict[str, Any]]:
        held_out = [] if isinstance(self.texts.valid, Collection) else self.texts.valid
        # Without data.valid, a rare label may have been held out whole.
        examples = self.texts.train + ([] if self.texts.digests["valid"] else held_out)
        options = self.texts.task.head_options(self.config, self.start.tokenizer, examples)
        spec = self._kept_head(options) or dataclasses.replace(self._new_head(options), reading=_UNNUMBERED)
        return spec, {name: options[name] for name in USAGE if name in options}

    def _kept_head(self, options: dict[str, Any]) -> HeadSpec | None:
        """The head that `init` has for this task, with a new output layer unless that fits the labels."""
        if "outputs" in options:
            return projection_head(self.start, options["outputs"])
        name, labels = self.texts.task.head, options.get("labels", ())
        if not (had := self.start.heads.get(name)) or not labels:
            return had
        multi_label = options.get("multi_label", False)
        if had.multi_label == multi_label and _fit(labels, had.labels):
            return had
        log.warning(
            f"replacing the {name} head's output: it has {_listed(had.labels)}, and the data "
            f"{_listed(labels)}."
        )
        for part in ("output.embedding", "bias"):
            self.start.weights.pop(f"heads.{name}.{part}", None)
        return dataclasses.replace(
            had, outputs=len(labels), labels=labels, multi_label=multi_label, reading=_UNNUMBERED
        )

    def _new_head(self, options: dict[str, Any]) -> HeadSpec:
        name = self.texts.task.head
        if name == "generate":
            return writing_head(self.start.architecture, self.config)
        if name == "embed":
            return MEAN_POOLED
        spec, inherited = task_head(self.start, name, options.get("labels", ()))
        self.start.weights.update(inherited)
        return dataclasses.replace(spec, multi_label=options.get("multi_label", False))

    @functools.cached_property
    def objective(self) -> Objective:
        return self.task

    def _units(self) -> list[list[Item]]:
        return self.task.units(self.texts.train)

    @property
    def _readers(self) -> list[Architecture]:
        """Of the models that are given the rows."""
        return [self.start.architecture]

    @functools.cached_property
    def data(self) -> TaskData:  # type: ignore[override]
        config, arch, task = self.config, self.start.architecture, self.task
        units = self._units()
        task.report()
        if (valid := self.texts.valid) and not isinstance(valid, Collection):
            task.encode(valid)  # A label that it cannot take is better found now than after an hour.
            task.report()
        self._warn_of_new_positions(max(len(item.tokens) for items in units for item in items))
        unit = length_unit(arch, self.mesh.device, config.compute.precision, config.compute.attention)
        limits = (reader.max_length for reader in self._readers if reader.learned_positions)
        longest_row = min(limits, default=3 * config.data.length)
        batches = TaskBatches(
            units,
            config.train.batch,
            config.seed,
            pad_id=self.start.tokenizer.special.pad,
            lengths=range(unit, longest_row + 1, unit),
            width=arch.width,
        )
        tokens = np.concatenate([item.tokens for items in units for item in items])
        token_ids = np.union1d(np.flatnonzero(np.bincount(tokens)), [self.start.tokenizer.special.pad])
        sizes = {"documents": len(self.texts.train), "tokens": len(tokens)}
        return TaskData(
            batches, sizes, len(valid.documents if isinstance(valid, Collection) else valid), token_ids
        )

    def _warn_of_new_positions(self, longest: int) -> None:
        if self.config.init and longest > (known := self.start.known_length):
            log.warning(
                f"examples have up to {longest} tokens, and {self.config.init} was trained on {known} at "
                f"most; --config.data.length={known} may do better."
            )

    def sample_rows(self, length: int) -> Rows:
        return self.data.batches.largest()

    @functools.cached_property
    def micro_batch(self) -> int:
        """Examples at a time: as set, or as many as should fit."""
        batch, shape = self.config.train.batch, self.data.batches.shape
        if self.config.train.micro_batch:
            return min(batch, self.config.train.micro_batch)
        rows = self.mesh.round_up(shape.rows) // self.mesh.size
        fit = self.memory.most_rows(self.sample_rows(self.config.data.length), range(1, rows + 1))
        return -(-batch // -(-shape.rows // (fit * self.mesh.size)))

    def step(self) -> TrainStep:
        rows = -(-self.data.batches.shape.rows // self.mesh.size)
        parts = min(self.parts, rows)
        self.data.batches.row_multiple = parts * self.mesh.size
        if isinstance(objective := self.objective, Task) and not objective.adds_up:
            objective = copy.copy(objective)  # The estimate of memory traces the original, on one part.
            objective.parts, parts = parts, 1
        return TrainStep(self.config, objective, self.model_def, self.mesh, parts, self._subset())

    def _subset(self) -> EmbeddingSubset:
        if self.config.train.freeze_body or "generate" in self.heads:  # A decoder reads the table too.
            return WHOLE_TABLE
        return EmbeddingSubset(self.data.token_ids)

    def evaluation(self) -> Measure:
        return self._evaluation(self.task, self.model_def)

    def _evaluation(self, task: Task[Any], model_def: ModelDef) -> Measure:
        runner = Runner(task, model_def, self.mesh)
        predictor: Any = predictor_for(task, runner)  # An embedder measures on a `Collection` too.

        def measure(weights: Weights | None) -> dict[str, float]:
            if weights is None:
                return {}
            with runner.using(weights):
                metrics = predictor.measure(self.texts.valid)
            return metrics | {"score": predictor.score(metrics)}

        return measure


def _fit(labels: tuple[str, ...], known: tuple[str, ...]) -> bool:
    """Whether the data's `labels` are among a head's by name, or count through them, or both are a number."""
    if all(map(str.isdecimal, labels)):
        return set(labels) == set(known) or (
            labels == tuple(map(str, range(len(known)))) and not any(map(str.isdecimal, known))
        )
    return len(labels) == len(known) == 1 or {x.casefold() for x in labels} <= {x.casefold() for x in known}


def _listed(labels: tuple[str, ...]) -> str:
    return ", ".join(labels[:6]) + (f" and {len(labels) - 6} more" if len(labels) > 6 else "")
