"""Precision, attention kernel and compiler options, chosen for the device."""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from mlm.config.checks import PRECISIONS
from mlm.console import log
from mlm.errors import UserError, suggest
from mlm.models.architecture import Architecture
from mlm.models.compute import Compute
from mlm.models.kernels import FUSED
from mlm.runtime.devices import Accelerator
from mlm.runtime.kernel_trials import SCORE_BIASES, Sample, attention_seconds, kernel_fault

_PLAIN_HANDICAP = 1.1  # It keeps its scores, so to be taken it must be clearly faster.
_CPU_COMPILER_OPTIONS = {
    # Without it, XLA copies much of the training state before it updates that in place.
    "xla_cpu_copy_insertion_use_region_analysis": True,
    "xla_cpu_prefer_vector_width": 512,
}


def choose_compute(
    architecture: Architecture,
    length: int,
    device: Any,
    precision: str = "auto",
    attention: str = "auto",
    *,
    samples: Sequence[Sample] = (),
    kept: str = "",
) -> Compute:
    """Of the kernels that pass their trial: the one `kept`, else the fastest on `samples`, else the first."""
    plain = choose_precision(precision, device)
    if attention == "plain" or (attention == "auto" and device.platform == "cpu"):
        return plain
    if kept == "plain" and attention == "auto":
        return _fall_back(plain, "the run began with it; compute.attention=fused overrules that")

    sound, faults = [], []
    run = not isinstance(device, Accelerator)  # That is only named, and can run nothing.
    lengths = sorted({sample.segments.shape[1] for sample in samples}) or [length]
    obstacles = kernel_obstacles(architecture, device, plain)
    for kernel in sorted((name for name in obstacles if not obstacles[name]), key=lambda name: name != kept):
        fused = dataclasses.replace(plain, attention=kernel)
        if fault := kernel_fault(architecture, lengths, fused, run):
            faults.append(fault)
            continue
        sound.append(fused)
        if kernel == kept or not (samples and run):
            break
    if not sound:
        reasons = dict.fromkeys(filter(None, [*faults, *obstacles.values()]))
        reason = "; ".join(reasons) or "fused kernels need a GPU or a TPU"
        if attention == "fused":
            raise UserError(f"compute.attention=fused cannot be used: {reason}.")
        return _fall_back(plain, reason)
    for fault in faults:
        log.warning(f"{fault}, and is left out.")
    candidates = sound + [plain] * (attention == "auto")
    is_settled = sound[0].attention == kept or not (samples and run) or len(candidates) == 1
    return sound[0] if is_settled else _fastest(architecture, candidates, samples)


def _fastest(architecture: Architecture, candidates: list[Compute], samples: Sequence[Sample]) -> Compute:
    seconds = {each: attention_seconds(architecture, samples, each) for each in candidates}
    best = min(
        seconds, key=lambda each: seconds[each] * (_PLAIN_HANDICAP if each.attention == "plain" else 1)
    )
    times = ", ".join(
        f"{each.attention} {f'{1e9 * time:,.0f} ns' if math.isfinite(time) else 'failed'}"
        for each, time in seconds.items()
    )
    if best.attention == "plain":
        return _fall_back(best, f"it is the fastest here (for each token, {times})")
    log.info(f"Attention for each token: {times}.")
    return best


def _fall_back(plain: Compute, reason: str) -> Compute:
    log.warning(f"using plain attention: {reason}.")
    return plain


def choose_precision(precision: str, device: Any) -> Compute:
    """The types for mixed precision, or for float32, that `compute.precision` stands for on `device`."""
    if precision not in PRECISIONS:
        raise UserError(f"compute.precision={precision} is not known; {suggest(precision, PRECISIONS)}")
    if precision == "auto":
        precision = (
            "bfloat16" if has_bfloat16(device) else "float16" if device.platform == "gpu" else "float32"
        )
    # A CPU multiplies bfloat16 quickly only if the result is float32, and float16 has too little range.
    narrow_result = precision == "bfloat16" and device.platform != "cpu"
    return Compute(getattr(jnp, precision), jnp.bfloat16 if narrow_result else jnp.float32)


def has_bfloat16(device: Any) -> bool:
    """Whether the device multiplies bfloat16 in hardware."""
    if device.platform == "gpu":
        # NVIDIA's have it from Ampere, 8.0, on. AMD names its chips instead of numbering them.
        major = str(device.compute_capability).partition(".")[0]
        return not major.isdigit() or int(major) >= 8
    if device.platform == "cpu":
        features = Path("/proc/cpuinfo")
        return features.exists() and "avx512_bf16" in features.read_text()
    return device.platform == "tpu"


def kernel_obstacles(architecture: Architecture, device: Any, compute: Compute) -> dict[str, str]:
    """For each kernel of the device's platform, why it cannot serve these settings, or nothing."""

    def obstacle(name: str) -> str:
        if compute.dtype != jnp.bfloat16:
            return f"the fused kernels are for bfloat16, not {jnp.dtype(compute.dtype).name}"
        if device.device_kind in ("TPU v2", "TPU v3"):
            return "splash attention needs a TPU v4 or later"
        if architecture.relative_positions in SCORE_BIASES and not FUSED[name].takes_bias:
            return f"the {name} kernel has no {architecture.relative_positions} positions"
        if architecture.attention_dropout and not FUSED[name].takes_dropout:
            return f"the {name} kernel has no model.attention_dropout"
        return ""

    return {name: obstacle(name) for name, kernel in FUSED.items() if kernel.platform == device.platform}


def length_unit(architecture: Architecture, device: Any, precision: str, attention: str) -> int:
    """What rows are best padded to. It is known before any trial, so that batches depend on no timing."""
    obstacles = kernel_obstacles(architecture, device, choose_precision(precision, device))
    usable = [name for name, obstacle in obstacles.items() if not obstacle and attention != "plain"]
    return max((FUSED[name].multiple for name in usable), default=8)


def compiler_options(device: Any) -> dict[str, Any]:
    """For the `jax.jit` of a training step."""
    if device.platform != "cpu":
        return {}
    try:
        jax.jit(lambda: 0, compiler_options=_CPU_COMPILER_OPTIONS).lower().compile()
    except jax.errors.JaxRuntimeError:  # XLA's options come and go, and only speed is lost.
        return {}
    return _CPU_COMPILER_OPTIONS
