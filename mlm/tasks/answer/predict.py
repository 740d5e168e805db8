"""The best span over all windows on a passage."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from mlm.tasks.answer.metrics import answering
from mlm.tasks.predictor import Predictor, as_texts, softmax, with_progress
from mlm.text.readers.examples import Question

if TYPE_CHECKING:
    from mlm.tasks.answer.objective import Answering, Window

USUAL_ANSWER_LENGTH = 30


@dataclasses.dataclass(frozen=True)
class Reply:
    answer: str  # The passage's own characters, from `start` to `end`; empty if it holds none.
    start: int
    end: int
    score: float  # The probability of that start and that end, in their window.
    id: str = ""


class Answerer(Predictor[Question, Reply]):
    task: "Answering"
    judged_by = ("f1",)
    abstains: bool | None = None
    """Whether "no answer" is a choice, if that is not left to the model's training or to the file."""

    def example(self, given: Any) -> Question:
        if isinstance(given, Question):
            return given
        return Question(*as_texts(given, (2,), "a question and a passage"))  # type: ignore[arg-type]

    def predict_chunk(self, examples: Sequence[Question]) -> Iterable[Reply]:
        return self._replies(examples, abstains=self._allowed(self.task.spec.abstains))

    def measure(self, examples: Sequence[Question]) -> dict[str, float]:
        """As in SQuAD, "no answer" is a choice only where some question of the file has none."""
        gold = [[answer.text for answer in example.answers or ()] for example in examples]
        abstains = self._allowed(not all(gold))
        replies = [
            each for some in with_progress(examples) for each in self._replies(some, abstains=abstains)
        ]
        return answering(gold, [each.answer for each in replies], [each.passage for each in examples])

    def _allowed(self, usually: bool) -> bool:
        return usually if self.abstains is None else self.abstains

    def _replies(self, examples: Sequence[Question], *, abstains: bool) -> Iterable[Reply]:
        windows = list(self.task.windows(examples))
        outputs = self.run([[window.item for window in its] for its in windows])
        for example, its, logits in zip(examples, windows, outputs, strict=True):
            # The passage holds no answer only if every window says so.
            least_empty = min(logits, key=lambda each: each[0].sum())
            nothing = least_empty[0].sum() if abstains else -np.inf, 0, 0, _probability(least_empty, 0, 0)
            spans = [self._best_span(*each) for each in zip(its, logits, strict=True) if each[0].offsets]
            _, start, end, score = max([*spans, nothing], key=lambda span: span[0])
            yield Reply(example.passage[start:end], start, end, score, example.id)

    def _best_span(self, window: "Window", logits: np.ndarray) -> tuple[float, int, int, float]:
        """Its summed logits, its characters and its probability."""
        at, longest = window.item.second, self.task.spec.output_length or USUAL_ANSWER_LENGTH
        starts, ends = logits[at : at + len(window.offsets)].T
        ends = np.pad(ends, (0, longest - 1), constant_values=-np.inf)
        sums = starts[:, None] + np.lib.stride_tricks.sliding_window_view(ends, longest)
        first, further = divmod(int(sums.argmax()), longest)
        characters = window.offsets[first][0], window.offsets[first + further][1]
        return sums[first, further], *characters, _probability(logits, at + first, at + first + further)


def _probability(logits: np.ndarray, first: int, last: int) -> float:
    of_starts, of_ends = softmax(logits.T)
    return float(of_starts[first] * of_ends[last])
