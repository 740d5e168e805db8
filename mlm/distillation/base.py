"""What all distillation shares: the two passes, and the losses, in which the student comes first."""

import math
import time
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from mlm.config import Config
from mlm.console import log
from mlm.errors import UserError
from mlm.hub.loaded_model import LoadedModel
from mlm.masking import Rate
from mlm.models.architecture import Architecture, HeadSpec
from mlm.models.encoder import Trace
from mlm.models.heads import unit_length
from mlm.models.model import Model, ModelDef, Weights
from mlm.objectives.base import Objective
from mlm.objectives.terms import Batch, Term
from mlm.pipeline.packing import Rows
from mlm.runtime.choices import compiler_options
from mlm.runtime.mesh import Mesh
from mlm.text.tokenizers import Tokenizer

PROJECTION = "to_teacher"
"""The head that takes the student's states, of every layer, to the teacher's width."""
_TIMED_PASSES = 3


def matching_states(layers: int, teachers: int) -> list[int]:
    """For each of a student's states, the teacher's that it imitates. State 0 is the embeddings' output.

    >>> matching_states(4, 12)
    [0, 3, 6, 9, 12]
    """
    return [round(state * teachers / layers) for state in range(layers + 1)]


class Distillation(Objective):
    """By itself it is TinyBERT's general stage (Jiao et al. 2020): plain text, and nothing to predict.

    A subclass corrupts rows, and brings terms on the two models' outputs. The teacher's weights are `frozen`.
    """

    def __init__(
        self, config: Config, tokenizer: Tokenizer, teacher: ModelDef, on_outputs: Mapping[str, float] = {}
    ) -> None:
        super().__init__(config, tokenizer)
        self.teacher, settings = teacher, config.distil
        self.identity: dict[str, Any] = {}
        """The teacher's fingerprint, and the commit of the hub model that it is or came from."""
        inside = {
            "embedding_loss": settings.hidden,
            "hidden_loss": settings.hidden,
            "attention_loss": settings.attention,
            "cosine_loss": settings.cosine,
        }
        self.loss_weights = {name: weight for name, weight in {**inside, **on_outputs}.items() if weight}
        self._inside = inside.keys() & self.loss_weights.keys()
        self._in_turn = bool(settings.final_share and self._inside and any(on_outputs.values()))
        if not self.loss_weights:
            raise UserError(
                f"no distil loss that applies to objective={config.objective} has a weight; set distil.soft "
                "or distil.hidden."
            )

    def heads(self, architecture: Architecture) -> dict[str, HeadSpec]:
        self._check_match(architecture, self.teacher.architecture)
        return {PROJECTION: HeadSpec(outputs=self.teacher.architecture.width)} if self._projects else {}

    def adopt_heads(self, start: LoadedModel) -> dict[str, HeadSpec]:
        self._renew_projection(start)
        return super().adopt_heads(start)

    def _renew_projection(self, start: LoadedModel) -> None:
        """One that was made for a teacher of another width starts anew."""
        wanted = self.heads(start.architecture).get(PROJECTION)
        if wanted and start.heads.get(PROJECTION) != wanted:
            start.forget_head(PROJECTION)

    def facts(self, data: Any, model_def: ModelDef, weights: Weights, mesh: Mesh, batch: int) -> dict:
        """Sizes, speeds and the teacher's score, for the table that ends the run."""
        log.info("Measuring the teacher.")
        both, rows = ((self.teacher, dict(self.frozen)), (model_def, weights)), data.batches[0]
        count = mesh.round_up(max(1, len(rows["tokens"]) // data.split(batch)[1]))
        measured = {
            "figures": self.teachers_metrics(data, mesh, batch) if data.valid_rows else {},
            "weights": [_size(each) for each, _ in both],
            "tokens_per_s": [
                _encoder_speed(*each, {n: x[:count] for n, x in rows.items()}, mesh) for each in both
            ],
        }
        return {"teacher": self.identity | measured}

    def teachers_metrics(self, data: Any, mesh: Mesh, batch: int) -> dict[str, float]:
        """On the held-out data, under the names that the student's have."""
        return {"likeness": 1.0}

    @property
    def _projects(self) -> bool:
        return bool(self.config.distil.hidden)

    def _check_match(self, student: Architecture, teacher: Architecture) -> None:
        settings = self.config.distil
        if settings.cosine and student.width != teacher.width:
            raise UserError(
                f"distil.cosine compares states as they are, and the student's are {student.width} wide and "
                f"the teacher's {teacher.width}; set distil.cosine=0, or use configs/tinybert.py."
            )
        if settings.attention and student.heads != teacher.heads:
            raise UserError(
                f"distil.attention compares head with head, and the student has {student.heads} and the "
                f"teacher {teacher.heads}; set distil.attention=0."
            )
        if (settings.hidden or settings.attention) and student.layers > teacher.layers:
            raise UserError(
                f"each of the student's {student.layers} layers needs one of the teacher's {teacher.layers} "
                "to imitate; set distil.hidden=0 and distil.attention=0, or choose a shallower student."
            )

    def corrupt(self, key: Array, row: Batch, rate: Rate) -> Batch:
        return row | {"inputs": row["tokens"], "chosen": jnp.zeros_like(row["tokens"], bool)}

    def corrupt_batch(self, keys: Array, rows: Mapping[str, Any], progress: Rate | None = None) -> Batch:
        """In training, rows also say whether the final share of the run has begun, if there is one."""
        batch = super().corrupt_batch(keys, rows, progress)
        if progress is None or not self._in_turn:
            return batch
        return batch | {"final": jnp.full(len(keys), progress >= 1 - self.config.distil.final_share)}

    def terms(self, model: Model, batch: Batch, dropout_keys: Array | None) -> dict[str, Term]:
        teacher = self.teacher.bind(self.frozen)
        ours, theirs = self._trace(model, batch, dropout_keys), self._trace(teacher, batch, None)
        terms = self._inside_terms(model, ours, theirs, batch["segments"] > 0)
        terms |= self.output_terms((model, teacher), (ours.last, theirs.last), batch, dropout_keys)
        if "final" not in batch:
            return terms
        final = batch["final"].all()
        turns = {name: ~final if name in self._inside else final for name in self.loss_weights}
        return terms | {name: Term(*(x * turn for x in terms[name])) for name, turn in turns.items()}

    def output_terms(
        self, models: tuple[Model, Model], states: tuple[Array, Array], batch: Batch, keys: Array | None
    ) -> dict[str, Term]:
        """From the last `states` [B, L, D] of both `models`, the student's first."""
        return {}

    def _trace(self, model: Model, batch: Batch, keys: Array | None) -> Trace:
        types = batch.get("types") if model.architecture.token_types > 1 else None
        return model.encoder.trace(
            batch["inputs"], batch["segments"], types=types, dropout_keys=keys, decoding=model.mask_positions
        )

    def _inside_terms(self, model: Model, ours: Trace, theirs: Trace, real: Array) -> dict[str, Term]:
        """Layers add up. Padding counts nowhere, though it does in TinyBERT's code."""
        matches = list(enumerate(matching_states(len(ours.states) - 1, len(theirs.states) - 1)))
        terms = {}
        if self._projects:
            projected = [model.logits(PROJECTION, ours.state(own)) for own, _ in matches]
            errors = [squared_error(projected[own], theirs.state(other)) for own, other in matches]
            terms["embedding_loss"] = Term.of(errors[0], real)
            terms["hidden_loss"] = Term.of(sum(errors[1:]), real)
            terms["likeness"] = Term.of(1 - cosine_distance(projected[-1], theirs.last), real)
        if "attention_loss" in self._inside:
            gaps_BLL, seen_BLL = [], real[:, :, None] & real[:, None]
            for own, other in matches[1:]:
                (scores, visible), (wanted, theirs_visible) = ours.scores(own - 1), theirs.scores(other - 1)
                gaps_BLL.append(jnp.where(visible & theirs_visible, squared_error(scores, wanted, axis=1), 0))
            terms["attention_loss"] = Term.of(sum(gaps_BLL), seen_BLL & ours.same_document)
        if "cosine_loss" in self._inside:
            terms["cosine_loss"] = Term.of(cosine_distance(ours.last, theirs.last), real)
        return terms


def _size(model_def: ModelDef) -> int:
    return sum(math.prod(shape) for name, shape in model_def.shapes.items() if f".{PROJECTION}." not in name)


def _encoder_speed(model_def: ModelDef, weights: Weights, rows: Rows, mesh: Mesh) -> float:
    """Real tokens a second, in a forward pass of the encoder alone."""

    def encode(weights: Weights, rows: Batch) -> jax.Array:
        return model_def.bind(weights).encoder(rows["tokens"], rows["segments"])

    seconds, rows = [], {name: rows[name] for name in ("tokens", "segments")}
    with mesh.active():
        program, placed = jax.jit(encode, compiler_options=compiler_options(mesh.device)), mesh.split(rows)
        for _ in range(1 + _TIMED_PASSES):
            began = time.perf_counter()
            program(weights, placed).block_until_ready()
            seconds.append(time.perf_counter() - began)
    return int((rows["segments"] > 0).sum()) / min(seconds[1:])


def soft_targets(logits: Array, teachers: Array, temperature: float) -> Array:
    """KL(teacher || student) over the last axis, times the temperature squared (Hinton et al. 2015).

    >>> round(float(soft_targets(jnp.zeros(2), jnp.log(jnp.array([1.0, 9.0])), 2.0)), 4)
    0.5232
    """
    ours, theirs = (jax.nn.log_softmax(each / temperature) for each in (logits, teachers))
    return temperature**2 * (jnp.exp(theirs) * (theirs - ours)).sum(axis=-1)


def soft_cross_entropy(logits: Array, teachers: Array, temperature: float) -> Array:
    """TinyBERT's prediction loss (Jiao et al. 2020, equation 10)."""
    return -(jax.nn.softmax(teachers / temperature) * jax.nn.log_softmax(logits / temperature)).sum(axis=-1)


def cosine_distance(states: Array, teachers: Array) -> Array:
    return 1 - (unit_length(states) * unit_length(teachers)).sum(axis=-1)


def squared_error(values: Array, teachers: Array, axis: int = -1) -> Array:
    return jnp.square(values.astype(jnp.float32) - teachers).mean(axis=axis)
