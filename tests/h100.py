"""Lowering for a GPU that is not there."""

import contextlib
import inspect
from unittest import mock

from jax.experimental.pallas import triton


def lowering_for(platform):
    """From JAX 0.11, Pallas asks which GPU it lowers for, so the CPU is entered in its table as an H100.

    An `AbstractDevice` would do on 0.12 alone: 0.11 refuses it beside arrays on a real mesh.
    """
    if platform != "cuda" or not hasattr(triton, "GpuInfo"):
        return contextlib.nullcontext()
    h100 = triton.GpuInfo(gpu_version=triton.GpuVersion.H100, arch_name="9.0", compute_capability=90)
    return mock.patch.dict(inspect.getmodule(triton.GpuInfo).registry, cpu=lambda: h100)
