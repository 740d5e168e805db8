"""The tokenizer that the `sentencepiece` library runs, and its model's translation into a spec."""

import base64
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import sentencepiece
from google.protobuf.runtime_version import VersionError
from tokenizers import Regex, decoders, normalizers, pre_tokenizers

from mlm.console import log
from mlm.errors import UserError
from mlm.text.tokenizers.base import Encoding
from mlm.text.tokenizers.pipeline import Tokenizer, valid_unicode, without_leading_space
from mlm.text.tokenizers.spec import Spec, assemble, has_step

try:
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]
except VersionError as error:  # Release 0.2.3 does not say which protobuf it needs.
    raise UserError(
        f"sentencepiece {sentencepiece.__version__} needs a newer protobuf; "
        "run `pip install --upgrade protobuf` or `pip install sentencepiece==0.2.2`."
    ) from error


class SentencePieceTokenizer(Tokenizer):
    """Encodes text with a serialised SentencePiece `model`; its translation, `spec`, does the rest."""

    def __init__(self, spec: Spec, roles: Mapping[str, str], model: bytes) -> None:
        super().__init__(spec, roles)
        self.kind = "sentencepiece"
        self._model = model
        self._processor = sentencepiece.SentencePieceProcessor(model_proto=model)

    def __reduce__(self) -> tuple[Any, ...]:
        return SentencePieceTokenizer, (self._spec, self._roles, self._model)

    def encode_batch(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """Encodes corpus text on all cores."""
        rows = self._processor.encode(list(texts), return_type="numpy") if len(texts) else []
        lengths = np.fromiter(map(len, rows), np.int64, len(rows))
        return np.concatenate(rows or [np.empty(0, np.int32)]), lengths

    def _encode_together(self, texts: Sequence[str]) -> list[Encoding]:
        rows = self._processor.encode(list(map(valid_unicode, texts)), return_type="offset_mapping")
        return [self._encoding(text, row) for text, row in zip(texts, rows, strict=True)]

    def _encoding(self, text: str, encoded: Mapping[str, Any]) -> Encoding:
        # The library gives a character to the last of its bytes only; every other kind gives it to each.
        offsets = [
            (start, start + 1) if start == end and self._processor.is_byte(token_id) else (start, end)
            for token_id, (start, end) in zip(encoded["ids"], encoded["offsets"], strict=True)
        ]
        return Encoding(encoded["ids"], without_leading_space(text, offsets))

    def export(self, directory: Path, *, max_length: int, token_types: bool) -> None:
        """Writes files for transformers, with a warning if it may split text otherwise."""
        if has_step(self._spec["normalizer"], "Precompiled"):
            log.warning(
                "this SentencePiece model was trained elsewhere; "
                "transformers may split combining marks and runs of one character differently."
            )
        super().export(directory, max_length=max_length, token_types=token_types)

    def _with(self, spec: Spec, roles: Mapping[str, str]) -> "SentencePieceTokenizer":
        return SentencePieceTokenizer(spec, roles, self._model)

    def _state(self) -> dict[str, Any]:
        return super()._state() | {"sentencepiece_model": base64.b64encode(self._model).decode()}


def convert_model(model: ModelProto, rules: Sequence[normalizers.Normalizer] | None = None) -> Spec:
    """Translates `model` for `tokenizers`. `rules` take the place of its own normalisation table."""
    table = model.normalizer_spec.precompiled_charsmap
    if rules is None:
        rules = [normalizers.Precompiled(table)] if table else []
    if model.normalizer_spec.remove_extra_whitespaces:
        rules = [*rules, normalizers.Replace(Regex(" {2,}"), " "), normalizers.Strip(left=False)]
    scheme = "first" if model.normalizer_spec.add_dummy_prefix else "never"
    cuts: list[Any] = [
        pre_tokenizers.Metaspace(prepend_scheme=scheme, split=model.trainer_spec.split_by_whitespace)
    ]
    if model.trainer_spec.byte_fallback:
        # Text that spells a byte's piece stays text. No learned piece spans this cut from digit to letter.
        cuts.append(pre_tokenizers.Split(Regex("<0(?=x[0-9A-F]{2}>)"), "merged_with_previous"))
    return assemble(
        _convert_pieces(model),
        normalizer=normalizers.Sequence(list(rules)),
        pre_tokenizer=pre_tokenizers.Sequence(cuts),
        decoder=decoders.Sequence([decoders.ByteFallback(), decoders.Metaspace(prepend_scheme=scheme)]),
    )


def _convert_pieces(model: ModelProto) -> Spec:
    unknown, byte_fallback = model.trainer_spec.unk_id, model.trainer_spec.byte_fallback
    if model.trainer_spec.model_type == model.trainer_spec.UNIGRAM:
        scored = [[piece.piece, piece.score] for piece in model.pieces]
        return {"type": "Unigram", "unk_id": unknown, "vocab": scored, "byte_fallback": byte_fallback}
    if model.trainer_spec.model_type != model.trainer_spec.BPE:
        raise ValueError("it is neither a unigram nor a BPE model")
    ids = {piece.piece: token_id for token_id, piece in enumerate(model.pieces)}
    # Pieces stand in the order in which they were learned, and any two that spell one may be merged.
    merges = [
        [piece[:cut], piece[cut:]]
        for piece in ids
        for cut in range(1, len(piece))
        if piece[:cut] in ids and piece[cut:] in ids
    ]
    options = {"unk_token": model.pieces[unknown].piece, "fuse_unk": True, "byte_fallback": byte_fallback}
    return {"type": "BPE", "vocab": ids, "merges": merges, **options}
