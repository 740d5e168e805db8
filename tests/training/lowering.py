"""Runs and lowers kernels in a process with eight simulated devices, and writes down what it saw.

python -m tests.training.lowering OUT.json
"""

import dataclasses
import functools
import json
import math
import re
import sys
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import mlm
from mlm.config import override
from mlm.models import kernels, output_loss
from mlm.models.compute import EXACT, TENSOR_AXIS, Compute
from mlm.models.dropout import Dropout
from mlm.models.kernels import FUSED
from mlm.models.layout import Layout
from mlm.models.model import ModelDef
from mlm.runtime.choices import choose_compute, worst_error
from mlm.runtime.devices import find_accelerator
from mlm.runtime.mesh import Mesh
from mlm.training.experiment import Experiment
from tests import recipes
from tests.h100 import lowering_for

MIXED = Layout(data=2, shards=2, tensor=2)
PLATFORMS = {"cuda": "h100", "tpu": "v5e"}
CASES = [
    *(
        (recipe, layout, platform)
        for recipe, layout in [("mlm_base", Layout()), ("modernbert", MIXED)]
        for platform in PLATFORMS
    ),
    ("bert", Layout(), "cuda"),
    ("t5", MIXED, "cuda"),
]


def base_step(recipe, layout, platform):
    """The whole step at `base`, as it is chosen for the platform, lowered from shapes alone."""
    config, device = mlm.load_config(f"{recipe}:base"), find_accelerator(PLATFORMS[platform])
    settings = {"data.train": recipes.corpus(), "tokenizer.size": 290, "train.micro_batch": 64}
    settings |= {"mesh.shards": layout.shards, "mesh.tensor": layout.tensor}
    if (recipe, platform) != ("mlm_base", "cuda"):  # Further layers repeat these, and are slow to trace.
        settings["model.layers"] = 4
    settings |= {"bert": {"tokenizer.size": 60, "train.batch": 64}, "t5": {"model.layers": 2}}.get(recipe, {})
    override(config, {key: str(value) for key, value in settings.items()})

    setup = Experiment.of(config, mesh=Mesh(jax.devices()[: layout.devices], layout))
    compute = choose_compute(setup.start.architecture, setup.config.data.length, device)
    model_def = ModelDef.of(setup.start.architecture, setup.heads, compute)
    step = dataclasses.replace(setup, model_def=model_def).step()
    with setup.mesh.active(), lowering_for(platform):
        return step.trace(setup.data.batches[0]).lower(lowering_platforms=(platform,)).as_text()


def cudnn_calls():
    """In T5's step on a mesh. Until it compiles, JAX asks the library only for its version."""
    library = mock.patch("jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version", return_value=91_000)
    with library, mock.patch.dict(FUSED, {"cudnn": FUSED["cudnn"]}, clear=True):
        program = base_step("t5", MIXED, "cuda")
    return sorted(set(re.findall(r'custom_call @"?__cudnn\$(\w+)', program)))


def kernel_calls(program):
    """The shape of the first result of each call to a kernel."""
    calls = (
        line
        for line in program.splitlines()
        if re.search("custom_call @.*(triton|tpu_custom_call)", line[:200])
    )
    return [re.findall(r"tensor<(\w+)xbf16>", line.rpartition("->")[2])[0] for line in calls]


def large_work(program):
    """Products, gathers and transposes, each with its types, if it has an array of a million values."""
    found = re.findall(r"stablehlo\.(dot_general|gather|transpose)\b.* : (\(tensor<.*)", program)
    typed = ((kind, re.findall(r"tensor<((?:\d+x)*)(\w+)>", types)) for kind, types in found)
    return sorted(
        {
            f"{kind} {' '.join(shape + dtype for shape, dtype in arrays)}"
            for kind, arrays in typed
            if max(math.prod(map(int, shape.split("x")[:-1])) for shape, _ in arrays) >= 10**6
        }
    )


def fused_error(kernel, mesh):
    """With a bias for all rows, whose gradient the devices must add up, and dropout, where it takes them."""
    random, takes = np.random.default_rng(0), FUSED[kernel]
    segments = 1 + np.cumsum(random.random((4, 40)) < 0.1, axis=1)
    vectors = random.normal(0, 0.5, (3, 4, 40, 2, 16)).astype(np.float32)
    bias = random.normal(size=(1, 2, 40, 40)).astype(np.float32) if takes.takes_bias else None

    def gradients(attend, compute):
        def loss(x, bias):
            drop = Dropout(jax.random.split(jax.random.key(0), 4)).for_attention(0.2 * takes.takes_dropout, 2)
            return jnp.sin(attend(*x, segments, compute, window=9, bias=bias, drop=drop)).sum()

        return jax.jit(jax.grad(loss, (0, 1)))(vectors, bias)

    with mesh.active():
        fused = gradients(kernels.fused_attention, Compute(attention=kernel, interpret=True))
    return worst_error(fused, gradients(kernels.document_attention, EXACT))


def chunked_loss(mesh):
    """Its error on the mesh, and the arrays that devices hand on without summing them."""
    random = np.random.default_rng(0)
    x, matrix, bias = (random.normal(size=shape).astype("f") for shape in [(28, 16), (1_000, 16), (1_000,)])
    targets = random.integers(1_000, size=28)

    def loss(x, matrix, bias, targets, spec=None):
        matrix = matrix if spec is None else jax.lax.with_sharding_constraint(matrix, spec)
        return output_loss.score_targets(EXACT, x, matrix, bias, targets).losses.sum()

    whole = jax.jit(jax.value_and_grad(loss, (0, 1, 2)))(x, matrix, bias, targets)
    with mesh.active(), mock.patch.multiple(output_loss, _LARGEST_WHOLE=256, _CHUNK=256):
        arguments = mesh.split(x), matrix, bias, mesh.split(targets)
        on_mesh = jax.jit(jax.value_and_grad(functools.partial(loss, spec=jax.P(TENSOR_AXIS)), (0, 1, 2)))
        program = on_mesh.lower(*arguments).compile()
    moves = re.findall(r"\[([\d,]*)\]\S* (?:all-gather|all-to-all|collective-permute)\(", program.as_text())
    return {"error": worst_error(program(*arguments), whole), "moved": sorted(set(moves))}


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", MIXED.devices)
    mixed = Mesh(layout=MIXED)
    programs = {f"{case[0]} {case[2]}": base_step(*case) for case in CASES}
    seen = {name: kernel_calls(program) for name, program in programs.items()}
    seen |= {f"{name} work": large_work(program) for name, program in programs.items()}
    seen |= {kernel: fused_error(kernel, mixed) for kernel in FUSED}
    Path(sys.argv[1]).write_text(
        json.dumps(seen | {"cudnn calls": cudnn_calls(), "loss": chunked_loss(mixed)})
    )
