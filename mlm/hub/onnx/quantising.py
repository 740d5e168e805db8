"""Finding how much of a model can be in int8 while it keeps its answers."""

import functools
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from pydoc_data.topics import topics
from typing import NamedTuple

import numpy as np

from mlm.console import Progress, log
from mlm.hub.loaded_model import LoadedModel
from mlm.hub.onnx.matrices import TRIED, Int8Matrices, TrialMatrices
from mlm.hub.onnx.model import build_graph
from mlm.hub.onnx.session import OnnxModel, Session
from mlm.models.model import Model
from mlm.pipeline.framing import Framer
from mlm.pipeline.items import Item
from mlm.text.prose import MIN_WORDS, paragraphs

MIN_SAME = 0.97  # The share of its decisions that int8 must keep.
MIN_EXPLAINED = 0.99  # For vectors and numbers: one less the squared error, over their variance among texts.
MIN_EXPLAINED_BESIDE = 0.95  # For the untrained vectors that come with a pretrained model's logits.
MAX_FLOAT_SHARE = 0.5  # Of the weights. With more, little is left of int8's size and speed.

_AIM = 2 / 3  # Of the loss that is allowed, so that other text passes too: 98% for a limit of 97%.
_LEAST_STEP = 0.6  # Each round leaves at most this share of the error.
_PROBE_TEXTS, _PROBE_LENGTH = 6, 24
# For one figure. At 97%, the standard error is 0.8 points with 500 decisions, and 0.5 with 1,000.
_INPUTS_NEEDED = {"vectors": 64, "scores": 250}
_USUAL_INPUTS = 500
_TOKENS_NEEDED = 5_000  # Where every fifth token is hidden or replaced.
_BLANKS = slice(1, -1, 5)
_MIN_MARKED = 100
_MIN_FOR_A_GLANCE, _CLEAR_EXCESS = 200, 2
_TEXTS_AT_ONCE = 256  # Enough for each core to have batches of its own.

Inputs = Sequence[Sequence[str]]
"""Texts or pairs."""


class Agreement(NamedTuple):
    level: float
    needed: float
    words: str

    @property
    def is_enough(self) -> bool:
        """Whether the level reaches the one that is needed."""
        return self.level >= self.needed

    @property
    def excess(self) -> float:
        """What is lost, as a multiple of what may be."""
        return (1 - self.level) / (1 - self.needed) if np.isfinite(self.level) else np.inf


