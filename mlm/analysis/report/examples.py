"""Held-out rows as the objective corrupts them, with what the model makes of them."""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from mlm.hub.loaded_model import LoadedModel
from mlm.models.model import Model, ModelDef, Weights
from mlm.objectives import Batch, Objective, ReplacedTokens
from mlm.objectives.packed_text import PackedText
from mlm.objectives.terms import row_keys
from mlm.pipeline.packing import Rows
from mlm.text.tokenizers import Tokenizer

ROWS = 3
MAX_TOKENS = 128  # Of each row.


class Piece(NamedTuple):
    text: str  # The original, with its leading space.
    fate: str = ""  # `masked`, `random`, `kept`, `cut`, `replaced`, or `frame` for a control token.
    shown: str = ""  # What the model saw in its place, if that was another word.
    guess: str = ""
    confidence: float = 0.0  # The probability that the model gave its guess.
    right: bool = False


class Example(NamedTuple):
    caption: str
    pieces: list[Piece]


def examples(data: PackedText, loaded: LoadedModel | None) -> Iterator[Example]:
    """Yields some corrupted held-out rows, with the guesses of the `loaded` model if there is one."""
    objective = data.objective.knowing(data.log_frequencies)
    model_def = loaded and ModelDef.of(loaded.architecture, loaded.heads)

    @jax.jit
    def corrupt_and_guess(weights: Weights | None, number: int, rows: Rows) -> Batch:
        batch = objective.corrupt_batch(row_keys(0, number, np.arange(1))[0], rows)
        return batch | _guesses(objective, model_def.bind(weights), batch) if model_def and weights else batch

    for number, (name, rows) in enumerate(_some_rows(data)):
        batch = jax.device_get(corrupt_and_guess(loaded and loaded.weights, number, rows))
        row = {key: values[0] for key, values in batch.items()}
        is_detected = "suspicion" in row
        caption = ": ".join(filter(None, [name, "the generator" * is_detected]))
        yield Example(caption, list(_guessed(row, objective.tokenizer)))
        if is_detected:
            yield Example("the encoder, on the generator's samples", list(_judged(row, objective.tokenizer)))


def _some_rows(data: PackedText) -> Iterator[tuple[str, Rows]]:
    sources = [(source.name, source.valid) for source in data.sources if source.valid][:ROWS]
    for name, valid in sources:
        for part in np.array_split(valid.indices, min(ROWS // len(sources), len(valid.indices))):
            yield name, valid.rows.take([part[len(part) // 2]])


def _guesses(objective: Objective, model: Model, batch: Batch) -> dict[str, Array]:
    judged = {}
    if isinstance(objective, ReplacedTokens):
        segments = batch["segments"]
        logits = model.heads["generator"].logits(batch["inputs"], segments, batch["at"], None)
        sampled = objective.replace(logits, batch)
        scores = model.logits("replaced", model.encoder(sampled, segments), segments)[..., 0]
        judged = {"sampled": sampled, "suspicion": jax.nn.sigmoid(scores)}
    elif model.decoder is not None and "target_segments" in batch:
        read = model.encoder(batch["inputs"], batch["input_segments"])
        sides = {"segments": batch["target_segments"], "input_segments": batch["input_segments"]}
        logits = model.logits("generate", model.decoder(batch["before"], model.token_table, read, **sides))
    else:
        states = model.at_masks(batch["inputs"], batch["segments"], batch["at"], types=batch.get("types"))
        logits = model.logits("masked_lm", states)
    softmax = jax.nn.softmax(logits)[..., : objective.tokenizer.size]
    return judged | {"guesses": softmax.argmax(axis=-1), "confidences": softmax.max(axis=-1)}


def _guessed(row: Rows, tokenizer: Tokenizer) -> Iterator[Piece]:
    has_decoder = "target_segments" in row
    slots = np.arange(len(row["targets"]))
    if has_decoder:  # Between its sentinels, it writes the chosen tokens in order.
        slots = slots[~np.isin(row["targets"], [*tokenizer.sentinels, tokenizer.special.end])]
    slot_of = dict(zip(np.flatnonzero(row["chosen"]).tolist(), slots.tolist(), strict=False))
    for at, token in _shown(row):
        piece = _plain(tokenizer, token)
        if at in slot_of:
            shown = token if has_decoder else int(row["inputs"][at])
            fate = "cut" if has_decoder else {token: "kept", tokenizer.special.mask: "masked"}.get(shown)
            piece = piece._replace(fate=fate or "random", shown="" if fate else _word(tokenizer, shown))
        if at in slot_of and "guesses" in row:
            guess, confidence = int(row["guesses"][slot_of[at]]), float(row["confidences"][slot_of[at]])
            piece = piece._replace(guess=_word(tokenizer, guess), confidence=confidence, right=guess == token)
        yield piece


def _judged(row: Rows, tokenizer: Tokenizer) -> Iterator[Piece]:
    """Marks the tokens that were replaced, and those that the encoder takes to be."""
    for at, token in _shown(row):
        sample, suspicion = int(row["sampled"][at]), float(row["suspicion"][at])
        is_replaced, is_flagged = sample != token, suspicion > 0.5
        if not (is_replaced or is_flagged):
            yield _plain(tokenizer, token)
            continue
        yield Piece(
            _plain(tokenizer, token).text,
            fate="replaced" if is_replaced else "kept",
            shown=_word(tokenizer, sample) * is_replaced,
            guess="replaced" if is_flagged else "original",
            confidence=max(suspicion, 1 - suspicion),
            right=is_replaced == is_flagged,
        )


def _shown(row: Rows) -> Iterator[tuple[int, int]]:
    return ((at, int(row["tokens"][at])) for at in np.flatnonzero(row["segments"])[:MAX_TOKENS].tolist())


def _plain(tokenizer: Tokenizer, token: int) -> Piece:
    if tokenizer.is_text[token]:
        return Piece(tokenizer.surface(token))
    return Piece(f" {tokenizer.piece(token)}", "frame")


def _word(tokenizer: Tokenizer, token: int) -> str:
    return _plain(tokenizer, token).text.strip() or "␣"
