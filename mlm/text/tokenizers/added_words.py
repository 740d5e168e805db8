"""Adding whole words to a finished vocabulary."""

from collections.abc import Iterable

from tokenizers import Regex, decoders, normalizers, pre_tokenizers

from mlm.text.tokenizers.spec import (
    WORD_MARK,
    Spec,
    added_token,
    describe,
    has_step,
    list_pieces,
    literal,
    steps,
    with_steps,
)
from mlm.text.tokenizers.spelling import to_byte_level

# A word may be spelt like a piece from the middle of other words, and would then be given that piece's id.
# This noncharacter tells the two apart; it is deleted again before the word is looked for.
TWIN_MARK = "\ufdd0"
# The control characters that SentencePiece's default table deletes.
_DELETED = r"[\u0001-\u0008\u000b\u000e-\u001f\u007f\u008f\u009f]"


def is_word(token: Spec) -> bool:
    """Whether an added token is a whole word."""
    return token["single_word"] and token["lstrip"] and not token["special"]


def add_words(spec: Spec, words: Iterable[str]) -> Spec:
    """A copy of `spec` in which each word, with the space before it, is one new token."""
    pieces = list_pieces(spec)
    taken = set(pieces)
    spellings = {word: word + TWIN_MARK * (word in taken) for word in words}
    tokens = [
        added_token(token_id, spelling, special=False, single_word=True, lstrip=True)
        for token_id, spelling in enumerate(spellings.values(), start=len(pieces))
    ]
    spec = spec | {"added_tokens": spec["added_tokens"] + tokens}
    if taken & spellings.keys():
        spec = with_steps(spec, "normalizer", before=[normalizers.Replace(TWIN_MARK, "")])
    if spec["model"]["type"] == "WordPiece":
        return spec
    return _restoring_spaces(_without_invented_spaces(spec), spellings)


def _without_invented_spaces(spec: Spec) -> Spec:
    """Keeps a model that puts a space before every stretch of text from doing so after an added word."""
    cuts = steps(spec["pre_tokenizer"])
    if not any(step.get("prepend_scheme") == "always" for step in cuts):
        return spec
    kept = [step for step in cuts if step["type"] not in ("WhitespaceSplit", "Metaspace")]
    metaspace = describe(pre_tokenizers.Metaspace(prepend_scheme="first"))
    if has_step(spec["pre_tokenizer"], "WhitespaceSplit"):
        blanks = [normalizers.Replace(Regex(r"\s+"), " "), normalizers.Strip(left=False)]
        spec = with_steps(spec, "normalizer", after=blanks)
    if has_step(spec["normalizer"], "Precompiled"):
        # Deleting the first character would hide from `tokenizers` that the text starts with a word.
        spec = with_steps(spec, "normalizer", before=[normalizers.Replace(Regex(rf"\A{_DELETED}"), " ")])
    return spec | {"pre_tokenizer": {"type": "Sequence", "pretokenizers": [*kept, metaspace]}}


def _restoring_spaces(spec: Spec, words: Iterable[str]) -> Spec:
    """Has the library's decoder, which an export relies on, write the space before each word."""
    byte_level = has_step(spec["pre_tokenizer"], "ByteLevel")
    respellings = [
        decoders.Replace(
            Regex(rf"\A{literal(word)}{literal(TWIN_MARK)}?\z"),
            to_byte_level(f" {word}") if byte_level else WORD_MARK + word,
        )
        for word in words
    ]
    return with_steps(spec, "decoder", before=respellings)
