"""A run from start to end: begin or resume, train, and say how it went."""

import contextlib
import copy
import functools
import os
import re
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from mlm.config import (
    BUDGETS,
    TEACHERS_OBJECTIVE,
    Config,
    inherits_shape,
    is_demonstration,
    is_task,
    load_config,
    resolve,
)
from mlm.config.checks import check, check_plugins
from mlm.config.sizes import DEMONSTRATION
from mlm.config.trust import trusts_its_configs
from mlm.console import log
from mlm.distillation.side_by_side import measure_both
from mlm.distillation.student import describe_inheritance
from mlm.distillation.teacher import Teacher
from mlm.errors import UserError
from mlm.files import cache_root, is_remote, user_path
from mlm.hub.download import is_hub_name, short_name
from mlm.hub.load import tensors_to_carry
from mlm.hub.loaded_model import LoadedModel
from mlm.objectives.text_data import Texts
from mlm.runtime.cluster import Cluster
from mlm.runtime.hosts import Hosts, joined
from mlm.runtime.mesh import Mesh
from mlm.runtime.plugins import check_accelerator
from mlm.runtime.profiling import Profile
from mlm.tasks.held_out import MIN_HELD_OUT
from mlm.training import agreement, budget
from mlm.training.costs.footprint import fitted_step
from mlm.training.costs.out_of_memory import explain_out_of_memory
from mlm.training.costs.utilisation import Utilisation
from mlm.training.experiment import Measure, Setup
from mlm.training.loop import Loop
from mlm.training.resuming import differences, init_differences, init_record, resolve_again, with_data_version
from mlm.training.setups import setup_for
from mlm.training.step import TrainState, TrainStep
from mlm.workdir.checkpoints import Checkpoints, restore
from mlm.workdir.checksums import DamagedCheckpoint, verify
from mlm.workdir.directory import Record, Workdir
from mlm.workdir.metrics import open_metrics
from mlm.workdir.summary import sum_up

_BYTES_PER_WEIGHT = 12  # Float32, with Adam's two moments.


@trusts_its_configs
def run(config: Config, workdir: str | os.PathLike[str] | None = None) -> Path:
    """Trains to the end of the budget and returns the work directory, by default one under `runs/`."""
    check(config)
    check_plugins(config)
    if not inherits_shape(config):
        resolve(config)
    directory = Workdir(_named_workdir(workdir) if workdir else default_workdir(config))
    if config.objective == TEACHERS_OBJECTIVE and not config.teacher and is_demonstration(config):
        config = _with_small_teacher(config, directory.path)
    with joined(Cluster(**config.hosts)) as hosts:
        check_accelerator()
        config = with_data_version(config, directory)
        agreement.check_settings(hosts, config)
        if teacher := Teacher.of(config):
            config = teacher.config
        texts = setup_for(config).read(config)
        agreement.check_text(hosts, texts)
        with directory.locked() if hosts.is_first else contextlib.nullcontext():
            agreement.check_workdir(hosts, directory)
            _finish(hosts, directory, config, texts, teacher)
            if hosts.is_first:
                sum_up(directory)
    return directory.path


def _with_small_teacher(config: Config, workdir: Path) -> Config:
    """Trains one for a demonstration: on text if the student learns masked tokens, and else on a task."""
    log.info("No teacher was named (--config.teacher=MODEL), so a small one is trained first.")
    own, config = load_config("mlm_base" if config.distil.soft else "classify"), copy.deepcopy(config)
    own.compute.update(config.compute)
    if config.distil.soft and all(config.train[name] is None for name in BUDGETS):
        config.train.tokens = DEMONSTRATION.tokens // 10
    else:
        own.train.update({name: config.train[name] for name in BUDGETS})
    config.teacher = str(run(own, workdir.parent / f"{workdir.name}-teacher"))
    return config


def _named_workdir(typed: str | os.PathLike[str]) -> Path:
    if re.match(r"(?!gs:)\w+://", os.fspath(typed)):
        raise UserError(f"--workdir={typed}: checkpoints can go only to a directory or a gs:// bucket.")
    return user_path(typed)


def default_workdir(config: Config) -> Path:
    if inherits_shape(config):
        return Path("runs", f"{config.name}-from-{short_name(config.teacher or config.init)}")
    label = "-".join(filter(None, ["demo" if is_demonstration(config) else "", config.size])) or "base"
    return Path("runs", f"{config.name}-{label}")


def _same_run(workdir: Workdir, config: Config, texts: Texts, teacher: Teacher | None) -> Record | None:
    """The record in `workdir` if it is of this very run. Another's is given up only if it saved nothing."""
    if not workdir.has_run():
        if workdir.saved_steps():
            raise UserError(f"{workdir.path} has checkpoints but no run.json; choose another --workdir.")
        return None
    record = workdir.record()
    changed = differences(record, resolve_again(config, record), texts)
    changed += init_differences(record, config)
    taught = record.data.get("teacher", {})
    if teacher and taught.get("fingerprint") != teacher.loaded.fingerprint:
        then = (
            f", then at @{taught['commit']}" if taught.get("commit") and is_hub_name(config.teacher) else ""
        )
        changed.append(f"the teacher's weights are not what they were ({config.teacher}{then})")
    if changed and workdir.saved_steps():
        more = f"; and {len(changed) - 4} more" if len(changed) > 4 else ""
        raise UserError(
            f"{workdir.path} holds a run with other settings: {'; '.join(changed[:4])}{more}.\n"
            "Resume it with the old ones, or choose another --workdir "
            f"(--config.init={workdir.path} starts from its weights)."
        )
    return None if changed else record


