"""The hidden states and the attention of an encoder, token by token."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mlm.hub.loaded_model import LoadedModel
from mlm.models.compute import Compute
from mlm.models.model import ModelDef, Weights
from mlm.pipeline.framing import Framer
from mlm.pipeline.items import padded_batches
from mlm.tasks.predictor import as_texts

_TOKENS_AT_ONCE = 2_048


@dataclasses.dataclass(frozen=True)
class Encoded:
    """What the encoder made of one text of L tokens, of which the first and last may be control tokens."""

    tokens: list[str]
    """As the vocabulary spells them."""
    ids: list[int]
    offsets: list[tuple[int, int]]
    """Each token's `(start, end)` among the text's characters; `(0, 0)` for the added control tokens."""
    last_hidden_state: np.ndarray
    """[L, D]"""
    hidden_states: list[np.ndarray] | None
    """Each [L, D]: the embeddings' output, then each layer's. The last is `last_hidden_state`."""
    attentions: list[np.ndarray] | None
    """For each layer [H, L, L]: by head and query, the weights of the keys, which add up to 1."""


def encode(
    loaded: LoadedModel, compute: Compute, texts: Iterable[str], *, hidden_states: bool, attentions: bool
) -> list[Encoded]:
    """Runs the encoder on each text, in batches of texts that are about equally long."""
    tokenizer, model_def = loaded.tokenizer, ModelDef.of(loaded.architecture, {}, compute)
    weights = {name: loaded.weights[name] for name in model_def.shapes}
    split = tokenizer.encode if tokenizer.special.mask is None else tokenizer.encode_query
    encodings = [split(as_texts(text, (1,), "a text")[0]) for text in texts]
    framer = Framer(tokenizer, loaded.known_length)
    rows = [framer.frame(each.ids).tokens.tolist() for each in encodings]
    framer.report("texts")

    def result(number: int, row: int, states: list[np.ndarray], maps: list[np.ndarray]) -> Encoded:
        ids, size = rows[number], len(rows[number])
        offsets = [(0, 0)] * framer.text_start + encodings[number].offsets[: framer.room()] + [(0, 0)]
        own = [x[row, :size].copy() for x in states]
        attention = [x[row, :, :size, :size].copy() for x in maps] or None
        pieces = list(map(tokenizer.piece, ids))
        return Encoded(pieces, ids, offsets, own[-1], own if hidden_states else None, attention)

    found: dict[int, Encoded] = {}
    for numbers, *batch in padded_batches(rows, _TOKENS_AT_ONCE, longest=framer.length):
        outputs = jax.device_get(_run(model_def, hidden_states, attentions, weights, *batch))
        found |= {number: result(number, row, *outputs) for row, number in enumerate(numbers)}
    return [found[number] for number in range(len(rows))]


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _run(model_def: ModelDef, hidden_states: bool, attentions: bool, weights: Weights, *rows: Array) -> Any:
    trace = model_def.bind(weights).encoder.trace(*rows)
    layers = map(trace.scores, range(model_def.architecture.layers) if attentions else ())
    maps = [jax.nn.softmax(jnp.where(visible[:, None], scores, -jnp.inf)) for scores, visible in layers]
    return trace.states if hidden_states else [trace.last], maps
