"""Distils `teacher.targets` into the encoder. The start is kept unless it is beaten on a hold-out."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from mlm.config import Config
from mlm.errors import UserError
from mlm.hub.load import embeds_sentences, load_model
from mlm.hub.loaded_model import LoadedModel
from mlm.models.model import Model
from mlm.objectives.terms import Batch, Term
from mlm.pipeline.items import Item
from mlm.runtime.mesh import Mesh
from mlm.tasks.dataset import Examples, TaskData, reading_of
from mlm.tasks.embed.objective import MEAN_POOLED, Embedding
from mlm.tasks.embed.retrieval import digest_of_files, read_documents, read_files
from mlm.tasks.embed_adapt import data, teacher
from mlm.tasks.fingerprint import fingerprint
from mlm.tasks.held_out import MIN_HELD_OUT
from mlm.tasks.predictor import Runner, with_progress

# The budget, in tokens times the layers' weights, is most of an epoch of MiniLM over 5,000 abstracts. A token
# also has a cost that no small model escapes.
USUAL_WORK, LEAST_WEIGHTS = 1.9e13, 1.5e6
MIN_EPOCHS, MAX_EPOCHS = 0.8, 4


@dataclasses.dataclass(frozen=True)
class Sections(Examples):
    dry_run: bool = False


class AdaptationData(TaskData):
    margin_over_start = 0.005
    source: Sections
    items: list[Item]
    start: LoadedModel

    def usual_steps(self) -> float:
        arch = self.start.architecture
        layer_weights = arch.layers * arch.width * (4 * arch.width + 2 * arch.ffn_width)
        epochs = USUAL_WORK / (layer_weights + LEAST_WEIGHTS) / self.sizes["tokens"]
        return min(max(MIN_EPOCHS, epochs), MAX_EPOCHS) * self.steps_per_epoch

    def usual_save_interval(self, steps: int) -> int:
        return steps  # Held-out sentences cannot tell the last checkpoint from a worse one before it.


class Adaptation(Embedding):
    """`train.batch` counts sentences."""

    adds_up = True

    @classmethod
    def read_data(cls, config: Config, *, dry_run: bool = False) -> Sections:
        source, named, reading = config.data.train, config.data.valid, reading_of(config)
        if not (config.init and source):
            raise UserError(
                "embed_adapt needs a model and documents: --config.init=MODEL --config.data.train=FILES."
            )
        if config.task.sizes:
            raise UserError("embed_adapt trains whole vectors; drop task.sizes.")
        by_file = config.data.documents == "file"
        if not by_file and config.data.documents not in ("auto", "line"):
            raise UserError(f"data.documents={config.data.documents} does not apply here; use line or file.")
        digests = {"train": (digest_of_files if by_file else fingerprint)(source, reading), "valid": ""}
        documents = (
            (each for each, _ in read_files(source, reading)) if by_file else read_documents(source, reading)
        )
        sections = data.sample(section for each in documents for section in data.sections_of(each.text))
        valid: Any
        if named:
            plain = dataclasses.replace(reading, column="")  # That names the documents' column.
            valid = cls.read_held_out(named, plain, "dev") or list(cls.read(named, plain))
            digests["valid"], enough = fingerprint(named, plain), len(sections)
        else:
            sections, valid = data.hold_out(sections)
            enough = len(valid.queries)
        if enough < MIN_HELD_OUT:
            raise UserError(
                f"{source} has only {enough} different passages of several sentences to "
                f"{'train on' if named else 'hold out'}, and {MIN_HELD_OUT} are needed. If each file is a "
                "document, add --config.data.documents=file."
            )
        return Sections(cls, sections, valid, digests, reading, dry_run=dry_run)

    @classmethod
    def head_options(cls, config: Config, tokenizer: Any, examples: Sequence[Any]) -> dict:
        return {}

    @classmethod
    def create(cls, config: Config, start: LoadedModel, source: Examples, device: Any) -> Self:
        """The head keeps its similarity and its length, so that checkpoint 0 is the very start."""
        task = super().create(config, start, source, device)
        task.spec = dataclasses.replace(task.spec, length=start.heads.get(cls.head, MEAN_POOLED).length)
        return task

    @staticmethod
    def texts(example: Any) -> Sequence[str]:
        return Embedding.texts(example) if hasattr(example, "query") else [" ".join(example)]

    def dataset(self, source: Any, start: LoadedModel, mesh: Mesh) -> AdaptationData:
        self.check_coverage(source.train)
        sentences, spec = [each for section in source.train for each in section], self.spec
        # In turns, so that neither prefix goes untrained.
        prefixes = [spec.prefix_for(query=number % 2 == 0) for number in range(len(sentences))]
        width = spec.outputs or spec.dense_width or start.architecture.width
        items = [
            item._replace(labels={**item.labels, "target": np.zeros(width, np.float32)})
            for item in self.frame(sentences, prefixes)
        ]
        examples = dataclasses.replace(source, train=sentences)
        made = AdaptationData(self, examples, [[item] for item in items], start, mesh)
        made.source, made.items, made.start = source, items, start
        return made

    def fitted(self, data: Any) -> Self:
        """Fills in the targets. This is slow, so `prepare` and `plan` go without."""
        if data.source.dry_run:
            return self
        # A resumed run's start has no weights.
        start = data.start if data.start.weights else load_model(self.config.init, on_host=True)
        runner = Runner.of(self, start, self.config.compute.precision)
        vectors = [np.stack(runner(some)) for some in with_progress(data.items, "Embedding sentences")]
        targets = teacher.targets(
            data.source.train,
            [item.tokens for item in data.items],
            np.concatenate(vectors),
            self.config.seed,
            is_retriever=embeds_sentences(self.config.init),
        )
        for item, target in zip(data.items, targets, strict=True):
            item.labels["target"][:] = target
        return self

    def terms(self, model: Model, batch: Batch, dropout_keys: Array | None) -> dict[str, Term]:
        """The squared error over the target's squared length, which for unit vectors is 2 - 2 cos."""
        errors = jnp.square(self.outputs(model, batch, dropout_keys) - batch["target"]).sum(axis=-1)
        lengths = jnp.where(batch["filled"], jnp.square(batch["target"]).sum(axis=-1), 1)
        return {"loss": Term.of(errors / lengths, batch["filled"])}
