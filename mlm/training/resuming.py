"""Decides whether a command continues the run in a work directory."""

import copy
import re
from typing import Any

from mlm.config import Config, default_config, flatten, inherits_shape, resolve, with_plain_start
from mlm.console import log
from mlm.errors import UserError
from mlm.hub.download import is_hub_name
from mlm.hub.load import load_model
from mlm.objectives.text_data import Texts
from mlm.workdir.directory import Record, Workdir

# These change neither the data nor, beyond rounding, the updates. The text is compared by content instead.
FREE = (
    *("checkpoint.", "log.", "compute.", "mesh.", "hosts."),
    *("name", "callbacks", "train.micro_batch", "data.train", "data.valid", "trust_code"),
)


def differences(record: Record, config: Config, texts: Texts) -> list[str]:
    """Names each thing that `config` and its text ask for and the recorded run did otherwise."""
    before, now = flatten(default_config()) | flatten(record.config), flatten(config)
    # A teacher's weights are compared, so a run can be pinned to the commit that it began with.
    if before["teacher"].partition("@")[0] == now["teacher"].partition("@")[0]:
        del now["teacher"]
    del now["init"]
    changed = [
        f"{key} was {_spell(before.get(key))} and is now {_spell(value)}"
        for key, value in now.items()
        if not is_free(key) and before.get(key) != (list(value) if isinstance(value, tuple) else value)
    ]
    for part, fingerprint in texts.fingerprints().items():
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


def init_record(config: Config, fingerprint: str, origin: dict[str, Any]) -> dict[str, Any]:
    """What a resumed run needs to know of `init`, and the seed that followed from it."""
    if not config.init:
        return {}
    on_hub = is_hub_name(config.init)
    return {
        "fingerprint": fingerprint,
        "seed": config.seed,
        "on_hub": on_hub,
        "hub_commit": origin.get("commit") if on_hub else None,
    }


def with_data_version(config: Config, workdir: Workdir) -> Config:
    """A run that an earlier release saved goes on under that release's rules for its data."""
    if workdir.has_run() and workdir.saved_steps() and workdir.record().config["data"].get("version") == 1:
        config = copy.deepcopy(config)
        config.data.version = 1
    return config


def resolve_again(config: Config, record: Record) -> Config:
    """With the open settings filled in as they were when the recorded run began."""
    if "start" not in record.config:  # It is from before `mlm_base.py` had Muon and an informed start.
        config = with_plain_start(config)
    elif "gain" not in record.config["start"]:  # Its table had the gain in it.
        config = copy.deepcopy(config)
        config.start.gain = 1.0
    return resolve(config, record.architecture if inherits_shape(config) else None, record.tokens_before)


def is_free(key: str) -> bool:
    return key in FREE or f"{key.partition('.')[0]}." in FREE


def _unpinned(init: str) -> str:
    return re.sub(r"(@.*|/checkpoints/\d+)?/*$", "", init, count=1)


def _spell(value: object) -> str:
    return "unset" if value is None or value == "" else str(value)
