"""A student learns a task from a teacher that was fine-tuned on it (Jiao et al. 2020, section 3.2)."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mlm import masking
from mlm.config import Config
from mlm.console import log
from mlm.distillation.base import Distillation, soft_cross_entropy, soft_targets
from mlm.errors import UserError
from mlm.hub.loaded_model import LoadedModel
from mlm.masking import Rate
from mlm.models.architecture import Architecture, HeadSpec
from mlm.models.layers import select
from mlm.models.model import TOKEN_TABLE, Model, ModelDef
from mlm.objectives.evaluation import Measure
from mlm.objectives.span_corruption import decode, shifted
from mlm.objectives.terms import Batch, Term, label_cross_entropy
from mlm.pipeline.items import UNTAGGED
from mlm.runtime.mesh import Mesh
from mlm.tasks.base import Task, in_slot
from mlm.tasks.dataset import Examples, TaskData
from mlm.tasks.embed.objective import NEVER
from mlm.tasks.embed.retrieval import read_documents
from mlm.tasks.embed.vectors import nearest, normalised
from mlm.tasks.shipped import TASKS
from mlm.text.readers.examples import Reading, Related

_TOKENS_AT_ONCE = 1_024
_ACTIVATIONS: dict[str, Any] = {"": jnp.asarray, "sigmoid": jax.nn.sigmoid, "tanh": jnp.tanh}


class _Outputs(NamedTuple):
    """Every task's are some choices among classes, or else some vectors, perhaps of one number."""

    values: Array  # [..., C]
    counted: Array  # [...]
    gold: Array | None  # A class, or a vector.
    are_logits: bool = True


class TaskDistillation(Distillation):
    def __init__(self, task: Task[Any], teachers_task: Task[Any], teacher: ModelDef) -> None:
        settings = task.config.distil
        on_outputs = {
            "soft_loss": settings.soft,
            "prediction_loss": settings.prediction,
            "label_loss": settings.hard * (task.head != "embed"),
        }
        super().__init__(task.config, task.tokenizer, teacher, on_outputs)
        self.tasks, self.trained = (task, teachers_task), task.trained
        if task.head == "generate":  # No loss on the encoder's layers reaches the decoder.
            self._in_turn = False
        self.neighbours: np.ndarray | None = None
        """[V, candidates]: what each token may be swapped for."""

    def heads(self, architecture: Architecture) -> dict[str, HeadSpec]:
        return self.tasks[0].heads(architecture) | super().heads(architecture)

    def adopt_heads(self, start: LoadedModel) -> dict[str, HeadSpec]:
        self._renew_projection(start)
        return self.heads(start.architecture)

    def dataset(self, source: Examples, start: LoadedModel, mesh: Mesh) -> TaskData:
        task = self.tasks[0]
        units = task.units(source.train)
        if task.head == "embed":  # The student is shown each text's vector, so needs each once, and no pairs.
            units = list({item.tokens.tobytes(): [item] for items in units for item in items}.values())
        return TaskData(task, source, units, start, mesh, also_read_by=[self.teacher.architecture])

    def fitted(self, data: TaskData) -> Self:
        self.neighbours = self._neighbours(data.token_ids) if self.config.distil.swap_rate else None
        return self

    def _neighbours(self, ids: np.ndarray) -> np.ndarray:
        """[V, candidates]: for each of `ids` that has letters, the nearest such pieces in the token table.

        A word's first piece has first pieces beside it, and any other piece others. The rest have themselves.
        """
        tokenizer, count = self.tokenizer, self.config.distil.swap_candidates
        table = np.asarray(self.frozen[TOKEN_TABLE])[: tokenizer.size]
        vectors = normalised(table - table.mean(axis=0))
        surfaces = [tokenizer.surface(token) for token in range(tokenizer.size)]
        is_word = tokenizer.is_text & np.array([surface.strip().isalpha() for surface in surfaces])
        is_first = np.array([surface.startswith(" ") for surface in surfaces])
        neighbours = np.repeat(np.arange(tokenizer.size, dtype=np.int32)[:, None], count, axis=1)
        for kind in (np.flatnonzero(is_word & is_first), np.flatnonzero(is_word & ~is_first)):
            wanted = np.intersect1d(kind, ids) if len(kind) > 1 else kind[:0]
            for some in np.split(wanted, range(_TOKENS_AT_ONCE, len(wanted), _TOKENS_AT_ONCE)):
                if len(some):
                    others = nearest(vectors[some], [vectors[kind]], count + 1)[1][:, 1:]  # Not itself.
                    neighbours[some] = kind[others[:, np.arange(count) % others.shape[1]]]
        return neighbours

    def evaluator(self, data: TaskData, model_def: ModelDef, mesh: Mesh, batch: int) -> Measure:
        return self.tasks[0].evaluator(data, model_def, mesh, batch)

    def teachers_metrics(self, data: TaskData, mesh: Mesh, batch: int) -> dict[str, float]:
        return self.tasks[1].evaluator(data, self.teacher, mesh, batch)(dict(self.frozen))

    def corrupt(self, key: Array, row: Batch, rate: Rate) -> Batch:
        if self.neighbours is None:
            return row | {"inputs": row["tokens"]}
        settings = self.config.distil
        shares = {"rate": settings.swap_rate, "spared": 1 / (settings.swap_rounds + 1)}
        swapped = masking.swap_tokens(key, row["tokens"], row["segments"], self.neighbours, **shares)
        return row | {"inputs": swapped}

    def output_terms(
        self, models: tuple[Model, Model], states: tuple[Array, Array], batch: Batch, keys: Array | None
    ) -> dict[str, Term]:
        ours = _outputs(self.tasks[0], models[0], states[0], batch, keys)
        theirs = _outputs(self.tasks[1], models[1], states[1], batch, None).values
        values, counted, temperature = ours.values, ours.counted, self.config.distil.temperature

        def distance(wanted: Any) -> Array:
            return jnp.square(values - wanted).sum(axis=-1)

        # TinyBERT's code averages over classes. Over a window or a vocabulary, that would leave no gradient.
        classes = values.shape[-1] if self.tasks[0].head == "classify" else 1
        losses = {
            "soft_loss": lambda: soft_targets(values, theirs, temperature),
            "prediction_loss": lambda: soft_cross_entropy(values, theirs, temperature) / classes,
            "label_loss": lambda: label_cross_entropy(values, jnp.asarray(ours.gold)),
        }
        if not ours.are_logits:
            losses = dict.fromkeys(losses, lambda: distance(theirs))
            scores = _ACTIVATIONS[self.tasks[0].spec.score_activation](values)
            losses["label_loss"] = lambda: jnp.square(scores - jnp.asarray(ours.gold)).sum(axis=-1)
        terms = {name: Term.of(loss(), counted) for name, loss in losses.items() if name in self.loss_weights}
        if ours.are_logits:
            terms["agreement"] = Term.of(values.argmax(axis=-1) == theirs.argmax(axis=-1), counted)
        return terms


