"""How a model's arithmetic is carried out. None of this changes its weights or their names."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

DATA_AXIS = "data"


@dataclasses.dataclass(frozen=True)
class Compute:
    """Weights, norms, softmax and the residual stream stay float32 under every setting."""

    dtype: DTypeLike = jnp.float32  # Of the operands of matrix products.
    result: DTypeLike = jnp.float32
    attention: str = "plain"  # Or a key of `kernels.FUSED`.
    interpret: bool = False  # Runs a fused kernel on the CPU, slowly, to check it.

    def einsum(self, axes: str, left: Array, right: Array, result: DTypeLike | None = None) -> Array:
        if self.dtype == jnp.float32:
            # Left to themselves, GPUs and TPUs multiply float32 with fewer digits.
            return jnp.einsum(axes, left, right, precision=jax.lax.Precision.HIGHEST)
        return _narrow_einsum(axes, self, left, right, result or self.result)

    def describe(self) -> str:
        return f"{jnp.dtype(self.dtype).name}, {self.attention} attention"


EXACT = Compute()


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 4))
def _narrow_einsum(axes: str, compute: Compute, left: Array, right: Array, result: DTypeLike) -> Array:
    """A product of narrow operands. JAX's own backward pass would widen them to meet a float32 result."""
    narrow = left.astype(compute.dtype), right.astype(compute.dtype)
    return jnp.einsum(axes, *narrow, preferred_element_type=result)


def _forward(
    axes: str, compute: Compute, left: Array, right: Array, result: DTypeLike
) -> tuple[Array, tuple[Array, ...]]:
    narrow = left.astype(compute.dtype), right.astype(compute.dtype)
    kinds = jnp.zeros((), left.dtype), jnp.zeros((), right.dtype)  # The gradients must have these types.
    return _narrow_einsum(axes, compute, *narrow, result), (*narrow, *kinds)


def _backward(
    axes: str, compute: Compute, _: DTypeLike, saved: tuple[Array, ...], gradient: Array
) -> tuple[Array, Array]:
    left, right, left_kind, right_kind = saved
    of_left, of_right, of_result = axes.replace("->", ",").split(",")
    to_left = _narrow_einsum(f"{of_result},{of_right}->{of_left}", compute, gradient, right, compute.result)
    to_right = _narrow_einsum(f"{of_left},{of_result}->{of_right}", compute, left, gradient, compute.result)
    return to_left.astype(left_kind.dtype), to_right.astype(right_kind.dtype)


_narrow_einsum.defvjp(_forward, _backward)
