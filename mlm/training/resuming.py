"""Decides whether a command continues the run in a work directory, and picks that run up."""

import dataclasses
import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mlm.config import BUDGETS, Config, default_config, flatten, inherits_shape, resolve
from mlm.console import log
from mlm.errors import UserError, some
from mlm.hub.download import is_hub_name
from mlm.hub.load import load_model
from mlm.hub.loaded_model import LoadedModel
from mlm.objectives.dataset import DataSource
from mlm.runtime.hosts import Hosts
from mlm.training.experiment import Maker
from mlm.training.init import Start
from mlm.training.sizing import as_recorded
from mlm.training.step import TrainState, TrainStep
from mlm.workdir.checkpoints import restore
from mlm.workdir.checksums import DamagedCheckpoint, verify
from mlm.workdir.directory import Record, Workdir
from mlm.workdir.migrations import with_earlier_defaults

# These change neither the data nor, beyond rounding, the updates. The text is compared by content instead.
FREE = (
    *("checkpoint.", "log.", "compute.", "mesh.", "hosts."),
    *("name", "callbacks", "train.micro_batch", "data.train", "data.valid", "trust_code"),
)


def check_shared(hosts: Hosts, workdir: Workdir) -> None:
    """Refuses hosts that see different work directories. They would hang, or resume from different steps."""
    if not all(shared := hosts.sharing(workdir.path)):
        raise UserError(
            f"host {shared.index(False)} does not see the work directory of host 0; give all the same "
            "--workdir, on a shared file system or in a gs:// bucket."
        )
    facts = {
        "the newest checkpoint": max(workdir.saved_steps(), default="none"),
        "run.json": workdir.has_run(),
    }
    hosts.check_same(facts, "wait until the file system shows all hosts the same, and start again.")


def same_run(
    workdir: Workdir, config: Config, maker: Maker, source: DataSource, extend: bool
) -> tuple[Record | None, bool]:
    """The record in `workdir` if it is of this very run, and whether the command gives it a new budget.

    Another run's record is given up only if that saved nothing.
    """
    saved = workdir.saved_steps()
    if extend and not saved:
        raise UserError(f"--extend goes on from a finished run, and {workdir.path} has none; see --workdir.")
    if not workdir.has_run():
        if saved:
            raise UserError(f"{workdir.path} has checkpoints but no run.json; choose another --workdir.")
        return None, False
    record = workdir.record()
    changed = differences(record, resolve_again(config, record), source)
    changed += init_differences(record, config) + maker.changes_since(record)
    if not (changed and any(saved)):  # Checkpoint 0 is only a copy of `init`.
        return None if changed else record, False
    others = [each for each in changed if not each.startswith(tuple(f"train.{name} " for name in BUDGETS))]
    is_finished = saved[-1] in (record.steps, *record.extended_from)
    if extend and "cross_validation" in record.data:
        raise UserError(
            f"{workdir.path} was cross-validated and calibrated for its budget; choose another --workdir."
        )
    if extend and is_finished and not others:
        return record, True
    changed = others if extend and others else changed
    first = "" if is_finished else "finish it with the old budget, and then "
    longer = "" if others else f" To train it for longer, {first}add --extend."
    raise UserError(
        f"{workdir.path} holds a run with other settings: {some(changed, separator='; ')}.\n"
        "Resume it with the old ones, or choose another --workdir "
        f"(--config.init={workdir.path} starts from its weights).{longer}"
    )


def differences(record: Record, config: Config, source: DataSource) -> list[str]:
    """Names each thing that `config` and its text ask for and the recorded run did otherwise."""
    before, now = flatten(default_config()) | flatten(record.config), flatten(config)
    before["task.few_shot"] = None if now["task.few_shot"] is None else bool(before["task.few_shot"])
    # A teacher's weights are compared, so a run can be pinned to the commit that it began with.
    if before["teacher"].partition("@")[0] == now["teacher"].partition("@")[0]:
        del now["teacher"]
    del now["init"]
    changed = [
        f"{key} was {_spell(before.get(key))} and is now {_spell(value)}"
        for key, value in now.items()
        if not is_free(key) and before.get(key) != (list(value) if isinstance(value, tuple) else value)
    ]
    for part, fingerprint in source.fingerprints().items():
        if record.data[part] != fingerprint:
            changed.append(f"the text of data.{part} is not what it was ({_spell(before[f'data.{part}'])})")
    return changed


