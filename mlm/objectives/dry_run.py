"""Made-up text of any amount, on which a plan makes every choice that a run would."""

import math
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from mlm.objectives.packed_text import PackedText
from mlm.objectives.text_data import Texts
from mlm.pipeline.batches import Batches
from mlm.pipeline.packing import Rows
from mlm.runtime.kernel_trials import Sample
from mlm.text.store.token_store import Report, StoreWriter, TokenStore

if TYPE_CHECKING:
    from mlm.objectives.base import Objective

_DOCUMENTS = 8


class MadeUpTexts(Texts):
    def __init__(self) -> None:
        pass

    def dataset(self, objective: "Objective", vocab_size: int, ways: int) -> PackedText:
        return _MadeUpData(objective, ways)


class _MadeUpData(PackedText):
    steps_per_epoch, valid_rows, caveat = math.inf, 0, ""

    def __init__(self, objective: "Objective", ways: int) -> None:
        self._objective, self.log_frequencies = objective, objective.log_frequencies
        super().__init__(objective.config, ways)

    def batches_of(self, length: int, batch: int, filler: int = 0) -> Batches:
        return _OneRow(self._objective, length)

    def kernel_samples(self, ways: int) -> list[Sample]:
        return []  # Made-up documents would not tell which kernel is fastest.

    def describe(self) -> str:
        return "Made-up text."


class _OneRow(Batches):
    def __init__(self, objective: "Objective", length: int) -> None:
        sentence = objective.tokenizer.encode("A.").ids  # Some objectives look for sentences.
        ids = np.tile(sentence, _DOCUMENTS * length)
        with tempfile.TemporaryDirectory() as directory:
            writer = StoreWriter(Path(directory), objective.tokenizer.size)
            writer.add(ids, np.arange(_DOCUMENTS) * length * len(sentence))
            writer.finish(Report(_DOCUMENTS, len(ids), 0, 0, {}))
            self._row = objective.rows(TokenStore(directory), length, "made-up text").take([0])

    def __getitem__(self, step: int) -> Rows:
        return self._row
