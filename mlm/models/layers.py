"""The small parts that blocks and heads are made of."""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from mlm.models.architecture import Architecture
from mlm.models.compute import Compute

ACTIVATION: dict[str, Callable[[Array], Array]] = {
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "tanh": jnp.tanh,
}


class Linear(nnx.Module):
    """As `nnx.Linear`, with the product carried out as `compute` says."""

    def __init__(self, kernel: Array, bias: Array | None, compute: Compute) -> None:
        self.kernel = nnx.Param(kernel)
        self.bias = None if bias is None else nnx.Param(bias)
        self.compute = compute

    def __call__(self, x: Array) -> Array:
        # With one leading axis, the kernel's gradient is a plain matrix product, and nothing is transposed.
        y = self.compute.einsum("ni,io->no", x.reshape(-1, x.shape[-1]), self.kernel[...])
        y = y if self.bias is None else y + self.bias[...].astype(y.dtype)
        return y.reshape(*x.shape[:-1], -1)


@dataclasses.dataclass(frozen=True)
class Parts:
    """Makes layers that follow one architecture, so that options need not be passed one by one."""

    architecture: Architecture
    compute: Compute
    rngs: nnx.Rngs

    def linear(self, inputs: int, outputs: int, *, bias: bool, residual: bool = False) -> Linear:
        """`residual` marks a branch's last layer, which starts small where no norm follows the sum."""
        std = self.architecture.init_std
        if residual and self.architecture.norm_place == "pre":
            std /= math.sqrt(2 * self.architecture.layers)
        kernel = nnx.initializers.truncated_normal(std)(self.rngs.params(), (inputs, outputs))
        return Linear(kernel, jnp.zeros(outputs) if bias else None, self.compute)

    def table(self, rows: int, width: int) -> nnx.Embed:
        init = nnx.initializers.truncated_normal(self.architecture.init_std)
        return nnx.Embed(rows, width, embedding_init=init, rngs=self.rngs)

    def norm(self, width: int) -> nnx.LayerNorm | nnx.RMSNorm:
        epsilon, bias = self.architecture.norm_epsilon, self.architecture.norm_bias
        if self.architecture.norm == "rms":
            return nnx.RMSNorm(width, epsilon=epsilon, rngs=self.rngs)
        # The one-pass variance loses digits on the large activations that pretrained models have.
        return nnx.LayerNorm(width, epsilon=epsilon, use_bias=bias, use_fast_variance=False, rngs=self.rngs)


class Dropout:
    """Dropout for one forward pass, with a key per row so that no draw depends on how a batch is split.

    Without keys it does nothing, which is how models run outside training.
    """

    def __init__(self, keys: Array | None) -> None:
        self._keys = keys
        self._uses = 0

    def acts(self, rate: float) -> bool:
        return self._keys is not None and rate > 0

    def __call__(self, x: Array, rate: float) -> Array:
        if not self.acts(rate):
            return x
        self._uses += 1

        def draw(key: Array) -> Array:
            return jax.random.bernoulli(jax.random.fold_in(key, self._uses), 1 - rate, x.shape[1:])

        return jnp.where(jax.vmap(draw)(self._keys), x / (1 - rate), 0)


class FeedForward(nnx.Module):
    def __init__(self, parts: Parts) -> None:
        arch = parts.architecture
        self.activation = arch.activation
        self.up = parts.linear(arch.width, arch.ffn_width, bias=arch.ffn_bias)
        self.gate = parts.linear(arch.width, arch.ffn_width, bias=arch.ffn_bias) if arch.gated else None
        self.down = parts.linear(arch.ffn_width, arch.width, bias=arch.ffn_bias, residual=True)

    def __call__(self, x: Array) -> Array:
        hidden = ACTIVATION[self.activation](self.up(x))
        return self.down(hidden if self.gate is None else hidden * self.gate(x))


def select(x: Array, at: Array | None) -> Array:
    """Takes positions `at` [B, T] from `x` [B, L, ...], in the one way that needs no all-gather."""
    if at is None:
        return x
    return jnp.take_along_axis(x, at.reshape(at.shape + (1,) * (x.ndim - 2)), axis=1, mode="clip")
