"""How a model's arithmetic is carried out. None of this changes its weights or their names."""

import dataclasses
import functools
import math
import string
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

DATA_AXIS, SHARD_AXIS, TENSOR_AXIS = "data", "shards", "tensor"
_EXPONENT_BITS = 0x7F80_0000  # Of a float32.


@dataclasses.dataclass(frozen=True)
class Compute:
    """Weights, norms, softmax and the residual stream stay float32 under every setting."""

    dtype: DTypeLike = jnp.float32  # Of the operands of matrix products: narrow under mixed precision.
    result: DTypeLike = jnp.float32  # Float32, or bfloat16 for operands that are.
    attention: str = "plain"  # Or a key of `kernels.FUSED`.
    interpret: bool = False  # Runs a fused kernel on the CPU, slowly, to check it.
    scan: bool = False  # Like layers are compiled once, as a loop.
    remat: bool = False  # A layer's activations are computed again for the backward pass, not kept.
    for_cpu: bool = False  # Passes over memory are laid out by hand, where XLA's own on a CPU are slow.

    def einsum(self, axes: str, left: Array, right: Array, result: DTypeLike | None = None) -> Array:
        """Multiplies two arrays in this precision. `result` overrides the type of the product."""
        if self.dtype == jnp.float32:
            # Left to themselves, GPUs and TPUs multiply float32 with fewer digits.
            return jnp.einsum(axes, left, right, precision=jax.lax.Precision.HIGHEST)
        return _narrow_einsum(axes, self, left, right, result or self.result)

    def stored(self, x: Array) -> Array:
        """Has a CPU write `x` and its gradient once. XLA would compute them anew in each of their users."""
        return jax.lax.optimization_barrier(x) if self.for_cpu else x

    def describe(self) -> str:
        """Names the precision and the attention kernel, for messages."""
        return f"{jnp.dtype(self.dtype).name}, {self.attention} attention"


EXACT = Compute()


class _Narrow(NamedTuple):
    """An operand, which stands for `digits` times `unit`."""

    digits: Array
    unit: Array | None


def _narrowed(x: Array, dtype: DTypeLike) -> _Narrow:
    """Float16 ends at 65,504 and thins out below 6e-5, so each operand is moved to the top of that range.

    T5's activations then cannot overflow, nor gradients vanish, and no loss scale has to be found and saved.
    The unit is a power of two, so it changes no digit.
    """
    if dtype != jnp.float16 or x.dtype == jnp.float16:
        return _Narrow(x.astype(dtype), None)
    largest = jnp.maximum(abs(x).max().astype(jnp.float32), 2.0**-100)  # Zeros need a unit too.
    unit = (largest.view(jnp.int32) & _EXPONENT_BITS).view(jnp.float32) * 2.0**-14
    return _Narrow((x / unit).astype(dtype), unit)


def _product(axes: str, compute: Compute, left: _Narrow, right: _Narrow, result: DTypeLike) -> Array:
    if compute.dtype == jnp.float16:
        product = jnp.einsum(axes, left.digits, right.digits, preferred_element_type=jnp.float32)
        return math.prod((x.unit for x in (left, right) if x.unit is not None), start=product).astype(result)
    if compute.result == compute.dtype:
        return jnp.einsum(axes, left.digits, right.digits, preferred_element_type=result)
    return _einsum_for_cpus(axes, left.digits, right.digits).astype(result)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 4))
def _narrow_einsum(axes: str, compute: Compute, left: Array, right: Array, result: DTypeLike) -> Array:
    """A product of narrow operands. JAX's own backward pass would widen them to meet a float32 result."""
    return _forward(axes, compute, left, right, result)[0]


def _forward(
    axes: str, compute: Compute, left: Array, right: Array, result: DTypeLike
) -> tuple[Array, tuple]:
    narrow = _narrowed(left, compute.dtype), _narrowed(right, compute.dtype)
    kinds = jnp.zeros((), left.dtype), jnp.zeros((), right.dtype)  # The gradients must have these types.
    return _product(axes, compute, *narrow, result), (*narrow, *kinds)


def _backward(
    axes: str, compute: Compute, _: DTypeLike, saved: tuple, gradient: Array
) -> tuple[Array, Array]:
    left, right, left_kind, right_kind = saved
    of_left, of_right, of_result = axes.replace("->", ",").split(",")
    narrow = _narrowed(gradient, compute.dtype)
    to_left = _product(f"{of_result},{of_right}->{of_left}", compute, narrow, right, compute.result)
    to_right = _product(f"{of_left},{of_result}->{of_right}", compute, left, narrow, compute.result)
    return to_left.astype(left_kind.dtype), to_right.astype(right_kind.dtype)


_narrow_einsum.defvjp(_forward, _backward)


def _einsum_for_cpus(axes: str, left: Array, right: Array) -> Array:
    """Lays a product out for XLA's one bfloat16 kernel on CPUs, which sums along the left operand's rows.

    Any other layout is widened to float32, or fails at run time if the compiler itself brought it about.
    """
    leading = string.ascii_uppercase[: left.ndim - len(axes.partition(",")[0].replace("...", ""))]
    of_left, of_right, of_result = axes.replace("...", leading).replace("->", ",").split(",")
    size = dict(zip(of_left + of_right, left.shape + right.shape, strict=True))
    if of_left[-1] in of_result and left.size > right.size + math.prod(size[axis] for axis in of_result):
        # Turning the other operand and the result moves less memory.
        left, right, of_left, of_right = right, left, of_right, of_left
    batch = [axis for axis in of_result if axis in of_left and axis in of_right]
    summed = [axis for axis in of_left if axis not in of_result]
    rows, columns = ([axis for axis in of_result if axis not in other] for other in (of_right, of_left))

    def matrices(x: Array, names: str, first: list[str], second: list[str]) -> Array:
        x = transposed(x, [names.index(axis) for axis in batch + first + second])
        sides = (math.prod(size[axis] for axis in side) for side in (first, second))
        return _pinned(x.reshape(*x.shape[: len(batch)], *sides))

    # The kernel takes its right operand either way round, but a turned one as wide as a vocabulary at half
    # its speed. Over many rows, that costs more than a transpose.
    height, width = (math.prod(size[axis] for axis in side) for side in (rows, columns))
    turned = of_right[-1] in summed and (height < 512 or width < 8_192)
    product = jax.lax.dot_general(
        matrices(left, of_left, rows, summed),
        matrices(right, of_right, *((columns, summed) if turned else (summed, columns))),
        (([len(batch) + 1], [len(batch) + turned]), (range(len(batch)), range(len(batch)))),
        preferred_element_type=jnp.float32,
    )
    order = batch + rows + columns
    product = _pinned(product).reshape([size[axis] for axis in order])
    back = [order.index(axis) for axis in of_result]
    return product if back == sorted(back) else _pinned(product.transpose(back))


def transposed(x: Array, order: Sequence[int]) -> Array:
    """A CPU transposes in tiles, several times as fast, only if nothing else is fused with the transpose."""
    if list(order) == sorted(order):
        return x
    # And it vectorises the pass before only over a long last axis, which a head's is not.
    flat = _pinned(x.reshape(-1, math.prod(x.shape[-2:]))) if x.ndim > 3 else _pinned(x)
    return _pinned(flat.reshape(x.shape).transpose(order))


def _pinned(x: Array) -> Array:
    """Keeps a transpose out of the product next to it. The reshape resets the layout that it left behind."""
    return jax.lax.optimization_barrier(x[None]).squeeze(0)