class Measure:
    """What one head is given, and which of its outputs count."""

    def __init__(self, loaded: LoadedModel, head: str, *, beside: bool = False) -> None:
        self._min_explained = MIN_EXPLAINED_BESIDE if beside else MIN_EXPLAINED
        self.head, self._loaded, self._spec = head, loaded, loaded.heads[head]
        self._is_multi_label = head == "classify" and self._spec.multi_label
        is_number = head == "classify" and self._spec.outputs == 1 and not self._is_multi_label
        self._unit = {
            "masked_lm": "top guesses",
            "replaced": "verdicts",
            "answer": "starts and ends",
            "tag": "tags",
            "embed": "vectors",
        }.get(head, "scores" if is_number else "labels")
        self._is_continuous = self._unit in _INPUTS_NEEDED
        self._is_choice = not (self._is_continuous or self._is_multi_label or head == "replaced")

    def built_in(self) -> Inputs:
        """Built-in English text: pairs if the head reads pairs."""
        return built_in_text(pairs=bool(self._spec.pair) or self.head == "answer")

    def items(self, inputs: Inputs, max_length: int = 512) -> list[Item]:
        """Tokenizes `inputs`, and corrupts them for a pretraining head."""
        length = min(self._loaded.usual_length(self.head, self._spec), max_length)
        items = Framer(self._loaded.tokenizer, length).frame_texts(inputs, self._spec.prefix)
        for item in items:  # Copying a token that it can see, or passing clean text, would be too easy.
            if self.head == "masked_lm":
                item.tokens[_BLANKS] = self._loaded.tokenizer.special.mask
            elif self.head == "replaced":
                item.tokens[_BLANKS] = np.roll(item.tokens[_BLANKS], 1)
        return items

    def fullness(self, items: Sequence[Item]) -> np.ndarray:
        """After each of `items`, the share of the text that one figure needs."""
        if self.head in ("masked_lm", "replaced"):
            return np.cumsum([len(item.tokens) for item in items]) / _TOKENS_NEEDED
        return np.arange(1, len(items) + 1) / _INPUTS_NEEDED.get(self._unit, _USUAL_INPUTS)

    def error(self, exact: np.ndarray, rounded: np.ndarray) -> float:
        """The squared error of one item's outputs. It is smooth, so a few texts can rank the layers."""
        moved = self._rows(rounded - exact)
        return float((moved.var(axis=1) if self._is_choice else np.square(moved).mean(axis=1)).sum())

    def answers(self, session: Session, items: Sequence[Item]) -> np.ndarray:
        """The decisions or vectors that a graph gives for `items`, end to end."""
        found: dict[int, np.ndarray] = {}
        with Progress("Comparing", len(items), unit="texts") as progress:
            for start in range(0, len(items), _TEXTS_AT_ONCE):
                for number, output in session.stream(items[start : start + _TEXTS_AT_ONCE]):
                    found[start + number] = self._answer(self._rows(output))
                progress.update(len(found))
        return np.concatenate([found[number] for number in range(len(items))])

    def agreement(self, exact: np.ndarray, rounded: np.ndarray) -> Agreement:
        """Compares the `answers` of the float graph with those of an int8 one."""
        if self._is_continuous:
            # Unlike a cosine, this gives no credit for what all vectors have in common.
            variance = exact.var(axis=0).sum() or np.square(exact[0]).sum() or 1.0
            level = 1 - np.square(rounded - exact).sum(axis=1).mean() / variance
            words = f"{_percent(level)} of the variance of {len(exact):,} {self._unit}"
            return Agreement(float(level), self._min_explained, words)
        same = exact == rounded
        if len(same) and (self.head == "tag" or self._is_multi_label):
            # As in F1, agreeing on the many "O"s or absent labels earns nothing.
            usual = np.bincount(exact).argmax()
            marked = (exact != usual) | (rounded != usual)
            same = same[marked] if marked.sum() >= _MIN_MARKED else same
        level = same.mean() if len(same) else 1.0
        return Agreement(float(level), MIN_SAME, f"{_percent(level)} of {len(same):,} {self._unit}")

    def _rows(self, output: np.ndarray) -> np.ndarray:
        """[answers, values] of one item."""
        if self.head == "masked_lm":
            return output[_BLANKS]
        return output.T if self.head == "answer" else np.atleast_2d(output)

    def _answer(self, rows: np.ndarray) -> np.ndarray:
        if self._is_continuous:
            return rows.astype(np.float64)
        return rows.argmax(axis=1) if self._is_choice else rows.ravel() > 0


class Sample:
    """Some inputs, and the float graph's answers to them."""

    def __init__(self, measure: Measure, items: Sequence[Item], source: str, exact: Session) -> None:
        self.head, self._measure, self._items, self._source = measure.head, measure, items, source
        self._expected = measure.answers(exact, items)

    def agreement(self, rounded: Session) -> Agreement:
        """On a quarter of the inputs, if that shows a clear failure."""
        first = len(self._items) // 4 if len(self._items) >= _MIN_FOR_A_GLANCE else len(self._items)
        answers = self._measure.answers(rounded, self._items[:first])
        found = self._measure.agreement(self._expected[: len(answers)], answers)
        if (rest := self._items[first:]) and found.excess < _CLEAR_EXCESS:
            answers = np.concatenate([answers, self._measure.answers(rounded, rest)])
            found = self._measure.agreement(self._expected, answers)
        return found._replace(words=f"{found.words} on {self._source}")


def samples(
    measures: Sequence[Measure], own: Inputs, exact: OnnxModel
) -> tuple[list[Sample], list[Sample], Inputs]:
    """Samples to search on, samples that are held out, and inputs that are not held out.

    Where the user's `own` text is too short for a figure to mean much, built-in text must pass as well.
    """
    own = _shuffled(own)
    sides: tuple[list[Sample], list[Sample]] = [], []
    for measure in measures:
        for inputs, source in (own, "your text"), (measure.built_in(), "built-in text"):
            items = measure.items(inputs[: 2 * _USUAL_INPUTS])
            for side, half in zip(sides, (items[1::2], items[::2]), strict=True):
                if half:
                    enough = np.searchsorted(measure.fullness(half), 1) + 1
                    side.append(Sample(measure, half[:enough], source, exact.session(measure.head)))
            if items and measure.fullness(items)[-1] >= 1:
                break
    return *sides, [*own[1::2], *measures[0].built_in()[1::2]]


class Sensitivity(NamedTuple):
    layer: str
    size: int
    error: float  # Of the outputs, with this layer alone in int8.


