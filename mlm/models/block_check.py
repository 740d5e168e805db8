"""Tries a user's block on random inputs, for the faults that training would not show."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax import Array

from mlm.errors import UserError
from mlm.models.architecture import Architecture, HeadSpec
from mlm.models.attention import Context
from mlm.models.blocks import form_of
from mlm.models.compute import EXACT
from mlm.models.dropout import Dropout
from mlm.models.encoder import Encoder, block_class
from mlm.models.layers import LayerFactory

_MAX_LENGTH = 128
_LEAK, _DRIFT = 1e-4, 2e-2  # Of the largest output. Moving a document changes the rounding, so gets more.


def check_block(architecture: Architecture, heads: Mapping[str, HeadSpec]) -> None:
    """Refuses a block under which a document's states depend on anything but that document."""
    if any(spec.positions and spec.kind in ("mask_decoder", "generator") for spec in heads.values()):
        raise UserError(
            f"the mask decoder runs only on the shipped block, not on model.block={architecture.block}; "
            "set heads.mask_decoder=false."
        )
    if fault := _first_fault(architecture, block_class(architecture)):
        raise UserError(f"model.block={architecture.block} {fault}; see docs/how-to/new_block.md.")


@functools.cache
def _first_fault(architecture: Architecture, _: type) -> str:
    encoder = nnx.eval_shape(lambda: Encoder(LayerFactory(architecture, EXACT, nnx.Rngs(0))))
    rng, forms = np.random.default_rng(0), []

    def drawn(like: Any) -> np.ndarray:
        """Not the first weights, among which a gate of zero would hide a leak."""
        if like.ndim < 2:
            return rng.uniform(0.25, 1, like.shape).astype(np.float32)
        return rng.standard_normal(like.shape, np.float32) / math.sqrt(math.prod(like.shape[:-1]))

    for block in encoder.blocks:
        if (form := form_of(block)) in forms:
            continue
        forms.append(form)
        for path, state in nnx.to_flat_state(nnx.state(block)):
            if not isinstance(state, nnx.Param) or state.get_value().dtype != np.float32:
                return (
                    f"holds {'.'.join(map(str, path))}, which is no float32 nnx.Param. A block keeps no "
                    "other state: use context.dropout for dropout, and make constants in __call__"
                )
        run = functools.partial(_run, *jax.tree.map(drawn, (block, encoder.relative)))
        if fault := _fault(run, min(architecture.max_length, _MAX_LENGTH), architecture.width, rng):
            return fault
    return ""


@jax.jit
def _run(block: Any, relative: Any, x: Array, segments: Array) -> Array:
    with jax.default_matmul_precision("highest"):
        return block(x, Context(segments, None if relative is None else relative(x.shape[1]), Dropout(None)))


def _fault(run: Callable[..., Any], length: int, width: int, rng: np.random.Generator) -> str:
    """Puts one document among others and before padding, each twice with other values around it."""
    size = max(1, length // 3)
    document, found = rng.standard_normal((size, width)), []
    for start, around in [(length // 4 - 1, [[1], [1]]), (0, [[0], [1]])]:
        segments = np.repeat(around, length, axis=1)
        segments[0, start : start + size], segments[0, start + size :] = 2, 3 * around[0][0]
        for _ in range(2):
            x = rng.standard_normal((2, length, width), np.float32)
            x[0, start : start + size] = document
            if (shape := getattr(y := run(x, segments), "shape", type(y).__name__)) != x.shape:
                return f"must return an array of its input's shape, {x.shape}, and not {shape}"
            if not np.isfinite(y := np.asarray(y, np.float32)).all():
                return "gives values that are not finite, on random inputs and weights"
            found.append(y[0, start : start + size])
    leaks, pads, drifts = (abs(found[a] - found[b]).max() / abs(y).max() for a, b in [(0, 1), (2, 3), (0, 2)])
    if max(leaks, pads) > _LEAK:
        seen = "other documents in its batch" if leaks > _LEAK else "padding"
        return (
            f"lets a document see {seen}. Mix tokens only under context.same_document, or by context.shifted"
        )
    if drifts > _DRIFT:
        return "treats a document by where it lies in its row. Count positions by context.positions"
    return ""
