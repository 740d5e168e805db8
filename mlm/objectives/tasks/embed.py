"""Vectors that lie close for texts that belong together.

Pairs and triples are ranked against all other texts of the batch (Henderson et al. 2017); pairs with a score
are ranked against each other (CoSENT, Huang et al. 2024). Further shape in names: N, the slots of all rows.
"""

from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import xxhash
from jax import Array

from mlm.config import Config
from mlm.errors import UserError
from mlm.models.architecture import HeadSpec
from mlm.models.heads import unit_length
from mlm.models.model import Model
from mlm.objectives.base import Batch, Term
from mlm.objectives.losses import cross_entropy
from mlm.objectives.tasks.base import Task, all_alike
from mlm.pipeline.items import Item
from mlm.text.tasks import Reading, Related, read_related
from mlm.text.tokenizers import Tokenizer

QUERY, POSITIVE, NEGATIVE = 1, 2, 3
MEAN_POOLED = HeadSpec(outputs=0, pooling="mean", unit_length=True)

_NEVER = -1e9


class Embedding(Task[Related]):
    head = "embed"
    adds_up = False

    def __init__(self, config: Config, tokenizer: Tokenizer, spec: HeadSpec) -> None:
        super().__init__(config, tokenizer, spec)
        self.sizes = _read_sizes(config.task.sizes)

    @classmethod
    def read(
        cls, source: str, reading: Reading, *, labelled: bool = True, spec: HeadSpec | None = None
    ) -> Iterator[Related]:
        return read_related(source, reading)

    @staticmethod
    def texts(example: Related) -> Sequence[str]:
        return example.query, example.positive, *example.negatives

    @classmethod
    def head_options(cls, config: Config, tokenizer: Tokenizer, examples: Sequence[Related]) -> dict:
        all_alike(((each.score is not None, each.place) for each in examples), "a score")
        if min(config.train.batch, len(examples)) == 1 and not examples[0].negatives:
            raise UserError("a batch of one pair has nothing to contrast it with; raise train.batch.")
        return {}

    def encode(self, examples: Sequence[Related]) -> list[list[Item]]:
        prefix = self.spec.prefix
        # Scored pairs are symmetric, so neither text is the query.
        texts = [
            (prefix + each.query, prefix * (each.score is not None) + each.positive, *each.negatives)
            for each in examples
        ]
        framed = iter(self.framer.frame_texts([[text] for group in texts for text in group]))
        encoded = []
        for number, (example, group) in enumerate(zip(examples, texts, strict=True)):
            items = [next(framed) for _ in group]
            digests = [np.uint32(xxhash.xxh32_intdigest(item.tokens.tobytes())) for item in items]
            shared: dict[str, np.generic] = {"example": np.int32(number), "query": digests[0]}
            shared |= {} if example.score is None else {"score": np.float32(example.score)}
            roles = (np.int32(min(QUERY + place, NEGATIVE)) for place in range(len(items)))
            labels = (
                shared | {"role": role, "text": text} for role, text in zip(roles, digests, strict=True)
            )
            encoded.append([item._replace(labels=each) for item, each in zip(items, labels, strict=True)])
        return encoded

    def units(self, examples: Sequence[Related]) -> list[list[Item]]:
        return self.encode(examples)

    def terms(self, model: Model, batch: Batch, dropout_keys: Array | None) -> dict[str, Term]:
        vectors_ND = jax.lax.collapse(self._outputs_in_parts(model, batch, dropout_keys), 0, 2)
        if too_large := [size for size in self.sizes if size > vectors_ND.shape[1]]:
            raise UserError(
                f"task.sizes has {too_large[0]}, and the vectors have {vectors_ND.shape[1]} values."
            )
        slots = {
            name: batch[name].ravel() for name in batch.keys() & {"role", "example", "query", "text", "score"}
        }
        rank = _rank_by_score if "score" in slots else _rank_candidates
        by_size = []
        for size in sorted({*self.sizes, vectors_ND.shape[1]}):  # Kusupati et al. 2022.
            unit_ND = unit_length(vectors_ND[:, :size])
            cosines_NN = jnp.matmul(unit_ND, unit_ND.T, precision=jax.lax.Precision.HIGHEST)
            by_size.append(rank(self.config.task.scale * cosines_NN, slots))
        return jax.tree.map(lambda *each: sum(each), *by_size)

    def _outputs_in_parts(self, model: Model, batch: Batch, keys: Array | None) -> Array:
        """Each part is encoded again for its gradient, so memory falls and every negative stays."""
        if self.parts == 1:
            return self.outputs(model, batch, keys)
        parts = jax.tree.map(lambda x: x.reshape(-1, self.parts, *x.shape[1:]).swapaxes(0, 1), (batch, keys))
        vectors = jax.lax.map(jax.checkpoint(lambda part: self.outputs(model, *part)), parts)
        return vectors.swapaxes(0, 1).reshape(-1, *vectors.shape[2:])


def _same(values: Array) -> Array:
    return values[:, None] == values


def _rank_candidates(scores_NN: Array, slots: Batch) -> dict[str, Term]:
    role = slots["role"]
    own_NN = _same(slots["example"]) & (role == POSITIVE)
    # No text is a negative for a query if it is the query itself, or anywhere in the batch its positive.
    suits_NN = _same(slots["query"]) & ((role == QUERY) | (role == POSITIVE))
    copies_NN = suits_NN.astype(jnp.float32) @ _same(slots["text"]).astype(jnp.float32) > 0
    candidates_NN = own_NN | ((role >= POSITIVE) & ~copies_NN)
    losses, right = cross_entropy(jnp.where(candidates_NN, scores_NN, _NEVER), own_NN.argmax(axis=1))
    return {"loss": Term.of(losses, role == QUERY), "accuracy": Term.of(right, role == QUERY)}


def _rank_by_score(scores_NN: Array, slots: Batch) -> dict[str, Term]:
    is_query, gold = slots["role"] == QUERY, slots["score"]
    alike = jnp.where(_same(slots["example"]) & (slots["role"] == POSITIVE), scores_NN, 0).sum(axis=1)
    should_trail_NN = (gold[:, None] < gold) & is_query[:, None] & is_query
    leads = jnp.where(should_trail_NN, alike[:, None] - alike, _NEVER)
    return {"loss": Term(jax.nn.softplus(jax.nn.logsumexp(leads)), jnp.float32(1))}


def _read_sizes(typed: str) -> list[int]:
    sizes = [size.strip() for size in typed.split(",") if size.strip()]
    if not all(size.isdecimal() and len(size) < 7 and int(size) for size in sizes):
        raise UserError(
            f"task.sizes={typed} must be whole numbers above 0 with commas between, as in 64,128."
        )
    return [int(size) for size in sizes]
