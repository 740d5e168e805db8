"""What a plan puts in place of the devices, the tokenizer and the text that a run would have."""

import dataclasses
import functools
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from mlm.models.layout import Layout
from mlm.objectives import Objective
from mlm.pipeline.packing import Rows
from mlm.runtime.devices import Accelerator
from mlm.runtime.kernel_trials import Sample
from mlm.runtime.mesh import Mesh
from mlm.text.store.token_store import Report, TokenStore
from mlm.text.store.writer import StoreWriter
from mlm.text.tokenizers import Tokenizer, load_tokenizer
from mlm.text.tokenizers.spec import CONTROL_TOKENS
from mlm.training.experiment import Setup

_DOCUMENTS = 8


class NamedMesh(Mesh):
    """Devices that are not at hand. They can be laid out and described, but hold nothing."""

    def __init__(self, devices: list[Accelerator], layout: Layout | None = None) -> None:
        self.devices, self.device = devices, devices[0]
        self.layout = layout or Layout(data=len(devices))
        self.size, self.per_host = self.layout.rows, self.device.per_host(len(devices))

    def place(self, weights: Any) -> Any:
        return weights


class TextlessSetup(Setup):
    """Makes every choice that a run would, on made-up text."""

    @functools.cached_property
    def objective(self) -> Objective:
        return self.with_teachers_weights(self._objective)

    def _samples(self) -> list[Sample]:
        return []  # Made-up documents would not tell which kernel is fastest.

    def sample_rows(self, length: int) -> Rows:
        tokenizer = self.start.tokenizer
        sentence = tokenizer.encode("A.").ids  # Some objectives look for sentences.
        ids = np.tile(sentence, _DOCUMENTS * length)
        with tempfile.TemporaryDirectory() as directory:
            writer = StoreWriter(Path(directory), tokenizer.size)
            writer.add(ids, np.arange(_DOCUMENTS) * length * len(sentence))
            writer.finish(Report(_DOCUMENTS, len(ids), 0, 0, {}))
            return self.objective.rows(TokenStore(directory), length, "made-up text").take([0])


def word_tokenizer() -> Tokenizer:
    """It has every control token, and makes one token of each word, most often the unknown one."""
    with tempfile.TemporaryDirectory() as directory:
        (file := Path(directory, "vocab.txt")).write_text("\n".join([*CONTROL_TOKENS.values(), "A", "."]))
        tokenizer = load_tokenizer(file)
    # Here that token stands for words which a real vocabulary would have, so no text is refused for it.
    tokenizer.special = dataclasses.replace(tokenizer.special, unknown=None)
    return tokenizer
