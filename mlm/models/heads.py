"""The one head, which a `HeadSpec` turns into a predictor of tokens, classes, tags or spans."""

import jax.numpy as jnp
from flax import nnx
from jax import Array

from mlm.models.architecture import HeadSpec
from mlm.models.layers import ACTIVATION, Parts
from mlm.models.output_loss import Scores, score_targets


class Head(nnx.Module):
    def __init__(self, parts: Parts, spec: HeadSpec) -> None:
        self.spec, self.compute = spec, parts.compute
        width = parts.architecture.width
        inner = spec.dense_width or width
        self.dense = parts.linear(width, inner, bias=spec.dense_bias) if spec.dense_width else None
        self.norm = parts.norm(inner) if spec.norm else None
        # One row per output, like the token table that can stand in for it.
        self.output = parts.table(spec.outputs, inner) if spec.outputs and not spec.tied else None
        self.bias = nnx.Param(jnp.zeros(spec.outputs)) if spec.outputs and spec.output_bias else None

    def __call__(self, hidden: Array, token_table: Array, segments: Array | None = None) -> Array:
        """Maps [B, L, D] to float32 logits: [B, L, outputs], or [B, outputs] with pooling."""
        x = self._transform(pool(hidden, segments, self.spec.pooling))
        if not self.spec.outputs:
            return x
        logits = self.compute.einsum(
            "nd,vd->nv", x.reshape(-1, x.shape[-1]), self._matrix(token_table), jnp.float32
        )
        return (logits if self.bias is None else logits + self.bias[...]).reshape(*x.shape[:-1], -1)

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
    """Sums up rows of one document each: by the `first` token, by the `mean` of real ones, or not at all."""
    if pooling == "first":
        return hidden[:, 0]
    if pooling == "mean":
        return hidden.mean(axis=1, where=None if segments is None else segments[..., None] > 0)
    return hidden
