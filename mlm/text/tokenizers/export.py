"""Writing a tokenizer for transformers."""

import json
from collections.abc import Mapping
from pathlib import Path

from tokenizers import processors

from mlm import files
from mlm.text.tokenizers.spec import Spec, describe, has_step

# What transformers calls each role. The first name that a directory sets is the one that is read.
ROLE_KEYS = {
    "pad": ("pad_token",),
    "unknown": ("unk_token",),
    "start": ("cls_token", "bos_token"),
    "end": ("sep_token", "eos_token"),
    "mask": ("mask_token",),
}


def write_files(
    directory: Path, spec: Spec, roles: Mapping[str, str], separators: int, max_length: int, token_types: bool
) -> None:
    """Writes tokenizer.json and tokenizer_config.json."""
    framing = _framing(spec, roles, separators, second_type=int(token_types))
    spec = spec | {"truncation": None, "padding": None, "post_processor": describe(framing)}
    with files.atomically(directory / "tokenizer.json") as draft:
        draft.write_text(json.dumps(spec, ensure_ascii=False), encoding="utf-8")
    controls = [token["content"] for token in spec["added_tokens"] if token["special"]]
    settings = {
        # The one class that runs tokenizer.json as written. A family's own class rebuilds it in its own way.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": max_length,
        "model_input_names": ["input_ids", *["token_type_ids"] * token_types, "attention_mask"],
        "clean_up_tokenization_spaces": False,
        **dict.fromkeys(ROLE_KEYS["start"]),
        **{key: token for role, token in roles.items() for key in ROLE_KEYS[role]},
        "additional_special_tokens": [token for token in controls if token not in roles.values()],
    }
    files.write_json(directory / "tokenizer_config.json", settings)


def _framing(
    spec: Spec, roles: Mapping[str, str], separators: int, second_type: int
) -> processors.PostProcessor:
    start, end = [roles["start"]] if "start" in roles else [], roles["end"]
    ids = {token["content"]: token["id"] for token in spec["added_tokens"]}
    template = processors.TemplateProcessing(
        single=[*start, "$A", end],
        pair=[*start, "$A", *[end] * separators, f"$B:{second_type}", f"{end}:{second_type}"],
        special_tokens=[(token, ids[token]) for token in {*start, end}],
    )
    if has_step(spec.get("pre_tokenizer"), "ByteLevel"):
        return processors.Sequence(
            [processors.ByteLevel(add_prefix_space=False, trim_offsets=True), template]
        )
    return template
