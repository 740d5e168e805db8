"""Brings an index up to date with its corpus, embedding only the documents that it lacks."""

import dataclasses
import json
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from mlm import files
from mlm.console import SECONDS_BETWEEN_PLAIN_LINES, log
from mlm.errors import UserError, suggest
from mlm.inference.index_file import Entries, Entry, IndexFile, Journal, Provenance, write_index
from mlm.tasks.embed.passages import passage_spans, word_offsets
from mlm.tasks.embed.predict import Embedder
from mlm.tasks.embed.retrieval import digest_of_files, read_files, read_with_fields
from mlm.tasks.fingerprint import fingerprint
from mlm.tasks.predictor import CHUNK, CHUNK_CHARACTERS
from mlm.text.cache import cached, discard
from mlm.text.digests import digest_of
from mlm.text.readers.examples import Document, Reading
from mlm.text.readers.inputs import PIPE, not_empty

if TYPE_CHECKING:
    from mlm.inference.pretrained import Pretrained

UNITS = ("auto", "line", "file")
WORDS_IN_A_PASSAGE = 200  # Without a model.
CHARACTERS_AT_RISK = 300_000  # Of new text in a block, which an interruption loses.

_Record = tuple[Document, dict[str, Any]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Request:
    """How an index is to be made. What is None stays as the index has it, or else follows the model."""

    reading: Reading = dataclasses.field(default_factory=Reading)
    documents: str = "auto"
    method: str = "dense"
    size: int | None = None
    prefix: str | None = None
    document_prefix: str | None = None
    passages: bool | None = None


def local(path: files.Place) -> Path:
    if files.is_remote(path):
        raise UserError(f"an index is mapped into memory, so {path} will not do; name a local file.")
    return files.user_path(path)


def with_prefixes(provenance: Provenance, model: "Pretrained") -> Provenance:
    """Format 1 was embedded with the model's stored prefixes, and never with those of its family."""
    if provenance.prefix is not None:
        return provenance
    spec, stores = model.embedder.task.spec, not model.loaded.assumes_prefixes
    prefix, document_prefix = spec.prefix * stores, spec.document_prefix * stores
    return dataclasses.replace(provenance, prefix=prefix, document_prefix=document_prefix)


def up_to_date(model: "Pretrained | None", data: str, path: files.Place | None, asked: Request) -> IndexFile:
    """The index at `path`, or in the cache, made first unless it is of this corpus and as `asked`."""
    if data == PIPE:
        raise UserError("the corpus cannot come from standard input; save it to a file.")
    if asked.documents not in UNITS:
        raise UserError(f"--documents={asked.documents} does not apply; {suggest(asked.documents, UNITS)}")
    corpus = (digest_of_files if asked.documents == "file" else fingerprint)(data, asked.reading)
    if path:
        old = IndexFile(file) if (file := local(path)).exists() else None
        return _update(model, data, file, old, _wanted(model, corpus, old, asked), asked)

    # In the cache it goes by where the corpus is, so that an edited corpus replaces its old index.
    wanted = _wanted(model, corpus, None, asked)
    key = digest_of([str(files.absolute(files.user_path(data))), wanted.model, wanted.size])
    file = files.cache_root() / "indexes" / f"{key}.arrow"

    def current() -> IndexFile:
        if (index := IndexFile(file)).provenance != wanted:
            raise UserError(f"{file} is out of date.")
        return index

    def update() -> IndexFile:
        try:
            old = IndexFile(file)
        except UserError:
            old = None
            discard(file)
        return _update(model, data, file, old, wanted, asked)

    return cached(file, current, update)


def _wanted(model: "Pretrained | None", corpus: str, index: IndexFile | None, asked: Request) -> Provenance:
    old = index.provenance if index else None
    if asked.method == "bm25" and not (old and old.model):
        return Provenance("", corpus, None, "", "", "", passages=True)
    if model is None:
        if old and old.corpus == corpus:
            return old
        raise UserError("this index has vectors, which must follow its corpus; add its --model.")
    spec, name = model.embedder.task.spec, model.loaded.fingerprint
    own: dict[str, Any] = {"prefix": spec.prefix, "document_prefix": spec.document_prefix, "passages": True}
    own["size"] = None
    if old and old.model == name:  # Format 1 had no choice of passages.
        kept = with_prefixes(old, model)
        own = {key: getattr(kept, key) for key in own}
        own["passages"] |= old.prefix is None
    own = {key: value if getattr(asked, key) is None else getattr(asked, key) for key, value in own.items()}
    return Provenance(name, corpus, similarity=model.embedder.similarity, **own)


def _update(
    model: "Pretrained | None",
    data: str,
    file: Path,
    old: IndexFile | None,
    wanted: Provenance,
    asked: Request,
) -> IndexFile:
    if old and old.provenance == wanted:
        return old
    before = old.provenance if old else None
    before = with_prefixes(before, model) if before and model else before
    log.info(f"Indexing {data} in {file}{_reason(before, wanted)}.")
    journal, known = Journal(file, wanted), list[Entries]()
    if old and before and before.embeds_as(wanted):
        known.append(old)
    if recovered := journal.recover() if wanted.model else None:
        log.info(f"Going on from the {len(recovered):,} documents that an interrupted indexing embedded.")
        known.append(recovered)
    embedder = model.embedder_with(wanted.prefix, wanted.document_prefix) if model and wanted.model else None
    records = not_empty(
        (read_files if asked.documents == "file" else read_with_fields)(data, asked.reading), data
    )
    write_index(file, wanted, _blocks(records, known, embedder, wanted, journal))
    del known, recovered  # Windows cannot remove a file that is mapped.
    if wanted.model:
        journal.path.unlink(missing_ok=True)
    return IndexFile(file)


def _reason(old: Provenance | None, wanted: Provenance) -> str:
    if old is None:
        return ""
    if not old.model and wanted.model:
        return " again, with vectors"
    names = {"passages": "choice of passages"}
    changed = [names.get(name, name) for name, value in vars(wanted).items() if getattr(old, name) != value]
    return f" again, for another {' and '.join(changed or ['format'])}"


def _blocks(
    records: Iterable[_Record],
    known: Sequence[Entries],
    embedder: Embedder | None,
    wanted: Provenance,
    journal: Journal,
) -> Iterator[list[Entry]]:
    total = embedded = 0
    said = time.monotonic()
    for block in _looked_up(records, known):
        texts = list(dict.fromkeys(document.text for (document, _), found in block if found is None))
        new = dict(zip(texts, _passages(texts, embedder, wanted), strict=True)) if texts else {}
        if new and embedder:
            journal.add([Entry("", text, "", *arrays) for text, arrays in new.items()])
        yield [
            Entry(*document, _as_json(fields), *(found[3:] if found else new[document.text]))
            for (document, fields), found in block
        ]
        total, embedded = total + len(block), embedded + sum(found is None for _, found in block)
        if time.monotonic() - said >= SECONDS_BETWEEN_PLAIN_LINES:
            log.info(f"Indexed {total:,} documents so far.")
            said = time.monotonic()
    if embedder:
        embedder.task.report()
        log.info(f"Embedded {embedded:,} of {total:,} documents.")


def _as_json(fields: dict[str, Any]) -> str:
    """A date and the like become text, and a number that is not finite becomes null."""
    return json.dumps(json.loads(json.dumps(fields, default=str), parse_constant=lambda _: None))


def _looked_up(
    records: Iterable[_Record], known: Sequence[Entries]
) -> Iterator[list[tuple[_Record, Entry | None]]]:
    """Blocks of records, each with an earlier entry for its text if there is one."""
    block, characters, at_risk = [], 0, 0
    for record in records:
        text = record[0].text
        block.append((record, found := next(filter(None, (each.with_text(text) for each in known)), None)))
        characters, at_risk = characters + len(text), at_risk + len(text) * (found is None)
        if len(block) == CHUNK or characters >= CHUNK_CHARACTERS or at_risk >= CHARACTERS_AT_RISK:
            yield block
            block, characters, at_risk = [], 0, 0
    if block:
        yield block


def _passages(
    texts: Sequence[str], embedder: Embedder | None, wanted: Provenance
) -> Iterable[tuple[np.ndarray, np.ndarray]]:
    """The spans and the vectors of each text."""
    if embedder is None:
        spans = [passage_spans(word_offsets(text), len(text), WORDS_IN_A_PASSAGE) for text in texts]
        return ((each, np.empty((len(each), 0), np.float32)) for each in spans)
    spans, (vectors, starts) = embedder.documents(texts, passages=wanted.passages, size=wanted.size)
    return zip(spans, np.split(vectors, starts[1:]), strict=True)
