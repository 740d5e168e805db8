"""The pseudo-log-likelihood of sentences (Salazar et al. 2020), and accuracy on minimal pairs."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

import jax
import numpy as np
from jax import Array

from mlm.console import Progress
from mlm.errors import UserError
from mlm.hub.loaded_model import LoadedModel
from mlm.inference.minimal_pairs import MinimalPair
from mlm.models.model import ModelDef, Weights
from mlm.objectives.terms import Batch
from mlm.pipeline.items import Item, Pool, Shape, bucket, lay_out
from mlm.pipeline.packing import FRAME
from mlm.runtime.choices import choose_precision
from mlm.runtime.mesh import Mesh
from mlm.tasks.predictor import CHUNK, as_texts, chunks

MAX_PAIRS = 1_000_000  # They are all read first, so that a faulty one shows before the slow part.

_COPIES_AT_ONCE = 4_096
_SHORTEST_ROW = 128
_TOKENS_A_SLOT = 8
_TOKENS_AT_ONCE = {"cpu": 2_048}  # For each device.
_ON_ACCELERATORS = 16_384


@dataclasses.dataclass(frozen=True)
class TokenScore:
    token: str  # The text's own characters.
    id: int
    score: float  # Its log-probability when it is masked, in nats.


@dataclasses.dataclass(frozen=True)
class Score:
    text: str
    score: float  # The sum over its tokens.
    tokens: list[TokenScore]


@dataclasses.dataclass(frozen=True)
class Accuracy:
    examples: int
    accuracy: float


@dataclasses.dataclass(frozen=True)
class PairResults(Accuracy):
    phenomena: dict[str, Accuracy]


class Scorer:
    """Makes a copy of a sentence for each of its tokens, with that token masked, and packs the copies."""

    def __init__(self, loaded: LoadedModel, precision: str = "float32") -> None:
        loaded.check_fills_masks()
        self._tokenizer, self._length = loaded.tokenizer, loaded.known_length
        self._mesh = Mesh(jax.local_devices())
        heads = {name: loaded.heads[name] for name in loaded.heads.keys() & {"masked_lm", "mask_decoder"}}
        model_def = ModelDef.of(loaded.architecture, heads, choose_precision(precision, self._mesh.device))
        self._weights = self._mesh.replicate({name: loaded.weights[name] for name in model_def.shapes})

        def log_probabilities(weights: Weights, rows: Batch) -> Array:
            model = model_def.bind(weights)
            states = model.at_masks(rows["tokens"], rows["segments"], rows["first"] + rows["offset"])
            return -model.score("masked_lm", states, rows["target"]).losses

        self._log_probabilities = jax.jit(log_probabilities)

    def sentences(
        self, texts: Iterable[str], *, within_word: bool = False, chunk: int = CHUNK
    ) -> Iterator[Score]:
        """Streams a score for each text, in order.

        `within_word` also masks the later pieces of a token's word, which would otherwise give it away
        (Kauf and Ivanova 2023). In a text too long for the model, each token gets a window around it.
        """
        for given in chunks(texts, chunk):
            some = [as_texts(text, (1,), "a text")[0] for text in given]
            encodings = self._tokenizer.encode_all(some)
            copies = (copy for each in encodings for copy in self._copies(each.ids, within_word))
            values = itertools.chain.from_iterable(map(self._run, chunks(copies, _COPIES_AT_ONCE)))
            for text, encoding in zip(some, encodings, strict=True):
                tokens = [
                    TokenScore(text[start:end], token, next(values))
                    for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True)
                ]
                yield Score(text, math.fsum(token.score for token in tokens), tokens)

    def pairs(self, pairs: Iterable[Sequence[str]], *, within_word: bool = False) -> PairResults:
        """How often the good sentence scores higher. Two that the tokenizer cannot tell apart are a miss."""
        wanted = "a good sentence, a bad one and optionally a phenomenon"
        held = [MinimalPair(*as_texts(p, (2, 3), wanted)) for p in itertools.islice(pairs, MAX_PAIRS + 1)]
        if not 0 < len(held) <= MAX_PAIRS:
            raise UserError(f"give from 1 to {MAX_PAIRS:,} minimal pairs at a time.")
        scores = self.sentences((text for pair in held for text in pair[:2]), within_word=within_word)
        outcomes = collections.defaultdict(list)
        with Progress("Scoring", len(held), unit="pairs") as progress:
            for number, pair in enumerate(held, 1):
                good, bad = next(scores), next(scores)
                differ = [token.id for token in good.tokens] != [token.id for token in bad.tokens]
                outcomes[pair.phenomenon].append(differ and good.score > bad.score)
                progress.update(number)
        phenomena = {
            name: Accuracy(len(right), sum(right) / len(right))
            for name, right in sorted(outcomes.items())
            if name
        }
        return PairResults(len(held), sum(map(sum, outcomes.values())) / len(held), phenomena)

    def _copies(self, ids: list[int], within_word: bool) -> Iterator[Item]:
        special, room = self._tokenizer.special, self._length - FRAME
        assert special.mask is not None
        starts = self._tokenizer.starts_word[ids] if within_word else np.ones(len(ids), bool)
        edges = np.append(np.flatnonzero(starts), len(ids))
        word_ends = edges[np.searchsorted(edges, np.arange(len(ids)), side="right")].tolist()
        for position, (target, word_end) in enumerate(zip(ids, word_ends, strict=True)):
            first = max(0, min(position - room // 2, len(ids) - room))
            tokens = np.array([special.start, *ids[first : first + room], special.end], np.int32)
            tokens[1:-1][position - first : word_end - first] = special.mask
            yield Item(tokens, labels={"offset": np.int32(1 + position - first), "target": np.int32(target)})

    def _run(self, copies: Sequence[Item]) -> list[float]:
        """Every batch is dispatched before any is read."""
        sizes = [len(copy.tokens) for copy in copies]
        pool, unread, values = Pool(sizes), [], np.zeros(len(copies))
        with self._mesh.active():
            while pool.longest:
                shape = self._shape(pool.longest, sum(sizes))
                arrangement = [list(pool.take_row(shape.length, shape.slots)) for _ in range(shape.rows)]
                rows = self._mesh.split(lay_out(copies, arrangement, shape, self._tokenizer.special.pad))
                unread.append((arrangement, self._log_probabilities(self._weights, rows)))
        for arrangement, found in unread:
            for numbers, row in zip(arrangement, self._mesh.fetch(found), strict=True):
                values[numbers] = row[: len(numbers)]
        return values.tolist()

    def _shape(self, longest: int, tokens: int) -> Shape:
        """Powers of two, so that few are compiled. A sentence or two need not pay for a whole batch."""
        length = min(bucket(longest, _SHORTEST_ROW), self._length)
        most = _TOKENS_AT_ONCE.get(self._mesh.device.platform, _ON_ACCELERATORS)
        each = most if tokens > most // 4 else most // 4
        return Shape(self._mesh.size * max(1, each // length), length, -(-length // _TOKENS_A_SLOT))
