"""Runs and lowers kernels in a process with eight simulated devices, and writes down what it saw.

python -m tests.training.lowering OUT.json
"""

import functools
import json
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
from mlm.models.layout import Layout
from mlm.runtime.choices import choose_compute, worst_error
from mlm.runtime.devices import find_accelerator
from mlm.runtime.mesh import Mesh
from mlm.training.setup import Setup
from tests import recipes

MIXED = Layout(data=2, shards=2, tensor=2)
PLATFORMS = {"cuda": "h100", "tpu": "v5e"}
RECIPES = {"mlm_base": Layout(), "modernbert": MIXED}


def base_step(recipe, layout, device):
    """The whole step at `base`, as it is chosen for `device`, traced on weights that are only shapes."""
    config = mlm.load_config(f"{recipe}:base")
    settings = {"data.train": recipes.corpus(), "tokenizer.size": 290, "train.micro_batch": 64}
    settings |= {"mesh.shards": layout.shards, "mesh.tensor": layout.tensor}
    override(config, {key: str(value) for key, value in settings.items()})

    def for_device(architecture, length, _, *settings):
        return choose_compute(architecture, length, find_accelerator(device), *settings)

    with mock.patch("mlm.training.setup.choose_compute", for_device):
        setup = Setup.of(config, mesh=Mesh(jax.devices()[: layout.devices], layout))
        step, scalars = setup.step(), (np.int32(0), np.int32(0), np.float32(0), np.float32(0))
    with setup.mesh.active():
        rows = setup.mesh.split(setup.data.batches[0])
        return step.program.trace(step.abstract_state(), setup.objective.frozen, rows, *scalars)


def kernel_calls(recipe, platform):
    """The shape of the first result of each call to a kernel."""
    traced = base_step(recipe, RECIPES[recipe], PLATFORMS[platform])
    program = traced.lower(lowering_platforms=(platform,)).as_text()
    calls = (
        line
        for line in program.splitlines()
        if re.search("custom_call @.*(triton|tpu_custom_call)", line[:200])
    )
    return [re.findall(r"tensor<(\w+)xbf16>", line.rpartition("->")[2])[0] for line in calls]


def fused_error(kernel, mesh):
    segments = 1 + np.cumsum(np.random.default_rng(0).random((4, 40)) < 0.1, axis=1)
    vectors = np.random.default_rng(0).normal(0, 0.5, (3, 4, 40, 2, 16)).astype(np.float32)

    def gradient(attend, compute):
        return jax.jit(jax.grad(lambda x: jnp.sin(attend(*x, segments, compute, window=9)).sum()))(vectors)

    with mesh.active():
        fused = gradient(kernels.fused_attention, Compute(attention=kernel, interpret=True))
    return worst_error(fused, gradient(kernels.document_attention, EXACT))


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
    seen = {
        f"{recipe} {platform}": kernel_calls(recipe, platform) for recipe in RECIPES for platform in PLATFORMS
    }
    seen |= {kernel: fused_error(kernel, mixed) for kernel in kernels.FUSED}
    Path(sys.argv[1]).write_text(json.dumps(seen | {"loss": chunked_loss(mixed)}))
