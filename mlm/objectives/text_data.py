"""From a config to its tokenizer and its rows."""

import dataclasses
import math
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from mlm.config import Config, is_demonstration, longest_row, scale_of
from mlm.console import log
from mlm.errors import UserError
from mlm.hub.load import find_tokenizer
from mlm.objectives.dataset import DataSource
from mlm.objectives.held_out import TRAINED_ON, Source, split_text
from mlm.objectives.packed_text import PackedText
from mlm.pipeline.packing import PackedRows
from mlm.runtime.mesh import Mesh
from mlm.text.corpus import Corpus
from mlm.text.demo import demo_corpus
from mlm.text.digests import digest_of
from mlm.text.mixture import Mixture, read_weights, split_sources
from mlm.text.readers.splits import training_files
from mlm.text.store.prepare import prepare
from mlm.text.store.token_store import Report, StoreWriter, TokenStore
from mlm.text.tokenizers import Tokenizer, TokenizerSettings
from mlm.text.tokenizers.cache import trained_tokenizer

if TYPE_CHECKING:
    from mlm.objectives.base import Objective

_MADE_UP_DOCUMENTS = 8
_BYTES_PER_TOKEN = 4
_MOST_BYTES_COUNTED = 200_000_000


@dataclasses.dataclass(frozen=True)
class Texts(DataSource):
    """The corpus of a pretraining run."""

    train: Corpus
    valid: Corpus | None
    mixture: Mixture | None = None  # Of `train`.

    @classmethod
    def of(cls, config: Config) -> Self:
        if is_demonstration(config):
            log.info(
                "No corpus was named (--config.data.train=FILES), so this is a demonstration: a small model "
                "learns from the English in Python's documentation. Nothing is downloaded."
            )
            demo_train, demo_valid = (Corpus.find(str(path), documents="paragraph") for path in demo_corpus())
            return cls(demo_train, demo_valid)
        data = config.data
        options = {"column": data.column, "documents": data.documents, "encoding": data.encoding}
        train = Corpus.find(data.train, **options)
        valid = Corpus.find(data.valid, **options) if data.valid else None
        if data.version > 1:
            files = training_files(data.train, train.files, valid.files if valid else ())
            train = dataclasses.replace(train, files=files)
        return cls(train, valid, _mixture_of(config, train))

    def tokenizer(self, config: Config) -> Tokenizer:
        return choose_tokenizer(config, self.mixture or self.train)

    def rough_tokens(self) -> float:
        """Without a tokenizer. Beyond some seconds of reading, it goes by the size of the files."""
        counted = 0
        for document in self.train.documents():
            if (counted := counted + len(document.encode())) > _MOST_BYTES_COUNTED:
                return max(counted, self.train.size) / _BYTES_PER_TOKEN
        return counted / _BYTES_PER_TOKEN

    def check_batch(self, config: Config, mesh: Mesh) -> None:
        batch, micro_batch = config.train.batch, config.train.micro_batch
        mesh.check_divides(batch, "train.batch")
        if micro_batch and micro_batch < batch:
            mesh.check_divides(micro_batch, "train.micro_batch")
            if batch % micro_batch:
                raise UserError(f"train.micro_batch={micro_batch} must divide train.batch={batch}.")

    def dataset(self, objective: "Objective", vocab_size: int, ways: int = 1) -> PackedText:
        """Tokenizes the text and sets some apart, for batches that are split so many `ways`."""
        config = objective.config

        def packed(corpus: Corpus) -> PackedRows:
            return objective.rows(prepare(corpus, objective.tokenizer), config.data.length, corpus.source)

        mixture = self.mixture
        train, valid = {"": self.train}, {"": self.valid} if self.valid else {}
        if mixture:
            train, valid = dict(mixture.sources), split_sources(self.valid) if self.valid else {}
        if unknown := valid.keys() - train.keys():
            raise UserError(
                f"data.valid has the source {min(unknown)}, and data.train has {', '.join(train)}; name the "
                "files alike on both sides, or drop data.valid to hold some of each source out."
            )
        tokens = max(1, config.data.valid_tokens // len(valid or train))
        sources, caveat = split_text(
            {name: packed(corpus) for name, corpus in train.items()},
            {name: packed(corpus) for name, corpus in valid.items()},
            tokens,
            objective.tokenizer,
            config.data.version,
        )
        if self.valid and self.train.shared_with(self.valid):
            caveat = TRAINED_ON
        sizes = {source.name: len(source.rows.store.tokens) for source in sources}
        shares = list(mixture.shares(sizes).values()) if mixture else [1.0]
        final = list(mixture.shares(sizes, final=True).values()) if mixture and mixture.final_weights else []
        return PackedText(objective, sources, shares, vocab_size, ways, caveat, final)

    def fingerprints(self) -> dict[str, str]:
        """In a mixture, they also cover which source each file belongs to."""

        def of(corpus: Corpus) -> str:
            if not self.mixture:
                return corpus.fingerprint
            return digest_of({name: source.fingerprint for name, source in split_sources(corpus).items()})

        return {"train": of(self.train), "valid": of(self.valid) if self.valid else ""}


class MadeUpTexts(Texts):
    """Stands for any amount of text, so that a plan can make every choice that a run would."""

    def __init__(self) -> None:
        pass

    def rough_tokens(self) -> float:
        return math.inf

    def dataset(self, objective: "Objective", vocab_size: int, ways: int = 1) -> PackedText:
        sentence = objective.tokenizer.encode("A.").ids  # Some objectives look for sentences.
        document = np.tile(sentence, longest_row(objective.config))
        ids = np.tile(document, _MADE_UP_DOCUMENTS)
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
            writer = StoreWriter(Path(directory), objective.tokenizer.size)
            writer.add(ids, np.arange(0, len(ids), len(document)))
            writer.finish(Report(_MADE_UP_DOCUMENTS, len(ids), 0, 0, {}))
            rows = objective.rows(TokenStore(directory), objective.config.data.length, "made-up text")
            data = PackedText(objective, [Source("", rows)], [1.0], vocab_size, ways)
        data.steps_per_epoch, data.times_kernels = math.inf, False
        return data


def _mixture_of(config: Config, corpus: Corpus) -> Mixture | None:
    """The sources of `corpus`, if the config asks for them to be weighed and there is more than one."""
    data = config.data
    if data.alpha is None and not (data.weights or data.final_weights):
        return None
    sources = split_sources(corpus)
    weights = read_weights(data.weights, list(sources))
    final = read_weights(data.final_weights, [*sources], "data.final_weights") if data.final_weights else None
    if len(sources) == 1:
        log.warning(f"all of data.train is the one source {min(sources)}, so there is nothing to weigh.")
        return None
    return Mixture(sources, 1.0 if data.alpha is None else data.alpha, weights, final)


def choose_tokenizer(config: Config, text: Any) -> Tokenizer:
    """The tokenizer that `tokenizer.path` names, or else one trained on the text."""
    asked = config.tokenizer
    if asked.path:
        return find_tokenizer(asked.path)
    settings = TokenizerSettings(
        kind=asked.kind,
        size=asked.size or scale_of(config).vocabulary,
        lowercase=asked.lowercase,
        strip_accents=asked.strip_accents,
    )
    return trained_tokenizer(text, settings, exact=asked.size is not None)
