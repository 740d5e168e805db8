"""The one head, which a `HeadSpec` turns into a predictor of tokens, classes, tags or spans."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from mlm.models.architecture import HeadSpec
from mlm.models.layers import ACTIVATION, LayerFactory
from mlm.models.output_loss import Scores, score_targets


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
        highest = jax.vmap(lambda row, numbers: jax.ops.segment_max(row, numbers, count + 1))(
            hidden, segments
        )
        return jnp.where(sizes > 0, highest[:, 1:], 0)
    return jnp.matmul(belongs / jnp.maximum(sizes, 1), hidden, precision=jax.lax.Precision.HIGHEST)


def unit_length(vectors: Array) -> Array:
    """A vector of zeros stays one, with a finite gradient."""
    vectors = vectors.astype(jnp.float32)
    return vectors * jax.lax.rsqrt(jnp.maximum(jnp.square(vectors).sum(axis=-1, keepdims=True), 1e-24))
