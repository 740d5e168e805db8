"""How much of a text a vocabulary cannot spell."""

import numpy as np

from mlm.errors import UserError
from mlm.text.tokenizers.base import Tokenizer

MAX_UNKNOWN_SHARE = 0.5


def unknown_share(tokenizer: Tokenizer, counts: np.ndarray) -> float:
    """The unknown token's share of the words, from `counts`, [V], of each id.

    One unknown token stands for a whole word or phrase, so it is not set against punctuation, bare
    spaces or WordPiece's `##` pieces. Under T5's vocabulary, half the tokens of Thai are bare spaces.
    """
    if (unknown := tokenizer.special.unknown) is None or not counts[unknown]:
        return 0.0

    def is_word(token: int) -> bool:
        text = tokenizer.surface(token)
        return any(map(str.isalnum, text)) and (tokenizer.kind != "wordpiece" or text.startswith(" "))

    known = sum(counts[i] for i in np.flatnonzero(counts).tolist() if tokenizer.is_text[i] and is_word(i))
    return float(counts[unknown] / (counts[unknown] + known))


def check_coverage(tokenizer: Tokenizer, counts: np.ndarray, what: str) -> None:
    """Refuses text of which a model would see too little to learn anything."""
    if (share := unknown_share(tokenizer, counts)) > MAX_UNKNOWN_SHARE:
        raise UserError(
            f"{share:.0%} of the words in {what} become the unknown token, so the model would not see them. "
            "Use a model whose tokenizer covers this script, such as FacebookAI/xlm-roberta-base, or a new "
            "sentencepiece tokenizer; if the text looks garbled, set data.encoding."
        )
