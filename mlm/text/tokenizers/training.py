"""Learning a vocabulary from text."""

import collections
import dataclasses
import heapq
import io
import json
import random
import re
from collections.abc import Iterable, Iterator

import sentencepiece
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, trainers

from mlm.errors import UserError, suggest
from mlm.text.tokenizers import normalization
from mlm.text.tokenizers.base import MASK
from mlm.text.tokenizers.pipeline import Tokenizer
from mlm.text.tokenizers.sentence_piece import ModelProto, SentencePieceTokenizer, convert_model
from mlm.text.tokenizers.spec import CONTROL_TOKENS, with_controls

KINDS = ("sentencepiece", "wordpiece", "bpe")

SAMPLE_CHARACTERS_PER_PIECE = 1_000
PASSAGE_CHARACTERS = 1_000
SMALLEST_SAMPLE = 4_000_000
LARGEST_SIZE = 2_000_000
# The share of the sample's characters that get a piece of their own; rarer ones are bytes, or unknown.
CHARACTER_COVERAGE = 0.9999
# SentencePiece adds up one partial sum per thread, so its result depends on their number.
SENTENCEPIECE_THREADS = 16
# `sentencepiece` adds scores in float32 and `tokenizers` in float64. On this grid both sums are exact,
# so both libraries break ties between segmentations alike.
SCORE_GRID = 1 / 64


@dataclasses.dataclass(frozen=True, kw_only=True)
class TokenizerSettings:
    """What to train. `size` counts every id, the five control tokens included."""

    kind: str = "sentencepiece"
    size: int
    lowercase: bool = False
    strip_accents: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise UserError(f"tokenizer.kind={self.kind} is unknown; {suggest(self.kind, KINDS)}")
        if not 0 < self.size <= LARGEST_SIZE:
            raise UserError(f"tokenizer.size={self.size} must lie between 1 and {LARGEST_SIZE}; try 30000.")

    @property
    def sample_characters(self) -> int:
        """How much text a vocabulary of this size is learned from."""
        return max(SMALLEST_SAMPLE, SAMPLE_CHARACTERS_PER_PIECE * self.size)


class UnreachableSize(UserError):
    """`reachable` is the nearest size that the text can give."""

    def __init__(self, size: int, reachable: int) -> None:
        self.reachable = reachable
        super().__init__(
            f"tokenizer.size={size} is more than this text can fill; use {reachable} or less, or more text."
            if reachable < size
            else f"tokenizer.size={size} cannot hold this text's alphabet; use {reachable} or more."
        )


def train_tokenizer(documents: Iterable[str], settings: TokenizerSettings) -> Tokenizer:
    """Learns exactly `settings.size` pieces from a sample of `documents`, which are read once."""
    sample = sample_passages(documents, characters=settings.sample_characters, seed=settings.seed)
    if not any(character.isalnum() for passage in sample for character in passage):
        raise UserError("there are no words to train a tokenizer on; give more text, or set tokenizer.path.")
    train = {"sentencepiece": _train_sentencepiece, "wordpiece": _train_wordpiece, "bpe": _train_bpe}
    tokenizer = train[settings.kind](sample, settings)
    if tokenizer.size != settings.size:
        raise UnreachableSize(settings.size, tokenizer.size)
    return tokenizer


def _train_sentencepiece(sample: list[str], settings: TokenizerSettings) -> Tokenizer:
    rules, table = normalization.for_sentencepiece(
        lowercase=settings.lowercase, strip_accents=settings.strip_accents
    )
    written = io.BytesIO()
    sentencepiece.set_min_log_level(2)
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=_counted_words(sample),
            input_format="tsv",
            model_writer=written,
            normalizer=sentencepiece.SentencePieceNormalizer(
                norm_map=table, add_dummy_prefix=True, escape_whitespaces=True, remove_extra_whitespaces=True
            ),
            vocab_size=max(settings.size, len(CONTROL_TOKENS) + 256),
            hard_vocab_limit=False,
            byte_fallback=True,
            character_coverage=CHARACTER_COVERAGE,
            # Fewer candidates and rounds than the library's default: much faster, and as short an encoding.
            seed_sentencepiece_size=max(16_000, 4 * settings.size),
            shrinking_factor=0.6,
            num_threads=SENTENCEPIECE_THREADS,
            pad_id=0,
            unk_id=1,
            bos_id=2,
            eos_id=3,
            pad_piece=CONTROL_TOKENS["pad"],
            unk_piece=CONTROL_TOKENS["unknown"],
            bos_piece=CONTROL_TOKENS["start"],
            eos_piece=CONTROL_TOKENS["end"],
            control_symbols=[MASK],
        )
    except (RuntimeError, ValueError) as error:
        if needed := re.search(r"smaller than required_chars\. \d+ vs (\d+)", str(error)):
            raise UnreachableSize(settings.size, int(needed[1])) from error
        raise UserError(f"SentencePiece cannot learn from this text ({error}); give more text.") from error
    finally:
        sentencepiece.set_min_log_level(0)  # Its default: the level is the process's, and cannot be read.
    model = ModelProto.FromString(written.getvalue())
    for piece in model.pieces:
        piece.score = round(piece.score / SCORE_GRID) * SCORE_GRID
    spec = with_controls(convert_model(model, rules), CONTROL_TOKENS.values(), mask=MASK)
    return SentencePieceTokenizer(spec, CONTROL_TOKENS, model.SerializeToString())


