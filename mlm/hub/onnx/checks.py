"""How close a graph comes to the JAX model."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from mlm.hub.loaded_model import LoadedModel
from mlm.hub.onnx.session import IDS, MASK, TYPES, Session, padded
from mlm.models.model import ModelDef, Weights
from mlm.pipeline.framing import Framer
from mlm.pipeline.items import Item

SENTENCES = (
    "The ferry leaves the harbour at nine, unless there is fog.",
    "What a wonderful evening: the cast was superb and the music even better!",
    "I waited forty minutes for cold soup, and nobody apologised.",
    "Marie Curie moved from Warsaw to Paris in 1891.",
    "How do I reset the password of my account?",
    "Shares fell by 3.5% on Tuesday after the bank cut its forecast.",
    "The patient was given antibiotics and went home after three days.",
    "It is neither the best nor the worst novel of the year.",
    "A child in a red coat is feeding the ducks.",
    "The United Nations has offices in Geneva, Nairobi and Vienna.",
    "Plants turn sunlight, water and carbon dioxide into sugar.",
    "The battery died within a week, so I sent the phone back.",
    "Who wrote the first dictionary of the English language?",
    "Heavy rain is expected in the north, with sunny spells later on.",
    "The server returns an error whenever the file is larger than 2 GB.",
)
_LONGEST_PROBE = 160  # Beyond ModernBERT's window, and the distances that DeBERTa tells apart exactly.


class Gap(NamedTuple):
    absolute: float
    relative: float  # As a share of the text's largest output, where that is above 1.


def gap_to_jax(loaded: LoadedModel, sessions: dict[str, Session]) -> Gap:
    """The largest difference in batches of three, two and one, which are ever shorter."""
    framer = Framer(loaded.tokenizer, min(_LONGEST_PROBE, loaded.architecture.max_length))
    texts = [[" ".join(SENTENCES)], SENTENCES[:2], ["Yes."]]
    items, gaps = framer.frame_texts(texts), []
    for head, expected in _in_jax(loaded, list(sessions), items).items():
        for first in range(len(items)):
            for row, found in zip(expected[first:], sessions[head].batch(items[first:]), strict=True):
                gap = np.abs(row[: len(found)] - found).max()
                gaps.append((gap, gap / max(1, np.abs(found).max())))
    return Gap(*np.max(gaps, axis=0).tolist())


def _in_jax(loaded: LoadedModel, heads: list[str], items: Sequence[Item]) -> dict[str, np.ndarray]:
    model_def = ModelDef.of(loaded.architecture, loaded.heads)

    def outputs(weights: Weights, rows: dict[str, Array]) -> dict[str, Array]:
        model, tokens, mask = model_def.bind(weights), rows[IDS], rows[MASK]
        types = rows[TYPES] if loaded.architecture.token_types > 1 else None
        states = dict.fromkeys(heads, model.encoder(tokens, mask, types=types))
        if "masked_lm" in heads and "mask_decoder" in model.heads:
            everywhere = jax.lax.broadcasted_iota(tokens.dtype, tokens.shape, 1)
            states["masked_lm"] = model.at_masks(tokens, mask, everywhere, types=types)
        return {head: model.logits(head, states[head], mask) for head in heads}

    return jax.device_get(jax.jit(outputs)(loaded.weights, padded(items)))
