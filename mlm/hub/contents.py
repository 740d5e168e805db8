"""The list of heads, and how they were trained, which an export keeps in its weight file's metadata.

A config names one class, so one head. The list is kept with the tensors because transformers copies unknown
config entries into every model fine-tuned from this one, where they would no longer be true.
"""

import dataclasses
import json
import re
from collections.abc import Mapping
from typing import Any

from mlm.errors import UserError
from mlm.models.architecture import USAGE, HeadSpec

ASIDE = "mlm."
"""Begins the name of a tensor whose usual name is taken, or which has none."""

_KEY = "mlm"


def usage_of(spec: HeadSpec) -> dict[str, Any]:
    """How a head is meant to be used, for which no config has an entry."""
    return {name: value for name, value in vars(spec).items() if name in USAGE}


@dataclasses.dataclass(frozen=True)
class LastRun:
    """What using a model needs to know about the run that last trained it."""

    heads: list[str]  # Any others were carried along, and no longer fit the encoder.
    length: int
    known_length: int  # Positions beyond it were never trained.
    settings: dict[str, str]  # Those of masking and the losses, as they would be typed.
    pretraining_tokens: int = 0  # Of this run and all before it; 0 unless the first of them was made here.

    def __post_init__(self) -> None:
        lengths_fit = all(isinstance(each, int) and each >= 8 for each in (self.length, self.known_length))
        typed = all(
            re.match(r"masking\.|loss\.", key) and isinstance(text, str)
            for key, text in self.settings.items()
        )
        counted = isinstance(self.pretraining_tokens, int) and self.pretraining_tokens >= 0
        if not (lengths_fit and typed and counted and isinstance(self.heads, list)):
            raise ValueError("its account of the last run is damaged")


@dataclasses.dataclass(frozen=True)
class Contents:
    placed: list[str]  # Heads under the family's own names, which the config describes.
    aside: dict[str, HeadSpec]  # Heads under our names.
    last_run: LastRun | None = None
    usage: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)  # Of the placed heads.

    def to_metadata(self) -> dict[str, str]:
        """Writes the list as safetensors metadata."""
        return {_KEY: json.dumps(dataclasses.asdict(self))}

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str]) -> "Contents | None":
        """Reads the list, or gives None for a file that mlm did not write."""
        if _KEY not in metadata:
            return None
        try:
            saved = json.loads(metadata[_KEY])
            aside = {name: HeadSpec(**spec) for name, spec in saved["aside"].items()}
            usage = {
                name: usage_of(HeadSpec(outputs=0, **options))
                for name, options in saved.get("usage", {}).items()
            }
            last_run = LastRun(**run) if (run := saved.get("last_run")) else None
            return cls(list(saved["placed"]), aside, last_run, usage)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise UserError(f"the list of heads in the weight file cannot be read: {error}.") from error
