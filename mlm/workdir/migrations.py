"""Brings the records of earlier formats up to date, in memory. The files stay as they are."""

import copy
from collections.abc import Mapping
from typing import Any

from mlm.config import Config
from mlm.console import log

_HEADS_OF_TASKS = {"text_to_text": "generate", "clip_text": "embed"} | {
    name: name for name in ("classify", "tag", "answer", "embed")
}
_MLM_FAST_THEN = {"name": "mlm_fast", "masking.valid_rate": 0.15, "optimizer.iterations": 3}
_MLM_FAST_SINCE = {"loss.duplicates": 1.0, "data.sentences": 0.6, "masking.final_rate": 0.2}
_READING = ("column", "pair_column", "label_column", "negative_column", "label_kind", "labels")


def from_format_1(run: dict[str, Any], config: dict[str, Any]) -> None:
    """Changes the contents of `run.json` and `config.json` in place."""
    data, head = config["data"], _HEADS_OF_TASKS.get(config["objective"])
    data["version"] = 1  # It goes on with the files, the hold-out and the order that it began with.
    # Only the heads that may have no weights need naming: the others show in the checkpoint.
    run["trained"] = [head] if head else ["generate"] * (config["objective"] == "span_corruption")
    if head:
        run |= {"unit": "examples", "uses_best": config["checkpoint"]["keep_best"]}
        chosen = [
            (key, data[key]) for key in _READING if data[key] and (key, data[key]) != ("label_kind", "auto")
        ]
        run["heads"][head]["reading"] = chosen


def with_earlier_defaults(config: Config, recorded: Mapping[str, Any]) -> Config:
    """A copy of `config`, without what its recipe has gained since the flat settings were `recorded`."""
    config, then = copy.deepcopy(config), _earlier_defaults(config, recorded)
    if kept := [f"{key}={value}" for key, value in then.items() if config[key] != value]:
        log.info(f"This run is older than its recipe's defaults, and keeps {', '.join(kept)}.")
    config.update_from_flattened_dict(then)
    return config


def _earlier_defaults(config: Config, recorded: Mapping[str, Any]) -> dict[str, Any]:
    """A record's age shows in the settings that it lacks, and its recipe in those that it has."""
    then: dict[str, Any] = {}
    if "start.random" not in recorded and recorded.get("model.learned_positions"):
        then |= {key: value for key, value in recorded.items() if key.startswith("start.")}
        then["start.random"] = False
    if "loss.duplicates" in recorded:
        return then
    # A config that builds on a recipe may have any name, and only some of its settings.
    if any(recorded.get(key) == value for key, value in _MLM_FAST_THEN.items()):
        then |= {key: recorded.get(key, 0.0) for key, now in _MLM_FAST_SINCE.items() if config[key] == now}
    if recorded.get("teacher") and recorded.get("distil.soft_everywhere"):
        then["distil.soft_everywhere"] = True
    return then
