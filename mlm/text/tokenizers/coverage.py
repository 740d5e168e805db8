"""How much of a text a vocabulary cannot spell."""

import unicodedata
from collections.abc import Iterable

import numpy as np

from mlm.errors import UserError
from mlm.text.tokenizers.pipeline import Tokenizer

MAX_UNKNOWN_SHARE = 0.5

_CHARACTERS_READ = 1_000


def unknown_letters(tokenizer: Tokenizer, texts: Iterable[str]) -> float:
    """The mean share of a text's letters, in its start, that become the unknown token.

    A whole sentence of Thai is one unknown token, which a brand name beside it would outvote in a count.
    """
    starts = [start for text in texts if _letters(start := text[:_CHARACTERS_READ])]
    total = 0.0
    for text, encoding in zip(starts, tokenizer.encode_all(starts), strict=True):
        tokens = zip(encoding.ids, encoding.offsets, strict=True)
        if lost := [text[start:end] for token, (start, end) in tokens if token == tokenizer.special.unknown]:
            total += _letters("".join(lost)) / _letters(text)
    return total / max(len(starts), 1)


def unknown_words(tokenizer: Tokenizer, counts: np.ndarray) -> float:
    """The unknown token's share of the words, where only `counts`, [V], of each id are at hand.

    One unknown token stands for a whole word or phrase, so it is not set against numbers, punctuation,
    bare spaces or WordPiece's `##` pieces. Under T5's vocabulary, half the tokens of Thai are bare spaces.
    """
    if (unknown := tokenizer.special.unknown) is None or not counts[unknown]:
        return 0.0

    def is_word(token: int) -> bool:
        text = tokenizer.surface(token)
        return _letters(text) > 0 and (tokenizer.kind != "wordpiece" or text.startswith(" "))

    known = sum(counts[i] for i in np.flatnonzero(counts).tolist() if tokenizer.is_text[i] and is_word(i))
    return float(counts[unknown] / (counts[unknown] + known))


def check_coverage(share: float, what: str) -> None:
    """Refuses text of which a model would see too little to learn anything."""
    if share > MAX_UNKNOWN_SHARE:
        raise UserError(
            f"{share:.0%} of the {what} become the unknown token, so the model would not see them. "
            "Use a model whose tokenizer covers this script, such as FacebookAI/xlm-roberta-base, or a new "
            "sentencepiece tokenizer; if the text looks garbled, set data.encoding."
        )


def _letters(text: str) -> int:
    """Symbols, such as emoji, count too."""
    return sum(unicodedata.category(character)[0] in "LS" for character in text)
