"""Classes from a few examples each, starting from a sentence-embedding model.

A linear probe on its vectors starts the head, the encoder is tuned under that head (Kumar et al. 2022),
and the probe is fitted again. Cross-validation of all three steps gives the score and the calibration.
"""

import collections
import dataclasses
import functools
import re
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import xxhash
from jax import Array

from mlm.config import Config
from mlm.console import Progress, log
from mlm.errors import UserError
from mlm.hub.load import embeds_sentences
from mlm.hub.loaded_model import LoadedModel
from mlm.models.architecture import HeadSpec
from mlm.models.model import Model, ModelDef, Weights
from mlm.objectives.base import Train
from mlm.objectives.terms import Batch
from mlm.pipeline.items import Item
from mlm.pipeline.packing import Rows
from mlm.runtime.mesh import Mesh
from mlm.tasks.classify.metrics import calibration_error, classification
from mlm.tasks.classify.objective import Classifying
from mlm.tasks.classify.probe import Probe, fit_probe, fit_temperature
from mlm.tasks.dataset import Examples, TaskData
from mlm.tasks.labels import Labels
from mlm.tasks.predictor import Runner, softmax
from mlm.text.readers.examples import Labelled, Reading
from mlm.text.store.copies import canonical

MAX_EXAMPLES = 5_000
MAX_EXAMPLES_A_CLASS = 64  # On average.
EPOCHS, FEWEST_STEPS = 3, 30
SOFTENING = 0.5  # The probe fits its examples, and would leave the encoder no gradient.

_NEVER_HELD_OUT = -1
_MATRIX, _BIAS = "heads.classify.output.embedding", "heads.classify.bias"


class Classification(Classifying):
    """What `objective=classify` names: `FewShot` where that applies, and otherwise plain fine-tuning."""

    @classmethod
    def read_data(cls, config: Config, *, dry_run: bool = False) -> Examples:
        examples = Examples.whole(cls, config)
        if not _is_few_shot(config, examples.train, examples.reading):
            return examples.split(config)
        return dataclasses.replace(examples.split(config) if examples.valid else examples, task=FewShot)

    @classmethod
    def create(cls, config: Config, start: LoadedModel, source: Examples, device: Any) -> Any:
        config.task.few_shot = source.task is FewShot  # The record keeps the choice for resuming.
        create = FewShot.create if config.task.few_shot else super().create
        return create(config, start, source, device)


def _is_few_shot(config: Config, examples: Sequence[Labelled], reading: Reading) -> bool:
    asked = config.task.few_shot
    if asked is False or not (asked or config.init):
        return False
    if not config.init or config.train.freeze_body or len(examples) > MAX_EXAMPLES:
        obstacle = f"init, at most {MAX_EXAMPLES:,} examples, and no train.freeze_body"
    elif any(len(each.texts) > 1 for each in examples) or not Labels.are_classes(examples, reading):
        obstacle = "examples of one text and one class each"
    elif len({canonical(each.texts[0]) for each in examples}) < 2:
        obstacle = "two different texts or more"
    elif asked:
        return True
    elif len(examples) > MAX_EXAMPLES_A_CLASS * len({str(each.label) for each in examples}):
        return False
    elif config.task.pooling == "auto" and embeds_sentences(config.init):
        log.info("With so few examples a class, this is few-shot training (--config.task.few_shot=true).")
        return True
    else:
        log.info("On so few examples, a sentence-embedding model as init usually does far better.")
        return False
    if asked:
        raise UserError(f"task.few_shot needs {obstacle}; unset it.")
    return False


class FewShotData(TaskData):
    uses_best = False  # Only the last checkpoint is refitted and calibrated.
    items: list[Item]  # The examples, and then the names of the classes.

    def usual_steps(self) -> float:
        return max(EPOCHS * self.steps_per_epoch, FEWEST_STEPS)

    def usual_save_interval(self, steps: int) -> int:
        return steps

    def labels(self, name: str) -> np.ndarray:
        return np.array([item.labels[name] for item in self.items])


class _Features(Classifying):
    """Gives the vectors that the head's output layer reads."""

    def read_out(self, model: Model, states: Array, batch: Batch, dropout_keys: Array | None) -> Array:
        return model.heads[self.head].norm(self.pooled(states, batch))


