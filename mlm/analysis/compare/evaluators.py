"""Metrics that are measured in the same way on every model, however it was trained."""

import abc
import collections
import dataclasses
from pathlib import Path

from mlm import files
from mlm.analysis.suite import suite
from mlm.analysis.suite_tasks import Task
from mlm.config import load_config
from mlm.hub.load import load_model
from mlm.hub.loaded_model import LoadedModel
from mlm.inference.evaluate import evaluate
from mlm.inference.minimal_pairs import read_minimal_pairs
from mlm.inference.score import Scorer
from mlm.tasks.classify.data import read_labelled
from mlm.tasks.fingerprint import fingerprint
from mlm.text.corpus import Corpus
from mlm.text.digests import digest_of
from mlm.text.readers.examples import Reading


class Evaluator(abc.ABC):
    """One column of a comparison."""

    def __init__(self, name: str, *depends_on: object) -> None:
        self.name = name
        self.key = f"{name} {digest_of(depends_on)[:16]}"
        """Under which its metrics are kept. It changes with whatever they depend on, but for the model."""

    @abc.abstractmethod
    def measure(self, run: Path, seed: int) -> float | None:
        """Measures the model of a run; None if it lacks the head for it."""


class HeldOutLoss(Evaluator):
    """The loss on single tokens, masked by the default settings at the same places in the same rows."""

    def __init__(self, corpus: Corpus, length: int) -> None:
        super().__init__("loss", corpus.fingerprint, length)
        self._corpus, self._length = corpus, length

    def measure(self, run: Path, seed: int) -> float | None:
        if (loaded := _masked_lm(run)) is None:
            return None
        # Without the account of its last run, a model is not measured under its own masking.
        return evaluate(dataclasses.replace(loaded, last_run=None), self._corpus, self._length)["loss"]


class MinimalPairs(Evaluator):
    """The share of pairs whose good sentence has the higher pseudo-log-likelihood."""

    def __init__(self, source: str) -> None:
        super().__init__("pairs", fingerprint(source, Reading()))
        self._pairs = list(read_minimal_pairs(source, Reading()))

    def measure(self, run: Path, seed: int) -> float | None:
        loaded = _masked_lm(run)
        return Scorer(loaded).pairs(self._pairs).accuracy if loaded else None


class Probe(Evaluator):
    """A short fine-tuning on one of the suite's tasks. It takes the seed of the run."""

    def __init__(self, folder: Path, task: Task, steps: int, length: int) -> None:
        contents = [fingerprint(source, Reading()) for source in (task.train, task.dev)]
        super().__init__(f"probe/{task.name}", contents, steps, length)
        for source in (task.train, task.dev):  # A fault in one is better found before any training.
            collections.deque(read_labelled(source, Reading(), labelled=True), maxlen=0)
        self._folder, self._task, self._steps, self._length = folder, task, steps, length

    def measure(self, run: Path, seed: int) -> float:
        config = load_config("classify")
        config.init, config.seed = str(run), seed
        config.train.steps, config.data.length = self._steps, self._length
        scratch = run.with_name(f"{run.name}-probe-{digest_of(self.key)[:8]}")
        files.remove_directory(scratch)  # An interrupted one would refuse to resume if `run` has moved.
        results = suite(config, self._folder, scratch, tasks=[self._task.name], seeds=1)
        files.remove_directory(scratch)
        return results.average.mean


def _masked_lm(run: Path) -> LoadedModel | None:
    """ELECTRA's generator does not count: it is not the model that will be used."""
    loaded = load_model(str(run))
    if "masked_lm" not in loaded.current_heads:
        return None
    heads = {name: head for name, head in loaded.heads.items() if name in ("masked_lm", "mask_decoder")}
    return dataclasses.replace(loaded, heads=heads)
