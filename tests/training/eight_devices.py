"""Trains under each layout, in a process with eight simulated devices, and writes down what it saw.

JAX_NUM_CPU_DEVICES=8 python -m tests.training.eight_devices OUT.pickle
"""

import functools
import pickle
import re
import sys
from pathlib import Path

import jax
import numpy as np

import mlm
from mlm.config import TASK_LENGTHS, override
from mlm.objectives.evaluation import Evaluation, HeldOut
from mlm.pipeline.batches import EvaluationRows
from mlm.runtime.mesh import Mesh
from mlm.training.experiment import Experiment
from mlm.workdir.checkpoints import Checkpoints, restore
from tests import recipes, toy_run

ROWS = 7
"""A device has a multiple of so many rows at a time. No other size is one, so a shape shows its rows."""
RATE = 1e-2

LAYOUTS = {
    "mixed": {"mesh.shards": 2, "mesh.tensor": 2, "compute.scan": True, "compute.remat": True},
    "data": {},
    "shards": {"mesh.shards": 8},
    "tensor": {"mesh.tensor": 4},
}
_MODEL = {"model.width": 32, "model.heads": 4, "model.ffn_width": 64, "model.dropout": 0.1}
_BATCHES = {"data.length": 24, "train.batch": 16 * ROWS, "train.micro_batch": 8 * ROWS}
_TASK = {"model.layers": 1, "train.batch": 24, "train.micro_batch": 12, "compute.precision": "float32"}
# No vocabulary here divides by four.
RECIPES = {
    "mlm_base": {},
    "modernbert": {},  # The same block under AdamW.
    "spanbert": {"tokenizer.size": 62},
    "electra": {"tokenizer.size": 62, "generator.width_share": 1},
    # Adafactor factors no narrower matrix. No part of one has the shape of a whole feed-forward matrix.
    "t5": {"model.decoder_layers": 1, "model.width": 128, "model.ffn_width": 80},
    "deberta_v3": {"generator.width_share": 1},
    "classify": _TASK | {"model.layers": 4},  # Two are stacked, and have different rates.
    "embed": _TASK | {"optimizer.kind": "tests.training.step_test:awkward", "model.layers": 4},
    "clip_text": _TASK | {"model.block": "examples.new_block:ParallelBlock", "model.layers": 4},
}
# Each pair compiles a step. Every objective and optimiser has its layers cut, and has them whole.
PRETRAINING = [
    *(("mlm_base", layout) for layout in ("mixed", "data", "shards")),
    ("modernbert", "tensor"),
    ("spanbert", "shards"),
    ("spanbert", "tensor"),
    ("electra", "mixed"),
    ("electra", "data"),
    ("t5", "mixed"),
    ("t5", "shards"),
    ("deberta_v3", "shards"),
]
CASES = [*PRETRAINING, *((name, "mixed") for name in ("classify", "embed", "clip_text"))]
RESUMED = "t5", "classify", "embed"


def make_setup(name, changes, devices=8):
    config, mesh = mlm.load_config(f"{name}:tiny"), Mesh(jax.devices()[:devices])
    if name not in TASK_LENGTHS:
        return recipes.new_setup(name, _MODEL | _BATCHES | RECIPES[name] | changes, mesh)
    override(config, {key: str(value) for key, value in (_MODEL | RECIPES[name] | changes).items()})
    return Experiment.of(config, mesh=mesh)


def collectives(program):
    """The kind and shape of each, and whether that holds rows of the batch."""
    kinds = "all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute|collective-broadcast"
    found = {
        (kind, tuple(map(int, re.findall(r"\d+", shape))))
        for results, kind in re.findall(rf" = (.*?) ({kinds})(?:-start)?\(", program)
        for shape in re.findall(r"\[([\d,]*)\]", results)
    }
    return {(kind, shape, any(side % ROWS == 0 for side in shape)) for kind, shape in found}


def share_of_one_device(tree):
    arrays = jax.tree.leaves(tree)
    return sum(x.addressable_shards[0].data.nbytes for x in arrays) / sum(x.nbytes for x in arrays)


def train(setup, save_in=None, resume_from=None):
    """Two steps. The second starts from another layout's checkpoint of the first, if one is given."""
    step, first, metrics = setup.step(), setup.first_weights(), []
    seen = {"first": jax.tree.map(np.array, first), "first_share": share_of_one_device(first)}
    state = step.start(first)
    seen["collectives"] = collectives(step.compile(setup.data.batches[0]).as_text())
    for number in range(2):
        if number and save_in:
            with Checkpoints(save_in, keep=1, keep_best=False) as checkpoints:
                checkpoints.save(1, *step.to_save(state))
        if number and resume_from:
            state = step.restored(functools.partial(restore, resume_from / "1"))
        state, outcome = step(state, setup.data.batches[number], number, RATE)
        metrics.append([setup.objective.means(outcome.terms)["loss"], float(outcome.gradient_norm)])
    saved = jax.device_get(step.to_save(state))
    return seen | {"figures": metrics, "share": share_of_one_device(state), "state": saved}


def evaluate(setup, batch):
    source = HeldOut(EvaluationRows(setup.data.rows, np.arange(13)))
    return Evaluation(setup.objective, setup.model_def, [source], setup.mesh, batch)(setup.first_weights())


def observe(cases):
    seen, saves = {}, {}

    def run(name, layout, setup):
        before, saves[name] = saves.get(name), toy_run.scratch() if name in RESUMED else None
        seen[name, layout] = train(setup, saves[name], before)

    for name, layout in cases:
        if (name, "one") not in seen:
            run(name, "one", make_setup(name, {"train.micro_batch": 1_000}, devices=1))
        setup = make_setup(name, LAYOUTS[layout])
        if name != "mlm_base":  # The others start as from `init`: with arrays in the host's memory.
            setup.start.weights.update(seen[name, "one"]["first"])
        run(name, layout, setup)
    return seen


def observe_all():
    # Here both axes cut the width of the token table, whose rows do not divide by four.
    narrow = LAYOUTS["mixed"] | {"mesh.tensor": 4, "compute.precision": "bfloat16"}
    return observe(CASES) | {
        "first": {
            layout: jax.device_get(make_setup("mlm_base", changes).first_weights())
            for layout, changes in LAYOUTS.items()
        },
        "bfloat16": train(make_setup("mlm_base", narrow)),
        "evaluated": [
            evaluate(make_setup("mlm_base", LAYOUTS["mixed"]), batch=8),
            evaluate(make_setup("mlm_base", {}, devices=1), batch=1),
        ],
    }


if __name__ == "__main__":
    Path(sys.argv[1]).write_bytes(pickle.dumps(observe_all()))
