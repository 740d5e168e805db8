"""Text from a model with a decoder, by greedy or beam search.

Shapes in names: B batch, N beams, S room for generated tokens, V vocabulary.
"""

import functools
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mlm.errors import UserError
from mlm.hub.loaded_model import LoadedModel
from mlm.models.compute import EXACT, Compute
from mlm.models.decoder import Cache
from mlm.models.layers import select
from mlm.models.model import Model, ModelDef, Weights
from mlm.pipeline.items import SHORTEST_BUCKET, bucket, padded_batches

HEAD = "generate"
MAX_BEAMS = 32
MAX_TOKENS = 1024
MAX_PENALTY = 10  # Beyond it, a length to that power overflows float32.
MAX_INPUT_TOKENS = 2048  # Unless the model has met longer ones. Memory grows with the square.
BATCH_POSITIONS = 8192  # Of inputs and of all beams together: it bounds the cache.


class Generator:
    """Writes a text for each input. Searches choose just as transformers' `generate` does by default."""

    def __init__(self, loaded: LoadedModel, compute: Compute = EXACT) -> None:
        architecture, special = loaded.architecture, loaded.tokenizer.special
        if not architecture.decoder_layers or HEAD not in loaded.heads:
            missing = f"trained `{HEAD}` head" if architecture.decoder_layers else "decoder"
            raise UserError(
                f"this model cannot generate text, since it has no {missing}; use one such as T5."
            )
        model_def = ModelDef.of(architecture, {HEAD: loaded.heads[HEAD]}, compute)
        self._tokenizer = loaded.tokenizer
        self._longest_input = max(architecture.max_length, MAX_INPUT_TOKENS)
        self._weights = {name: jnp.asarray(loaded.weights[name]) for name in model_def.shapes}
        search = functools.partial(_search, model_def, special.pad, special.end)
        self._search = jax.jit(search, static_argnames=("beams", "room"))

    def __call__(self, texts: Sequence[str], **options: Any) -> list[str]:
        """Returns one text for each of `texts`. The `options` are those of `Pretrained.generate`."""
        if isinstance(texts, str) or not all(isinstance(text, str) for text in texts):
            raise UserError("generate takes a list of strings; put a single text in brackets.")
        inputs = [[*self._tokenizer.encode(text).ids, self._tokenizer.special.end] for text in texts]
        return [self._tokenizer.decode(ids) for ids in self.generate_ids(inputs, **options)]

    def generate_ids(
        self,
        inputs: Sequence[Sequence[int]],
        *,
        beams: int = 1,
        max_tokens: int = 64,
        length_penalty: float = 1.0,
    ) -> list[list[int]]:
        """As a call, for ids. Inputs bring their own end token; outputs have one unless they were cut off."""
        _check_range("beams", beams, numbers.Integral, 1, MAX_BEAMS)
        _check_range("max_tokens", max_tokens, numbers.Integral, 1, MAX_TOKENS)
        _check_range("length_penalty", length_penalty, numbers.Real, -MAX_PENALTY, MAX_PENALTY)
        for number, ids in enumerate(inputs, 1):
            if len(ids) > self._longest_input:
                raise UserError(
                    f"input {number} has {len(ids):,} tokens, but generation takes at most "
                    f"{self._longest_input:,}; shorten or split it."
                )
        room, end = bucket(max_tokens, SHORTEST_BUCKET), self._tokenizer.special.end
        outputs: list[list[int]] = [[] for _ in inputs]
        for indices, tokens, segments in padded_batches(inputs, BATCH_POSITIONS, beams * room):
            limits = np.int32(max_tokens), np.float32(length_penalty)
            found = self._search(self._weights, tokens, segments, *limits, beams=beams, room=room)
            for index, ids in zip(indices, np.asarray(found)[:, :max_tokens].tolist(), strict=False):
                outputs[index] = ids[: ids.index(end) + 1] if end in ids else ids
        return outputs


def _check_range(name: str, value: Any, kind: type, least: int, most: int) -> None:
    if not (isinstance(value, kind) and least <= value <= most):  # type: ignore[operator]
        number = "a whole number" if kind is numbers.Integral else "a number"
        raise UserError(f"{name}={value!r} must be {number} from {least} to {most}.")


