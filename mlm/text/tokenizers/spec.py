"""A tokenizer as plain data, in the layout of the `tokenizers` library's `tokenizer.json`.

Every kind and file format is brought into this one form, which is what gets hashed, saved and exported.
"""

import json
from collections.abc import Iterable
from typing import Any

from mlm.text.tokenizers.base import MASK

Spec = dict[str, Any]

WORD_MARK = "▁"
CONTROL_TOKENS = {"pad": "[PAD]", "unknown": "[UNK]", "start": "[CLS]", "end": "[SEP]", "mask": MASK}


def describe(component: Any) -> Spec | None:
    """The plain form of one of the library's normalizers, pre-tokenizers, decoders or post-processors."""
    return None if component is None else json.loads(component.__getstate__())


def assemble(model: Spec, *, normalizer: Any, pre_tokenizer: Any, decoder: Any) -> Spec:
    """A spec from a model and the library's components around it."""
    return {
        "version": "1.0",
        "added_tokens": [],
        "normalizer": describe(normalizer),
        "pre_tokenizer": describe(pre_tokenizer),
        "decoder": describe(decoder),
        "model": model,
    }


def wordpiece_model(vocabulary: dict[str, int], unknown: str) -> Spec:
    """BERT's WordPiece model over `vocabulary`."""
    return {
        "type": "WordPiece",
        "unk_token": unknown,
        "continuing_subword_prefix": "##",
        "max_input_chars_per_word": 100,
        "vocab": vocabulary,
    }


def steps(stage: Spec | None) -> list[Spec]:
    """The steps of one stage, with nested sequences laid flat."""
    if stage is None:
        return []
    if stage["type"] != "Sequence":
        return [stage]
    (members,) = (value for value in stage.values() if isinstance(value, list))
    return [step for member in members for step in steps(member)]


def has_step(stage: Spec | None, name: str) -> bool:
    """Whether a stage has a step of that type."""
    return any(step["type"] == name for step in steps(stage))


def with_steps(spec: Spec, stage: str, *, before: Iterable[Any] = (), after: Iterable[Any] = ()) -> Spec:
    """A copy of `spec` with further library components around those of its `stage`."""
    members = [*map(describe, before), *steps(spec.get(stage)), *map(describe, after)]
    return spec | {stage: {"type": "Sequence", stage.replace("_", "") + "s": members}}


def list_pieces(spec: Spec) -> list[str]:
    """The spelling of every id, in order."""
    vocabulary = spec["model"]["vocab"]
    if isinstance(vocabulary, dict):
        if sorted(vocabulary.values()) != list(range(len(vocabulary))):
            raise ValueError("its ids do not run from 0 without a gap")
        pieces = sorted(vocabulary, key=vocabulary.__getitem__)
    else:
        pieces = [piece for piece, _ in vocabulary]
    return pieces + [token["content"] for token in spec["added_tokens"] if token["id"] >= len(pieces)]


def added_token(token_id: int, content: str, *, special: bool, **options: bool) -> Spec:
    """A token that is looked for in the text before the rest is cut into pieces."""
    defaults = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": not special}
    return {"id": token_id, "content": content, **defaults, **options, "special": special}


def with_controls(spec: Spec, controls: Iterable[str], *, mask: str | None) -> Spec:
    """A copy of `spec` in which `controls` are special tokens; those that it lacks get the next free ids."""
    pieces = list_pieces(spec)
    tokens = {token["content"]: token for token in spec["added_tokens"]}
    for control in controls:
        if control not in tokens:
            if control not in pieces:
                pieces.append(control)
            tokens[control] = added_token(pieces.index(control), control, special=True)
        token = tokens[control]
        # A mask stands for a piece together with the space before it.
        tokens[control] = token | {"special": True, "lstrip": token["lstrip"] or control == mask}
    return spec | {"added_tokens": sorted(tokens.values(), key=lambda token: token["id"])}


def literal(text: str) -> str:
    r"""A pattern for exactly `text` in the library's dialect of regular expressions.

    >>> print(literal("a+"))
    \x{61}\x{2b}
    """
    return "".join(f"\\x{{{ord(character):x}}}" for character in text)
