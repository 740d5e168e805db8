"""The encoder: embeddings and a stack of blocks."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from mlm.errors import UserError
from mlm.models.architecture import Architecture
from mlm.models.attention import Context, ScoresFound, SelfAttention
from mlm.models.blocks import Blocks, Layer
from mlm.models.dropout import Dropout
from mlm.models.layers import ACTIVATION, FeedForward, LayerFactory, select
from mlm.models.positions import BucketBias, DistanceTable
from mlm.plugins import find_plugin


class Embeddings(nnx.Module):
    def __init__(self, factory: LayerFactory) -> None:
        arch = self.architecture = factory.architecture
        width, position_rows = arch.embedding_width, arch.position_offset + arch.max_length
        self.tokens = factory.table(arch.vocab_size, width, fan_in=1)
        self.positions = factory.table(position_rows, width) if arch.learned_positions else None
        self.types = factory.table(arch.token_types, width) if arch.token_types else None
        self.norm = factory.norm(width) if arch.embedding_norm else None
        self.projection = factory.linear(width, arch.width, bias=True) if width != arch.width else None

    def __call__(self, tokens: Array, types: Array | None, context: Context) -> Array:
        x = self.tokens(tokens)
        if self.positions is not None:
            self.architecture.check_length(tokens.shape[1], "length")
            x += self.positions(context.positions + self.architecture.position_offset)
        if self.types is not None:
            x += self.types.embedding[0] if types is None else self.types(types)
        if self.norm is not None:
            x = self.norm(x)
        x = context.dropout(x, self.architecture.dropout)
        return x if self.projection is None else self.projection(x).astype(x.dtype)


class Block(nnx.Module):
    """The shipped Transformer block: attention and then a feed-forward layer, pre-norm or post-norm."""

    def __init__(self, factory: LayerFactory, index: int) -> None:
        arch = self.architecture = factory.architecture
        just_normalised = index == 0 and arch.norm_place == "pre" and arch.embedding_norm
        self.attention_norm = None if just_normalised and not arch.shared_layers else factory.norm(arch.width)
        self.attention = SelfAttention(factory, index)
        self.ffn_norm = factory.norm(arch.width)
        self.ffn = FeedForward(factory)

    def __call__(
        self, x: Array, context: Context, positions: Array | None = None, query: Array | None = None
    ) -> Array:
        """With `query` [B, T, D], those states stand at `positions`, and `x` is only attended to."""

        def drop(branch: Array) -> Array:
            return context.dropout(branch, self.architecture.dropout)

        def attention_norm(h: Array) -> Array:
            return h if self.attention_norm is None else self.attention_norm(h)

        stream = select(x, positions) if query is None else query
        if self.architecture.norm_place == "pre":
            query = None if query is None else attention_norm(query)
            stored = self.attention.compute.stored
            x = stored(stream + drop(self.attention(attention_norm(x), context, positions, query)))
            return stored(x + drop(self.ffn(self.ffn_norm(x))))
        x = attention_norm(stream + drop(self.attention(x, context, positions, query)))
        return self.ffn_norm(x + drop(self.ffn(x)))


def block_class(architecture: Architecture) -> Any:
    """Imports the class that `architecture.block` names."""
    found = find_plugin("model.block", architecture.block)
    if not (isinstance(found, type) and issubclass(found, nnx.Module)):
        raise UserError(f"model.block={architecture.block} must name a subclass of flax.nnx.Module.")
    return found


class Convolution(nnx.Module):
    """Adds each token's neighbours in its own document to the first layer's output (He et al. 2021)."""

    def __init__(self, factory: LayerFactory) -> None:
        arch = self.architecture = factory.architecture
        self.taps = factory.linear(arch.convolution_width * arch.width, arch.width, bias=True)
        self.norm = factory.norm(arch.width)

    def __call__(self, embedded: Array, x: Array, context: Context) -> Array:
        arch, reach = self.architecture, self.architecture.convolution_width // 2
        neighbours = [context.shifted(embedded, tap - reach) for tap in range(arch.convolution_width)]
        mixed = context.dropout(self.taps(jnp.concatenate(neighbours, axis=-1)), arch.dropout)
        return self.norm(x + ACTIVATION[arch.convolution_activation](mixed))


class Encoder(nnx.Module):
    def __init__(self, factory: LayerFactory) -> None:
        arch = self.architecture = factory.architecture
        relative = {"buckets": BucketBias, "disentangled": DistanceTable}.get(arch.relative_positions)
        self.embeddings = Embeddings(factory)
        self.relative = relative(factory) if relative else None
        block = block_class(arch)
        blocks = [block(factory, index) for index in range(arch.distinct_layers)]
        # The first may lack a norm or have a convolution, and the last may skip positions.
        alike, period = range(1, len(blocks) - 1), arch.global_every if arch.window else 1
        self.blocks = Blocks(blocks, factory.compute, alike, period, arch.layers // len(blocks))
        self.convolution = Convolution(factory) if arch.convolution_width else None
        self.final_norm = factory.norm(arch.width) if arch.norm_place == "pre" else None

    def __call__(
        self,
        tokens: Array,
        segments: Array | None = None,
        *,
        types: Array | None = None,
        positions: Array | None = None,
        dropout_keys: Array | None = None,
        decoding: nnx.Embed | None = None,
    ) -> Array:
        """Returns the last hidden states, [B, L, D].

        Args:
            tokens: [B, L] ids.
            segments: [B, L], a number per document and 0 for padding; tokens attend only within their
                document. A usual attention mask of ones and zeros is the case of one document a row.
            types: [B, L] token types, all 0 unless given.
            positions: [B, T]. The result is then [B, T, D], and the last layer skips the other positions.
            dropout_keys: [B] random keys, which switch dropout on.
            decoding: A table of absolute positions, which makes the last layer an enhanced mask decoder.
        """
        context = self._context(tokens, segments, dropout_keys)
        embedded = self.embeddings(tokens, types, context)
        return self._finish(self.blocks(self._layer(context, positions, decoding), embedded, context.dropout))

    def trace(
        self,
        tokens: Array,
        segments: Array | None = None,
        *,
        types: Array | None = None,
        dropout_keys: Array | None = None,
        decoding: nnx.Embed | None = None,
    ) -> "Trace":
        """As calling it, but with the states between the layers too."""
        context = self._context(tokens, segments, dropout_keys)
        embedded = self.embeddings(tokens, types, context)
        *inner, last = self.blocks.outputs(self._layer(context, None, decoding), embedded, context.dropout)
        return Trace([embedded, *inner, self._finish(last)], self, context)

    def _context(self, tokens: Array, segments: Array | None, dropout_keys: Array | None) -> Context:
        segments = jnp.ones_like(tokens) if segments is None else segments.astype(jnp.int32)
        relative = None if self.relative is None else self.relative(tokens.shape[1])
        return Context(segments, relative, Dropout(dropout_keys))

    def _layer(self, context: Context, positions: Array | None, decoding: nnx.Embed | None) -> Layer:
        def layer(index: int, block: Block, x: Array) -> Array:
            is_last = index == len(self.blocks) - 1
            wanted = positions if is_last else None
            if is_last and decoding is not None:
                return _decode_masks(block, x, context, positions, decoding)
            if index == 0 and self.convolution is not None:
                return select(self.convolution(x, block(x, context), context), wanted)
            if self.architecture.has_custom_block:  # Only the shipped one can skip positions.
                return select(block(x, context).astype(x.dtype), wanted)
            return block(x, context, wanted)

        return layer

    def _finish(self, x: Array) -> Array:
        return x if self.final_norm is None else self.final_norm(x)


@dataclasses.dataclass(frozen=True)
class Trace:
    """What went on inside an encoder."""

    states: list[Array]  # Each [B, L, D]: the embeddings' output, then each layer's.
    encoder: Encoder
    context: Context

    @property
    def last(self) -> Array:
        """[B, L, D]: the encoder's output."""
        return self.states[-1]

    @property
    def same_document(self) -> Array:
        """[B, L, L]: whether two tokens are of one document."""
        return self.context.same_document

    def state(self, index: int) -> Array:
        """Normalised. A post-norm stack's are already; a pre-norm stack's grow by thousands on the way."""
        x = self.states[index]
        if self.encoder.final_norm is None or index == len(self.states) - 1:
            return x
        return x * jax.lax.rsqrt(jnp.square(x).mean(axis=-1, keepdims=True) + 1e-6)

    def scores(self, layer: int) -> tuple[Array, Array]:
        """As `SelfAttention.scores`. They are computed anew, since a fused kernel never holds them."""
        context = dataclasses.replace(self.context, dropout=Dropout(None), wants_scores=True)
        try:
            self.encoder.blocks[layer](self.states[layer], context)
        except ScoresFound as found:
            return found.args
        raise UserError(
            f"layer {layer} of model.block={self.encoder.architecture.block} calls no SelfAttention, so it "
            "has no attention to show or to distil; do without attentions=True or distil.attention."
        )


def _decode_masks(
    block: Block, x: Array, context: Context, positions: Array | None, table: nnx.Embed
) -> Array:
    """He et al. 2021, section 3.2: the last layer runs twice, on queries that know where they stand."""
    if (length := x.shape[1]) > table.num_embeddings:
        raise UserError(
            f"a length of {length} is beyond the mask decoder's {table.num_embeddings} positions."
        )
    query = select(x, positions) + table(select(context.positions, positions))
    return block(x, context, positions, block(x, context, positions, query))
