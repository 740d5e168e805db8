"""Says what a config would cost, on this machine or on devices that are only named."""

import argparse
from typing import Any

import jax

from mlm.analysis.plan import NamedMesh, Plan, make_plan
from mlm.cli.arguments import Parser
from mlm.cli.terminal import as_json
from mlm.errors import UserError
from mlm.runtime.devices import ACCELERATORS, GIB, find_accelerator
from mlm.runtime.mesh import Mesh
from mlm.training.costs.footprint import remedies
from mlm.training.sizing import UTILISATION

MAX_DEVICES = 65_536


def add_arguments(parser: Parser) -> None:
    parser.add_config()
    parser.add_argument("--device", help=f"by default this machine's; or one of {', '.join(ACCELERATORS)}")
    parser.add_argument(
        "--devices", type=int, help="how many, over all hosts; by default 1, or all that are here"
    )
    parser.add_argument(
        "--utilisation",
        "--utilization",
        type=float,
        default=UTILISATION,
        help=f"the share of the peak FLOP/s to assume; by default {UTILISATION}",
    )
    parser.add_argument("--workdir", help="not used; accepted so that a training command can be pasted")
    parser.add_json()


def run(arguments: argparse.Namespace) -> None:
    if not 0.001 <= arguments.utilisation <= 1:
        raise UserError(f"--utilisation={arguments.utilisation:g} must be from 0.001 to 1; write 40% as 0.4.")
    plan = make_plan(arguments.config, _mesh(arguments.device, arguments.devices), arguments.utilisation)
    print(as_json(_facts(plan)) if arguments.json else _described(plan))


def _mesh(name: str | None, count: int | None) -> Mesh:
    if count is not None and not 1 <= count <= MAX_DEVICES:
        raise UserError(f"--devices={count} must be between 1 and {MAX_DEVICES:,}.")
    if name is not None:
        return NamedMesh([find_accelerator(name)] * (count or 1))
    if count and count > jax.device_count():
        raise UserError(
            f"--devices={count} is more than the {jax.device_count()} here; name a kind with --device."
        )
    return Mesh(jax.devices()[:count])


def _facts(plan: Plan) -> dict[str, Any]:
    experiment, steps = plan.experiment, plan.steps
    return {
        "parameters": experiment.model_def.parameters,
        "device": experiment.mesh.device.device_kind,
        "devices": len(experiment.mesh.devices),
        "layout": experiment.mesh.layout,
        "compute": experiment.compute.describe(),
        "batch": experiment.config.train.batch,
        "micro_batch": experiment.micro_batch,
        "memory": plan.memory._asdict() | {"total": sum(plan.memory), "limit": plan.memory_limit},
        "fits": plan.fits,
        "peak_flops": plan.peak_flops,
        "utilisation": plan.utilisation,
        "tokens_per_step": plan.tokens_per_step,
        "flops_per_step": plan.flops_per_step,
        "seconds_per_step": plan.seconds_per_step,
        "steps": steps,
        "tokens": steps and plan.all_steps * plan.tokens_per_step,
        "flops": steps and plan.all_steps * plan.flops_per_step,
        "seconds": steps and plan.all_steps * plan.seconds_per_step,
    }


def _described(plan: Plan) -> str:
    lines = [plan.experiment.describe(), "", "Memory on each device, in GiB:"]
    sizes = plan.memory._asdict() | {"total": sum(plan.memory)}
    lines += [f"  {name:<12}{size / GIB:8.2f}" for name, size in sizes.items()]
    if plan.memory_limit:
        verdict = "fits" if plan.fits else "does not fit"
        lines[-1] += f" of {plan.memory_limit / GIB:.2f} usable: it {verdict}."
    if plan.fits is False:
        lines += ["These would help:", *(f"  {remedy}" for remedy in remedies(plan.experiment))]
    peak = plan.peak_flops / 1e12
    tokens, flops, seconds = plan.tokens_per_step, plan.flops_per_step, plan.seconds_per_step
    lines += [
        "",
        f"Assuming {100 * plan.utilisation:g}% (--utilisation) of each device's {peak:,.4g} TFLOP/s:",
        f"  a step      {tokens:,} tokens, {flops:.2e} FLOPs, {duration(seconds)}",
    ]
    if steps := plan.all_steps:
        work = f"{steps * tokens:,} tokens, {steps * flops:.2e} FLOPs"
        folds = " with cross-validation" * (steps != plan.steps)
        whole = f"{steps:,} steps{folds}, {work}, {duration(steps * seconds)}"
    else:
        whole = f"{duration(1e9 / tokens * seconds)} for each billion tokens; its length depends on the text"
    return "\n".join([*lines, f"  the run     {whole}"])


def duration(seconds: float) -> str:
    """
    >>> duration(0.0123), duration(100), duration(7_500), duration(1e6)
    ('12.3 ms', '100.0 seconds', '2.1 hours', '11.6 days')
    """
    units = {"days": 86_400, "hours": 3_600, "minutes": 60, "seconds": 1}
    unit, size = next(((unit, size) for unit, size in units.items() if seconds >= 2 * size), ("ms", 1e-3))
    return f"{seconds / size:,.1f} {unit}"
