"""The whole job, from the top down: config, data, model, optimiser, loop."""

import contextlib
import functools
import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mlm.config import TASK_LENGTHS, Config, flatten, inherits_shape, is_demonstration
from mlm.config.checks import check, check_plugins
from mlm.config.sizes import AUTO
from mlm.config.trust import trusts_its_configs
from mlm.console import log
from mlm.distillation.teacher import needs_small_teacher, small_teacher
from mlm.errors import UserError
from mlm.files import cache_root, is_remote, user_path
from mlm.hub.download import short_name
from mlm.hub.load import tensors_to_carry
from mlm.objectives.dataset import DataSource
from mlm.objectives.evaluation import Measure
from mlm.runtime.cluster import Cluster
from mlm.runtime.devices import check_accelerator
from mlm.runtime.hosts import Hosts, joined
from mlm.runtime.mesh import Mesh
from mlm.tasks.held_out import MIN_HELD_OUT
from mlm.training import budget, resuming, sizing
from mlm.training.costs.footprint import explain_out_of_memory, fit_to_memory
from mlm.training.experiment import Experiment, Maker, find_maker, kernel_conditions
from mlm.training.init import describe_start, starting_model
from mlm.training.loop import Loop, train_on_trial
from mlm.training.step import TrainState, TrainStep
from mlm.workdir.directory import Record, Workdir
from mlm.workdir.summary import sum_up

_BYTES_PER_WEIGHT = 12  # Float32, with Adam's two moments.
_OWN_TO_A_HOST = ("hosts.index", "hosts.coordinator", "data.train", "data.valid")  # Text goes by its content.


@trusts_its_configs
def run(config: Config, workdir: str | os.PathLike[str] | None = None, *, extend: bool = False) -> Path:
    """Trains to the end of the budget and returns the work directory, by default one under `runs/`."""
    check(config)
    check_plugins(config)
    directory = Workdir(_named_workdir(workdir) if workdir else default_workdir(config, extend))
    if needs_small_teacher(config):
        teacher, config = small_teacher(config)
        config.teacher = str(run(teacher, directory.path.parent / f"{directory.path.name}-teacher"))
    with joined(Cluster(**config.hosts)) as hosts:
        check_accelerator()
        config = resuming.as_it_began(config, directory)
        settings = {key: str(value) for key, value in flatten(config).items() if key not in _OWN_TO_A_HOST}
        hosts.check_same(settings, "give every host the same config and flags.")
        config, maker = find_maker(config)
        source = maker.read_data(config)
        digests = {f"the digest of data.{part}": digest for part, digest in source.fingerprints().items()}
        hosts.check_same(digests, "give every host the same text.")
        with directory.locked() if hosts.is_first else contextlib.nullcontext():
            resuming.check_shared(hosts, directory)
            _train(config, maker, source, directory, hosts, extend)
            if hosts.is_first:
                sum_up(directory)
    return directory.path


def _train(
    config: Config, maker: Maker, source: DataSource, workdir: Workdir, hosts: Hosts, extend: bool
) -> None:
    """Does whatever steps the run has not done yet."""
    record, extends = resuming.same_run(workdir, config, maker, source, extend)
    done, seed = max(workdir.saved_steps(), default=0), config.seed
    if record and not extends and resuming.has_finished(hosts, workdir, record):
        log.info(f"{workdir.path} has finished its {record.steps:,} steps already.")
        return

    # The model, the objective and the data.
    if not done and sizing.is_auto(config, source):
        record = None  # Its steps may be those of another size.
    if not record:
        config = sizing.with_size(config, source, Mesh(), hosts.agreed)
        sizing.warn_of_weeks(config, source, Mesh())
    with hosts.filling(cache_root()):
        if record and done:
            config, start, init = resuming.recorded_start(workdir, record, config)
        else:
            config, start, init = starting_model(config, maker, source, Mesh())
    digest = {"the tokenizer's digest": hosts.count > 1 and start.tokenizer.fingerprint}
    hosts.check_same(digest, "name one with tokenizer.path, or let the hosts share MLM_CACHE.")
    kernels = workdir.kernels() if done else {}
    experiment = Experiment.build(config, maker, source, start, Mesh(), hosts, kernels)
    _describe(experiment)

    with explain_out_of_memory(experiment):
        # The step with its optimiser, and their state.
        spent = budget.stopwatch()
        experiment, step = fit_to_memory(experiment, hosts.gather)
        evaluate = experiment.evaluator()
        if record and done:
            done, state = resuming.restore_newest(hosts, workdir, step)
            if extends:
                total = budget.settle(experiment, step, state, hosts, spent)
                record = resuming.extended(hosts, workdir, record, config, total)
            log.info(f"Resuming {workdir.path} after step {done:,} of {record.steps:,}.")
        else:
            steps = record.steps if record else None
            facts = {"config": config.to_dict() | {"seed": seed}, "data": source.fingerprints(), "init": init}
            record, state = _begin(experiment, step, evaluate, workdir, hosts, spent, steps, facts)
        device, compute = experiment.mesh.device, experiment.compute
        if hosts.is_first and device.platform != "cpu" and config.compute.attention != "plain":
            workdir.keep_kernel(kernel_conditions(device, compute), compute.attention)

        Loop(experiment, step, evaluate, record, workdir, hosts, done).run(state)


