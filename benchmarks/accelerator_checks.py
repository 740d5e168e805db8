"""The checks of `benchmarks/accelerator.py`: each kernel and precision against plain float32."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.jobs import FAILED, OK, Results
from mlm.config import Config
from mlm.console import log
from mlm.models.compute import Compute
from mlm.models.kernels import FUSED
from mlm.models.output_loss import score_targets
from mlm.runtime import choices
from mlm.runtime.choices import TOLERANCE, Layer, attention_error, worst_error
from mlm.training.experiment import Experiment

WINDOW, STEPS = 64, 40
LAYERS = {
    "global": Layer(2, 64),
    "local": Layer(2, 64, window=WINDOW),
    "with dropout": Layer(2, 64, dropout=0.1),
    "with T5's bias": Layer(2, 64, bias="shared"),
    "with DeBERTa's bias and dropout": Layer(2, 64, dropout=0.1, bias="per row"),
}
_LONGEST_BIASED = 1_024


def of_kernels(results: Results) -> None:
    """Attention and the loss. On a CPU the kernels run in the interpreter, and XLA stands in for cuDNN."""
    device = jax.devices()[0]
    on_cpu, narrow = device.platform == "cpu", _narrow_precisions(device)
    computes = list(narrow.values())
    for name, kernel in FUSED.items():
        if on_cpu or (kernel.platform == device.platform and "bfloat16" in narrow):
            computes.append(Compute(jnp.bfloat16, jnp.bfloat16, name, interpret=on_cpu))
    for compute in computes:
        for kind, layer in LAYERS.items():
            for length in (200,) if on_cpu else (128, 1_000, 8_192):
                if _is_worth_trying(compute, layer, length):
                    name = f"{compute.describe()}, {kind}, length {length}: error"
                    _check(results, name, TOLERANCE, attention_error, compute, length, layer)
    for precision, compute in narrow.items():
        for vocabulary in (32_768, 250_002):
            name = f"{precision} loss over {vocabulary:,} pieces: error"
            _check(results, name, TOLERANCE, _loss_error, compute, vocabulary)


def _is_worth_trying(compute: Compute, layer: Layer, length: int) -> bool:
    if not (layer.bias or layer.dropout):
        return True
    kernel = FUSED.get(compute.attention)
    takes = kernel and (kernel.takes_bias or not layer.bias) and (kernel.takes_dropout or not layer.dropout)
    return bool(takes) and 128 < length <= _LONGEST_BIASED


def of_training(results: Results, config: Config) -> None:
    """A model as `config` says must learn one batch in each precision, and begin as it does in float32."""
    log.setLevel("ERROR")
    trained, narrow = functools.cache(functools.partial(_train, config)), _narrow_precisions(jax.devices()[0])

    def first_error(precision: str) -> float:
        return abs(trained(precision)[0] / trained("float32")[0] - 1).max()

    def loss_left(precision: str) -> float:
        return trained(precision)[-1, 0] / trained(precision)[0, 0]

    for precision in ["float32", *narrow]:
        _check(
            results,
            f"{precision} training: loss after {STEPS} steps over the first",
            0.5,
            loss_left,
            precision,
        )
    for precision in narrow:
        name = f"{precision} training: error of the first loss and gradient norm"
        _check(results, name, TOLERANCE, first_error, precision)


def _narrow_precisions(device: Any) -> dict[str, Compute]:
    precisions = ["bfloat16"] * choices.has_bfloat16(device) + ["float16"] * (device.platform != "tpu")
    return {precision: choices.choose_precision(precision, device) for precision in precisions}


def _check(results: Results, name: str, limit: float, measure: Callable[..., float], *arguments: Any) -> None:
    with results.trying(name):
        found = measure(*arguments)
        results.add(name, f"{found:.2g}, at most {limit:g}", OK if found <= limit else FAILED)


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

    return worst_error(*(jax.jit(jax.value_and_grad(f, (0, 1, 2)))(*weights) for f in (ours, exact)))


def _train(config: Config, precision: str) -> np.ndarray:
    """The loss and gradient norm at each step, of a model with local layers and the kernel that it gets."""
    config = copy.deepcopy(config)
    config.compute.precision, config.model.window = precision, WINDOW
    experiment = Experiment.of(config)
    step, metrics = experiment.step(), []
    state = step.start(experiment.first_weights())
    rows = experiment.data.batches[
        0
    ]  # Made-up text has little to teach, but one batch can be learnt by heart.
    for number in range(STEPS):
        state, outcome = step(state, rows, 0, 1e-3)
        terms, norm, applied = jax.device_get(outcome)
        if not applied:
            raise FloatingPointError(f"step {number} was not finite")
        metrics.append((experiment.objective.means(terms)["loss"], norm))
    return np.array(metrics)
