"""How close a graph comes to the JAX model, and an int8 graph to a float one."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from mlm.console import Progress
from mlm.hub.onnx.session import IDS, MASK, TYPES, Session, padded
from mlm.hub.snapshot import Snapshot
from mlm.models.architecture import HeadSpec
from mlm.models.model import Blueprint, Weights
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
    "Thanks, that solved it.",
    "The battery died within a week, so I sent the phone back.",
    "Who wrote the first dictionary of the English language?",
    "Heavy rain is expected in the north, with sunny spells later on.",
    "The visitors scored twice in the last ten minutes and won the cup.",
    "Please find the signed contract attached to this message.",
    "Slow at first, the story grows into something warm and funny.",
    "The court ruled that the tenant need not pay for the repairs.",
    "Whisk the eggs, add the flour and let the batter rest for an hour.",
    "The server returns an error whenever the file is larger than 2 GB.",
    "Two men are repairing a bicycle at the side of the road.",
    "Mount Kilimanjaro, in Tanzania, is the highest mountain in Africa.",
    "A dull plot, wooden acting and not a single good joke.",
)
_LONGEST_PROBE = 160  # Beyond ModernBERT's window, and the distances that DeBERTa tells apart exactly.
_MASK_EVERY = 5
_TEXTS_AT_ONCE = 128


class Gap(NamedTuple):
    absolute: float
    relative: float  # As a share of the text's largest output, where that is above 1.


def gap_to_jax(snapshot: Snapshot, sessions: dict[str, Session]) -> Gap:
    """The largest difference in batches of three, two and one, which are ever shorter."""
    framer = Framer(snapshot.tokenizer, min(_LONGEST_PROBE, snapshot.architecture.max_length))
    texts = [[" ".join(SENTENCES)], SENTENCES[:2], ["Yes."]]
    items, gaps = framer.frame_texts(texts), []
    for head, expected in _in_jax(snapshot, list(sessions), items).items():
        for first in range(len(items)):
            for row, found in zip(expected[first:], sessions[head].batch(items[first:]), strict=True):
                gap = np.abs(row[: len(found)] - found).max()
                gaps.append((gap, gap / max(1, np.abs(found).max())))
    return Gap(*np.max(gaps, axis=0).tolist())


def _in_jax(snapshot: Snapshot, heads: list[str], items: Sequence[Item]) -> dict[str, np.ndarray]:
    blueprint = Blueprint.of(snapshot.architecture, snapshot.heads)

    def outputs(weights: Weights, rows: dict[str, Array]) -> dict[str, Array]:
        model, tokens, mask = blueprint.bind(weights), rows[IDS], rows[MASK]
        types = rows[TYPES] if snapshot.architecture.token_types > 1 else None
        states = dict.fromkeys(heads, model.encoder(tokens, mask, types=types))
        if "masked_lm" in heads and "mask_decoder" in model.heads:
            everywhere = jax.lax.broadcasted_iota(tokens.dtype, tokens.shape, 1)
            states["masked_lm"] = model.at_masks(tokens, mask, everywhere, types=types)
        return {head: model.logits(head, states[head], mask) for head in heads}

    return jax.device_get(jax.jit(outputs)(snapshot.weights, padded(items)))


def usual_inputs(head: str, spec: HeadSpec) -> Sequence[Sequence[str]]:
    return list(itertools.pairwise(SENTENCES)) if spec.pair or head == "answer" else [[s] for s in SENTENCES]


def agreement(
    snapshot: Snapshot, head: str, exact: Session, rounded: Session, inputs: Sequence[Sequence[str]]
) -> tuple[float, str]:
    """How far `rounded` agrees with `exact` on texts or pairs: as a figure up to 1, and in words."""
    spec = snapshot.heads[head]
    framer = Framer(snapshot.tokenizer, spec.length or min(snapshot.known_length, 512))
    items = framer.frame_texts(inputs, spec.prefix)
    mask_id = snapshot.tokenizer.special.mask if head == "masked_lm" else None
    blanks = slice(1, None, _MASK_EVERY)
    if mask_id is not None:  # Copying a token that it can see would be too easy.
        for item in items:
            item.tokens[:-1][blanks] = mask_id

    def decide(output: np.ndarray) -> np.ndarray:
        if head == "embed" or (head == "classify" and spec.outputs == 1 and not spec.multi_label):
            return output[None]
        if head == "answer":
            return output.argmax(axis=0)
        if head == "replaced" or spec.multi_label:
            return output.ravel() > 0
        return np.atleast_1d((output if mask_id is None else output[:-1][blanks]).argmax(axis=-1))

    sides: tuple[list[np.ndarray], ...] = [], []
    with Progress("Comparing", len(items), unit="texts") as progress:
        for start in range(0, len(items), _TEXTS_AT_ONCE):
            some = items[start : start + _TEXTS_AT_ONCE]
            for side, session in zip(sides, (exact, rounded), strict=True):
                side.extend(decide(output) for _, output in session.stream(some))
            progress.update(start + len(some))
    return _summary(head, *map(np.concatenate, sides))


def _summary(head: str, before: np.ndarray, after: np.ndarray) -> tuple[float, str]:
    if head == "embed":
        norms = np.linalg.norm(before, axis=1) * np.linalg.norm(after, axis=1)
        cosines = (before * after).sum(axis=1) / np.maximum(norms, 1e-24)
        return (
            cosines.mean(),
            f"the cosine is {cosines.mean():.4f} on average, and {cosines.min():.4f} at worst",
        )
    if before.dtype.kind == "f":
        moved, spread = np.abs(before - after).mean(), before.std()
        words = f"a score moves by {moved:.3g} on average, beside a standard deviation of {spread:.3g}"
        return 1 - moved / (spread or np.inf), words
    what = {"masked_lm": "top guesses", "answer": "starts and ends", "replaced": "verdicts"}.get(
        head, "labels"
    )
    share = (before == after).mean()
    return share, f"{share:.1%} of {len(before):,} {what} are the same"
