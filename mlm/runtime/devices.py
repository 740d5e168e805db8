"""Accelerators: the makers' figures for one at hand or only named, and whether JAX has found one."""

import dataclasses
import functools
import importlib.metadata
import os
import re
import timeit
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from mlm.errors import UserError, suggest
from mlm.models.compute import Compute

GIB = 1 << 30
# JAX takes three quarters of a GPU unless told otherwise; a TPU's runtime keeps a few hundredths back.
_USABLE = {"gpu": 0.75, "tpu": 0.95}
_TPU_FLOAT32_PASSES = 6  # A TPU puts an exact float32 product together from six in bfloat16.
_PLUGIN = re.compile(r"jax[-_](cuda\d+|rocm\d+)[-_](?:plugin|pjrt)|lib(tpu)(?:[-_]nightly)?")


@dataclasses.dataclass(frozen=True)
class Accelerator:
    """What JAX counts as one device. It answers as a `jax.Device` does, so choices can be made for it."""

    device_kind: str
    gibibytes: float
    half_teraflops: float  # Dense 16-bit products summed in float32: half of a figure "with sparsity".
    float32_teraflops: float  # Exact, which on a GPU is without tensor cores.
    compute_capability: str = ""
    other_kinds: str = ""  # A pattern for the kinds that have the same peaks.

    @property
    def platform(self) -> str:
        """Either `gpu` or `tpu`."""
        return "gpu" if self.compute_capability else "tpu"

    def memory_stats(self) -> dict[str, int]:
        """The bytes that JAX would be allowed, as `jax.Device.memory_stats` gives them."""
        return {"bytes_limit": int(_USABLE[self.platform] * self.gibibytes * GIB)}

    def per_host(self, devices: int) -> int:
        """How many of so many `devices` usually share a machine."""
        is_big_pod = "lite" in self.device_kind and devices > 8
        has_four = is_big_pod or self.device_kind in ("TPU v4", "TPU v5", "NVIDIA GB200")
        return min(devices, 4 if has_four else 8)


def _tpu(kind: str, gibibytes: float, teraflops: float, other_kinds: str = "") -> Accelerator:
    return Accelerator(kind, gibibytes, teraflops, teraflops / _TPU_FLOAT32_PASSES, other_kinds=other_kinds)


ACCELERATORS = {
    "t4": Accelerator("Tesla T4", 15, 65, 8.1, "7.5"),
    "v100": Accelerator("Tesla V100-SXM2-16GB", 16, 125, 15.7, "7.0", "Tesla V100-SXM2.*"),
    "v100-pcie": Accelerator("Tesla V100-PCIE-16GB", 16, 112, 14, "7.0", "Tesla V100-PCIE.*"),
    "l4": Accelerator("NVIDIA L4", 22.5, 121, 30.3, "8.9"),
    "l40s": Accelerator("NVIDIA L40S", 45, 362, 91.6, "8.9"),
    "a10": Accelerator("NVIDIA A10", 22.5, 125, 31.2, "8.6"),
    "a10g": Accelerator("NVIDIA A10G", 22.5, 70, 35, "8.6"),
    "a100-40gb": Accelerator("NVIDIA A100-SXM4-40GB", 40, 312, 19.5, "8.0", "NVIDIA A100-PCIE-40GB"),
    "a100-80gb": Accelerator("NVIDIA A100-SXM4-80GB", 80, 312, 19.5, "8.0", "NVIDIA A100 80GB PCIe"),
    "h100": Accelerator("NVIDIA H100 80GB HBM3", 79.6, 989, 67, "9.0", "NVIDIA H100"),
    "h100-pcie": Accelerator("NVIDIA H100 PCIe", 79.6, 756, 51, "9.0"),
    "h100-nvl": Accelerator("NVIDIA H100 NVL", 93.6, 835, 60, "9.0"),
    "h200": Accelerator("NVIDIA H200", 140.4, 989, 67, "9.0"),
    "gh200": Accelerator("NVIDIA GH200 480GB", 95, 989, 67, "9.0", "NVIDIA GH200.*"),
    "b200": Accelerator("NVIDIA B200", 179, 2250, 75, "10.0"),
    "gb200": Accelerator("NVIDIA GB200", 184, 2500, 80, "10.0"),
    "b300": Accelerator("NVIDIA B300 SXM6 AC", 268, 2250, 75, "10.3", "NVIDIA B300.*"),
    "rtx3090": Accelerator("NVIDIA GeForce RTX 3090", 24, 71, 35.6, "8.6"),
    "rtx4080": Accelerator("NVIDIA GeForce RTX 4080", 16, 97.5, 48.7, "8.9"),
    "rtx4090": Accelerator("NVIDIA GeForce RTX 4090", 24, 165.2, 82.6, "8.9"),
    "rtx5090": Accelerator("NVIDIA GeForce RTX 5090", 31.8, 209.5, 104.8, "12.0"),
    "rtx-a6000": Accelerator("NVIDIA RTX A6000", 48, 154.8, 38.7, "8.6"),
    "rtx-pro-6000": Accelerator("NVIDIA RTX PRO 6000 Blackwell Server Edition", 95, 480, 120, "12.0"),
    # Up to v3 and in v7x a device is half of a chip, so a v3-8 is eight devices. In between it is a chip.
    "v2": _tpu("TPU v2", 8, 22.5),
    "v3": _tpu("TPU v3", 16, 61.5),
    "v4": _tpu("TPU v4", 32, 275),
    "v5e": _tpu("TPU v5 lite", 16, 197, "TPU v5e"),
    "v5p": _tpu("TPU v5", 95, 459, "TPU v5p"),
    "v6e": _tpu("TPU v6 lite", 32, 918, "TPU v6e"),
    "v7x": _tpu("TPU7x", 96, 1153),
}


