"""SentencePiece, WordPiece and byte-level BPE tokenizers behind one interface."""

from mlm.text.tokenizers.base import MASK, Encoding, SpecialIds
from mlm.text.tokenizers.loading import TOKENIZER_FILES, load_tokenizer
from mlm.text.tokenizers.pipeline import Tokenizer
from mlm.text.tokenizers.training import KINDS, TokenizerSettings, train_tokenizer

__all__ = [
    "KINDS",
    "MASK",
    "TOKENIZER_FILES",
    "Encoding",
    "SpecialIds",
    "Tokenizer",
    "TokenizerSettings",
    "load_tokenizer",
    "train_tokenizer",
]
