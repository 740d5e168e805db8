"""Brings the records of earlier formats up to date, in memory. The files stay as they are."""

from typing import Any

_HEADS_OF_TASKS = {"text_to_text": "generate", "clip_text": "embed"} | {
    name: name for name in ("classify", "tag", "answer", "embed")
}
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
