"""Sets the memory that `plan` expects against what XLA reserves for the compiled step, on simulated devices.

    python benchmarks/memory.py [CASE ...]

Nothing is run, so the models may be larger than this machine.
"""

import sys

import jax
import numpy as np

import mlm
from mlm.config import is_task, override
from mlm.runtime.mesh import Mesh
from mlm.training.memory import resized
from mlm.training.plan import make_plan

CASES = {
    "data": ("roberta:small", 4, "model.layers=2 data.length=256 train.batch=64"),
    "shards": ("spanbert:base", 4, "model.layers=2 data.length=128 train.batch=64 mesh.shards=4"),
    "tensor": ("mlm_base:large", 4, "model.layers=3 train.batch=16 mesh.shards=2 mesh.tensor=2"),
    "remat": ("mlm_base:large", 1, "train.batch=16 compute.scan=true compute.remat=true"),
    "parts": ("t5:mini", 1, "model.layers=1 data.length=512 train.batch=64 train.micro_batch=16"),
    "electra": ("electra:small", 1, "model.layers=2 data.length=256 train.batch=32"),
    "long": ("modernbert:small", 1, "data.length=2048 train.batch=4 train.long_share=0"),
    "deberta": ("deberta_v3:small", 1, "model.layers=2 data.length=128 train.batch=32"),
    "vocabulary": ("multilingual:mini", 1, "tokenizer.size=250000 train.batch=64"),
    "bfloat16": ("bert:base", 1, "train.batch=32 compute.scan=true compute.precision=bfloat16"),
    "task": ("classify:small", 1, ""),
    "muon": ("mlm_base:base", 1, "model.layers=4 train.batch=2 data.length=64"),
    "adafactor": (
        "mlm_base:base",
        2,
        "train.batch=2 data.length=64 compute.scan=true optimizer.kind=adafactor",
    ),
}


def compare(name: str, devices: int, settings: str) -> tuple[int, int]:
    """The plan's bytes on one device, and the compiler's."""
    config = mlm.load_config(name)
    typed = dict(setting.split("=") for setting in settings.split())
    override(config, {"compute.precision": "float32", "train.micro_batch": "4096"} | typed)
    plan = make_plan(config, Mesh(jax.devices()[:devices]))
    setup, step = plan.setup, plan.setup.step()
    if is_task(config):
        rows = setup.data.batches[0]
    else:
        shapes = resized(setup.sample_rows(setup.config.data.length), setup.config.train.batch)
        rows = {key: np.zeros(like.shape, like.dtype) for key, like in shapes.items()}
    found = step.compile(step.abstract_state(), rows).memory_analysis()
    kept = found.argument_size_in_bytes + found.output_size_in_bytes - found.alias_size_in_bytes
    return sum(plan.memory), kept + found.temp_size_in_bytes


def main() -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4)
    print("| Case | Config | Devices | Plan, MiB | XLA, MiB | Error |\n|---|---|---|---|---|---|")
    for case in sys.argv[1:] or CASES:
        name, devices, _ = CASES[case]
        ours, theirs = compare(*CASES[case])
        figures = f"{ours >> 20:,} | {theirs >> 20:,} | {ours / theirs - 1:+.1%}"
        print(f"| {case} | {name} | {devices} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
