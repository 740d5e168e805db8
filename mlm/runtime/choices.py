"""Precision, attention kernel and compiler options, chosen for the device. Kernels are tried on it first."""

import collections
import dataclasses
import functools
import math
import timeit
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mlm.config.checks import PRECISIONS
from mlm.console import log
from mlm.errors import UserError, suggest
from mlm.models import kernels
from mlm.models.architecture import Architecture
from mlm.models.compute import EXACT, Compute
from mlm.models.dropout import Dropout
from mlm.runtime.devices import Accelerator

_PLAIN_HANDICAP = 1.1  # It keeps its scores, so to be taken it must be clearly faster.
_CPU_COMPILER_OPTIONS = {
    # Without it, XLA copies much of the training state before it updates that in place.
    "xla_cpu_copy_insertion_use_region_analysis": True,
    "xla_cpu_prefer_vector_width": 512,
    "xla_cpu_use_new_xtile_lowering": False,  # The older one compiles a fifth sooner, to code as fast.
}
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
    is_timed = run and len(samples) > 0
    lengths = sorted({sample.segments.shape[1] for sample in samples}) or [length]
    obstacles = kernel_obstacles(architecture, device, plain)
    for kernel in sorted((name for name in obstacles if not obstacles[name]), key=lambda name: name != kept):
        fused = dataclasses.replace(plain, attention=kernel)
        if fault := kernel_fault(architecture, lengths, fused, run):
            faults.append(fault)
            continue
        sound.append(fused)
        if kernel == kept or not is_timed:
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
    has_choice = is_timed and sound[0].attention != kept and len(candidates) > 1
    return _fastest(architecture, candidates, samples) if has_choice else sound[0]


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
    on_cpu = device.platform == "cpu"
    result = jnp.bfloat16 if precision == "bfloat16" and not on_cpu else jnp.float32
    return Compute(getattr(jnp, precision), result, for_cpu=on_cpu)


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
        if architecture.relative_positions in SCORE_BIASES and not kernels.FUSED[name].takes_bias:
            return f"the {name} kernel has no {architecture.relative_positions} positions"
        if architecture.attention_dropout and not kernels.FUSED[name].takes_dropout:
            return f"the {name} kernel has no model.attention_dropout"
        return ""

    return {name: obstacle(name) for name, each in kernels.FUSED.items() if each.platform == device.platform}


def length_unit(architecture: Architecture, device: Any, precision: str, attention: str) -> int:
    """What rows are best padded to. It is known before any trial, so that batches depend on no timing."""
    obstacles = kernel_obstacles(architecture, device, choose_precision(precision, device))
    usable = [name for name, obstacle in obstacles.items() if not obstacle and attention != "plain"]
    return max((kernels.FUSED[name].multiple for name in usable), default=8)


def compiler_options(device: Any) -> dict[str, Any]:
    """For the `jax.jit` of a large program."""
    options = _CPU_COMPILER_OPTIONS if device.platform == "cpu" else {}
    return {name: value for name, value in options.items() if _is_known(name, value)}


@functools.cache
def _is_known(name: str, value: Any) -> bool:
    try:
        jax.jit(lambda: 0, compiler_options={name: value}).lower().compile()
    except jax.errors.JaxRuntimeError:  # XLA's options come and go, and only speed is lost.
        return False
    return True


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
        return f"the {compute.attention} kernel fails here ({_first_line(failure)})"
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
        log.debug(f"{compute.describe()} could not be timed: {_first_line(failure)}")
        return math.inf
    return total


def worst_error(found: Any, exact: Any) -> float:
    """The largest relative error of an array in the tree `found`; NaN if any is."""

    def error(found: Array, exact: Array) -> np.floating:
        return np.linalg.norm(np.asarray(found, float) - np.asarray(exact)) / np.linalg.norm(exact)

    return float(np.max(jax.tree.leaves(jax.tree.map(error, found, exact))))


def _first_line(failure: Exception) -> str:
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