def _begin(
    experiment: Experiment,
    step: TrainStep,
    evaluate: Measure | None,
    workdir: Workdir,
    hosts: Hosts,
    spent: Callable[[], float],
    steps: int | None,
    facts: dict[str, Any],
) -> tuple[Record, TrainState]:
    """Makes the first state, settles the budget unless its `steps` are known, and records the run."""
    config, start, data, mesh = experiment.config, experiment.start, experiment.data, experiment.mesh
    if hosts.is_first and not is_remote(workdir.path):
        _check_room(workdir, experiment)
    if config.init:
        log.info(describe_start(config, start, experiment.heads))
    carried = tensors_to_carry(start, set(experiment.model_def.shapes))
    step.compile_in_background(mesh.split_local(data.batches.part(0, mesh.local_rows)))
    state = step.start(experiment.first_weights())
    start.weights.clear()  # The state has them now, and the first update reuses their memory.
    if evaluate:
        evaluate(None)  # This compiles the held-out corruption, which a budget of minutes must count.
    own = experiment.objective.facts(data, experiment.model_def, state.weights, mesh, experiment.micro_batch)
    steps = steps or budget.settle(experiment, step, state, hosts, spent)
    train = functools.partial(train_on_trial, experiment, step, steps)
    weights, rehearsed = experiment.objective.rehearse(data, experiment.model_def, mesh, state.weights, train)
    state = state._replace(weights=weights)
    record = Record(
        **facts | {"data": facts["data"] | data.sizes | own | rehearsed},
        steps=steps,
        architecture=start.architecture,
        heads=start.heads | experiment.heads,
        trained=sorted(experiment.heads),
        origin=start.origin,
        tokens_before=start.pretraining_tokens,
        unit=data.unit,
        uses_best=data.uses_best and config.checkpoint.keep_best and not data.caveat,
        caveat=data.caveat,
    )
    if hosts.is_first:
        workdir.begin(record, start.tokenizer, carried)
    log.info(
        f"Training for {record.steps:,} steps ({record.steps / data.steps_per_epoch:,.3g} epochs) at a peak "
        f"rate of {config.train.learning_rate:g}, in {workdir.path}."
    )
    return record, state


def _describe(experiment: Experiment) -> None:
    data = experiment.data
    log.info(f"{data.describe()}\n{experiment.describe()}")
    which = "other or more data" if experiment.config.data.valid else "some"
    cure = f"name {which} in --config.data.valid=FILE"
    if not (data.valid_rows or data.folds):
        log.warning(
            f"data.train cannot spare {MIN_HELD_OUT} different examples, so all are trained on, no score is "
            f"given and the last checkpoint is used. For a score, {cure}."
        )
    elif data.caveat:
        log.warning(
            f"held-out figures will be {data.caveat}, and choose no checkpoint. For sound ones, {cure}."
        )


def _named_workdir(typed: str | os.PathLike[str]) -> Path:
    if re.match(r"(?!gs:)\w+://", os.fspath(typed)):
        raise UserError(f"--workdir={typed}: checkpoints can go only to a directory or a gs:// bucket.")
    return user_path(typed)


def default_workdir(config: Config, extend: bool = False) -> Path:
    """Where a run is kept if `--workdir` does not say."""
    if inherits_shape(config):
        return Path("runs", f"{config.name}-from-{short_name(config.teacher or config.init)}")
    label = "-".join(filter(None, ["demo" if is_demonstration(config) else "", config.size]))
    if label:
        return Path("runs", f"{config.name}-{label}")
    # Minutes imply `auto`. But a run of `base` may have begun with them, and `extend` may change the budget.
    auto, base = (Workdir(Path("runs", f"{config.name}-{size}")) for size in (AUTO, "base"))
    by_minutes = config.train.minutes and config.objective not in TASK_LENGTHS
    if (by_minutes or extend) and auto.has_run():
        return auto.path
    goes_on = by_minutes and base.saved_steps() and (extend or base.record().config["train"]["minutes"])
    return auto.path if by_minutes and not goes_on else base.path


def _check_room(workdir: Workdir, experiment: Experiment) -> None:
    settings = experiment.config.checkpoint
    each, free = _BYTES_PER_WEIGHT * experiment.model_def.parameters, shutil.disk_usage(workdir.path).free
    facts = f"a checkpoint takes {each / 1e6:,.0f} MB and {workdir.path} has {free / 1e6:,.0f} MB free"
    if free < each:
        raise UserError(f"{facts}; make room, or choose another --workdir.")
    # A new checkpoint is whole before an old one goes.
    if free < each * (held := settings.keep + settings.keep_best + 1):
        log.warning(f"{facts}; up to {held} are held at once (see checkpoint.keep).")