def _search(
    model_def: ModelDef,
    pad: int,
    end: int,
    weights: Weights,
    tokens: Array,
    segments: Array,
    max_tokens: Array,
    length_penalty: Array,
    *,
    beams: int,
    room: int,
) -> Array:
    """Returns [B, S] ids. Whatever follows a row's end token, or its first `max_tokens`, means nothing."""
    model = model_def.bind(weights)
    assert model.decoder is not None
    cache = model.decoder.start(model.encoder(tokens, segments), segments, length=room, continuations=beams)
    # Each step reads the token before its position. At 0 that wraps round to a pad, from which T5 starts.
    start = _State(cache, jnp.full((len(tokens), beams, room), pad, jnp.int32), segments.any(axis=1))
    if beams == 1:
        return _greedy_search(model, start, end, max_tokens)
    return _beam_search(model, start, end, max_tokens, length_penalty)


def _next_logits(model: Model, cache: Cache, tokens_BNS: Array) -> tuple[Array, Cache]:
    assert model.decoder is not None
    hidden, cache = model.decoder.step(tokens_BNS[..., cache.position - 1], model.token_table, cache)
    return model.logits(HEAD, hidden), cache


class _State(NamedTuple):
    cache: Cache
    tokens: Array  # [B, N, S]
    open: Array  # [B]


def _greedy_search(model: Model, start: _State, end: int, max_tokens: Array) -> Array:
    def extend(state: _State) -> _State:
        logits_BNV, cache = _next_logits(model, state.cache, state.tokens)
        chosen_B = logits_BNV[:, 0].argmax(axis=-1)
        tokens_BNS = state.tokens.at[:, 0, state.cache.position].set(chosen_B)
        return _State(cache, tokens_BNS, state.open & (chosen_B != end) & (cache.position < max_tokens))

    return jax.lax.while_loop(lambda state: state.open.any(), extend, start).tokens[:, 0]


class _Beams(NamedTuple):
    cache: Cache
    tokens: Array  # [B, N, S]: the beams that still grow, likeliest first...
    log_probs: Array  # [B, N]: ...and their log-probabilities.
    finished_scores: Array  # [B, N]: the best so far, falling, with the length penalty applied.
    best: Array  # [B, S]: the tokens that have the first of those scores.
    open: Array  # [B]


def _beam_search(model: Model, start: _State, end: int, max_tokens: Array, length_penalty: Array) -> Array:
    cache, blank_BNS, open_B = start
    batch, beams, _ = blank_BNS.shape

    def extend(state: _Beams) -> _Beams:
        logits_BNV, cache = _next_logits(model, state.cache, state.tokens)
        totals_BNV = state.log_probs[..., None] + jax.nn.log_softmax(logits_BNV)
        # Each beam can end in one way, so of twice as many candidates at least N go on.
        totals, choices = jax.lax.top_k(totals_BNV.reshape(batch, -1), 2 * beams)
        parents, chosen = jnp.divmod(choices, logits_BNV.shape[-1])
        candidates = select(state.tokens, parents).at[..., state.cache.position].set(chosen)
        ends = (chosen == end) | (cache.position == max_tokens)
        log_probs, kept = jax.lax.top_k(jnp.where(ends, -jnp.inf, totals), beams)

        # Only a candidate that would have earned a beam may finish.
        divisor = cache.position**length_penalty
        scores = jnp.where(ends & state.open[:, None], totals / divisor, -jnp.inf)[:, :beams]
        improves = scores.max(axis=1, keepdims=True) > state.finished_scores[:, :1]
        best = jnp.where(improves, candidates[jnp.arange(batch), scores.argmax(axis=1)], state.best)
        finished_scores, _ = jax.lax.top_k(jnp.hstack([state.finished_scores, scores]), beams)

        # A row closes once its likeliest beam, if it ended now at no cost, would not be among the N best.
        hopeful = log_probs[:, 0] / divisor > finished_scores[:, -1]
        cache = cache.branch(select(parents, kept))
        return _Beams(cache, select(candidates, kept), log_probs, finished_scores, best, state.open & hopeful)

    none_BN = jnp.full((batch, beams), -jnp.inf, jnp.float32)
    # All beams start alike, so only one of them counts at first.
    first = _Beams(cache, blank_BNS, none_BN.at[:, 0].set(0), none_BN, blank_BNS[:, 0], open_B)
    return jax.lax.while_loop(lambda state: state.open.any(), extend, first).best
