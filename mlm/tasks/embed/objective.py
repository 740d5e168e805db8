"""Vectors that lie close for texts that belong together.

Pairs and triples are ranked against all other texts of the batch (Henderson et al. 2017); pairs with a score
are ranked against each other (CoSENT, Huang et al. 2024). In names, N is all rows' slots and Q the queries.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xxhash
from jax import Array

from mlm.config import Config
from mlm.errors import UserError
from mlm.hub.loaded_model import LoadedModel
from mlm.models.architecture import HeadSpec
from mlm.models.heads import unit_length
from mlm.models.model import Model
from mlm.objectives.terms import Batch, Term, cross_entropy
from mlm.pipeline.items import Item
from mlm.tasks.base import Example, Task, all_alike
from mlm.tasks.embed.data import read_pairs, read_related
from mlm.tasks.embed.predict import Embedder
from mlm.tasks.embed.retrieval import is_collection, read_collection
from mlm.text.readers.examples import Collection, Reading, Related
from mlm.text.tokenizers import Tokenizer

QUERY, POSITIVE, NEGATIVE = 1, 2, 3
MEAN_POOLED = HeadSpec(outputs=0, pooling="mean", unit_length=True)
NEVER = -1e9


class Contrastive(Task[Example]):
    """Trains the `embed` head with a loss that sets each example against the rest of its batch."""

    head = "embed"
    adds_up = False

    @classmethod
    def new_head(cls, config: Config, start: LoadedModel, options: dict) -> HeadSpec:
        return MEAN_POOLED

    def units(self, examples: Sequence[Example]) -> list[list[Item]]:
        self.check_coverage(examples)
        return self.encode(examples)

    def second_prefix(self, *, scored: bool) -> str:
        """For the texts after the query. A scored pair is symmetric, unless documents have a prefix."""
        return self.spec.document_prefix or self.spec.prefix * scored

    def frame(self, texts: Sequence[str], prefixes: Sequence[str]) -> list[Item]:
        """Each text behind its prefix. If pooling skips that, `pooled_from` is the first token it takes."""
        items = self.framer.frame_texts([[each + text] for each, text in zip(prefixes, texts, strict=True)])
        if self.spec.include_prompt:
            return items
        # As in sentence-transformers, a prefix is measured by itself, and the opening token goes with it.
        ends = {each: self.framer.text_start + len(self.framer.ids([each])[0]) for each in {*prefixes} - {""}}
        return [
            item._replace(labels={"pooled_from": np.int32(min(ends.get(prefix, 0), len(item.tokens) - 1))})
            for item, prefix in zip(items, prefixes, strict=True)
        ]

    def read_at(self, batch: Batch) -> Array | None:
        first = super().read_at(batch)
        return first if first is None or self.spec.include_prompt else first + batch["pooled_from"]

    def read_out(self, model: Model, states: Array, batch: Batch, dropout_keys: Array | None) -> Array:
        if not self.spec.include_prompt:
            segments, starts_BS = batch["segments"], batch["first"] + batch["pooled_from"]
            starts_BL = jnp.take_along_axis(starts_BS, jnp.maximum(segments - 1, 0), axis=1)
            batch = batch | {"segments": jnp.where(jnp.arange(segments.shape[1]) < starts_BL, 0, segments)}
        return super().read_out(model, states, batch, dropout_keys)

    def _outputs_in_parts(self, model: Model, batch: Batch, keys: Array | None) -> Array:
        """Each part is encoded again for its gradient, so memory falls and every negative stays."""
        if self.microbatches == 1:
            return self.outputs(model, batch, keys)
        parts = jax.tree.map(
            lambda x: x.reshape(-1, self.microbatches, *x.shape[1:]).swapaxes(0, 1), (batch, keys)
        )
        vectors = jax.lax.map(jax.checkpoint(lambda part: self.outputs(model, *part)), parts)
        return vectors.swapaxes(0, 1).reshape(-1, *vectors.shape[2:])


def text_digest(item: Item) -> np.uint32:
    """Equal for texts that the model cannot tell apart."""
    return np.uint32(xxhash.xxh32_intdigest(item.tokens.tobytes()))


class Embedding(Contrastive[Related]):
    predictor = Embedder

    def __init__(self, config: Config, tokenizer: Tokenizer, spec: HeadSpec) -> None:
        super().__init__(config, tokenizer, spec)
        self.sizes = _read_sizes(config.task.sizes)

    @classmethod
    def read(cls, source: str, reading: Reading, *, labelled: bool = True, **_: Any) -> Iterator[Related]:
        return (read_related if labelled else read_pairs)(source, reading)

    @classmethod
    def read_held_out(cls, source: str, reading: Reading, split: str) -> Collection | None:
        return read_collection(source, split, reading.encoding) if is_collection(source) else None

    @staticmethod
    def texts(example: Related) -> Sequence[str]:
        return example.query, example.positive, *example.negatives

    @classmethod
    def head_options(cls, config: Config, tokenizer: Tokenizer, examples: Sequence[Related]) -> dict:
        if all_alike(((each.score is not None, each.place) for each in examples), "a score"):
            _check_scores(examples)
        if min(config.train.batch, len(examples)) == 1 and not examples[0].negatives:
            raise UserError("a batch of one pair has nothing to contrast it with; raise train.batch.")
        return {"similarity": "cosine"}  # What the losses train, whatever `init` was compared by.

    def encode(self, examples: Sequence[Related]) -> list[list[Item]]:
        texts, prefixes = list(map(self.texts, examples)), []
        for each, group in zip(examples, texts, strict=True):
            prefixes.append(self.spec.prefix)
            prefixes += [self.second_prefix(scored=each.score is not None)] * (len(group) - 1)
        framed = iter(self.frame([text for group in texts for text in group], prefixes))
        encoded = []
        for number, (example, group) in enumerate(zip(examples, texts, strict=True)):
            items = [next(framed) for _ in group]
            shared: dict[str, np.generic] = {"example": np.int32(number)}
            shared |= {} if example.score is None else {"score": np.float32(example.score)}
            roles = (np.int32(min(QUERY + place, NEGATIVE)) for place in range(len(items)))
            labels = (
                {**item.labels, **shared, "role": role, "text": text_digest(item)}
                for item, role in zip(items, roles, strict=True)
            )
            encoded.append([item._replace(labels=each) for item, each in zip(items, labels, strict=True)])
        return encoded

    def terms(self, model: Model, batch: Batch, dropout_keys: Array | None) -> dict[str, Term]:
        vectors_ND = jax.lax.collapse(self._outputs_in_parts(model, batch, dropout_keys), 0, 2)
        if too_large := [size for size in self.sizes if size > vectors_ND.shape[1]]:
            raise UserError(
                f"task.sizes has {too_large[0]}, and the vectors have {vectors_ND.shape[1]} values."
            )
        slots: Batch = {
            name: batch[name].ravel() for name in ("role", "example", "text", "score") if name in batch
        }
        queries = jnp.argsort(slots["role"] != QUERY)[: self.config.train.batch]
        asked = {name: values[queries] for name, values in slots.items()}
        own_QN = (asked["example"][:, None] == slots["example"]) & (slots["role"] == POSITIVE)
        rank = _rank_by_score if "score" in slots else _rank_candidates
        by_size = []
        for size in sorted({*self.sizes, vectors_ND.shape[1]}):  # Kusupati et al. 2022.
            unit_ND = unit_length(vectors_ND[:, :size])
            cosines_QN = jnp.matmul(unit_ND[queries], unit_ND.T, precision=jax.lax.Precision.HIGHEST)
            by_size.append(rank(self.config.task.scale * cosines_QN, own_QN, asked, slots))
        return jax.tree.map(lambda *each: sum(each), *by_size)


def _rank_candidates(scores_QN: Array, own_QN: Array, asked: Batch, slots: Batch) -> dict[str, Term]:
    is_query, answers = asked["role"] == QUERY, own_QN.argmax(axis=1)
    # No text is a negative for a query if it is the query itself, or anywhere in the batch its positive.
    alike_QQ = (asked["text"][:, None] == asked["text"]) & is_query
    is_answer_QN = slots["text"][answers][:, None] == slots["text"]
    copies_QN = alike_QQ.astype(jnp.float32) @ is_answer_QN.astype(jnp.float32) > 0
    copies_QN |= asked["text"][:, None] == slots["text"]
    is_answer_QN = jnp.arange(own_QN.shape[1]) == answers[:, None]
    candidates_QN = is_answer_QN | ((slots["role"] >= POSITIVE) & ~copies_QN & ~own_QN)
    losses, right = cross_entropy(jnp.where(candidates_QN, scores_QN, NEVER), answers)
    return {"loss": Term.of(losses, is_query), "accuracy": Term.of(right, is_query)}


def _rank_by_score(scores_QN: Array, own_QN: Array, asked: Batch, _: Batch) -> dict[str, Term]:
    is_query, gold = asked["role"] == QUERY, asked["score"]
    alike = jnp.where(own_QN, scores_QN, 0).sum(axis=1)
    should_trail_QQ = (gold[:, None] < gold) & is_query[:, None] & is_query
    leads = jnp.where(should_trail_QQ, alike[:, None] - alike, NEVER)
    return {"loss": Term(jax.nn.softplus(jax.nn.logsumexp(leads)), jnp.float32(1))}


def _check_scores(examples: Sequence[Related]) -> None:
    if len({example.score for example in examples}) == 1:
        raise UserError(
            f"{examples[0].place} and all that follow have the score {examples[0].score:g}, so there is no "
            "order to learn. If every pair belongs together, remove that column."
        )
    if with_both := next((example for example in examples if example.negatives), None):
        raise UserError(f"{with_both.place} has a score and a negative; remove the one or the other column.")


def _read_sizes(typed: str) -> list[int]:
    sizes = [size.strip() for size in typed.split(",") if size.strip()]
    if not all(size.isdecimal() and len(size) < 7 and int(size) for size in sizes):
        raise UserError(
            f"task.sizes={typed} must be whole numbers above 0 with commas between, as in 64,128."
        )
    return [int(size) for size in sizes]
