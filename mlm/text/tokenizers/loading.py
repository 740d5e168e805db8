"""Finding a tokenizer's files and reading them."""

import base64
from pathlib import Path

from google.protobuf.message import DecodeError

from mlm import files
from mlm.errors import UserError
from mlm.text.tokenizers import huggingface
from mlm.text.tokenizers.pipeline import FORMAT_VERSION, SAVED_FILE, Tokenizer, checksum
from mlm.text.tokenizers.sentence_piece import ModelProto, SentencePieceTokenizer
from mlm.text.tokenizers.spec import CONTROL_TOKENS, Spec, wordpiece_model

_BY_PREFERENCE = ("tokenizer.json", *huggingface.VOCABULARY_FILES, "tokenizer.model")
TOKENIZER_FILES = (*_BY_PREFERENCE, "merges.txt", *huggingface.SETTINGS_FILES)
"""The files of a hub repository that `load_tokenizer` may read."""

_FORMATS = "tokenizer.json, vocab.txt, vocab.json with merges.txt, or a SentencePiece .model"


def load_tokenizer(path: Path) -> Tokenizer:
    """Reads what `Tokenizer.save` wrote, a Hugging Face model directory, or one vocabulary file."""
    file = _find_file(Path(path))
    try:
        return _read(file)
    except OSError as error:
        raise UserError(f"cannot read {error.filename or file}: {error.strerror}.") from error
    except UserError:
        raise
    except Exception as error:  # `tokenizers` reports a damaged file with the bare class.
        raise UserError(
            f"{file} is not a usable tokenizer: {_reason(error)}. Copy or download it again."
        ) from error


def _reason(error: Exception) -> str:
    if isinstance(error, UnicodeDecodeError):
        return "it is not UTF-8 text"
    if isinstance(error, DecodeError):
        return "it is cut short, or no SentencePiece model"
    return f"the entry {error} is missing" if isinstance(error, KeyError) else str(error)


def _find_file(path: Path) -> Path:
    if not path.exists():
        raise UserError(f"there is no tokenizer at {path}; tokenizer.path takes a directory or {_FORMATS}.")
    if not path.is_dir():
        return path.with_name("vocab.json") if path.name == "merges.txt" else path
    for file in [*(path / name for name in (SAVED_FILE, *_BY_PREFERENCE)), *sorted(path.glob("*.model"))]:
        if file.is_file():
            return file
    raise UserError(f"{path} holds no tokenizer; it needs {_FORMATS}.")


def _read(file: Path) -> Tokenizer:
    if file.stat().st_size == 0:
        raise ValueError("it is empty")
    if file.name == SAVED_FILE:
        return _restore(file)
    match file.suffix.lower():
        case ".model" | ".spm":
            return huggingface.from_sentencepiece(_read_sentencepiece(file), file)
        case ".txt":
            return huggingface.from_spec(_read_vocab_txt(file), file)
        case ".json" if file.stem.endswith("vocab"):
            return huggingface.from_spec(_read_vocab_and_merges(file), file)
        case ".json":
            return huggingface.from_spec(_read_tokenizer_json(file), file)
    raise UserError(f"{file} is no known kind of tokenizer file; tokenizer.path takes {_FORMATS}.")


def _restore(file: Path) -> Tokenizer:
    saved = files.read_json(file)
    if saved["format_version"] != FORMAT_VERSION:
        raise UserError(
            f"{file} has format version {saved['format_version']}, and this mlm reads {FORMAT_VERSION}; "
            "use the version of mlm that wrote it."
        )
    if "checksum" in saved and saved.pop("checksum") != checksum(saved):
        raise ValueError("it has changed since it was saved")
    if model := saved.get("sentencepiece_model"):
        return SentencePieceTokenizer(saved["spec"], saved["roles"], base64.b64decode(model))
    return Tokenizer(saved["spec"], saved["roles"], saved["separators"])


def _read_tokenizer_json(path: Path) -> Spec:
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


def _read_vocab_txt(path: Path) -> Spec:
    """A piece's id is the number of its line, from 0."""
    vocabulary: dict[str, int] = {}
    lines = [line.rstrip() for line in _lines(path)]
    # Of equal lines the last counts. The others, and blank ones, keep their ids so that later ones hold.
    for token_id, piece in reversed(list(enumerate(lines))):
        vocabulary[piece if piece and piece not in vocabulary else f"<unused{token_id}>"] = token_id
    model = wordpiece_model(dict(reversed(vocabulary.items())), CONTROL_TOKENS["unknown"])
    return {"added_tokens": [], "model": model}


def _read_vocab_and_merges(path: Path) -> Spec:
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


def _read_sentencepiece(path: Path) -> ModelProto:
    """Reads a SentencePiece model."""
    model = ModelProto.FromString(path.read_bytes())
    if not (model.pieces and model.HasField("trainer_spec") and model.HasField("normalizer_spec")):
        raise ValueError("it is empty or cut short")
    return model


def _lines(path: Path) -> list[str]:
    # Not `splitlines`: some vocabularies have U+2028 as a piece.
    return path.read_text(encoding="utf-8-sig").rstrip("\n ").split("\n")