class FewShot(Classifying):
    _runner: Runner | None = None

    @classmethod
    def kept_head(cls, start: LoadedModel, options: dict[str, Any]) -> None:
        start.forget_head(cls.head)

    @classmethod
    def new_head(cls, config: Config, start: LoadedModel, options: dict[str, Any]) -> HeadSpec:
        own = start.heads.get("embed", HeadSpec(outputs=0, pooling="mean"))
        # A prefix for queries alone is about search. Where documents have one too, all text needs one.
        prefix, labels = own.prefix * bool(own.document_prefix), options["labels"]
        return HeadSpec(outputs=len(labels), labels=labels, pooling=own.pooling, norm=True, prefix=prefix)

    def dataset(self, source: Examples, start: LoadedModel, mesh: Mesh) -> FewShotData:
        items = [item for (item,) in self.units(source.train)]
        texts = [canonical(each.texts[0]) for each in source.train]
        folds = _folds(
            texts, [int(np.asarray(each.labels["labels"])) for each in items], self.config.task.folds
        )
        items = [
            item._replace(labels={**item.labels, "fold": f}) for item, f in zip(items, folds, strict=True)
        ]
        for number, name in enumerate(self.labels.names):
            if words := as_words(name):
                (item,) = self.framer.frame_texts([[words]], self.spec.prefix)
                items.append(
                    item._replace(labels={"labels": np.int32(number), "fold": np.int32(_NEVER_HELD_OUT)})
                )
        data = FewShotData(self, source, [[item] for item in items], start, mesh)
        data.items, data.folds = items, int(folds.max()) + 1
        return data

    def rehearse(
        self, data: FewShotData, model_def: ModelDef, mesh: Mesh, weights: Weights, train: Train
    ) -> tuple[Weights, dict]:
        vectors_of = functools.partial(self._vectors, data, model_def, mesh)
        frozen, labels, folds = vectors_of(weights), data.labels("labels"), data.labels("fold")
        logits = np.zeros((len(labels), self.spec.outputs))

        def probe(vectors: np.ndarray, among: np.ndarray | slice = slice(None)) -> Probe:
            return fit_probe(vectors[among], labels[among], self.spec.outputs)

        with Progress("Cross-validating", data.folds, unit="folds") as progress:
            for fold in range(data.folds):
                start = _with_head(weights, probe(frozen, folds != fold).scaled(SOFTENING), mesh)
                tuned = vectors_of(train(start, _without(fold)))
                logits[folds == fold] = probe(tuned, folds != fold)(tuned[folds == fold])
                progress.update(fold + 1)
        measured = folds != _NEVER_HELD_OUT
        found = _cross_validation(logits[measured], labels[measured], folds[measured], self.labels.names)
        return _with_head(weights, probe(frozen).scaled(SOFTENING), mesh), {"cross_validation": found}

    def finish(
        self, data: FewShotData, model_def: ModelDef, mesh: Mesh, weights: Weights, facts: dict
    ) -> tuple[Weights, dict[str, float]]:
        found, vectors = facts["cross_validation"], self._vectors(data, model_def, mesh, weights)
        probe = fit_probe(vectors, data.labels("labels"), self.spec.outputs).scaled(1 / found["temperature"])
        return _with_head(weights, probe, mesh), {f"cv_{name}": value for name, value in found.items()}

    def _vectors(self, data: FewShotData, model_def: ModelDef, mesh: Mesh, weights: Weights) -> np.ndarray:
        if self._runner is None:
            self._runner = Runner(_Features(self.config, self.tokenizer, self.spec), model_def, mesh)
        with self._runner.using(weights):
            vectors = np.stack(self._runner(data.items)).astype(np.float32)
        if not np.isfinite(vectors).all():
            raise UserError("training has diverged; start again with a lower train.learning_rate.")
        return vectors


def as_words(name: str) -> str:
    """A class's name as one more example of it, or nothing if it is a code.

    >>> as_words("card_arrival"), as_words("PlayMusic"), as_words("LABEL_0"), as_words("B")
    ('card arrival', 'Play Music', '', '')
    """
    words = " ".join(re.sub(r"[_.]|(?<=[a-z])(?=[A-Z])", " ", name).split())
    is_code = any(map(str.isdigit, words)) or (words.isascii() and sum(map(str.isalpha, words)) < 3)
    return "" if is_code else words


def _folds(texts: Sequence[str], labels: Sequence[int], count: int) -> np.ndarray:
    """Deals each class's texts out in turn, whatever their order in the file. Copies stay together."""
    first = collections.defaultdict(list)
    for text, label in zip(texts, labels, strict=True):
        first[text].append(label)
    ordered = sorted(first, key=lambda text: (min(first[text]), xxhash.xxh64_intdigest(text.encode())))
    fold = {text: place % count for place, text in enumerate(ordered)}
    return np.array([fold[text] for text in texts], np.int32)


def _without(fold: int) -> Callable[[Rows], Rows]:
    """Its examples stay in the rows and out of the loss, so that one compiled step serves every fold."""
    return lambda rows: rows | {"filled": rows["filled"] & (rows["fold"] != fold)}


def _with_head(weights: Weights, probe: Probe, mesh: Mesh) -> Weights:
    return weights | mesh.place(
        {_MATRIX: probe.matrix.astype(np.float32), _BIAS: probe.bias.astype(np.float32)}
    )


def _cross_validation(
    logits: np.ndarray, labels: np.ndarray, folds: np.ndarray, names: Sequence[str]
) -> dict[str, float]:
    temperature, guesses = fit_temperature(logits, labels), logits.argmax(axis=1)
    by_fold = [float((guesses == labels)[folds == fold].mean()) for fold in np.unique(folds)]
    metrics, chances = classification(labels, guesses, names), softmax(logits / temperature)
    return {
        "accuracy": metrics["accuracy"],
        "accuracy_std": statistics.stdev(by_fold),
        "macro_f1": metrics["macro_f1"],
        "calibration_error": calibration_error(chances.max(axis=1), guesses == labels),
        "temperature": temperature,
        "folds": len(by_fold),
    }
