"""The list of heads that an export keeps in its weight file's metadata.

A config names one class, so one head. The list is kept with the tensors because transformers copies unknown
config entries into every model fine-tuned from this one, where they would no longer be true.
"""

import dataclasses
import json
from collections.abc import Mapping

from mlm.errors import UserError
from mlm.models.architecture import HeadSpec

ASIDE = "mlm."
"""Begins the name of a tensor whose usual name is taken, or which has none."""

_KEY = "mlm"


@dataclasses.dataclass(frozen=True)
class Contents:
    placed: list[str]  # Heads under the family's own names, which the config describes.
    aside: dict[str, HeadSpec]  # Heads under our names.

    def to_metadata(self) -> dict[str, str]:
        return {_KEY: json.dumps(dataclasses.asdict(self))}

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str]) -> "Contents | None":
        if _KEY not in metadata:
            return None
        try:
            saved = json.loads(metadata[_KEY])
            return cls(
                list(saved["placed"]), {name: HeadSpec(**spec) for name, spec in saved["aside"].items()}
            )
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise UserError(f"the list of heads in the weight file cannot be read: {error}.") from error
