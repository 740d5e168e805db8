"""Our side of `benchmarks.step`: the trainer's own step, fed and read as its loop does."""

import time

import jax
import jax.numpy as jnp
import numpy as np

from mlm.models.model import ModelDef
from mlm.runtime.devices import peak_flops
from mlm.training.costs.flops import model_flops
from mlm.training.experiment import Experiment


class Trainer:
    def __init__(self, experiment: Experiment) -> None:
        self._setup, self._step = experiment, experiment.step()
        self._state = self._step.start(experiment.first_weights())
        self._batches = enumerate(experiment.data.batches.prefetch(0, 10**6))

    def train(self, steps: int) -> tuple[int, float]:
        """Returns the real tokens that were trained on, and the last loss."""
        tokens, outcomes = 0, []
        for _ in range(steps):
            number, rows = next(self._batches)
            self._state, outcome = self._step(self._state, rows, number, 1e-4)
            tokens += int(np.count_nonzero(rows["segments"]))
            outcomes.append(outcome)
            jax.device_get(outcomes[-2:-1])
        jax.block_until_ready(self._state)
        return tokens, self._setup.objective.means(jax.device_get(outcomes[-1].terms))["loss"]

    def input_seconds(self) -> float:
        """The whole cost of one batch, from index to device, although prefetching hides most of it."""
        began = time.perf_counter()
        for step in range(50):
            jax.block_until_ready(self._setup.mesh.split(self._setup.data.batches[step]))
        return (time.perf_counter() - began) / 50

    def matmul_peak(self) -> float:
        """The best FLOP/s of some large products, in the precision that training uses."""
        compute, best = self._setup.compute, 0.0
        product = jax.jit(lambda left, right: compute.einsum("ij,jk->ik", left, right))
        for size in (768, 1_024, 1_536) if self._setup.mesh.device.platform == "cpu" else (4_096, 8_192):
            matrix = jnp.asarray(np.random.default_rng(0).normal(size=(size, size)), compute.dtype)
            for _ in range(12):
                began = time.perf_counter()
                product(matrix, matrix).block_until_ready()
                best = max(best, 2 * size**3 / (time.perf_counter() - began))
        return best

    def flops_and_peak(self) -> tuple[float, float]:
        """Model FLOPs for a token, and all devices' FLOP/s: the maker's figure, or else a measured one."""
        experiment, rows = self._setup, self._setup.data.batches[0]
        flops = model_flops(
            experiment.objective, ModelDef.of(experiment.start.architecture, experiment.heads), rows
        )
        peak = peak_flops(experiment.mesh.device, experiment.compute.dtype) or self.matmul_peak()
        return flops / rows["tokens"].size, peak * len(experiment.mesh.devices)

    def arithmetic(self) -> str:
        return self._setup.compute.describe()

    def describe(self) -> str:
        return self._setup.describe()
