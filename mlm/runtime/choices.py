"""Precision, attention kernel and compiler options, chosen for the device."""

import dataclasses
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
from mlm.runtime.devices import Accelerator

TOLERANCE = 0.03  # Several times what bfloat16's rounding brings about.
FUSED_KERNEL = {"gpu": "pallas", "tpu": "splash"}
_CPU_COMPILER_OPTIONS = {
    # Without it, XLA copies much of the training state before it updates that in place.
    "xla_cpu_copy_insertion_use_region_analysis": True,
    "xla_cpu_prefer_vector_width": 512,
}


def choose_compute(
    architecture: Architecture, length: int, device: Any, precision: str = "auto", attention: str = "auto"
) -> Compute:
    compute = choose_precision(precision, device)
    if attention == "plain" or (attention == "auto" and device.platform not in FUSED_KERNEL):
        return compute
    fused = dataclasses.replace(compute, attention=FUSED_KERNEL.get(device.platform, "plain"))
    obstacle = fusion_obstacle(architecture, device, fused)
    if not obstacle and not isinstance(device, Accelerator):  # That is only named, and can run nothing.
        obstacle = kernel_fault(architecture, length, fused)
    if obstacle and attention == "fused":
        raise UserError(f"compute.attention=fused cannot be used: {obstacle}.")
    if obstacle:
        log.info(f"Using plain attention: {obstacle}.")
    return compute if obstacle else fused


def choose_precision(precision: str, device: Any) -> Compute:
    if precision == "auto":
        precision = (
            "bfloat16" if has_bfloat16(device) else "float16" if device.platform == "gpu" else "float32"
        )
    # A CPU multiplies bfloat16 quickly only if the result is float32, and float16 has too little range.
    narrow_result = precision == "bfloat16" and device.platform != "cpu"
    return Compute(getattr(jnp, precision), jnp.bfloat16 if narrow_result else jnp.float32)


def has_bfloat16(device: Any) -> bool:
    if device.platform == "gpu":
        # NVIDIA's have it from Ampere, 8.0, on. AMD names its chips instead of numbering them.
        major = str(device.compute_capability).partition(".")[0]
        return not major.isdigit() or int(major) >= 8
    if device.platform == "cpu":
        features = Path("/proc/cpuinfo")
        return features.exists() and "avx512_bf16" in features.read_text()
    return device.platform == "tpu"


def fusion_obstacle(architecture: Architecture, device: Any, compute: Compute) -> str:
    """Why these settings cannot use a fused kernel, or nothing."""
    obstacles = {
        "fused kernels need a GPU or a TPU": compute.attention == "plain",
        f"the fused kernels are for bfloat16, not {jnp.dtype(compute.dtype).name}": compute.dtype
        != jnp.bfloat16,
        "splash attention needs a TPU v4 or later": device.device_kind in ("TPU v2", "TPU v3"),
        f"no fused kernel has {architecture.relative_positions} positions": (
            architecture.relative_positions in ("buckets", "disentangled")
        ),
        "no fused kernel has model.attention_dropout": architecture.attention_dropout > 0,
    }
    return next((reason for reason, applies in obstacles.items() if applies), "")


def kernel_fault(architecture: Architecture, length: int, compute: Compute) -> str:
    """Tries the kernel for each kind of layer, since support varies by chip and driver."""
    try:
        windows = {0, architecture.window}
        error = np.max([attention_error(compute, length, architecture.head_width, each) for each in windows])
    except Exception as failure:  # Compilers raise many kinds, and the plain path serves in every case.
        return f"the {compute.attention} kernel fails here ({str(failure).partition(chr(10))[0][:200]})"
    return "" if error < TOLERANCE else f"the {compute.attention} kernel is off by {error:.0%} here"


def attention_error(compute: Compute, length: int, head_width: int, window: int) -> float:
    """The worst relative error of attention's result and three gradients, against plain float32."""
    *inputs, gradient = np.random.default_rng(0).normal(0, 0.5, (4, 2, length, 2, head_width))
    segments = jnp.asarray(1 + (np.arange(length) > [[length // 3], [length]]), jnp.int32)

    def results(compute: Compute) -> tuple[jax.Array, ...]:
        def attend(*vectors: jax.Array) -> jax.Array:
            query, key, value = (x.astype(compute.result) for x in vectors)
            if compute.attention == "plain":
                return kernels.document_attention(query, key, value, segments, compute, window=window)
            return kernels.fused_attention(query, key, value, segments, compute, window)

        def both_ways(gradient: jax.Array, *vectors: jax.Array) -> tuple[jax.Array, ...]:
            mixed, backward = jax.vjp(attend, *vectors)
            return mixed, *backward(gradient.astype(mixed.dtype))

        return jax.jit(both_ways)(gradient, *inputs)

    return worst_error(results(compute), results(EXACT))


def worst_error(found: Any, exact: Any) -> float:
    """The largest relative error of an array in the tree `found`; NaN if any is."""

    def error(found: jax.Array, exact: jax.Array) -> np.floating:
        return np.linalg.norm(np.asarray(found, float) - np.asarray(exact)) / np.linalg.norm(exact)

    return float(np.max(jax.tree.leaves(jax.tree.map(error, found, exact))))


def compiler_options(device: Any) -> dict[str, Any]:
    """For the `jax.jit` of a training step."""
    if device.platform != "cpu":
        return {}
    try:
        jax.jit(lambda: 0, compiler_options=_CPU_COMPILER_OPTIONS).lower().compile()
    except jax.errors.JaxRuntimeError:  # XLA's options come and go, and only speed is lost.
        return {}
    return _CPU_COMPILER_OPTIONS
