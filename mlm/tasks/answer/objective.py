"""The span of a passage that answers a question (Devlin et al. 2019, sections 4.2 and 4.3)."""

import bisect
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mlm.config import Config
from mlm.console import log
from mlm.errors import UserError
from mlm.models.architecture import HeadSpec
from mlm.models.model import Model
from mlm.objectives.terms import Batch, Term
from mlm.pipeline.framing import Framer, windows
from mlm.pipeline.items import Item
from mlm.tasks.answer.data import read_questions
from mlm.tasks.answer.predict import USUAL_ANSWER_LENGTH, Answerer
from mlm.tasks.base import Task, in_slot
from mlm.text.readers.examples import Question, Reading
from mlm.text.tokenizers import Tokenizer

NO_ANSWER = np.zeros(2, np.int32)  # A window without the whole answer points at its first token.

_QUESTIONS_AT_ONCE = 4_096


class Window(NamedTuple):
    item: Item
    offsets: Sequence[tuple[int, int]]  # The characters of each passage token in it.


class Answering(Task[Question]):
    head = "answer"
    predictor = Answerer
    per_token = True

    def __init__(self, config: Config, tokenizer: Tokenizer, spec: HeadSpec) -> None:
        super().__init__(config, tokenizer, spec)
        room = self.framer.room(pair=True)
        self._questions = Framer(tokenizer, min(config.task.question_length, room // 2))
        self._too_long = 0
        self._stride = self.stride_within(room - self._questions.length)

    @classmethod
    def read(cls, source: str, reading: Reading, *, labelled: bool = True, **_: Any) -> Iterator[Question]:
        return read_questions(source, reading, labelled=labelled)

    @staticmethod
    def texts(example: Question) -> Sequence[str]:
        return example.passage, example.question

    @classmethod
    def head_options(cls, config: Config, tokenizer: Tokenizer, examples: Sequence[Question]) -> dict:
        answers = [example.answers[0].text for example in examples if example.answers]
        if not answers:
            raise UserError("no question in data.train has an answer; there is nothing to learn.")
        longest = np.quantile([len(ids) for ids in Framer(tokenizer, config.data.length).ids(answers)], 0.99)
        return {
            "output_length": max(USUAL_ANSWER_LENGTH, int(longest)),
            "abstains": len(answers) < len(examples),
        }

    def windows(self, examples: Sequence[Question]) -> Iterator[list[Window]]:
        """Each question beside every stretch of its passage."""
        for first in range(0, len(examples), _QUESTIONS_AT_ONCE):
            some = examples[first : first + _QUESTIONS_AT_ONCE]
            texts = list(dict.fromkeys(example.passage for example in some))
            passages = dict(zip(texts, self.tokenizer.encode_all(texts), strict=True))
            questions = self.framer.ids([self.spec.prefix + example.question.strip() for example in some])
            for example, asked in zip(some, questions, strict=True):
                self._questions.count(truncated=len(asked) > self._questions.length)
                question, passage = asked[: self._questions.length], passages[example.passage]
                spans = windows(len(passage.ids), self.framer.room(pair=True) - len(question), self._stride)
                parts = (slice(span.start, span.stop) for span in spans)
                yield [Window(self.framer.frame(question, passage.ids[p]), passage.offsets[p]) for p in parts]

    def encode(self, examples: Sequence[Question]) -> list[list[Item]]:
        encoded = []
        for example, its in zip(examples, self.windows(examples), strict=True):
            wanted = _characters(example, its)
            spans = [_span(window, *wanted) for window in its]
            encoded.append([w.item._replace(labels={"span": s}) for w, s in zip(its, spans, strict=True)])
            self._too_long += bool(example.answers) and not _has_answer(encoded[-1])
        return encoded

    def units(self, examples: Sequence[Question]) -> list[list[Item]]:
        """Without the questions whose answer fits no window, which would teach that there is none."""
        self.check_coverage(examples)
        kept = [
            items
            for example, items in zip(examples, self.encode(examples), strict=True)
            if self.config.data.version == 1 or not example.answers or _has_answer(items)
        ]
        if not kept:
            raise UserError(f"no answer fits a window of {self.framer.length} tokens; raise data.length.")
        return [[item] for items in kept for item in items]

    def decoding(self) -> dict[str, Any]:
        """What a program without mlm needs to give the same answers."""
        lengths = {
            "question_length": self._questions.length,
            "answer_length": self.spec.output_length or USUAL_ANSWER_LENGTH,
        }
        return lengths | {"stride": self._stride, "abstains": self.spec.abstains}

    def report(self) -> None:
        super().report()
        self._questions.report("questions")
        if self._too_long:
            cure = "raise data.length, or lower task.stride"
            log.warning(f"{self._too_long:,} answers fit no window, and cannot be learnt or found; {cure}.")
        self._too_long = 0

    def terms(self, model: Model, batch: Batch, dropout_keys: Array | None) -> dict[str, Term]:
        logits_BL2 = self.outputs(model, batch, dropout_keys)
        inside_BSL = in_slot(batch["segments"], batch["first"].shape[1])
        own_BSL2 = jnp.where(inside_BSL[..., None], logits_BL2[:, None], jnp.finfo(jnp.float32).min)
        wanted_BS2 = jnp.take_along_axis(logits_BL2, batch["first"][..., None] + batch["span"], axis=1)
        losses_BS2 = jnp.where(batch["filled"][..., None], jax.nn.logsumexp(own_BSL2, axis=2) - wanted_BS2, 0)
        return {"loss": Term.of(losses_BS2.mean(axis=-1), batch["filled"])}


def _has_answer(items: Sequence[Item]) -> bool:
    return any(item.labels["span"] is not NO_ANSWER for item in items)


def _characters(example: Question, its: Sequence[Window]) -> tuple[int, int]:
    """Where the first answer's tokens start and end; an empty stretch if there is no answer."""
    if not example.answers:
        return 0, 0
    text, start = example.answers[0]
    start, end = start + len(text) - len(text.lstrip()), start + len(text.rstrip())
    touched = [span for window in its for span in window.offsets if span[0] < end and span[1] > start]
    if not touched:
        raise UserError(f"{example.place}: the answer {text!r} has no character that the tokenizer keeps.")
    return min(touched)[0], max(touched)[1]


def _span(window: Window, start: int, end: int) -> np.ndarray:
    offsets = window.offsets
    if start == end or not offsets or start < offsets[0][0] or end > offsets[-1][1]:
        return NO_ANSWER
    first = bisect.bisect_left(offsets, start, key=lambda span: span[0])
    last = bisect.bisect_right(offsets, end, key=lambda span: span[1]) - 1
    return window.item.second + np.array([first, last], np.int32)
