"""Heads that pretraining needs and that hold more than a `Head` does."""

import dataclasses

import jax.numpy as jnp
from flax import nnx
from jax import Array

from mlm.models.architecture import HeadSpec, generator_architecture
from mlm.models.dropout import other_keys
from mlm.models.encoder import Embeddings, Encoder
from mlm.models.heads import Head
from mlm.models.layers import ACTIVATION, LayerFactory, select
from mlm.models.positions import positions_in_documents
from mlm.models.temperature import Temperature

OFFSET_WIDTH = 200


class SpanBoundary(Head):
    """Predicts a token from the two states just outside its span (Joshi et al. 2020, section 3.2)."""

    def __init__(self, factory: LayerFactory, spec: HeadSpec) -> None:
        super().__init__(factory, spec)
        width = factory.architecture.width
        self.offsets = factory.table(spec.positions, OFFSET_WIDTH)
        self.joining = factory.linear(2 * width + OFFSET_WIDTH, width, bias=spec.dense_bias)
        self.joining_norm = factory.norm(width)

    def join(self, left: Array, right: Array, offsets: Array) -> Array:
        """The head's input, from two states [B, T, D] and each token's place in its span, [B, T]."""
        joined = self.joining(jnp.concatenate([left, right, self.offsets(offsets)], axis=-1))
        return self.joining_norm(ACTIVATION[self.spec.activation](joined))


class DetectorHead(Head):
    """DeBERTa v3's head for replaced tokens, which sees each state added to its document's first."""

    def __init__(self, factory: LayerFactory, spec: HeadSpec) -> None:
        super().__init__(factory, spec)
        self.input_norm = factory.norm(factory.architecture.width)

    def __call__(self, hidden: Array, token_table: Array, segments: Array | None = None) -> Array:
        segments = jnp.ones(hidden.shape[:2], jnp.int32) if segments is None else segments
        first = select(hidden, jnp.arange(hidden.shape[1]) - positions_in_documents(segments))
        return super().__call__(self.input_norm(hidden + first), token_table)


class MaskDecoder(Head):
    """Holds the absolute positions of DeBERTa's enhanced mask decoder, which `Encoder` carries out."""

    def __init__(self, factory: LayerFactory, spec: HeadSpec) -> None:
        super().__init__(factory, spec)
        self.positions = factory.table(spec.positions, factory.architecture.width)


class GeneratorHead(Head):
    """A small masked language model that proposes replacements (Clark et al. 2020, section 3.2)."""

    def __init__(self, factory: LayerFactory, spec: HeadSpec, embeddings: Embeddings) -> None:
        """`embeddings` are the discriminator's, and are shared unless the spec gives it its own."""
        factory = dataclasses.replace(
            factory, architecture=generator_architecture(factory.architecture, spec)
        )
        super().__init__(factory, spec)
        self.encoder = Encoder(factory)
        self.positions = factory.table(spec.positions, factory.architecture.width) if spec.positions else None
        if not spec.own_embeddings:
            for name in ("tokens", "positions", "types", "norm"):
                setattr(self.encoder.embeddings, name, getattr(embeddings, name))

    @property
    def token_table(self) -> Array:
        """[V, D]: the generator's token embeddings."""
        return self.encoder.embeddings.tokens.embedding[...]

    def states(self, tokens: Array, segments: Array, positions: Array, dropout_keys: Array | None) -> Array:
        """Returns [B, T, D]. The keys may be the discriminator's."""
        keys = other_keys(dropout_keys)
        return self.encoder(tokens, segments, positions=positions, dropout_keys=keys, decoding=self.positions)

    def logits(self, tokens: Array, segments: Array, positions: Array, dropout_keys: Array | None) -> Array:
        """Returns [B, T, V]."""
        return self(self.states(tokens, segments, positions, dropout_keys), self.token_table)


def make_head(factory: LayerFactory, spec: HeadSpec, encoder: Encoder) -> nnx.Module:
    """Builds the head of the kind that `spec` names."""
    if spec.kind == "generator":
        return GeneratorHead(factory, spec, encoder.embeddings)
    if spec.kind == "temperature":
        return Temperature()
    kinds = {
        "plain": Head,
        "span_boundary": SpanBoundary,
        "detector": DetectorHead,
        "mask_decoder": MaskDecoder,
    }
    return kinds[spec.kind](factory, spec)