def _outputs(task: Task[Any], model: Model, states: Array, batch: Batch, keys: Array | None) -> _Outputs:
    if task.head == "generate":
        targets, segments = batch["targets"], batch["target_segments"]
        before = shifted(targets, segments, task.tokenizer.special.pad)
        hidden = decode(model, states, batch | {"before": before, "input_segments": batch["segments"]}, keys)
        return _Outputs(model.logits("generate", hidden)[..., : task.tokenizer.size], segments > 0, targets)

    values = task.read_out(model, select(states, task.read_at(batch)), batch, keys)
    filled, labels = batch["filled"], batch.get("labels")
    if task.head == "tag":
        return _Outputs(values, batch["tags"] != UNTAGGED, jnp.maximum(batch["tags"], 0))
    if task.head == "answer":  # Its start and its end are each a choice among the window's tokens.
        inside_BS1L = in_slot(batch["segments"], filled.shape[1])[:, :, None]
        logits_BS2L = jnp.where(inside_BS1L, values.swapaxes(1, 2)[:, None], NEVER)
        gold_BS2 = batch["first"][..., None] + batch["span"]
        return _Outputs(logits_BS2L, jnp.broadcast_to(filled[..., None], gold_BS2.shape), gold_BS2)
    if task.spec.multi_label:  # Each label is a choice between no and yes.
        logits = jnp.stack([jnp.zeros_like(values), values], axis=-1)
        gold = None if labels is None else jnp.stack([1 - labels, labels], axis=-1)
        return _Outputs(logits, jnp.broadcast_to(filled[..., None], values.shape), gold)
    if task.head == "embed" or task.spec.outputs == 1:
        return _Outputs(values, filled, None if labels is None else labels[..., None], are_logits=False)
    return _Outputs(values, filled, labels)


def read_for_student(config: Config, source: str, reading: Reading) -> Iterator[Any]:
    """The task's examples; or bare inputs, if the file has no more than that and no loss needs more."""
    try:
        return _begun(TASKS[config.objective].read(source, reading))
    except UserError as error:
        problem = error
    try:
        bare = _begun(_bare_inputs(config, source, reading))
    except UserError:
        raise problem from None
    needs = {
        "set distil.hard=0": config.distil.hard and config.objective != "embed",
        "add a labelled data.valid": not config.data.valid,
    }
    lacking = " and ".join(need for need, applies in needs.items() if applies)
    on_text = "set objective=masked_lm to distil the encoder on plain text"
    if config.objective == "text_to_text":  # Teacher and student are both shown the target.
        raise UserError(f"{problem}\nOr {on_text}.")
    if lacking:
        raise UserError(f"{problem}\nTo learn the task from bare texts, {lacking}; or {on_text}.")
    log.info(f"Reading {source} as bare inputs, with the teacher's outputs for labels.")
    return bare


def _bare_inputs(config: Config, source: str, reading: Reading) -> Iterator[Any]:
    if config.objective != "embed":
        return TASKS[config.objective].read(source, reading, labelled=False)
    texts = (document.text for document in read_documents(source, reading))
    return (Related(text, text) for text in texts if text.strip())


def _begun(examples: Iterator[Any]) -> Iterator[Any]:
    """The same, after the first has been read, which shows whether the file has the columns."""
    return itertools.chain(list(itertools.islice(examples, 1)), examples)
