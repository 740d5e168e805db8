"""What trained tokenizers do to text before they cut it: as little as the settings allow.

SentencePiece normalises by a table, and `tokenizers` runs such a table wrongly around combining marks.
So each rule for SentencePiece is written with the plain steps of `tokenizers`, looks at one character
only, and is copied from there into the table: the two libraries cannot disagree.
"""

import collections
import unicodedata

from tokenizers import Regex, normalizers

from mlm.text.tokenizers.spec import WORD_MARK, literal

# White space, control characters, the zero-width space and the byte-order mark. A table cannot hold NUL.
_BLANKS = "".join(c for c in map(chr, range(1, 0x3001)) if c.isspace() or unicodedata.category(c) == "Cc")
_BLANKS += "\u200b\ufeff"
# The accents of Latin, Greek and Cyrillic. Other scripts' marks are vowels or the like, and must stay.
_ACCENTS = "".join(map(chr, range(0x300, 0x370)))
_END_OF_CASED_SCRIPTS = 0x1F000


def _any_of(characters: str) -> str:
    return f"[{literal(characters)}]"


def _accented_letters() -> dict[str, str]:
    """For each bare letter, all its forms with accents."""
    forms: dict[str, str] = collections.defaultdict(str)
    for letter in filter(str.isalpha, map(chr, range(0x2200))):
        bare, *marks = list(unicodedata.normalize("NFD", letter))
        if marks and all(mark in _ACCENTS for mark in marks):
            forms[bare] += letter
    return forms


def _capitals() -> str:
    """Asks the library, whose Unicode version may be newer than Python's."""
    characters = [chr(code) for code in range(0x21, _END_OF_CASED_SCRIPTS) if not 0xD800 <= code <= 0xDFFF]
    lowered = normalizers.Lowercase().normalize_str(" ".join(characters)).split(" ")
    return "".join(old for old, new in zip(characters, lowered, strict=True) if old != new)


def for_bpe(*, lowercase: bool, strip_accents: bool) -> list[normalizers.Normalizer]:
    """The normalizers of a BPE tokenizer."""
    rules: list[normalizers.Normalizer] = [normalizers.Lowercase()] if lowercase else []
    if strip_accents:
        rules += [normalizers.NFD(), normalizers.Replace(Regex(_any_of(_ACCENTS)), ""), normalizers.NFC()]
    return rules


def for_wordpiece(*, lowercase: bool, strip_accents: bool) -> list[normalizers.Normalizer]:
    """The normalizers of a WordPiece tokenizer."""
    return [
        normalizers.Replace(Regex(_any_of("\0" + _BLANKS.replace(" ", ""))), " "),
        *for_bpe(lowercase=lowercase, strip_accents=strip_accents),
        # This only sets ideographs apart: BERT's own cleaning would delete the joiners U+200C and U+200D.
        normalizers.BertNormalizer(clean_text=False, strip_accents=False, lowercase=False),
    ]


def for_sentencepiece(
    *, lowercase: bool, strip_accents: bool
) -> tuple[list[normalizers.Normalizer], list[tuple[str, str]]]:
    """The rules twice: as steps for `tokenizers`, and as a table for `sentencepiece`."""
    changed = _BLANKS.replace(" ", "") + WORD_MARK
    rules: list[normalizers.Normalizer] = [normalizers.Replace(Regex(_any_of(changed)), " ")]
    if lowercase:
        rules.append(normalizers.Lowercase())
        changed += _capitals()
    if strip_accents:
        # Deleting the first character would hide from `tokenizers` that the text starts with a word.
        rules.append(normalizers.Replace(Regex(r"\A" + _any_of(_ACCENTS)), " "))
        rules.append(normalizers.Replace(Regex(_any_of(_ACCENTS)), ""))
        letters = _accented_letters()
        rules += [normalizers.Replace(Regex(_any_of(forms)), bare) for bare, forms in letters.items()]
        changed += _ACCENTS + "".join(letters.values())
    normalize = normalizers.Sequence(rules).normalize_str
    return rules, [(old, normalize(f".{old}")[1:]) for old in sorted(set(changed))]
