"""A model at rest, whatever it was loaded from."""

import dataclasses
from typing import Any

import numpy as np

from mlm.models.architecture import Architecture, HeadSpec
from mlm.models.model import Weights
from mlm.text.tokenizers import Tokenizer


@dataclasses.dataclass(frozen=True, kw_only=True)
class Snapshot:
    architecture: Architecture
    heads: dict[str, HeadSpec]  # Only heads that have trained weights.
    weights: Weights  # Float32, with exactly the names and shapes of `Blueprint.of(architecture, heads)`.
    tokenizer: Tokenizer
    unused: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    """Imported tensors that have no place in the model, under their own names, kept for export."""
    origin: dict[str, Any] = dataclasses.field(default_factory=dict)
    """JSON about the imported checkpoint that this descends from, for export; empty if trained here."""
    history: dict[str, Any] = dataclasses.field(default_factory=dict)
    """JSON about the run that made it: its `config`, `step`, `steps`, `data` sizes and last `metrics`."""
