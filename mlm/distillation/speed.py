"""Times an encoder, for the table that sets a student beside its teacher."""

import time

import jax

from mlm.models.model import ModelDef, Weights
from mlm.objectives.terms import Batch
from mlm.pipeline.packing import Rows
from mlm.runtime.choices import compiler_options
from mlm.runtime.mesh import Mesh

_TIMED_PASSES = 3


def encoder_speed(model_def: ModelDef, weights: Weights, rows: Rows, mesh: Mesh) -> float:
    """Real tokens a second, in a forward pass of the encoder alone."""

    def encode(weights: Weights, rows: Batch) -> jax.Array:
        return model_def.bind(weights).encoder(rows["tokens"], rows["segments"])

    seconds, rows = [], {name: rows[name] for name in ("tokens", "segments")}
    with mesh.active():
        program, placed = jax.jit(encode, compiler_options=compiler_options(mesh.device)), mesh.split(rows)
        for _ in range(1 + _TIMED_PASSES):
            began = time.perf_counter()
            program(weights, placed).block_until_ready()
            seconds.append(time.perf_counter() - began)
    return int((rows["segments"] > 0).sum()) / min(seconds[1:])
