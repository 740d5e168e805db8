"""Decides whether a command continues the run in a work directory."""

import copy

from mlm.config import Config, default_config, flatten, inherits_shape, resolve, with_plain_start
from mlm.training.data import Texts
from mlm.workdir.directory import Record

# These change neither the data nor, beyond rounding, the updates. The text is compared by content instead.
FREE = (
    *("checkpoint.", "log.", "compute.", "mesh.", "hosts."),
    *("name", "train.micro_batch", "data.train", "data.valid"),
)


def differences(record: Record, config: Config, texts: Texts) -> list[str]:
    """Names each thing that `config` and its text ask for and the recorded run did otherwise."""
    before, now = flatten(default_config()) | flatten(record.config), flatten(config)
    # A teacher's weights are compared, so a run can be pinned to the commit that it began with.
    if before["teacher"].partition("@")[0] == now["teacher"].partition("@")[0]:
        del now["teacher"]
    changed = [
        f"{key} was {_spell(before.get(key))} and is now {_spell(value)}"
        for key, value in now.items()
        if not is_free(key) and before.get(key) != (list(value) if isinstance(value, tuple) else value)
    ]
    for part, fingerprint in texts.fingerprints().items():
        if record.data[part] != fingerprint:
            changed.append(f"the text of data.{part} is not what it was ({_spell(before[f'data.{part}'])})")
    return changed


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


def _spell(value: object) -> str:
    return "unset" if value is None or value == "" else str(value)
