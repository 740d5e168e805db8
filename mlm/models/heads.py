"""The heads. A `HeadSpec` turns `Head` into a predictor of tokens, classes or spans; a few hold more."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from mlm.models.architecture import HeadSpec, generator_architecture
from mlm.models.dropout import other_keys
from mlm.models.encoder import Embeddings, Encoder
from mlm.models.layers import ACTIVATION, LayerFactory, select
from mlm.models.output_loss import Scores, score_targets
from mlm.models.positions import positions_in_documents

OFFSET_WIDTH = 200
TEMPERATURE = HeadSpec(kind="temperature", outputs=0)
LOG_SCALE = "heads.temperature.log_scale"
LARGEST_SCALE = 100.0
_LARGEST_LOG = math.log(LARGEST_SCALE)


class Head(nnx.Module):
    def __init__(self, factory: LayerFactory, spec: HeadSpec) -> None:
        self.spec, self.compute = spec, factory.compute
        width = factory.architecture.width
        inner = spec.dense_width or width
        self.dense = factory.linear(width, inner, bias=spec.dense_bias) if spec.dense_width else None
        self.norm = factory.norm(inner) if spec.norm else None
        # One row per output, like the token table that can stand in for it.
        self.output = factory.table(spec.outputs, inner) if spec.outputs and not spec.tied else None
        self.bias = nnx.Param(jnp.zeros(spec.outputs)) if spec.outputs and spec.output_bias else None

    def __call__(self, hidden: Array, token_table: Array, segments: Array | None = None) -> Array:
        """Maps [B, L, D] to float32 logits: [B, L, outputs], or [B, outputs] with pooling."""
        return self.after_pooling(pool(hidden, segments, self.spec.pooling), token_table)

    def after_pooling(self, states: Array, token_table: Array) -> Array:
        """Applies the head to states that are pooled already, or need no pooling."""
        x = self._transform(states)
        if self.spec.outputs:
            rows = x.reshape(-1, x.shape[-1])
            logits = self.compute.einsum("nd,vd->nv", rows, self._matrix(token_table), jnp.float32)
            x = (logits if self.bias is None else logits + self.bias[...]).reshape(*x.shape[:-1], -1)
        return unit_length(x) if self.spec.unit_length else x

    def score(self, hidden: Array, token_table: Array, targets: Array) -> Scores:
        """The cross-entropy of `targets` [B, T]. Over a vocabulary it trains faster than the logits do."""
        x = self._transform(hidden).reshape(targets.size, -1)
        bias = jnp.zeros(self.spec.outputs) if self.bias is None else self.bias[...]
        scores = score_targets(self.compute, x, self._matrix(token_table), bias, targets.ravel())
        return Scores(*(each.reshape(targets.shape) for each in scores))

    def _transform(self, hidden: Array) -> Array:
        x = hidden * self.spec.input_scale
        x = x if self.dense is None else ACTIVATION[self.spec.activation](self.dense(x))
        return x if self.norm is None else self.norm(x)

    def _matrix(self, token_table: Array) -> Array:
        return token_table if self.output is None else self.output.embedding[...]


def pool(hidden: Array, segments: Array | None, pooling: str) -> Array:
    """Sums up rows of one document each: by the `first` token, the `mean` or `max`, or not at all."""
    if pooling in ("first", ""):
        return hidden[:, 0] if pooling else hidden
    real = jnp.ones(hidden.shape[:2], bool) if segments is None else segments > 0
    return pool_documents(hidden, real.astype(jnp.int32), 1, pooling)[:, 0]


def pool_documents(hidden: Array, segments: Array, count: int, pooling: str) -> Array:
    """The `mean` or `max` of documents 1 to `count` in each row, as [B, count, D]; zeros where one is absent.

    >>> hidden = jnp.array([[[1.0], [3.0], [5.0], [9.0]]])
    >>> pool_documents(hidden, jnp.array([[1, 1, 2, 0]]), 3, "mean").tolist()
    [[[2.0], [5.0], [0.0]]]
    """
    belongs = segments[:, None] == jnp.arange(1, count + 1)[:, None]
    sizes = belongs.sum(axis=-1, keepdims=True)
    if pooling == "max":
        highest = jax.vmap(functools.partial(jax.ops.segment_max, num_segments=count + 1))(hidden, segments)
        return jnp.where(sizes > 0, highest[:, 1:], 0)
    return jnp.matmul(belongs / jnp.maximum(sizes, 1), hidden, precision=jax.lax.Precision.HIGHEST)


def unit_length(vectors: Array) -> Array:
    """A vector of zeros stays one, with a finite gradient."""
    vectors = vectors.astype(jnp.float32)
    return vectors * jax.lax.rsqrt(jnp.maximum(jnp.square(vectors).sum(axis=-1, keepdims=True), 1e-24))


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


class Temperature(nnx.Module):
    """The learned factor on the cosines of a contrastive loss (Radford et al. 2021, section 2.5)."""

    def __init__(self) -> None:
        self.log_scale = nnx.Param(jnp.zeros(1))

    def scale(self) -> Array:
        """One over the temperature: a scalar from 1 to 100."""
        return scale_of(self.log_scale[...])


def scale_of(log_scale: Array) -> Array:
    """The factor for cosines that a stored `log_scale` stands for."""
    return jnp.exp(_clamped(log_scale[0]))


@jax.custom_vjp
def _clamped(log_scale: Array) -> Array:
    """Beyond a bound it keeps any gradient that leads back. A plain clip would hold it there for good."""
    return jnp.clip(log_scale, 0, _LARGEST_LOG)


def _backward(log_scale: Array, gradient: Array) -> tuple[Array]:
    leads_out = jnp.where(gradient < 0, log_scale >= _LARGEST_LOG, log_scale <= 0)
    return (jnp.where(leads_out, 0, gradient),)


_clamped.defvjp(lambda log_scale: (_clamped(log_scale), log_scale), _backward)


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