def _finish(hosts: Hosts, workdir: Workdir, config: Config, texts: Texts, teacher: Teacher | None) -> None:
    """Does whatever steps the run has not done yet."""
    record, done = _same_run(workdir, config, texts, teacher), max(workdir.saved_steps(), default=0)
    if record and done >= record.steps and hosts.agreed(hosts.is_first and _is_intact(workdir, done)):
        log.info(f"{workdir.path} has finished its {record.steps:,} steps already.")
        return
    with hosts.filling(cache_root()):
        setup = (
            _setup_again(workdir, record, config, texts, teacher)
            if record and done
            else setup_for(config).of(config, texts, teacher=teacher)
        )
        log.info(setup.data.describe())
    agreement.settle(hosts, setup)
    log.info(setup.describe())
    _say_what_is_measured(setup)
    with explain_out_of_memory(setup):
        if record and done:
            _resume(hosts, workdir, setup, record.steps)
        else:
            _begin(hosts, workdir, setup, config.seed, record.steps if record else None)


def _is_intact(workdir: Workdir, step: int) -> bool:
    try:
        verify(workdir.checkpoints / str(step), "weights")
    except DamagedCheckpoint:
        return False
    return True


def _say_what_is_measured(setup: Setup) -> None:
    cure = f"name {'other or more data' if setup.config.data.valid else 'some'} in --config.data.valid=FILE"
    if not setup.data.valid_rows:
        log.warning(
            f"data.train cannot spare {MIN_HELD_OUT} different examples, so all are trained on, no score is "
            f"given and the last checkpoint is used. For a score, {cure}."
        )
    elif setup.caveat:
        log.warning(
            f"held-out figures will be {setup.caveat}, and choose no checkpoint. For sound ones, {cure}."
        )


def _setup_again(
    workdir: Workdir, record: Record, config: Config, texts: Texts, teacher: Teacher | None
) -> Setup:
    start = LoadedModel(
        architecture=record.architecture, heads=record.heads, weights={}, tokenizer=workdir.tokenizer()
    )
    config = resolve_again(config, record)
    config.seed = record.init.get("seed", config.seed)
    setup = setup_for(config)(config, texts, start, Mesh(), teacher)
    setup.kept_attention = workdir.kernels().get(_kernel_conditions(setup), "")
    return setup


def _kernel_conditions(setup: Setup) -> str:
    """A kernel that was chosen under others says nothing about these."""
    return f"{setup.mesh.device.device_kind}, {np.dtype(setup.plain_compute.dtype).name}"


def _begin(hosts: Hosts, workdir: Workdir, setup: Setup, seed: int, steps: int | None) -> None:
    config, start = setup.config, setup.start
    if hosts.is_first and not is_remote(workdir.path):
        _check_room(workdir, setup)
    if config.init:
        _say_what_is_new(setup)
    elif setup.teacher:
        log.info(describe_inheritance(start, setup.teacher.loaded))
    carried = tensors_to_carry(start, set(setup.model_def.shapes))
    spent = budget.stopwatch()
    step, evaluate = fitted_step(setup, hosts.gather), _evaluation(setup)
    rows = setup.mesh.split_local(setup.data.batches.part(0, setup.mesh.local_rows))
    with ThreadPoolExecutor(1) as pool:  # The compiler leaves cores free for what else comes first.
        compiling = pool.submit(step.compile, rows)
        evaluate(None)  # This compiles the held-out corruption.
        state = step.start(setup.first_weights())
        compiling.result()
    start.weights.clear()  # The state has them now, and the first update reuses their memory.
    taught = {"teacher": measure_both(setup, state.weights)} if setup.teacher else {}
    record = Record(
        config=config.to_dict() | {"seed": seed},  # As it was typed.
        steps=steps or hosts.agreed(_count_steps(hosts, setup, step, state, spent)),
        architecture=start.architecture,
        heads=start.heads | setup.heads,
        data=setup.texts.fingerprints() | setup.data.sizes | taught,
        origin=start.origin,
        tokens_before=start.pretraining_tokens,
        init=init_record(config, setup.init_fingerprint, start.origin),
        unit="examples" if is_task(config) else "rows",
        uses_best=is_task(config) and config.checkpoint.keep_best and not setup.caveat,
        caveat=setup.caveat,
    )
    if hosts.is_first:
        workdir.begin(record, start.tokenizer, carried)
    epochs = record.steps * config.train.batch / setup.data.batches.rows_per_epoch
    log.info(
        f"Training for {record.steps:,} steps ({epochs:,.3g} epochs) at a peak rate of "
        f"{config.train.learning_rate:g}, in {workdir.path}."
    )
    _train(hosts, workdir, setup, step, evaluate, state, 0, record.steps)


