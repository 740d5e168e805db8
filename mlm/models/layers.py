"""The small parts that blocks and heads are made of."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from mlm.models.architecture import Architecture
from mlm.models.compute import Compute
from mlm.models.norms import LayerNorm, RMSNorm


def _gelu(x: Array) -> Array:
    """The exact form. JAX's own goes through `erfc`, which XLA computes in several passes."""
    wide = x.astype(jnp.float32)
    return (wide * (0.5 + 0.5 * jax.lax.erf(wide * math.sqrt(0.5)))).astype(x.dtype)


ACTIVATION: dict[str, Callable[[Array], Array]] = {
    "gelu": _gelu,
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


Draw = Callable[[Array, tuple[int, ...], float], Any]
"""Makes a new matrix from a key, a shape and a standard deviation."""


def draw_normal(key: Array, shape: tuple[int, ...], std: float) -> Array:
    """Draws a matrix from a truncated normal distribution."""
    return nnx.initializers.truncated_normal(std)(key, shape)


@dataclasses.dataclass(frozen=True)
class LayerFactory:
    """Makes layers that follow one architecture, so that options need not be passed one by one."""

    architecture: Architecture
    compute: Compute
    rngs: nnx.Rngs
    draw: Draw = draw_normal

    def linear(
        self, inputs: int, outputs: int, *, bias: bool, residual: bool = False, gain: float = 1.0
    ) -> Linear:
        """Makes a dense layer. A branch's last, `residual` one starts small in a pre-norm stack."""
        arch, std = self.architecture, gain * self._std(inputs)
        if residual and arch.norm_place == "pre" and not arch.init_by_fan_in:
            std /= math.sqrt(2 * arch.layers)
        kernel = self.draw(self.rngs.params(), (inputs, outputs), std)
        return Linear(kernel, jnp.zeros(outputs) if bias else None, self.compute)

    def table(self, rows: int, width: int, fan_in: int = 0) -> nnx.Embed:
        """Makes an embedding table of [rows, width]."""

        def init(key: Array, shape: Any, *_: Any, **__: Any) -> Array:
            return self.draw(key, shape, self._std(fan_in or width))

        return nnx.Embed(rows, width, embedding_init=init, rngs=self.rngs)

    def _std(self, fan_in: int) -> float:
        return fan_in**-0.5 if self.architecture.init_by_fan_in else self.architecture.init_std

    def norm(self, width: int) -> nnx.LayerNorm | nnx.RMSNorm:
        """Makes a LayerNorm or an RMSNorm, as `model.norm` says."""
        epsilon, bias = self.architecture.norm_epsilon, self.architecture.norm_bias
        if self.architecture.norm == "rms":
            return RMSNorm(width, epsilon=epsilon, rngs=self.rngs).computed_as(self.compute)
        # The one-pass variance loses digits on the large activations that pretrained models have.
        norm = LayerNorm(width, epsilon=epsilon, use_bias=bias, use_fast_variance=False, rngs=self.rngs)
        return norm.computed_as(self.compute)


class FeedForward(nnx.Module):
    """The feed-forward layer, [..., D] to the same: gated, as in GeGLU, if `model.gated` says so."""

    def __init__(self, factory: LayerFactory) -> None:
        arch = factory.architecture
        self.activation = arch.activation
        self.up = factory.linear(arch.width, arch.ffn_width, bias=arch.ffn_bias)
        self.gate = factory.linear(arch.width, arch.ffn_width, bias=arch.ffn_bias) if arch.gated else None
        self.down = factory.linear(arch.ffn_width, arch.width, bias=arch.ffn_bias, residual=True)

    def __call__(self, x: Array) -> Array:
        @jax.checkpoint  # Doing this again costs less than storing and loading its steps.
        def activate(up: Array, gate: Array | int) -> Array:
            return ACTIVATION[self.activation](up) * gate

        return self.down(activate(self.up(x), 1 if self.gate is None else self.gate(x)))


def select(x: Array, positions: Array | None) -> Array:
    """Takes `positions` [B, T] from `x` [B, L, ...], in the one way that needs no all-gather."""
    if positions is None:
        return x
    return jnp.take_along_axis(
        x, positions.reshape(positions.shape + (1,) * (x.ndim - 2)), axis=1, mode="clip"
    )


def padded(x: Array, multiple: int, value: int = 0) -> Array:
    """Lengthens [B, L, ...] to a multiple."""
    edges = [(0, 0), (0, -x.shape[1] % multiple)] + [(0, 0)] * (x.ndim - 2)
    return jnp.pad(x, edges, constant_values=value)
