"""The tokenizer, which the `tokenizers` library runs."""

import functools
import hashlib
import itertools
import json
import re
import uuid
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import xxhash
from tokenizers import decoders, pre_tokenizers

from mlm import files
from mlm.errors import UserError
from mlm.text.tokenizers import added_words, spelling
from mlm.text.tokenizers.base import MASK, Encoding, SpecialIds, check_length, in_batches
from mlm.text.tokenizers.export import write_files
from mlm.text.tokenizers.spec import (
    WORD_MARK,
    Spec,
    added_token,
    has_step,
    list_pieces,
    literal,
    with_controls,
    with_steps,
)

FORMAT_VERSION = 1
SAVED_FILE = "mlm_tokenizer.json"

# The engine is told to overlook control tokens, so a query names its masks by a spelling no corpus has.
_QUERY_MASK = f"<{uuid.uuid4().hex}>"
_RESERVED = re.compile(r"\[unused\d+\]|<unused\d+>|madeupword\d{4}|<\|(endoftext|padding)\|>")
_SENTINEL = "<extra_id_{}>"
_SURROGATE = re.compile("[\ud800-\udfff]")
_NO_SPACE_AFTER = tuple(mark.encode() for mark in "([{-/“")


class Tokenizer:
    """Turns text into ids and back. No method adds the opening and closing tokens: rows do.

    `kind` is `sentencepiece`, `wordpiece` or `bpe`, and ids run from 0 to `size - 1`. `roles` spells the
    tokens of `special`. Between the texts of a pair stand `separators` end tokens: one, or two in RoBERTa.
    """

    def __init__(self, spec: Spec, roles: Mapping[str, str], separators: int = 1) -> None:
        self._spec, self._roles, self.separators = spec, dict(roles), separators
        self._pieces = list_pieces(spec)
        self._added = {token["id"]: token for token in spec["added_tokens"]}
        self._controls = {token["content"]: token["id"] for token in self._added.values() if token["special"]}
        self._byte_level = has_step(spec.get("pre_tokenizer"), "ByteLevel")
        self.size = len(self._pieces)
        ids = {role: self._controls[token] for role, token in roles.items()}
        self.special = SpecialIds(
            ids["pad"], ids.get("start"), ids["end"], ids.get("mask"), ids.get("unknown")
        )
        if spec["model"]["type"] == "WordPiece":
            self.kind = "wordpiece"
        elif not self._byte_level and any(WORD_MARK in piece for piece in self._pieces):
            self.kind = "sentencepiece"
        else:
            self.kind = "bpe"
        self._engine = self._build_engine()

    def _build_engine(self) -> tokenizers.Tokenizer:
        spec: Spec = self._spec | {"truncation": None, "padding": None, "post_processor": None}
        if self.special.mask is not None:
            rstrip = self._added[self.special.mask]["rstrip"]
            alias = added_token(self.size, _QUERY_MASK, special=False, normalized=False, lstrip=True)
            spec["added_tokens"] = [*spec["added_tokens"], alias | {"rstrip": rstrip}]
        if pattern := self.control_cuts:
            cut = pre_tokenizers.Split(tokenizers.Regex(pattern), "merged_with_previous")
            spec = with_steps(spec, "pre_tokenizer", after=[cut])
        engine = tokenizers.Tokenizer.from_str(json.dumps(spec))
        if any(engine.token_to_id(token["content"]) != token["id"] for token in spec["added_tokens"]):
            raise ValueError("the ids of its added tokens do not fit its vocabulary")
        engine.encode_special_tokens = True
        return engine

    @property
    def control_cuts(self) -> str:
        """A unigram model finds control tokens among its pieces, unless the text is cut at this pattern."""
        cuts = (f"{literal(token[0])}(?={literal(token[1:])})" for token in self._controls)
        return "|".join(cuts) if self._spec["model"]["type"] == "Unigram" else ""

    def __reduce__(self) -> tuple[Any, ...]:
        return Tokenizer, (self._spec, self._roles, self.separators)

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hex digest that differs whenever some text would get other ids. It survives save and load."""
        stages = [self._spec.get(stage) for stage in ("normalizer", "pre_tokenizer", "model", "added_tokens")]
        return hashlib.sha256(json.dumps([stages, self._roles], sort_keys=True).encode()).hexdigest()

    @functools.cached_property
    def is_text(self) -> np.ndarray:
        """[size] flags: false for control, unknown and reserved ids, which are never drawn or predicted."""
        flags = ~np.fromiter(map(_RESERVED.fullmatch, self._pieces), bool, self.size)
        flags[list(self._controls.values())] = False
        return flags

    @functools.cached_property
    def starts_word(self) -> np.ndarray:
        """[size] flags: whether a piece begins a word. Raises `UserError` if the vocabulary cannot tell."""
        texts = [self._bytes(token_id) for token_id in range(self.size)]
        learned = [text for token_id, text in enumerate(texts) if token_id not in self._added]
        spaces_lead = any(text.startswith(b" ") for text in learned)
        if not spaces_lead or (
            self.kind == "sentencepiece" and any(b" " in text.lstrip() for text in learned)
        ):
            raise UserError(
                "this tokenizer's pieces do not show where words start; "
                "mask single tokens, or choose another tokenizer.path."
            )
        if self.kind == "wordpiece":
            return np.array([text.startswith(b" ") for text in texts])
        return np.array([spelling.begins_word(text) for text in texts]) | ~self.is_text

    @functools.cached_property
    def sentinels(self) -> np.ndarray:
        """The ids of T5's `<extra_id_0>`, `<extra_id_1>` and so on, if the vocabulary has them."""
        names = itertools.takewhile(self._controls.__contains__, map(_SENTINEL.format, itertools.count()))
        return np.array([self._controls[name] for name in names], np.int32)

    def encode_batch(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """Encodes corpus text on all cores: the ids of all texts end to end, and how many each text has.

        Text that spells a control token stays text.
        """
        rows = [row.ids for row in self._engine.encode_batch_fast(list(texts), add_special_tokens=False)]
        lengths = np.fromiter(map(len, rows), np.int64, len(rows))
        return np.fromiter(itertools.chain.from_iterable(rows), np.int32, lengths.sum()), lengths

    def encode(self, text: str) -> Encoding:
        """Encodes one text as `encode_batch` does, with character offsets. See `check_length`."""
        return self._encode_together([check_length(text)])[0]

    def encode_all(self, texts: Sequence[str]) -> list[Encoding]:
        """As `encode` for each text, on all cores."""
        batches = in_batches([check_length(text) for text in texts], len)
        return [encoding for batch in batches for encoding in self._encode_together(batch)]

    def _encode_together(self, texts: Sequence[str]) -> list[Encoding]:
        rows = self._engine.encode_batch(list(map(valid_unicode, texts)), add_special_tokens=False)
        return [
            Encoding(row.ids, without_leading_space(text, row.offsets))
            for text, row in zip(texts, rows, strict=True)
        ]

    def encode_query(self, text: str) -> Encoding:
        """As `encode`, but each `[MASK]`, or the vocabulary's own spelling of it, is exactly the mask id."""
        if self.special.mask is None:
            if MASK in text:
                raise UserError(f"this model's vocabulary has no mask token, so it cannot fill in {MASK}.")
            return self.encode(text)
        mask = re.compile(f"{re.escape(MASK)}|{re.escape(self._roles['mask'])}")
        marked = mask.sub(_QUERY_MASK, valid_unicode(check_length(text)))
        encoded = self._engine.encode(marked, add_special_tokens=False)
        masks, shift, offsets = mask.finditer(text), 0, []
        for token_id, (start, end) in zip(encoded.ids, encoded.offsets, strict=True):
            if token_id == self.size:
                found = next(masks)
                offsets.append(found.span())
                shift += len(_QUERY_MASK) - len(found[0])
            else:
                offsets.append((start - shift, end - shift))
        ids = [self.special.mask if token_id == self.size else token_id for token_id in encoded.ids]
        return Encoding(ids, without_leading_space(text, offsets))

    def decode(self, ids: Sequence[int]) -> str:
        """The text of `ids`, without control tokens."""
        shown = [i for i in map(int, ids) if i < self.size and (self.is_text[i] or i == self.special.unknown)]
        if self.kind == "wordpiece":
            prefix = self._spec["model"]["continuing_subword_prefix"]
            return decoders.WordPiece(prefix).decode([self.piece(token_id) for token_id in shown])
        text = bytearray()
        for token_id in shown:
            joined = self._is_added_word(token_id) and (not text or text.endswith(_NO_SPACE_AFTER))
            text += self._bytes(token_id)[1:] if joined else self._bytes(token_id)
        return (text if self._byte_level else text.removeprefix(b" ")).decode(errors="replace")

    def piece(self, token_id: int) -> str:
        """The vocabulary's own spelling of one id, such as `##ing` or `[CLS]`."""
        return self._pieces[token_id].removesuffix(added_words.TWIN_MARK)

    def surface(self, token_id: int) -> str:
        """How one id reads in running text: with a leading space if it starts a word, and no markers."""
        return self._bytes(token_id).decode(errors="replace")

    def _is_added_word(self, token_id: int) -> bool:
        return token_id in self._added and added_words.is_word(self._added[token_id])

    def _bytes(self, token_id: int) -> bytes:
        piece = self.piece(token_id)
        if self._is_added_word(token_id):
            return f" {piece}".encode()
        if self.kind == "wordpiece":
            return spelling.from_wordpiece(piece, self._spec["model"]["continuing_subword_prefix"])
        if token_id in self._added:
            return piece.encode()
        return spelling.from_byte_level(piece) if self._byte_level else spelling.from_sentencepiece(piece)

    def save(self, directory: Path) -> None:
        """Writes files into `directory` (made if missing) from which `load_tokenizer` restores this."""
        saved = {"format_version": FORMAT_VERSION, **self._state()}
        saved["checksum"] = checksum(saved)
        with files.atomically(directory / SAVED_FILE) as draft:
            draft.write_text(json.dumps(saved, ensure_ascii=False), encoding="utf-8")

    def _state(self) -> dict[str, Any]:
        return {"roles": self._roles, "separators": self.separators, "spec": self._spec}

    def export(self, directory: Path, *, max_length: int, token_types: bool) -> None:
        """Writes files into `directory` from which transformers' `AutoTokenizer` gives the same ids.

        `token_types` says whether the model is told which text of a pair a token belongs to.
        """
        write_files(directory, self._spec, self._roles, self.separators, max_length, token_types)

    def with_words(self, words: Sequence[str]) -> "Tokenizer":
        """A copy with one new id, after the old ones, for each of `words` that is not yet a single piece."""
        missing: dict[str, str] = {}
        normalize = self._engine.normalizer.normalize_str if self._engine.normalizer else str
        for word in map(str.strip, words):
            ids = self.encode(f" {word}").ids
            if not normalize(word).strip() or word in self._controls:
                raise UserError(f"cannot add {word!r} to the vocabulary: it is blank or a control token.")
            if len(ids) != 1 or ids[0] == self.special.unknown:
                missing.setdefault(normalize(word), word)
        if not missing:
            return self
        return Tokenizer(added_words.add_words(self._spec, missing.values()), self._roles, self.separators)

    def with_sentinels(self, count: int) -> "Tokenizer":
        """A copy in T5's manner: it has no opening token, and sentinels count down from a new last id."""
        spec = with_controls(self._spec, map(_SENTINEL.format, reversed(range(count))), mask=None)
        return self._with(spec, {role: token for role, token in self._roles.items() if role != "start"})

    def _with(self, spec: Spec, roles: Mapping[str, str]) -> "Tokenizer":
        return Tokenizer(spec, roles, self.separators)


def checksum(saved: Mapping[str, Any]) -> str:
    """A digest of what `save` writes, by which damage is noticed."""
    return xxhash.xxh3_64_hexdigest(json.dumps(saved).encode())


def valid_unicode(text: str) -> str:
    """Replaces the lone surrogates that undecodable bytes on a command line turn into."""
    return _SURROGATE.sub("\ufffd", text)


def without_leading_space(text: str, offsets: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """Moves each start past white space, unless the piece holds nothing else."""
    return [(end - (len(text[start:end].lstrip()) or end - start), end) for start, end in offsets]
