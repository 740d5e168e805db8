"""Reading each format of vocabulary file into a bare spec, before any family's conventions apply."""

from pathlib import Path

from mlm import files
from mlm.text.tokenizers.sentence_piece import ModelProto
from mlm.text.tokenizers.spec import CONTROL_TOKENS, Spec, wordpiece_model


def read_tokenizer_json(path: Path) -> Spec:
    """Reads the `tokenizers` library's own file."""
    spec = files.read_json(path)
    if not isinstance(spec, dict) or not isinstance(spec.get("model"), dict):
        raise ValueError("it describes no tokenizer model")
    model = spec["model"]
    if "type" not in model:  # Early versions of the library left it out.
        is_unigram = isinstance(model["vocab"], list)
        model["type"] = "Unigram" if is_unigram else "BPE" if "merges" in model else "WordPiece"
    if model.get("dropout"):
        model["dropout"] = None
    return {"added_tokens": []} | spec


def read_vocab_txt(path: Path) -> Spec:
    """A piece's id is the number of its line, from 0."""
    vocabulary: dict[str, int] = {}
    lines = [line.rstrip() for line in _lines(path)]
    # Of equal lines the last counts. The others, and blank ones, keep their ids so that later ones hold.
    for token_id, piece in reversed(list(enumerate(lines))):
        vocabulary[piece if piece and piece not in vocabulary else f"<unused{token_id}>"] = token_id
    model = wordpiece_model(dict(reversed(vocabulary.items())), CONTROL_TOKENS["unknown"])
    return {"added_tokens": [], "model": model}


def read_vocab_and_merges(path: Path) -> Spec:
    """Reads a BPE vocabulary and the merges.txt beside it."""
    vocabulary, merges_path = files.read_json(path), path.with_name("merges.txt")
    if not isinstance(vocabulary, dict) or not all(isinstance(value, int) for value in vocabulary.values()):
        raise ValueError("it does not map pieces to ids")
    if not merges_path.is_file():
        raise ValueError("there is no merges.txt beside it")
    merges = []
    for number, line in enumerate(_lines(merges_path), start=1):
        if (pair := line.split()) and not line.startswith("#version"):
            if len(pair) != 2 or not all(piece in vocabulary for piece in [*pair, "".join(pair)]):
                raise ValueError(f"line {number} of merges.txt does not join two of its pieces")
            merges.append(pair)
    if not merges:
        raise ValueError("the merges.txt beside it is empty")
    return {"added_tokens": [], "model": {"type": "BPE", "vocab": vocabulary, "merges": merges}}


def read_sentencepiece(path: Path) -> ModelProto:
    """Reads a SentencePiece model."""
    model = ModelProto.FromString(path.read_bytes())
    if not (model.pieces and model.HasField("trainer_spec") and model.HasField("normalizer_spec")):
        raise ValueError("it is empty or cut short")
    return model


def _lines(path: Path) -> list[str]:
    # Not `splitlines`: some vocabularies have U+2028 as a piece.
    return path.read_text(encoding="utf-8-sig").rstrip("\n ").split("\n")
