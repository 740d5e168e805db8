"""Brings the records of earlier formats up to date, in memory. The files stay as they are."""

import copy
from collections.abc import Mapping
from typing import Any

from mlm.config import Config

_HEADS_OF_TASKS = {"text_to_text": "generate", "clip_text": "embed"} | {
    name: name for name in ("classify", "tag", "answer", "embed")
}
_OF_MLM_FAST = {"loss.duplicates": 1.0, "data.sentences": 0.6, "masking.final_rate": 0.2}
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
    """A copy of `config`, without what its recipe has gained since the flat settings were `recorded`.

    Each gain came with a new setting, which the older records lack.
    """
    config = copy.deepcopy(config)
    if "start.random" not in recorded and recorded.get("model.learned_positions"):
        start = {key: value for key, value in recorded.items() if key.startswith("start.")}
        config.update_from_flattened_dict(start | {"start.random": False})
    if recorded and "loss.duplicates" not in recorded:
        # By value, since a config that builds on `mlm_fast` may have any name, and only some of these.
        then = {key: recorded.get(key, 0.0) for key, value in _OF_MLM_FAST.items() if config[key] == value}
        config.update_from_flattened_dict(then)
    return config