def search(
    write: Callable[[Int8Matrices], OnnxModel],
    searched: Sequence[Sample],
    held_out: Sequence[Sample],
    model: Model,
    measure: Measure,
    probe: Inputs,
) -> tuple[Int8Matrices, list[Agreement]]:
    """Writes ever more careful graphs until one agrees with float32, or no more may stay in float.

    Returns the last one, with its agreement on the `held_out` samples, which have no say in a layer's rank;
    or with its worst agreement, if that is too low.
    """
    matrices, ranked = Int8Matrices(), list[Sensitivity]()
    while True:
        export = write(matrices)
        worst = max(_agreements(export, searched), key=lambda each: each.excess)
        confirmed = _agreements(export, held_out) if worst.excess <= _AIM else []
        if confirmed and all(each.is_enough for each in confirmed):
            return matrices, confirmed
        worst = max([worst, *confirmed], key=lambda each: each.excess)
        log.info(f"Int8{describe(matrices)} keeps {worst.words}; trying for more.")
        in_float: list[str] = []
        if matrices.rotated:
            ranked = ranked or _sensitivities(model, measure, probe)
            in_float = _more_in_float(ranked, matrices, min(_LEAST_STEP, _AIM / worst.excess))
            if len(in_float) == len(matrices.in_float):
                return matrices, (confirmed or _agreements(export, held_out)) if worst.is_enough else [worst]
        matrices = Int8Matrices(in_float, rotated=True)


def describe(matrices: Int8Matrices) -> str:
    """Says which precautions an int8 graph takes, as words to follow "int8"."""
    if matrices.in_float:
        return f" with rotations and {len(matrices.in_float)} of {len(matrices.layers)} layers in float32"
    return " with rotations" * matrices.rotated


def _sensitivities(model: Model, measure: Measure, inputs: Inputs) -> list[Sensitivity]:
    """Of each layer that the head of `measure` reads."""
    trial, items = TrialMatrices(), measure.items(inputs[:_PROBE_TEXTS], _PROBE_LENGTH)
    session = Session(build_graph(model, [measure.head], trial), measure.head, "a trial")

    def outputs(tried: int) -> list[np.ndarray]:
        session.other_inputs = trial.inputs | {TRIED: np.array(tried, np.int64)}
        return session.batch(items)

    exact, found = outputs(-1), []
    with Progress("Ranking", len(trial.layers), unit="layers") as progress:
        for number, (layer, sizes) in enumerate(trial.layers.items()):
            error = sum(map(measure.error, exact, outputs(number)))
            found.append(Sensitivity(layer, sum(sizes.values()), error))
            progress.update(number + 1)
    return found


def _agreements(export: OnnxModel, samples: Sequence[Sample]) -> list[Agreement]:
    return [sample.agreement(export.session(sample.head)) for sample in samples]


def _more_in_float(layers: list[Sensitivity], matrices: Int8Matrices, share: float) -> list[str]:
    """Adds the layers with the most error for their size, until that `share` of the error is left."""
    in_float = list(matrices.in_float)
    rest = [each for each in layers if each.layer not in in_float]
    room = sum(each.size for each in rest) - (1 - MAX_FLOAT_SHARE) * sum(each.size for each in layers)
    unwanted = (1 - share) * sum(each.error for each in rest)  # Independent errors' squares add up.
    for each in sorted(rest, key=lambda each: -each.error / each.size):
        if unwanted > 0 and each.size <= room:
            in_float.append(each.layer)
            room, unwanted = room - each.size, unwanted - each.error
    return in_float


def _percent(level: float) -> str:
    """Rounded down, so that a figure below a limit never reads as the limit."""
    return f"{np.floor(1000 * level + 1e-6) / 10:.1f}%"


def _shuffled(inputs: Inputs) -> Inputs:
    distinct = list(dict.fromkeys(map(tuple, inputs)))
    return [distinct[number] for number in np.random.default_rng(0).permutation(len(distinct))]


@functools.cache
def built_in_text(*, pairs: bool) -> Inputs:
    """Sentences of Python's language reference, which is English that every installation has."""
    prose = (paragraph for topic in topics.values() for paragraph in paragraphs(topic))
    split = dict.fromkeys(
        each for paragraph in prose for each in re.split(r"(?<=[.?!]) (?=[A-Z])", paragraph)
    )
    sentences = [each for each in split if MIN_WORDS <= len(each.split()) <= 30]
    return _shuffled(list(_pairs(sentences)) if pairs else [[each] for each in sentences])


def _pairs(sentences: Sequence[str]) -> Iterator[tuple[str, str]]:
    """A question about a sentence, with that sentence or the next, so that some match and some do not."""
    for number, (sentence, following) in enumerate(itertools.pairwise(sentences)):
        words = sentence.rstrip(".:").split()
        yield f"What {' '.join(words[len(words) // 3 :])}?", following if number % 4 == 3 else sentence
