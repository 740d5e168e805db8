"""What a piece stands for in running text, and whether a word begins there."""

import re
import unicodedata

from mlm.text.tokenizers.spec import WORD_MARK

# Byte-level BPE writes each byte as a visible character: its own if it has one, else the next from U+0100.
_VISIBLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
_HIDDEN = [byte for byte in range(256) if byte not in _VISIBLE]
_LETTER_OF_BYTE = {byte: byte for byte in _VISIBLE} | {byte: 256 + n for n, byte in enumerate(_HIDDEN)}
_BYTE_OF_LETTER = {letter: byte for byte, letter in _LETTER_OF_BYTE.items()}

_FALLBACK_BYTE = re.compile("<0x([0-9A-F]{2})>")
_IDEOGRAPH = re.compile("[\u3400-\u9fff\uf900-\ufaff\U00020000-\U000323af]")


def to_byte_level(text: str) -> str:
    """Spells `text` as byte-level BPE does.

    >>> to_byte_level(" né")
    'ĠnÃ©'
    """
    return text.encode().decode("latin-1").translate(_LETTER_OF_BYTE)


def from_byte_level(piece: str) -> bytes:
    """The bytes of a byte-level BPE piece."""
    return piece.translate(_BYTE_OF_LETTER).encode("latin-1", errors="replace")


def from_sentencepiece(piece: str) -> bytes:
    """The bytes of a SentencePiece piece."""
    byte = _FALLBACK_BYTE.fullmatch(piece)
    return bytes.fromhex(byte[1]) if byte else piece.replace(WORD_MARK, " ").encode()


def from_wordpiece(piece: str, prefix: str) -> bytes:
    """The bytes of a WordPiece piece, after a space unless it continues a word."""
    continues = piece.startswith(prefix) and piece != prefix
    return (piece.removeprefix(prefix) if continues else f" {piece}").encode()


def begins_word(text: bytes) -> bool:
    r"""Whether a piece begins with white space, punctuation, a symbol or an ideograph, as BERT's words do.

    >>> [begins_word(text) for text in (b" un", b"able", b",", b"\n", "中".encode())]
    [True, False, True, True, True]
    """
    # A piece may stop inside a character; the first one with those leading bytes stands in for it.
    first = (text[:4] + b"\x80\x80\x80").decode(errors="surrogateescape")[0]
    category = unicodedata.category(first)
    return category[0] in "ZPS" or category == "Cc" or bool(_IDEOGRAPH.match(first))
