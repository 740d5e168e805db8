"""The checks of `benchmarks/accelerator.py`: each kernel and precision against plain float32."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from mlm.config import Config
from mlm.console import log
from mlm.models import kernels
from mlm.models.compute import Compute
from mlm.models.output_loss import score_targets
from mlm.runtime import choices
from mlm.training.setup import Setup

WINDOW, STEPS = 64, 40
Check = tuple[str, Callable[[], float], float]  # What is measured, how, and the most that it may be.


def run(config: Config) -> bool:
    """Prints a line for each check, and says whether all passed. Models are trained as `config` says."""
    log.setLevel("ERROR")
    print("| Check | Found | At most | |\n|---|---|---|---|")
    passed = True
    for name, measure, limit in _checks(config, jax.devices()[0]):
        try:
            found = measure()
            verdict = "ok" if found <= limit else "FAILED"
        except Exception as failure:  # A compiler may raise anything, and the other checks still tell much.
            found, verdict = np.nan, f"FAILED: {str(failure).partition(chr(10))[0][:200]}"
        print(f"| {name} | {found:.2g} | {limit:g} | {verdict} |", flush=True)
        passed &= verdict == "ok"
    return passed


def _checks(config: Config, device: Any) -> Iterator[Check]:
    precisions = ["bfloat16"] * choices.has_bfloat16(device) + ["float16"] * (device.platform != "tpu")
    narrow = [choices.choose_precision(precision, device) for precision in precisions]
    if on_cpu := device.platform == "cpu":
        fused = [Compute(jnp.bfloat16, jnp.bfloat16, kernel, interpret=True) for kernel in kernels.FUSED]
    else:
        kernel = choices.FUSED_KERNEL[device.platform]
        fused = [dataclasses.replace(each, attention=kernel) for each in narrow if each.dtype == jnp.bfloat16]

    for compute in narrow + fused:
        for length in (200,) if on_cpu else (128, 1_000, 8_192):
            for window in (0, WINDOW):
                name = f"{compute.describe()}, length {length}, window {window or 'none'}: error"
                yield (
                    name,
                    functools.partial(choices.attention_error, compute, length, 64, window),
                    choices.TOLERANCE,
                )
    for precision, compute in zip(precisions, narrow, strict=True):
        for vocabulary in (32_768, 250_002):
            name = f"{precision} loss over {vocabulary:,} pieces: error"
            yield name, functools.partial(_loss_error, compute, vocabulary), choices.TOLERANCE

    trained = functools.cache(functools.partial(_train, config))
    for precision in precisions:
        yield (
            f"{precision} training: error of the first loss and gradient norm",
            lambda precision=precision: abs(trained(precision)[0] / trained("float32")[0] - 1).max(),
            choices.TOLERANCE,
        )
    for precision in ["float32", *precisions]:
        yield (
            f"{precision} training: loss after {STEPS} steps over the first",
            lambda precision=precision: trained(precision)[-1, 0] / trained(precision)[0, 0],
            0.5,
        )


def _loss_error(compute: Compute, vocabulary: int) -> float:
    random, count, width = np.random.default_rng(0), 64, 64
    shapes = (count, width), (vocabulary, width), (vocabulary,)
    weights = [random.normal(0, 0.5, shape).astype(np.float32) for shape in shapes]
    targets = random.integers(vocabulary, size=count)

    def ours(*weights: jax.Array) -> jax.Array:
        return score_targets(compute, *weights, targets).losses.mean()

    def exact(x: jax.Array, matrix: jax.Array, bias: jax.Array) -> jax.Array:
        logits = jnp.matmul(x, matrix.T, precision="highest") + bias
        return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()

    return choices.worst_error(*(jax.jit(jax.value_and_grad(f, (0, 1, 2)))(*weights) for f in (ours, exact)))


def _train(config: Config, precision: str) -> np.ndarray:
    """The loss and gradient norm at each step, of a model with local layers and the kernel that it gets."""
    config = copy.deepcopy(config)
    config.compute.precision, config.model.window = precision, WINDOW
    setup = Setup.of(config)
    step, figures = setup.step(), []
    state = step.start(setup.first_weights())
    rows = setup.data.batches[0]  # Made-up text has little to teach, but one batch can be learnt by heart.
    for number in range(STEPS):
        state, outcome = step(state, rows, 0, 1e-3)
        terms, norm, applied = jax.device_get(outcome)
        if not applied:
            raise FloatingPointError(f"step {number} was not finite")
        figures.append((setup.objective.means(terms)["loss"], norm))
    return np.array(figures)