def _counted_words(sample: list[str]) -> Iterator[str]:
    """No piece spans a space, so counted words teach as much as the text does, in a fraction of the time."""
    counts = collections.Counter(word for passage in sample for word in passage.split())
    for word, count in sorted(counts.items()):
        # The trainer considers only strings that it sees continued in two ways, hence the pairs.
        pairs, single = divmod(count, 2)
        if pairs:
            yield f"{word} {word}\t{pairs}"
        if single:
            yield f"{word}\t1"


def _train_wordpiece(sample: list[str], settings: TokenizerSettings) -> Tokenizer:
    engine = tokenizers.Tokenizer(models.WordPiece(unk_token=CONTROL_TOKENS["unknown"]))
    engine.normalizer = normalizers.Sequence(
        normalization.for_wordpiece(lowercase=settings.lowercase, strip_accents=settings.strip_accents)
    )
    engine.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    engine.decoder = decoders.WordPiece()
    alphabet = _alphabet(sample, engine.normalizer)
    inner = [
        f"##{letter}"
        for letter in alphabet
        if len(engine.pre_tokenizer.pre_tokenize_str(engine.normalizer.normalize_str(f"a{letter}"))) == 1
    ]
    # Left to itself the trainer numbers the ## letters in hash order, and breaks ties by those numbers.
    trainer = trainers.WordPieceTrainer(
        vocab_size=settings.size,
        special_tokens=[*CONTROL_TOKENS.values(), *alphabet, *inner],
        initial_alphabet=alphabet,
        limit_alphabet=len(alphabet),
        show_progress=False,
    )
    return _run_trainer(engine, trainer, sample)


def _alphabet(sample: list[str], normalizer: normalizers.Normalizer) -> list[str]:
    """The commonest characters of the normalised text, and whatever it uses of ASCII."""
    written: collections.Counter[str] = collections.Counter()
    for passage in sample:
        written.update(passage)
    counts: collections.Counter[str] = collections.Counter()
    for character, count in sorted(written.items()):
        for letter in "".join(normalizer.normalize_str(character).split()):
            counts[letter] += count
    alphabet, uncovered = [], CHARACTER_COVERAGE * counts.total()
    for letter, count in counts.most_common():
        if uncovered > 0 or letter.isascii():
            alphabet.append(letter)
        uncovered -= count
    return sorted(alphabet)


def _train_bpe(sample: list[str], settings: TokenizerSettings) -> Tokenizer:
    engine = tokenizers.Tokenizer(models.BPE())
    if rules := normalization.for_bpe(lowercase=settings.lowercase, strip_accents=settings.strip_accents):
        engine.normalizer = normalizers.Sequence(rules)
    engine.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    engine.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=settings.size,
        special_tokens=list(CONTROL_TOKENS.values()),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    return _run_trainer(engine, trainer, sample)


def _run_trainer(engine: tokenizers.Tokenizer, trainer: trainers.Trainer, sample: list[str]) -> Tokenizer:
    engine.train_from_iterator(sample, trainer)
    spec = json.loads(engine.to_str()) | {"added_tokens": []}
    return Tokenizer(with_controls(spec, CONTROL_TOKENS.values(), mask=MASK), CONTROL_TOKENS)


def passages(document: str) -> Iterator[str]:
    """Cuts a document into short passages, before a space where there is one."""
    start = 0
    while start < len(document):
        end = start + PASSAGE_CHARACTERS
        if end < len(document) and (space := document.rfind(" ", start + 1, end)) > 0:
            end = space
        yield document[start:end]
        start = end


def sample_passages(documents: Iterable[str], *, characters: int, seed: int) -> list[str]:
    """Draws up to `characters` of text; every passage has the same chance, wherever it stands."""
    draw = random.Random(seed).random
    kept: list[tuple[float, str]] = []
    held, bar = 0, -1.0
    for document in documents:
        for passage in passages(document):
            if (lot := draw()) > bar and not passage.isspace():
                heapq.heappush(kept, (lot, passage))
                held += len(passage)
                while held > characters:
                    bar, dropped = heapq.heappop(kept)
                    held -= len(dropped)
    return [passage for _, passage in kept]
