"""A corpus as several named sources, such as languages, that are drawn on in shares of their own."""

import dataclasses
import itertools
import math
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from mlm.errors import UserError, suggest
from mlm.text.corpus import Corpus, File
from mlm.text.digests import digest_of
from mlm.text.readers.sources import bare_name
from mlm.text.readers.tfds import Shard
from mlm.text.tokenizers.training import sample_passages

MAX_SOURCES = 2_000
_SHARD = re.compile(r"(?<=.)[-_.]\d+(-of-\d+)?\Z")


def split_sources(corpus: Corpus) -> dict[str, Corpus]:
    """Groups the files by the first name in which their paths differ, less what tells no source apart.

    So `de.txt`, `de-001.txt.gz` and `de/news.txt` all belong to `de`, as does `a.de.txt` beside `a.sw.txt`.
    Each TFDS data set is a source of its own.
    """
    names = _name_files([file for file in corpus.files if not isinstance(file, Shard)])
    groups: dict[str, list[File]] = {}
    for file in corpus.files:
        groups.setdefault(file.subject if isinstance(file, Shard) else names[file], []).append(file)
    if len(groups) > MAX_SOURCES:
        raise UserError(
            f"{corpus.source} has {len(groups):,} sources, and {MAX_SOURCES:,} is the most; put the files "
            "of each language in one directory."
        )
    return {
        name: dataclasses.replace(corpus, source=name, files=tuple(files))
        for name, files in sorted(groups.items())
    }


def _name_files(files: list[Path]) -> dict[Path, str]:
    if not files:
        return {}
    depth = len(Path(os.path.commonpath([Path(*file.parent.parts) for file in files])).parts)
    words = {file: _SHARD.sub("", bare_name(file.parts[depth])).split(".") for file in files}
    common = set.intersection(*map(set, words.values()))
    return {
        file: ".".join([word for word in own if word not in common] or own) for file, own in words.items()
    }


def read_weights(setting: str, names: list[str], key: str = "data.weights") -> dict[str, float]:
    """A weight for every source, from `NAME=NUMBER` between commas.

    >>> read_weights("sw=2.5", ["de", "sw"])
    {'de': 1.0, 'sw': 2.5}
    """
    weights = dict.fromkeys(names, 1.0)
    for entry in filter(str.strip, setting.split(",")):
        name, _, number = (part.strip() for part in entry.partition("="))
        if name not in weights:
            raise UserError(f"{key} names {name!r}, which is no source; {suggest(name, names)}")
        try:
            weights[name] = float(number)
        except ValueError:
            weights[name] = math.nan
        if not 1e-6 <= weights[name] <= 1e6:
            raise UserError(f"{key}: {entry} must be NAME=NUMBER, with a number from 1e-6 to 1e6.")
    return weights


@dataclasses.dataclass(frozen=True)
class Mixture:
    sources: Mapping[str, Corpus]
    alpha: float
    weights: Mapping[str, float]
    final_weights: Mapping[str, float] | None = None  # For a last phase of the run.

    def shares(self, sizes: Mapping[str, int], *, final: bool = False) -> dict[str, float]:
        """Each source's size to the power `alpha`, times its weight, as a share of them all.

        >>> Mixture({}, 0.5, {"de": 1, "sw": 1}).shares({"de": 900, "sw": 100})
        {'de': 0.75, 'sw': 0.25}
        """
        weights = (final and self.final_weights) or self.weights
        raised = {name: weights[name] * size**self.alpha for name, size in sizes.items()}
        return {name: value / sum(raised.values()) for name, value in raised.items()}

    @property
    def fingerprint(self) -> str:
        """A hex digest of the sources and their weights."""
        contents = {name: corpus.fingerprint for name, corpus in self.sources.items()}
        return digest_of([contents, self.alpha, dict(self.weights)])

    def sample(self, characters: int) -> Iterator[str]:
        """Passages of at most so many characters, in the sources' shares. A small source is repeated."""
        sizes = {name: sum(map(len, corpus.documents())) for name, corpus in self.sources.items()}
        shares = self.shares(sizes)
        # As much as leaves nothing of any source out, if that is not too much.
        total = min(characters, max(sizes[name] / shares[name] for name in sizes if sizes[name]))
        for name, corpus in self.sources.items():
            room = math.ceil(total * shares[name])
            for passage in itertools.cycle(sample_passages(corpus.documents(), characters=room, seed=0)):
                if (room := room - len(passage)) < 0:
                    break
                yield passage
