"""Self-attention within documents, under any kind of position."""

import dataclasses

import jax.numpy as jnp
from flax import nnx
from jax import Array

from mlm.models import kernels
from mlm.models.dropout import Dropout
from mlm.models.layers import LayerFactory, select
from mlm.models.positions import by_offset, positions_in_documents, rotate


@dataclasses.dataclass(frozen=True)
class Context:
    """What a block needs to know about a batch, beside its hidden states.

    A row holds several documents and then padding, and a block must keep them apart.
    """

    segments: Array
    """[B, L]: a number per document, 0 for padding."""
    relative: Array | None  # The output of a `BucketBias` or a `DistanceTable`.
    dropout: Dropout
    """`dropout(x, rate)` drops values in training, and does nothing otherwise."""
    wants_scores: bool = False  # The first attention layer then raises `ScoresFound`.

    @property
    def same_document(self) -> Array:
        """[B, L, L]: whether two tokens may see each other. Padding sees padding, so no row is empty."""
        return kernels.same_document(self.segments, self.segments)

    @property
    def positions(self) -> Array:
        """[B, L]: each token's position in its own document."""
        return positions_in_documents(self.segments)

    def shifted(self, x: Array, offset: int) -> Array:
        """For each token of `x` [B, L, D], the one `offset` further on in its document, or else zeros."""
        places = jnp.arange(x.shape[1]) + offset
        in_row = (places >= 0) & (places < x.shape[1])
        inside = in_row & (jnp.roll(self.segments, -offset, 1) == self.segments)
        return jnp.where(inside[..., None], jnp.roll(x, -offset, axis=1), 0)


class ScoresFound(Exception):
    """Carries `SelfAttention.scores` out of any block, so that the rest of the block is not computed."""


class Projections(nnx.Module):
    """The four matrices of an attention layer."""

    def __init__(self, factory: LayerFactory) -> None:
        arch = self.architecture = factory.architecture
        self.compute = factory.compute
        inner, bias = arch.heads * arch.head_width, arch.attention_bias
        # Where scores are not scaled, queries that keep the variance would start them far too sharp.
        gain = arch.head_width**-0.5 if arch.init_by_fan_in and not arch.scale_attention else 1.0
        self.query = factory.linear(arch.width, inner, bias=bias, gain=gain)
        self.key = factory.linear(arch.width, inner, bias=bias and arch.key_bias)
        self.value = factory.linear(arch.width, inner, bias=bias)
        self.output = factory.linear(inner, arch.width, bias=bias, residual=True)

    def split_heads(self, x: Array) -> Array:
        """Reshapes [..., HK] to [..., H, K]."""
        return x.reshape(*x.shape[:-1], self.architecture.heads, self.architecture.head_width)

    def join_heads(self, x: Array) -> Array:
        """Projects [..., H, K] to [..., D]."""
        return self.output(x.reshape(*x.shape[:-2], -1))


class SelfAttention(Projections):
    """Multi-head self-attention within documents, with the positions and the window of layer `index`."""

    def __init__(self, factory: LayerFactory, index: int) -> None:
        super().__init__(factory)
        arch = factory.architecture
        self.window = arch.window_of(index)
        self.disentangled = arch.relative_positions == "disentangled"
        terms = 3 if self.disentangled else 1
        self.scale = (terms * arch.head_width) ** -0.5 if arch.scale_attention else 1.0
        if self.disentangled and not arch.relative_shares_projections:
            inner, bias = arch.heads * arch.head_width, arch.attention_bias
            self.distance_query = factory.linear(arch.width, inner, bias=bias)
            self.distance_key = factory.linear(arch.width, inner, bias=bias and arch.key_bias)

    def __call__(
        self, x: Array, context: Context, positions: Array | None = None, query_states: Array | None = None
    ) -> Array:
        """Maps [B, L, D] to the same, or with `positions` [B, T] to those alone.

        The queries come from `x` too, unless `query_states` [B, T, D] stand at those positions.
        """
        if context.wants_scores:
            raise ScoresFound(*self.scores(x, context))
        arch = self.architecture
        drop = context.dropout.for_attention(arch.attention_dropout, arch.heads)
        # Fused kernels and local layers count on a query at every position, so they select afterwards.
        selects_late = query_states is None and (self.window or self.compute.attention != "plain")
        early, late = (None, positions) if selects_late else (positions, None)

        query_states = select(x, early) if query_states is None else query_states
        query, key = self._queries_and_keys(query_states, x, early)
        mixed = kernels.attend(
            query,
            key,
            self.split_heads(self.value(x)),
            context.segments,
            self.compute,
            positions=early,
            window=self.window,
            bias=None if context.relative is None else self._bias(query, key, context.relative, early),
            drop=drop,
        )
        return self.join_heads(select(mixed, late))

    def scores(self, x: Array, context: Context) -> tuple[Array, Array]:
        """The scores before softmax, [B, H, L, L], and which of them count, [B, L, L]."""
        query, key = self._queries_and_keys(x, x, None)
        scores = self.compute.einsum("bthk,blhk->bhtl", query, key, jnp.float32)
        if context.relative is not None:
            scores += self._bias(query, key, context.relative, None)
        visible, places = context.same_document, jnp.arange(x.shape[1])
        return scores, visible & (abs(places[:, None] - places) <= self.window) if self.window else visible

    def _queries_and_keys(
        self, query_states: Array, x: Array, positions: Array | None
    ) -> tuple[Array, Array]:
        arch, length = self.architecture, x.shape[1]
        query, key = self.split_heads(self.query(query_states)) * self.scale, self.split_heads(self.key(x))
        if arch.relative_positions != "rotary":
            return query, key
        base, for_cpu = arch.rotary_base_of(self.window), self.compute.for_cpu
        return rotate(query, length, base, positions, for_cpu), rotate(key, length, base, None, for_cpu)

    def _bias(self, query: Array, key: Array, relative: Array, positions: Array | None) -> Array:
        if self.disentangled:
            return self._distance_scores(query, key, relative, positions)
        return relative[None] if positions is None else relative[:, positions].swapaxes(0, 1)

    def _distance_scores(self, query: Array, key: Array, distances: Array, positions: Array | None) -> Array:
        """Content-to-position plus position-to-content (He et al. 2021, section 3.1), as [B, H, T, L].

        Both terms look up query minus key, as the authors' code does.
        """
        shared = self.architecture.relative_shares_projections
        to_query, to_key = (self.query, self.key) if shared else (self.distance_query, self.distance_key)
        # Along a query's row the distance falls; along a key's it rises.
        falling = self.split_heads(to_key(distances[-2::-1]))
        rising = self.split_heads(to_query(distances[1:]))
        from_query = self.compute.einsum("blhk,rhk->bhlr", query, falling, jnp.float32)
        from_key = self.compute.einsum("blhk,rhk->bhlr", key, rising * self.scale, jnp.float32)
        if positions is None:
            return by_offset(from_query) + by_offset(from_key).swapaxes(-1, -2)
        length = key.shape[1]
        ahead = (positions[..., None] - jnp.arange(length))[:, None]
        to_positions = jnp.take_along_axis(from_query, length - 1 - ahead, axis=-1, mode="clip")
        to_content = jnp.take_along_axis(from_key, length - 1 + ahead.swapaxes(-1, -2), axis=-1, mode="clip")
        return to_positions + to_content.swapaxes(-1, -2)
