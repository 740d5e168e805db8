"""Contrastive training on a corpus's own sentences. The start is kept unless it is beaten on a hold-out."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
import xxhash

from mlm.config import Config
from mlm.errors import UserError
from mlm.hub.load import embeds_sentences
from mlm.hub.loaded_model import LoadedModel
from mlm.models.architecture import Architecture
from mlm.pipeline.items import Item
from mlm.runtime.mesh import Mesh
from mlm.tasks.dataset import Examples, TaskData, reading_of
from mlm.tasks.embed.objective import MEAN_POOLED, POSITIVE, QUERY, Embedding, text_digest
from mlm.tasks.embed.retrieval import digest_of_files, read_documents, read_files
from mlm.tasks.embed_adapt import data
from mlm.tasks.embed_adapt.data import Crop, Section
from mlm.tasks.fingerprint import fingerprint
from mlm.tasks.held_out import MIN_HELD_OUT

MAX_SECTIONS = 200_000  # A larger corpus is sampled.
CROPS, MAX_DRAWS = 40_000, 10  # A small corpus is cropped several times over, for fresh queries.
# The budget, in tokens times the layers' weights: about a quarter of an hour on two cores. A token also
# has a cost that no small model escapes.
USUAL_WORK, LEAST_WEIGHTS, MAX_PASSES = 2e13, 1.5e6, 10
SAVES = 3


class AdaptationData(TaskData):
    margin_over_start = 0.005
    layer_weights: int
    draws: int

    def usual_steps(self) -> float:
        by_work = USUAL_WORK / (self.layer_weights + LEAST_WEIGHTS) / self.tokens_per_step
        return min(by_work, MAX_PASSES * self.steps_per_epoch / self.draws)

    def usual_save_interval(self, steps: int) -> int:
        return -(-steps // SAVES)


class Adaptation(Embedding):
    """`train.batch` counts groups of like passages, each passage with its queries."""

    @property
    def queries_in_a_batch(self) -> int:
        return self.config.train.batch * data.NEIGHBOURS * data.QUERIES

    @classmethod
    def read_data(cls, config: Config, *, dry_run: bool = False) -> Examples:
        source, named, reading = config.data.train, config.data.valid, reading_of(config)
        if not (config.init and source):
            raise UserError(
                "embed_adapt needs a model and documents: --config.init=MODEL --config.data.train=FILES."
            )
        by_file = config.data.documents == "file"
        if not by_file and config.data.documents not in ("auto", "line"):
            raise UserError(f"data.documents={config.data.documents} does not apply here; use line or file.")
        digests = {"train": (digest_of_files if by_file else fingerprint)(source, reading), "valid": ""}
        documents = (
            (each for each, _ in read_files(source, reading)) if by_file else read_documents(source, reading)
        )
        sections = _sample(section for each in documents for section in data.sections_of(each.text))
        valid: Any
        if named:
            plain = dataclasses.replace(reading, column="")  # That names the documents' column.
            valid = cls.read_held_out(named, plain, "dev") or list(cls.read(named, plain))
            digests["valid"], enough = fingerprint(named, plain), len(sections)
        else:
            sections, valid = data.hold_out(sections)
            enough = len(valid.queries)
        if enough < MIN_HELD_OUT:
            raise UserError(
                f"{source} has only {enough} different passages of several sentences to "
                f"{'train on' if named else 'hold out'}, and {MIN_HELD_OUT} are needed. If each file is a "
                "document, add --config.data.documents=file."
            )
        return Examples(cls, sections, valid, digests, reading)

    @classmethod
    def head_options(cls, config: Config, tokenizer: Any, examples: Sequence[Any]) -> dict:
        return {}

    @classmethod
    def usual_rate(cls, config: Config, pretrained: Architecture, pretraining_tokens: int) -> float:
        """At the rate of other tasks, a retriever forgets more about real queries than sentences teach it."""
        rate = super().usual_rate(config, pretrained, pretraining_tokens)
        return rate / 10 if embeds_sentences(config.init) else rate

    @classmethod
    def create(cls, config: Config, start: LoadedModel, source: Examples, device: Any) -> Self:
        """The head keeps its similarity and its length, so that checkpoint 0 is the very start."""
        task = super().create(config, start, source, device)
        task.spec = dataclasses.replace(task.spec, length=start.heads.get(cls.head, MEAN_POOLED).length)
        return task

    @staticmethod
    def texts(example: Any) -> Sequence[str]:
        return Embedding.texts(example) if hasattr(example, "query") else [" ".join(example)]

    def dataset(self, source: Examples, start: LoadedModel, mesh: Mesh) -> AdaptationData:
        self.check_coverage(source.train)
        rng, draws = (
            np.random.default_rng(self.config.seed),
            min(math.ceil(CROPS / len(source.train)), MAX_DRAWS),
        )
        groups = list(data.neighbourhoods(source.train, rng))
        units = [
            self._unit([data.crop(each, rng) for each in group], number)
            for _ in range(draws)
            for number, group in enumerate(groups)
        ]
        made, arch = AdaptationData(self, source, units, start, mesh), start.architecture
        made.layer_weights, made.draws = (
            arch.layers * arch.width * (4 * arch.width + 2 * arch.ffn_width),
            draws,
        )
        return made

    def _unit(self, crops: Sequence[Crop], group: int) -> list[Item]:
        """Two draws of a section may meet in a batch. They have one number, and so are not negatives."""
        parts = [
            (group * data.NEIGHBOURS + place, role, text)
            for place, each in enumerate(crops)
            for role, text in [(POSITIVE, each.passage), *((QUERY, query) for query in each.queries)]
        ]
        prefixes = [self.spec.prefix_for(query=role == QUERY) for _, role, _ in parts]
        items = self.frame([text for _, _, text in parts], prefixes)
        return [
            item._replace(
                labels={
                    **item.labels,
                    "example": np.int32(n),
                    "role": np.int32(role),
                    "text": text_digest(item),
                }
            )
            for item, (n, role, _) in zip(items, parts, strict=True)
        ]


def _sample(sections: Iterator[Section]) -> list[Section]:
    """Each different one, or of a larger corpus those with the least digests, whatever its order."""
    kept: dict[int, Section] = {}
    for section in sections:
        kept[xxhash.xxh64_intdigest(" ".join(section).encode())] = section
        if len(kept) == 2 * MAX_SECTIONS:
            kept = dict(sorted(kept.items())[:MAX_SECTIONS])
    return [section for _, section in sorted(kept.items())[:MAX_SECTIONS]]
