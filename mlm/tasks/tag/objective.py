"""A tag for each word, which its first piece carries (Devlin et al. 2019, section 5.3)."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from mlm.config import Config
from mlm.models.model import Model
from mlm.objectives.terms import Batch, Term, cross_entropy
from mlm.pipeline.framing import owners, windows
from mlm.pipeline.items import UNTAGGED, Item
from mlm.tasks.base import Task
from mlm.tasks.dataset import reading_of
from mlm.tasks.labels import Labels
from mlm.tasks.tag.data import read_tagged
from mlm.tasks.tag.predict import Tagger
from mlm.tasks.tag.schemes import roles_of
from mlm.text.readers.examples import Reading, Tagged
from mlm.text.tokenizers import Encoding, Tokenizer


class Tagging(Task[Tagged]):
    head = "tag"
    predictor = Tagger
    per_token = True

    @classmethod
    def read(cls, source: str, reading: Reading, *, labelled: bool = True, **_: Any) -> Iterator[Tagged]:
        return read_tagged(source, reading, labelled=labelled)

    @staticmethod
    def texts(example: Tagged) -> Sequence[str]:
        return [example.text]

    @classmethod
    def head_options(cls, config: Config, tokenizer: Tokenizer, examples: Sequence[Tagged]) -> dict:
        return {"labels": Labels.of_tags(examples, reading_of(config)).names}

    @functools.cached_property
    def labels(self) -> Labels:
        return Labels("single", self.spec.labels).renamed(self.reading)

    def encode(self, examples: Sequence[Tagged]) -> list[list[Item]]:
        """In an example's items, exactly one token is tagged for each word: with 0 if its tag is unknown."""
        if examples[0].tags is None:
            tags = [np.zeros(len(example.words), np.int32) for example in examples]
        else:
            tags = self.labels.encode_tags(examples, self.reading)
        encodings = self.tokenizer.encode_all([example.text for example in examples])
        return [
            self._windows(*self._pieces(example.words, encoding), known)
            for example, encoding, known in zip(examples, encodings, tags, strict=True)
        ]

    def _pieces(self, words: Sequence[tuple[int, int]], encoding: Encoding) -> tuple[list[int], list[int]]:
        """The ids, and each word's first among them. A word without a piece of its own is given one."""
        unknown, pad = self.tokenizer.special.unknown, self.tokenizer.special.pad
        ids: list[int] = []
        firsts, taken = [], 0
        for start, end in words:
            while taken < len(encoding.ids) and encoding.offsets[taken][0] < start:
                ids.append(encoding.ids[taken])
                taken += 1
            firsts.append(len(ids))
            if taken == len(encoding.ids) or encoding.offsets[taken][0] >= end:
                ids.append(pad if unknown is None else unknown)
        return ids + encoding.ids[taken:], firsts

    def _windows(self, ids: list[int], firsts: list[int], tags: np.ndarray) -> list[Item]:
        spans = windows(len(ids), room := self.framer.room(), self.stride_within(room))
        by_piece = np.full(len(ids), UNTAGGED, np.int32)
        by_piece[firsts] = tags
        owner, parts = owners(spans), (slice(span.start, span.stop) for span in spans)
        return [
            self.framer.frame_tagged(ids[part], np.where(owner[part] == number, by_piece[part], UNTAGGED))
            for number, part in enumerate(parts)
        ]

    def decoding(self) -> dict[str, Any]:
        """What a program without mlm needs to give the same entities."""
        return {"stride": self.stride_within(self.framer.room()), "roles": roles_of(self.labels.names)}

    def terms(self, model: Model, batch: Batch, dropout_keys: Array | None) -> dict[str, Term]:
        losses, right = cross_entropy(self.outputs(model, batch, dropout_keys), jnp.maximum(batch["tags"], 0))
        tagged = batch["tags"] != UNTAGGED
        return {"loss": Term.of(losses, tagged), "accuracy": Term.of(right, tagged)}
