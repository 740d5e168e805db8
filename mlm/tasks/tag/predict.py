"""Tags for words, and the entities that they spell."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from mlm.errors import UserError
from mlm.pipeline.items import UNTAGGED
from mlm.tasks.predictor import Predictor, softmax, with_progress
from mlm.tasks.tag.metrics import entity_f1
from mlm.tasks.tag.schemes import entities, entity_types
from mlm.tasks.tag.words import join_words, split_words
from mlm.text.readers.examples import Tagged

if TYPE_CHECKING:
    from mlm.tasks.tag.objective import Tagging


@dataclasses.dataclass(frozen=True)
class Span:
    text: str  # The input's own characters, from `start` to `end`.
    start: int
    end: int
    label: str
    score: float  # For an entity, the mean of its words'.


@dataclasses.dataclass(frozen=True)
class Tags:
    text: str
    words: list[Span]
    entities: list[Span]  # Empty where the tags mark none, as parts of speech do not.


class Tagger(Predictor[Tagged, Tags]):
    task: "Tagging"
    judged_by = ("f1", "accuracy")

    def example(self, given: Any) -> Tagged:
        if isinstance(given, Tagged):
            return given._replace(tags=None)
        if isinstance(given, str):
            return Tagged(given, split_words(given))
        if not (isinstance(given, list | tuple) and all(isinstance(word, str) for word in given)):
            raise UserError(f"each input for this model is a text or a list of words, not {given!r:.80}.")
        return Tagged(*join_words(list(given)))

    def predict_chunk(self, examples: Sequence[Tagged]) -> Iterable[Tags]:
        return map(self._spans, examples, self._chances(examples))

    def measure(self, examples: Sequence[Tagged]) -> dict[str, float]:
        names, gold = self.task.labels.names, self.task.labels.encode_tags(examples, self.task.reading)
        chances = [
            each for some in with_progress(examples) for each in self._chances(list(map(self.example, some)))
        ]
        of_gold = np.take_along_axis(np.concatenate(chances), np.concatenate(gold)[:, None], axis=1)
        guesses = [each.argmax(axis=1) for each in chances]
        right = np.concatenate(guesses) == np.concatenate(gold)
        metrics = {"loss": float(-np.log(of_gold).mean()), "accuracy": float(right.mean())}
        if not entity_types(names):
            return metrics
        # The file says where its entities lie, since the model's scheme may be unable to part two.
        present = (
            [
                (entities([names[ids[first]]])[0][0], first, after)
                for _, first, after in entities(each.tags or ())
            ]
            for each, ids in zip(examples, gold, strict=True)
        )
        return metrics | entity_f1(present, (entities([names[x] for x in ids]) for ids in guesses))

    def _chances(self, examples: Sequence[Tagged]) -> list[np.ndarray]:
        """For each example, [words, tags]."""
        items = self.task.encode(examples)
        return [
            softmax(np.concatenate([x[item.tags != UNTAGGED] for item, x in zip(its, logits, strict=True)]))
            for its, logits in zip(items, self.run(items), strict=True)
        ]

    def _spans(self, example: Tagged, chances: np.ndarray) -> Tags:
        text, places, scores = example.text, example.words, chances.max(axis=1)
        tags = [self.task.labels.names[tag] for tag in chances.argmax(axis=1).tolist()]

        def span(label: str, first: int, after: int) -> Span:
            start, end = places[first][0], places[after - 1][1]
            return Span(text[start:end], start, end, label, float(scores[first:after].mean()))

        words = [span(tag, number, number + 1) for number, tag in enumerate(tags)]
        found = entities(tags) if entity_types(self.task.labels.names) else []
        return Tags(text, words, [span(*entity) for entity in found])
