"""T5's decoder (Raffel et al. 2020): over whole targets for training, or a token at a time for generation.

Further shapes in names: S target length, N continuations of one input that grow side by side.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from mlm.models import kernels
from mlm.models.attention import Projections
from mlm.models.blocks import Blocks
from mlm.models.dropout import Dropout, other_keys
from mlm.models.layers import FeedForward, LayerFactory
from mlm.models.positions import BucketBias


class Memory(NamedTuple):
    """What one attention layer looks at, each [B, positions, H, K]."""

    key: Array
    value: Array

    def with_slots(self, first: Array | int, new: "Memory") -> "Memory":
        """A copy that holds `new` from position `first` on. In a compiled loop, XLA writes in place."""

        def write(old: Array, part: Array) -> Array:
            return jax.lax.dynamic_update_slice_in_dim(old, part.astype(old.dtype), first, axis=1)

        return jax.tree.map(write, self, new)


class Cache(NamedTuple):
    """What `Decoder.step` carries from one token to the next.

    An input's N continuations share one row of memory, with position p of continuation n in slot pN + n,
    and each sees only the slots of its own past. So a beam search moves flags, never keys and values.
    """

    inputs: list[Memory]  # Per layer, [B, L, H, K].
    sees_inputs: Array  # [B, 1, L]
    past: list[Memory]  # Per layer, [B, SN, H, K].
    sees_past: Array  # [B, N, SN]
    bias: Array  # [H, S, S]
    position: Array

    def branch(self, parents: Array) -> "Cache":
        """Gives each continuation the past of the one that `parents` [B, N] names."""
        return self._replace(sees_past=jnp.take_along_axis(self.sees_past, parents[..., None], axis=1))


@dataclasses.dataclass(frozen=True)
class Context:
    """What every layer needs to know about a batch, beside its hidden states and memories."""

    sees_targets: Array
    sees_inputs: Array
    bias: Array
    dropout: Dropout
    slot: Array | int = 0  # Where the new keys and values go in a cache.


class Attention(Projections):
    """Attention to a memory, which may be of the target itself or of the input."""

    def remember(self, x: Array) -> Memory:
        """The keys and values of `x` [B, positions, D]."""
        return Memory(self.split_heads(self.key(x)), self.split_heads(self.value(x)))

    def __call__(
        self, x: Array, memory: Memory, visible: Array, dropout: Dropout, bias: Array | None = None
    ) -> Array:
        arch = self.architecture
        query = self.split_heads(self.query(x)) * (arch.head_width**-0.5 if arch.scale_attention else 1.0)
        drop = functools.partial(dropout, rate=arch.attention_dropout)
        mixed = kernels.plain_attention(query, memory.key, memory.value, visible, self.compute, bias, drop)
        return self.join_heads(mixed)


class Block(nnx.Module):
    def __init__(self, factory: LayerFactory) -> None:
        arch = self.architecture = factory.architecture
        self.attention_norm = factory.norm(arch.width)
        self.attention = Attention(factory)
        self.cross_attention_norm = factory.norm(arch.width)
        self.cross_attention = Attention(factory)
        self.ffn_norm = factory.norm(arch.width)
        self.ffn = FeedForward(factory)

    def __call__(
        self, x: Array, inputs: Memory, context: Context, past: Memory | None = None
    ) -> tuple[Array, Memory]:
        """Returns the new hidden states, and the memory of the target: `past`, with `x` written into it."""
        drop = functools.partial(context.dropout, rate=self.architecture.dropout)
        normed = self.attention_norm(x)
        targets = self.attention.remember(normed)
        if past is not None:
            targets = past.with_slots(context.slot, targets)
        x += drop(self.attention(normed, targets, context.sees_targets, context.dropout, context.bias))
        normed = self.cross_attention_norm(x)
        x += drop(self.cross_attention(normed, inputs, context.sees_inputs, context.dropout))
        return x + drop(self.ffn(self.ffn_norm(x))), targets


class Decoder(nnx.Module):
    """It has no token table of its own: like a head, it is handed the encoder's."""

    def __init__(self, factory: LayerFactory) -> None:
        arch = self.architecture = factory.architecture
        self.compute = factory.compute
        self.relative = BucketBias(factory, causal=True)
        layers = range(arch.decoder_layers)
        self.blocks = Blocks([Block(factory) for _ in layers], factory.compute, layers)
        self.final_norm = factory.norm(arch.width)

    def __call__(
        self,
        tokens: Array,
        token_table: Array,
        encoded: Array,
        *,
        segments: Array | None = None,
        input_segments: Array | None = None,
        dropout_keys: Array | None = None,
    ) -> Array:
        """Returns the last hidden states, [B, S, D], from which the `generate` head predicts the next tokens.

        Args:
            tokens: [B, S] ids: each target document moved one place right, behind the pad id.
            token_table: [V, D].
            encoded: [B, L, D], the encoder's output.
            segments: [B, S], a number per document and 0 for padding. A document attends to its own past
                and to the input document of the same number, which must be in the same row.
            input_segments: [B, L], as the encoder had them.
            dropout_keys: [B] random keys, which switch dropout on. They may be the encoder's.
        """
        length = tokens.shape[1]
        segments = jnp.ones_like(tokens) if segments is None else segments
        input_segments = jnp.ones(encoded.shape[:2], jnp.int32) if input_segments is None else input_segments
        context = Context(
            sees_targets=kernels.same_document(segments, segments) & jnp.tri(length, dtype=bool),
            sees_inputs=kernels.same_document(segments, input_segments),
            bias=self.relative(length),
            dropout=Dropout(other_keys(dropout_keys)),
        )

        def layer(_: int, block: Block, x: Array) -> Array:
            return block(x, block.cross_attention.remember(encoded), context)[0]

        x = context.dropout(jnp.take(token_table, tokens, axis=0), self.architecture.dropout)
        return self.final_norm(self.blocks(layer, x, context.dropout))

    def start(self, encoded: Array, input_segments: Array, *, length: int, continuations: int = 1) -> Cache:
        """An empty cache with room for `length` steps, for inputs [B, L, D] of one document a row."""
        arch, batch, slots = self.architecture, encoded.shape[0], length * continuations
        empty = jnp.zeros((batch, slots, arch.heads, arch.head_width), self.compute.dtype)
        return Cache(
            inputs=[block.cross_attention.remember(encoded) for block in self.blocks],
            sees_inputs=input_segments[:, None] > 0,
            past=[Memory(empty, empty) for _ in self.blocks],
            sees_past=jnp.zeros((batch, continuations, slots), bool),
            bias=self.relative(length),
            position=jnp.zeros((), jnp.int32),
        )

    def step(self, tokens: Array, token_table: Array, cache: Cache) -> tuple[Array, Cache]:
        """Reads the latest token of each continuation, [B, N]; returns their hidden states, [B, N, D]."""
        _, continuations, slots = cache.sees_past.shape
        first = cache.position * continuations
        context = Context(
            sees_targets=cache.sees_past | (jnp.arange(slots) == first + jnp.arange(continuations)[:, None]),
            sees_inputs=cache.sees_inputs,
            bias=jnp.repeat(cache.bias[:, None, cache.position], continuations, axis=-1),
            dropout=Dropout(None),
            slot=first,
        )
        x, past = jnp.take(token_table, tokens, axis=0), []
        for block, inputs, before in zip(self.blocks, cache.inputs, cache.past, strict=True):
            x, after = block(x, inputs, context, before)
            past.append(after)
        cache = cache._replace(past=past, sees_past=context.sees_targets, position=cache.position + 1)
        return self.final_norm(x), cache
