"""Precision, attention kernel, compiler options and rows at a time, chosen for the device."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mlm.console import log
from mlm.errors import UserError
from mlm.models import kernels
from mlm.models.architecture import Architecture
from mlm.models.compute import EXACT, Compute
from mlm.runtime.mesh import Mesh

_FUSED_KERNEL = {"gpu": "pallas", "tpu": "splash"}
_CPU_ACTIVATION_BYTES = 2 << 30
_CPU_COMPILER_OPTIONS = {
    # Without it, XLA copies much of the training state before it updates that in place.
    "xla_cpu_copy_insertion_use_region_analysis": True,
    "xla_cpu_prefer_vector_width": 512,
}


def choose_compute(
    architecture: Architecture, length: int, device: Any, precision: str = "auto", attention: str = "auto"
) -> Compute:
    compute = EXACT
    if precision == "bfloat16" or (precision == "auto" and has_bfloat16(device)):
        # A CPU multiplies bfloat16 quickly only if the result is float32.
        compute = Compute(jnp.bfloat16, jnp.float32 if device.platform == "cpu" else jnp.bfloat16)
    if attention == "plain" or (attention == "auto" and device.platform not in _FUSED_KERNEL):
        return compute
    fused = dataclasses.replace(compute, attention=_FUSED_KERNEL.get(device.platform, "plain"))
    obstacle = fusion_obstacle(architecture, length, fused) or kernel_fault(architecture, length, fused)
    if obstacle and attention == "fused":
        raise UserError(f"compute.attention=fused cannot be used: {obstacle}.")
    if obstacle:
        log.info(f"Using plain attention: {obstacle}.")
    return compute if obstacle else fused


def has_bfloat16(device: Any) -> bool:
    if device.platform == "gpu":
        # NVIDIA's have it from Ampere, 8.0, on. AMD names its chips instead of numbering them.
        major = str(device.compute_capability).partition(".")[0]
        return not major.isdigit() or int(major) >= 8
    if device.platform == "cpu":
        features = Path("/proc/cpuinfo")
        return features.exists() and "avx512_bf16" in features.read_text()
    return device.platform == "tpu"


def fusion_obstacle(architecture: Architecture, length: int, compute: Compute) -> str:
    """Why these settings cannot use a fused kernel, or nothing."""
    obstacles = {
        "fused kernels need a GPU or a TPU": compute.attention == "plain",
        "the fused kernels are for bfloat16": compute.dtype != jnp.bfloat16,
        f"no fused kernel has {architecture.relative_positions} positions": (
            architecture.relative_positions in ("buckets", "disentangled")
        ),
        "no fused kernel has model.attention_dropout": architecture.attention_dropout > 0,
        f"data.length={length} is not a multiple of {kernels.FUSED_BLOCK}": length % kernels.FUSED_BLOCK > 0,
    }
    return next((reason for reason, applies in obstacles.items() if applies), "")


def kernel_fault(architecture: Architecture, length: int, compute: Compute) -> str:
    """Tries the kernel against plain attention, forward and backward: support varies by chip and driver."""
    shape = (3, 1, length, 1, architecture.head_width)
    inputs = jnp.asarray(np.random.default_rng(0).normal(0, 0.5, shape), compute.dtype)
    segments = jnp.asarray(1 + (np.arange(length)[None] > length // 3), jnp.int32)

    def fused(x: jax.Array) -> jax.Array:
        return kernels.fused_attention(x[0], x[1], x[2], segments, compute)

    def plain(x: jax.Array) -> jax.Array:
        return kernels.plain_attention(x[0], x[1], x[2], kernels.same_document(segments, segments), compute)

    def gradient(attend: Any) -> np.ndarray:
        return np.asarray(jax.jit(jax.grad(lambda x: (attend(x) ** 2).sum()))(inputs), np.float32)

    expected = gradient(plain)
    try:
        error = np.linalg.norm(gradient(fused) - expected) / np.linalg.norm(expected)
    except Exception as failure:  # Compilers raise many kinds, and the plain path serves in every case.
        return f"the {compute.attention} kernel fails here ({str(failure).partition(chr(10))[0][:200]})"
    return "" if error < 0.05 else f"the {compute.attention} kernel is off by {error:.0%} here"


def compiler_options(device: Any) -> dict[str, Any]:
    """For the `jax.jit` of a training step."""
    if device.platform != "cpu":
        return {}
    try:
        jax.jit(lambda: 0, compiler_options=_CPU_COMPILER_OPTIONS).lower().compile()
    except jax.errors.JaxRuntimeError:  # XLA's options come and go, and only speed is lost.
        return {}
    return _CPU_COMPILER_OPTIONS


def rows_that_fit(
    stacks: Sequence[Architecture], length: int, rate: float, parameters: int, compute: Compute, mesh: Mesh
) -> int:
    """A cautious guess at the rows whose activations one device can hold for a backward pass."""
    per_token = round(3 * rate * stacks[0].vocab_size)
    for arch in stacks:
        copies = 7 if arch.relative_positions == "disentangled" else 3
        scores = copies * arch.heads * length if compute.attention == "plain" else 0
        layers = arch.layers + (arch.decoder_layers + 1) // 2  # Targets are short, but attend to inputs.
        per_token += layers * (16 * arch.width + 5 * arch.ffn_width + scores)
    limit = (mesh.device.memory_stats() or {}).get("bytes_limit")
    # Five copies: the weights, Adam's two moments, a micro-batch's gradients and their running sum.
    room = limit - 5 * 4 * parameters if limit else _CPU_ACTIVATION_BYTES
    return max(1, room // (4 * per_token * length))