def _resume(hosts: Hosts, workdir: Workdir, setup: Setup, steps: int) -> None:
    step, saved = fitted_step(setup, hosts.gather), workdir.saved_steps()
    done, state = workdir.first_intact(
        saved[::-1], lambda checkpoint: step.restored(functools.partial(_restore, hosts, checkpoint))
    )
    for damaged in saved[saved.index(done) + 1 :] if hosts.is_first else []:
        workdir.set_aside(damaged)
    hosts.wait()
    log.info(f"Resuming {workdir.path} after step {done:,} of {steps:,}.")
    _train(hosts, workdir, setup, step, _evaluation(setup), state, done, steps)


def _restore(hosts: Hosts, checkpoint: Path, item: str, like: Any) -> Any:
    """Damage that one host finds is raised on all."""

    def together(action: Callable[[], Any]) -> Any:
        try:
            result, cause = action(), ""
        except DamagedCheckpoint as error:
            result, cause = None, error.cause
        if cause := max(hosts.gather(cause)):
            raise DamagedCheckpoint(checkpoint, cause)
        return result

    together(lambda: verify(checkpoint, item) if hosts.is_first else None)
    return together(lambda: restore(checkpoint, item, like, verified=True))


def _evaluation(setup: Setup) -> Measure:
    if not setup.data.valid_rows:
        return lambda _: {}
    measure = setup.evaluation()
    if not isinstance(examples := setup.texts.valid, list):
        return measure
    return lambda weights: (metrics := measure(weights)) and metrics | {"examples": len(examples)}


def _train(
    hosts: Hosts,
    workdir: Workdir,
    setup: Setup,
    step: TrainStep,
    evaluate: Measure,
    state: TrainState,
    done: int,
    steps: int,
) -> None:
    config = setup.config
    if hosts.is_first and setup.mesh.device.platform != "cpu" and config.compute.attention != "plain":
        workdir.keep_kernel(_kernel_conditions(setup), setup.compute.attention)
    saves = Checkpoints(
        workdir.checkpoints, keep=config.checkpoint.keep, keep_best=config.checkpoint.keep_best
    )
    with saves, open_metrics(workdir, done, written=hosts.is_first) as metrics:
        loop = Loop(
            config=config,
            steps=steps,
            save_every=budget.steps_between_saves(config, steps),
            objective=setup.objective,
            step=step,
            batches=setup.batches(steps),
            evaluate=evaluate if setup.data.valid_rows else None,
            caveat=setup.caveat,
            metrics=metrics,
            checkpoints=saves,
            hosts=hosts,
            mesh=setup.mesh,
            utilisation=Utilisation(setup),
            profile=Profile(workdir.profiles, config.log.profile if hosts.is_first else 0, done, steps),
            workdir=workdir,
        )
        loop.run(state, done)


def _count_steps(
    hosts: Hosts, setup: Setup, step: TrainStep, state: TrainState, spent: Callable[[], float]
) -> int:
    config, data = setup.config, setup.data

    def measuring(steps: int) -> float:
        # A forward pass costs about a third of an update.
        evaluations = -(-steps // budget.steps_between_saves(config, steps)) + bool(config.init)
        return evaluations * data.valid_rows / config.train.batch / 3

    long_share = config.train.long_share if setup.long_batches else 0
    phases = [(data.batches, 1 - long_share), (setup.long_batches or data.batches, long_share)]
    return budget.count_steps(
        config,
        data.batches.rows_per_epoch,
        lambda seconds: budget.steps_by_the_clock(
            seconds, spent, step, state, phases, measuring, hosts.agreed
        ),
        data.sizes["tokens"],
    )


def _check_room(workdir: Workdir, setup: Setup) -> None:
    each, free = _BYTES_PER_WEIGHT * setup.parameters, shutil.disk_usage(workdir.path).free
    facts = f"a checkpoint takes {each / 1e6:,.0f} MB and {workdir.path} has {free / 1e6:,.0f} MB free"
    if free < each:
        raise UserError(f"{facts}; make room, or choose another --workdir.")
    # A new checkpoint is whole before an old one goes.
    if free < each * (held := setup.config.checkpoint.keep + setup.config.checkpoint.keep_best + 1):
        log.warning(f"{facts}; up to {held} are held at once (see checkpoint.keep).")


def _say_what_is_new(setup: Setup) -> None:
    had, trained = setup.start.heads.keys(), setup.heads.keys()
    parts = {
        "continuing": ["encoder", *sorted(had & trained)],
        "new": sorted(trained - had),
        "kept for export but not trained": sorted(had - trained),
    }
    listed = "; ".join(f"{what}: {', '.join(names)}" for what, names in parts.items() if names)
    log.info(f"From {setup.config.init}, {listed}.")
