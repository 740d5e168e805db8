"""Metrics that are measured in the same way on every model, however it was trained."""

import collections
import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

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


class Evaluator(NamedTuple):
    """One column of a comparison."""

    name: str
    depends_on: tuple[object, ...]  # All that its metric does, but for the model.
    measure: Callable[[Path, int], float | None]  # From a run and its seed; None for want of the head.

    @property
    def key(self) -> str:
        """Under which its metrics are kept."""
        return f"{self.name} {digest_of(self.depends_on)[:16]}"


def held_out_loss(corpus: Corpus, length: int) -> Evaluator:
    """The loss on single tokens, masked by the default settings at the same places in the same rows."""

    def measure(run: Path, seed: int) -> float | None:
        if (loaded := _masked_lm(run)) is None:
            return None
        # Without the account of its last run, a model is not measured under its own masking.
        return evaluate(dataclasses.replace(loaded, last_run=None), corpus, length)["loss"]

    return Evaluator("loss", (corpus.fingerprint, length), measure)


def minimal_pairs(source: str) -> Evaluator:
    """The share of pairs whose good sentence has the higher pseudo-log-likelihood."""
    contents, pairs = fingerprint(source, Reading()), list(read_minimal_pairs(source, Reading()))

    def measure(run: Path, seed: int) -> float | None:
        loaded = _masked_lm(run)
        return Scorer(loaded).pairs(pairs).accuracy if loaded else None

    return Evaluator("pairs", (contents,), measure)


def probe(folder: Path, task: Task, steps: int, length: int) -> Evaluator:
    """A short fine-tuning on one of the suite's tasks. It takes the seed of the run."""
    contents = [fingerprint(source, Reading()) for source in (task.train, task.dev)]
    for source in (task.train, task.dev):  # A fault in one is better found before any training.
        collections.deque(read_labelled(source, Reading(), labelled=True), maxlen=0)

    def measure(run: Path, seed: int) -> float:
        config = load_config("classify")
        config.init, config.seed, config.train.steps, config.data.length = str(run), seed, steps, length
        scratch = run.with_name(f"{run.name}-probe-{digest_of(task.name)[:8]}")
        files.remove(scratch)  # An interrupted one would refuse to resume if `run` has moved.
        results = suite(config, folder, scratch, tasks=[task.name], seeds=1)
        files.remove(scratch)
        return results.average.mean

    return Evaluator(f"probe/{task.name}", (contents, steps, length), measure)


def _masked_lm(run: Path) -> LoadedModel | None:
    """ELECTRA's generator does not count: it is not the model that will be used."""
    loaded = load_model(str(run))
    if "masked_lm" not in loaded.current_heads:
        return None
    heads = {name: head for name, head in loaded.heads.items() if name in ("masked_lm", "mask_decoder")}
    return dataclasses.replace(loaded, heads=heads)
