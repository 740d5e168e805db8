"""Tries attention kernels on the device at hand: whether they are right, and how long they take."""

import collections
import math
import timeit
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mlm.console import log
from mlm.models import kernels
from mlm.models.architecture import Architecture
from mlm.models.compute import EXACT, Compute
from mlm.models.dropout import Dropout

TOLERANCE = 0.03  # Several times what bfloat16's rounding brings about.
SCORE_BIASES = {"buckets": "shared", "disentangled": "per row"}  # By kind of relative position.
_TIMED_TOKENS = 16_384  # Enough to fill the largest GPU.
_CALLS, _ROUNDS = 10, 3


class Sample(NamedTuple):
    """Rows like those of one phase of a run. How its documents lie decides what a kernel can skip."""

    share: float  # Of the run's tokens.
    segments: np.ndarray  # [B, L]


class Layer(NamedTuple):
    """What sets one attention layer's work apart from another's."""

    heads: int
    head_width: int
    window: int = 0
    dropout: float = 0.0
    bias: str = ""  # Or "shared" by all rows, as T5's is, or "per row", as DeBERTa's.


def layers_of(architecture: Architecture) -> collections.Counter[Layer]:
    """Counts a model's attention layers of each kind."""
    arch = architecture
    bias = SCORE_BIASES.get(arch.relative_positions, "")
    windows = map(arch.window_of, range(arch.layers))
    return collections.Counter(
        Layer(arch.heads, arch.head_width, window, arch.attention_dropout, bias) for window in windows
    )


def kernel_fault(
    architecture: Architecture, lengths: Sequence[int], compute: Compute, run: bool = True
) -> str:
    """What is wrong with the kernel here, or nothing. Support varies by chip, driver and release of JAX.

    Unless it is to `run`, it is only traced.
    """
    trials = [(length, layer._replace(heads=2)) for length in lengths for layer in layers_of(architecture)]
    try:
        if not run:
            for length, layer in trials:
                jax.eval_shape(_both_ways(compute, layer), *_inputs(layer, _documents(length)))
            return ""
        error = np.max([attention_error(compute, length, layer) for length, layer in trials])
    except Exception as failure:  # Compilers raise many kinds, and the plain path serves in every case.
        return f"the {compute.attention} kernel fails here ({first_line(failure)})"
    return "" if error < TOLERANCE else f"the {compute.attention} kernel is off by {error:.0%} here"


def attention_error(compute: Compute, length: int, layer: Layer) -> float:
    """The worst relative error of attention's result and of its gradients, against plain float32."""
    inputs = _inputs(layer, _documents(length))
    return worst_error(_both_ways(compute, layer)(*inputs), _both_ways(EXACT, layer)(*inputs))


def attention_seconds(architecture: Architecture, samples: Sequence[Sample], compute: Compute) -> float:
    """For each token, in all layers, forward and backward. Infinite if it fails, as for want of memory."""
    total = 0.0
    try:
        for share, segments in samples:
            segments = segments[: max(1, _TIMED_TOKENS // segments.shape[1])]
            for layer, count in layers_of(architecture).items():
                inputs = jax.device_put(_inputs(layer, segments, compute.result))
                total += share * count * _seconds(_both_ways(compute, layer), inputs) / segments.size
    except Exception as failure:
        log.debug(f"{compute.describe()} could not be timed: {first_line(failure)}")
        return math.inf
    return total


def worst_error(found: Any, exact: Any) -> float:
    """The largest relative error of an array in the tree `found`; NaN if any is."""

    def error(found: Array, exact: Array) -> np.floating:
        return np.linalg.norm(np.asarray(found, float) - np.asarray(exact)) / np.linalg.norm(exact)

    return float(np.max(jax.tree.leaves(jax.tree.map(error, found, exact))))


def first_line(failure: Exception) -> str:
    """The start of an error's message."""
    return str(failure).strip().partition("\n")[0][:200]


def _documents(length: int) -> np.ndarray:
    """A row of two documents, and a row of one."""
    return 1 + (np.arange(length) > [[length // 3], [length]]).astype(np.int32)


def _inputs(layer: Layer, segments: np.ndarray, dtype: Any = np.float32) -> tuple[Any, ...]:
    (rows, length), random = segments.shape, np.random.default_rng(0)
    shape = 4, rows, length, layer.heads, layer.head_width
    gradient, *vectors = (0.5 * random.standard_normal(shape, np.float32)).astype(dtype)
    bias_shape = 1 if layer.bias == "shared" else rows, layer.heads, length, length
    return segments, gradient, *vectors, random.random(bias_shape, np.float32) if layer.bias else None


def _both_ways(compute: Compute, layer: Layer) -> Callable[..., tuple[Array, ...]]:
    def run(segments: Array, gradient: Array, *inputs: Array) -> tuple[Array, ...]:
        keys = jax.random.split(jax.random.key(0), len(segments))
        drop = Dropout(keys).for_attention(layer.dropout, layer.heads)

        def attend(query: Array, key: Array, value: Array, bias: Array | None) -> Array:
            query, key, value = (jnp.asarray(x, compute.result) for x in (query, key, value))
            return kernels.attend(
                query, key, value, segments, compute, window=layer.window, bias=bias, drop=drop
            )

        mixed, backward = jax.vjp(attend, *inputs)
        return mixed, *backward(gradient.astype(mixed.dtype))

    return jax.jit(run)


def _seconds(program: Callable[..., Any], inputs: tuple[Any, ...]) -> float:
    def calls() -> None:
        for _ in range(_CALLS):  # Each is dispatched while the one before runs.
            last = program(*inputs)
        jax.block_until_ready(last)

    jax.block_until_ready(program(*inputs))
    return min(timeit.repeat(calls, number=1, repeat=_ROUNDS)) / _CALLS
