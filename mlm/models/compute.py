"""How a model's arithmetic is carried out. None of this changes its weights or their names."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

DATA_AXIS = "data"


@dataclasses.dataclass(frozen=True)
class Compute:
    """Weights, norms, softmax and the residual stream stay float32 under every setting."""

    dtype: DTypeLike = jnp.float32  # Of the inputs and outputs of matrix products.
    precision: jax.lax.PrecisionLike = jax.lax.Precision.HIGHEST
    attention: str = "plain"  # Or a key of `kernels.FUSED`.
    interpret: bool = False  # Runs a fused kernel on the CPU, slowly, to check it.

    def einsum(self, axes: str, left: Array, right: Array, result: DTypeLike | None = None) -> Array:
        left, right = left.astype(self.dtype), right.astype(self.dtype)
        return jnp.einsum(axes, left, right, precision=self.precision, preferred_element_type=result)


EXACT = Compute()