def init_differences(record: Record, config: Config) -> list[str]:
    """As `differences`, for `init`, which may be pinned to a commit or a step: its weights are compared.

    A run has its own copy of them, so it also goes on when they are gone.
    """
    then, now = record.config["init"], config.init
    renamed = [f"init was {_spell(then)} and is now {_spell(now)}"] * (then != now)
    if not record.init or _unpinned(then) != _unpinned(now):
        return renamed
    commit = record.init.get("hub_commit")
    try:
        if is_hub_name(now) and not record.init["on_hub"]:  # A path that is gone may read like a hub name.
            raise UserError("it is gone.")
        fingerprint = load_model(now, on_host=True).fingerprint
    except UserError as error:
        log.info(f"init={now} cannot be compared with what the run began from: {error}")
        return renamed
    if fingerprint == record.init["fingerprint"]:
        return []
    return [f"the weights of init are not what they were ({then}{f', then at @{commit}' if commit else ''})"]


def as_it_began(config: Config, workdir: Workdir) -> Config:
    """A run that an earlier release saved goes on under that release's rules and defaults."""
    if not (workdir.has_run() and workdir.saved_steps()):
        return config
    recorded = flatten(workdir.record().config)
    config = with_earlier_defaults(config, recorded)
    # This choice needs `init`, which may be gone.
    if config.task.few_shot is None and recorded["objective"] == "classify":
        config.task.few_shot = bool(recorded.get("task.few_shot"))
    if recorded.get("data.version") == 1:
        config.data.version = 1
    return config


def resolve_again(config: Config, record: Record) -> Config:
    """With the open settings filled in as they were when the recorded run began."""
    pretrained = record.architecture if inherits_shape(config) else None
    return resolve(config if pretrained else as_recorded(config, record), pretrained, record.tokens_before)


def has_finished(hosts: Hosts, workdir: Workdir, record: Record) -> bool:
    """Whether the run's last checkpoint is there, and intact."""
    if (done := max(workdir.saved_steps(), default=0)) < record.steps:
        return False
    try:
        _verify(hosts, workdir.checkpoints / str(done), "weights")
    except DamagedCheckpoint:
        return False
    return True


def recorded_start(workdir: Workdir, record: Record, config: Config) -> Start:
    """As `starting_model`, but as the run recorded it, and without weights."""
    config, tokenizer = resolve_again(config, record), workdir.tokenizer()
    config.seed = record.init.get("seed", config.seed)
    model = LoadedModel(
        architecture=record.architecture, heads=dict(record.heads), weights={}, tokenizer=tokenizer
    )
    return Start(config, model, record.init)


def restore_newest(hosts: Hosts, workdir: Workdir, step: TrainStep) -> tuple[int, TrainState]:
    """The newest intact checkpoint and its step. Any damaged ones after it are set aside."""

    def read(checkpoint: Path, item: str, like: Any) -> Any:
        _verify(hosts, checkpoint, item)
        return _together(hosts, checkpoint, lambda: restore(checkpoint, item, like, verified=True))

    saved = workdir.saved_steps()
    done, state = workdir.first_intact(saved[::-1], lambda path: step.restored(functools.partial(read, path)))
    for damaged in saved[saved.index(done) + 1 :] if hosts.is_first else []:
        workdir.set_aside(damaged)
    hosts.wait()
    return done, state


def _verify(hosts: Hosts, checkpoint: Path, item: str) -> None:
    _together(hosts, checkpoint, lambda: verify(checkpoint, item) if hosts.is_first else None)


def _together(hosts: Hosts, checkpoint: Path, action: Callable[[], Any]) -> Any:
    """Damage that one host finds is raised on all."""
    try:
        result, cause = action(), ""
    except DamagedCheckpoint as error:
        result, cause = None, error.cause
    if cause := max(hosts.gather(cause)):
        raise DamagedCheckpoint(checkpoint, cause)
    return result


def extended(hosts: Hosts, workdir: Workdir, record: Record, config: Config, steps: int) -> Record:
    """Records the new budget of a finished run, which is the whole of it and comes to so many `steps`."""
    done = max(workdir.saved_steps())
    if done not in (ends := {*record.extended_from, record.steps}):
        raise UserError(f"{workdir.path} has lost its last checkpoint; finish it with the old budget first.")
    if steps <= done:
        raise UserError(f"the new budget is {steps:,} steps in all, and {done:,} are done; raise it.")
    train = record.config["train"] | {name: config.train[name] for name in BUDGETS}
    ended = sorted(end for end in ends if end <= done)
    record = dataclasses.replace(
        record, config=record.config | {"train": train}, steps=steps, extended_from=ended
    )
    hosts.wait()
    if hosts.is_first:
        workdir.rewrite(record)
    return record


def is_free(key: str) -> bool:
    """Whether a setting may change when a run is resumed."""
    return key in FREE or f"{key.partition('.')[0]}." in FREE


def _unpinned(init: str) -> str:
    return re.sub(r"(@.*|/checkpoints/\d+)?/*$", "", init, count=1)


def _spell(value: object) -> str:
    return "unset" if value is None or value == "" else str(value)