def find_accelerator(name: str) -> Accelerator:
    """By its name in the table or by its kind, however that is spaced or capitalised.

    >>> find_accelerator("TPU-v5e").device_kind, find_accelerator("RTX 4090").gibibytes
    ('TPU v5 lite', 24)
    """
    for known, accelerator in ACCELERATORS.items():
        if _bare(name) in (_bare(known), _bare(accelerator.device_kind)):
            return accelerator
    if several := [known for known in ACCELERATORS if known.startswith(f"{_bare(name)}-")]:
        raise UserError(f"the device {name} comes in several kinds; choose {' or '.join(several)}.")
    hint = suggest(name.lower(), ACCELERATORS)
    raise UserError(f"the device {name!r} is not known; {hint}")


def _bare(name: str) -> str:
    return re.sub(r"nvidia|tesla|geforce|tpu|[\W_]", "", name.lower())


def peak_flops(device: Any, dtype: DTypeLike) -> float | None:
    """One device's FLOP/s in products of `dtype`, or None for a CPU or an accelerator not in the table."""
    for known in ACCELERATORS.values():
        if device.device_kind == known.device_kind or re.fullmatch(known.other_kinds, device.device_kind):
            # Before Ampere, tensor cores take float16 but not bfloat16.
            emulated = dtype == jnp.bfloat16 and known.compute_capability.startswith("7.")
            is_slow = dtype == jnp.float32 or emulated
            return 1e12 * (known.float32_teraflops if is_slow else known.half_teraflops)
    return None


def measure_flops(device: jax.Device, compute: Compute) -> float:
    """The FLOP/s of one large product, for a device that is at hand but not in the table."""
    side = 1_024 if device.platform == "cpu" else 4_096
    matrix = jnp.ones((side, side), compute.dtype, device=device)
    multiply = jax.jit(functools.partial(compute.einsum, "ni,io->no"))
    return 2 * side**3 / min(timeit.repeat(lambda: multiply(matrix, matrix).block_until_ready(), number=1))


def check_accelerator() -> None:
    """Refuses to train on the CPU by accident, as JAX does without a word when its plug-in fails."""
    if jax.default_backend() != "cpu" or _wants_cpu():
        return
    installed = {(each.name or "").lower(): each.version for each in importlib.metadata.distributions()}
    plugins = {name: found[1] or found[2] for name in sorted(installed) if (found := _PLUGIN.fullmatch(name))}
    if not plugins:
        return
    ours = installed.get("jaxlib", jax.__version__)
    # Only CUDA's plug-in has the number of the release that it belongs to.
    stale = [name for name, extra in plugins.items() if "cuda" in extra and installed[name] != ours]
    name = (stale or list(plugins))[-1]
    install = f'pip install "jax[{plugins[name]}]=={jax.__version__}"'
    if stale:
        cause = f"does not match jaxlib {ours}, so JAX would train on the CPU. Run `{install}`"
    else:
        cause = (
            "is installed, but JAX found no device through it and would train on the CPU. Check the driver, "
            f"that no other process holds the device, and the versions (`{install}` matches them)"
        )
    raise UserError(f"{name} {installed[name]} {cause}; or ask for the CPU with JAX_PLATFORMS=cpu.")


def _wants_cpu() -> bool:
    settings = jax.config.values
    named = (settings["jax_platforms"] or settings.get("jax_platform_name") or "").partition(",")[0]
    return named == "cpu" or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
