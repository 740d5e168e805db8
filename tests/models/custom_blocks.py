"""Blocks as users might write them: two sound ones, and one for each mistake."""

import jax
import jax.numpy as jnp
from flax import nnx

from mlm.models.attention import SelfAttention
from mlm.models.layers import FeedForward


def named(block):
    return f"{__name__}:{block}"


class Mixer(nnx.Module):
    """Without attention: a convolution, and gMLP's gate over distances."""

    def __init__(self, factory, index):
        arch = factory.architecture
        self.rate = arch.dropout
        self.norm = factory.norm(arch.width)
        self.taps = factory.linear(3 * arch.width, arch.width, bias=True)
        self.by_distance = nnx.Param(jnp.zeros(17))
        self.output = factory.linear(arch.width, arch.width, bias=False, residual=True)

    def __call__(self, x, context):
        normed = self.norm(x)
        near = self.taps(jnp.concatenate([context.shifted(normed, n) for n in (-1, 0, 1)], axis=-1))
        distances = context.positions[:, None, :] - context.positions[:, :, None]
        weights = self.by_distance[...][distances.clip(-8, 8) + 8] * context.same_document
        return x + context.dropout(self.output(jax.nn.gelu(near) * (1 + weights @ normed)), self.rate)


class Awkward(nnx.Module):
    """Layers that alternate, a scalar, a kernel with three axes, and attention under another name."""

    def __init__(self, factory, index):
        arch = factory.architecture
        self.rate = arch.dropout
        self.norm = factory.norm(arch.width)
        self.look = SelfAttention(factory, index)
        self.ffn = FeedForward(factory) if index % 2 else None
        self.pointwise = nnx.Conv(arch.width, arch.width, 1, rngs=factory.rngs)
        self.gain = nnx.Param(jnp.full((), 0.5))

    def __call__(self, x, context):
        normed = self.norm(x)
        branch = self.look(normed, context) + self.pointwise(normed) + (self.ffn(normed) if self.ffn else 0)
        return x + self.gain[...] * context.dropout(branch, self.rate)


class _Faulty(nnx.Module):
    def __init__(self, factory, index):
        self.gate, self.is_last = nnx.Param(jnp.zeros(1)), index == factory.architecture.layers - 1

    def __call__(self, x, context):
        return x + self.gate[...] * self.mix(x, context) if self.is_last else x


class SeesNeighbours(_Faulty):
    def mix(self, x, context):
        return jnp.roll(x * (context.segments > 0)[..., None], -1, axis=1)


class SeesPadding(_Faulty):
    def mix(self, x, context):
        padding = context.segments == 0
        alone = (context.segments.max(axis=1) <= 2)[:, None, None]
        return (x * padding[..., None]).sum(axis=1, keepdims=True) * alone


class SeesOtherRows(_Faulty):
    def mix(self, x, context):
        return x.mean(axis=0)


class CountsInRows(_Faulty):
    def mix(self, x, context):
        return jnp.sin(jnp.arange(x.shape[1]))[:, None]


class NotFinite(_Faulty):
    def mix(self, x, context):
        return x / (context.segments > 0)[..., None]


class Pools(_Faulty):
    def __call__(self, x, context):
        return x[:, 0]


class Crashes(_Faulty):
    def mix(self, x, context):
        raise ZeroDivisionError


class KeepsState(_Faulty):
    def __init__(self, factory, index):
        self.norm = nnx.BatchNorm(factory.architecture.width, rngs=factory.rngs)
