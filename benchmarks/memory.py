"""Sets the memory that `plan --device=h100` expects against what XLA's GPU compiler reserves for the step.

    pip install jax-cuda12-plugin nvidia-cuda-nvcc-cu12    # the first in the version of jaxlib
    python benchmarks/memory.py [CASE ...]

No GPU is needed: the compiler is given a description of one, and nothing is run.
"""

import dataclasses
import os
import sys
from pathlib import Path

import jax
from jax.experimental import topologies

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # A script sees only its own directory.

import mlm
from mlm.analysis.plan import NamedMesh, make_plan
from mlm.config import override
from mlm.runtime.devices import find_accelerator
from mlm.runtime.mesh import Mesh
from mlm.training.costs.footprint import reserved_bytes
from mlm.training.costs.memory import resized

H100 = """
platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3" dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  device_memory_size: 84942979072 memory_bandwidth: 3352320000000 l2_cache_size: 52428800
  shared_memory_per_core: 233472 shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
}
"""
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
    "float32": ("bert:base", 1, "train.batch=32 compute.scan=true compute.precision=float32"),
    "task": ("classify:small", 1, ""),
    "muon": ("mlm_base:base", 1, "model.layers=4 train.batch=2 data.length=64"),
    "adafactor": (
        "mlm_base:base",
        2,
        "train.batch=2 data.length=64 compute.scan=true optimizer.kind=adafactor",
    ),
}


def compare(name: str, devices: int, settings: str) -> tuple[int, int, str]:
    """The plan's bytes on one device, the compiler's, and the arithmetic."""
    config = mlm.load_config(name)
    override(config, {"train.micro_batch": "4096"} | dict(setting.split("=") for setting in settings.split()))
    plan = make_plan(config, NamedMesh([find_accelerator("h100")] * devices))
    described = topologies.get_topology_desc("h100", "cuda", target_config=H100, topology=f"1x1x{devices}")
    mesh, (phase,) = Mesh(described.devices, plan.experiment.mesh.layout), plan.experiment.data.phases
    experiment = dataclasses.replace(plan.experiment, mesh=mesh)
    program = experiment.step().compile(resized(phase.sample, phase.rows))
    return sum(plan.memory), reserved_bytes(program), experiment.compute.describe()


def main() -> None:
    os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"  # Or the plug-in asks for a driver.
    jax.config.update("jax_platforms", "cpu")
    jax.devices()  # This loads it.
    print("| Case | Config | Arithmetic | Devices | Plan, MiB | XLA, MiB | Error |\n" + "|---" * 7 + "|")
    for case in sys.argv[1:] or CASES:
        name, devices, _ = CASES[case]
        ours, theirs, arithmetic = compare(*CASES[case])
        metrics = f"{ours >> 20:,} | {theirs >> 20:,} | {ours / theirs - 1:+.1%}"
        print(f"| {case} | {name} | {arithmetic} | {devices} | {metrics} |", flush=True)


if __name__ == "__main__":
    main()
