"""Tokenizers trained on a corpus, kept so that every run on that text gets the very same one."""

import dataclasses
from collections.abc import Iterable
from typing import Protocol

from mlm.console import log
from mlm.errors import UserError
from mlm.files import atomically, cache_root
from mlm.text.cache import cached, discard
from mlm.text.digests import digest_of
from mlm.text.mixture import Mixture
from mlm.text.tokenizers import Tokenizer, TokenizerSettings, load_tokenizer, train_tokenizer
from mlm.text.tokenizers.training import UnreachableSize


class Text(Protocol):
    """Such as a `Corpus`, or the examples of a task."""

    @property
    def fingerprint(self) -> str: ...

    def documents(self) -> Iterable[str]: ...


def trained_tokenizer(
    corpus: Text | Mixture, settings: TokenizerSettings, *, exact: bool = True
) -> Tokenizer:
    """Unless the size must be `exact`, a text that cannot reach it gets the nearest size that it can."""
    key = digest_of([corpus.fingerprint, dataclasses.asdict(settings)])
    directory = cache_root() / "tokenizers" / key

    def read() -> Tokenizer:
        tokenizer = load_tokenizer(directory)
        if exact and tokenizer.size != settings.size:
            raise UserError(f"{directory} has another size.")
        log.info(f"Reusing the tokenizer in {directory}.")
        return tokenizer

    def build() -> Tokenizer:
        log.info(f"Training a {settings.kind} tokenizer of {settings.size:,} pieces.")
        try:
            tokenizer = _train(corpus, settings)
        except UnreachableSize as error:
            if exact:
                raise
            log.info(f"This text cannot give {settings.size:,} pieces; making {error.reachable:,}.")
            tokenizer = _train(corpus, dataclasses.replace(settings, size=error.reachable))
        discard(directory)
        with atomically(directory) as draft:
            tokenizer.save(draft)
        return tokenizer

    return cached(directory, read, build)


def _train(corpus: Text | Mixture, settings: TokenizerSettings) -> Tokenizer:
    text = corpus.sample(settings.sample_characters) if isinstance(corpus, Mixture) else corpus.documents()
    return train_tokenizer(text, settings)
