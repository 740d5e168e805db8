"""Documents to embed or search, and BEIR folders, which add queries and say what is relevant to each."""

import glob
import io
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mlm.console import log
from mlm.errors import UserError, listed
from mlm.files import absolute, user_path
from mlm.text.digests import digest_of, file_digest
from mlm.text.readers.cells import as_text, as_whole, text_in
from mlm.text.readers.examples import Collection, Document, Reading
from mlm.text.readers.records import LINE_LIMIT, MAX_RECORD_CHARACTERS, Record
from mlm.text.readers.sources import find_files, format_of, split_list
from mlm.text.readers.streams import DECOMPRESSORS, ReadStats, check_encoding, read_lines
from mlm.text.readers.tables import id_in, read_tables

MAX_DOCUMENTS = 10_000_000
"""In a collection, which is held in memory."""
_PROSE = (".md", ".markdown", ".rst")  # As whole documents, a folder's are read beside its .txt files.


def read_documents(source: str, reading: Reading) -> Iterator[Document]:
    """Streams a document for each record or line, empty or not. Of a BEIR folder, it reads the corpus."""
    return (document for document, _, _ in _documents(_corpus_of(source), reading))


def read_with_fields(source: str, reading: Reading) -> Iterator[tuple[Document, dict[str, Any]]]:
    """As `read_documents`, each with its record's other columns."""
    for document, record, used in _documents(_corpus_of(source), reading):
        yield document, {name: record.fields[name] for name in record.fields if name not in used}


def read_files(source: str, reading: Reading) -> Iterator[tuple[Document, dict[str, Any]]]:
    """As `read_with_fields`, with a whole file for each document. Its name is its id."""
    encoding = check_encoding(reading.encoding)
    for path, name in _named_files(source).items():
        if format_of(path) != "text":
            raise UserError(
                f"{path} holds records, so --documents=file does not apply; name only text files."
            )
        text = io.StringIO()
        for _, line in read_lines(path, encoding, ReadStats(), limit=LINE_LIMIT):
            if text.write(line) and text.tell() > MAX_RECORD_CHARACTERS:
                raise UserError(f"{path} has over {MAX_RECORD_CHARACTERS:,} characters; split it.")
        yield (
            Document(name, text.getvalue()),
            {"folder": [name[:at] for at, each in enumerate(name) if each == "/"]},
        )


def digest_of_files(source: str, reading: Reading) -> str:
    """Of all that `read_files` gives."""
    names = _named_files(source)
    return digest_of([list(names.values()), list(map(file_digest, names)), reading.encoding])


def _named_files(source: str) -> dict[Path, str]:
    """A source's text files, each with its path below the folder that is named before any wildcard."""
    roots = []
    for name in split_list(source):
        path = absolute(user_path(name))
        is_glob = glob.escape(name) != name and not path.exists()
        fixed = tuple(itertools.takewhile(lambda part: glob.escape(part) == part, path.parts))
        roots.append(fixed if is_glob else path.parts if path.is_dir() else path.parts[:-1])
    shared = len(list(itertools.takewhile(lambda names: len(set(names)) == 1, zip(*roots, strict=False))))
    names = {path: "/".join(path.parts[shared:]) for path in find_files(source, _PROSE)}
    return {path: name.encode(errors="backslashreplace").decode() for path, name in names.items()}


def is_collection(source: str) -> bool:
    """Whether `source` is a BEIR folder, or a file of judgements in one."""
    return _folder_of(source) is not None


def read_collection(source: str, split: str, encoding: str = "utf-8") -> Collection:
    """Reads a BEIR folder with `qrels/SPLIT.tsv`, unless `source` itself names a file of judgements."""
    folder = _folder_of(source) or user_path(source)
    splits = _splits(source, folder)
    path = user_path(source) if user_path(source).is_file() else splits.get(split)
    if path is None:
        there = f"name one of {listed(sorted(splits))}, as in {min(splits.values())}" if splits else "add it"
        raise UserError(f"{folder} has no qrels/{split}.tsv; {there}.")
    queries = _by_id(_part(folder, "queries.jsonl"), encoding)
    relevance = _judgements(path, encoding, queries)
    documents = _by_id(_part(folder, "corpus.jsonl"), encoding)
    # BEIR's own ArguAna has some, and its scores count them as missed.
    if absent := [name for judged in relevance.values() for name in judged if name not in documents]:
        log.warning(f"{path}: {len(absent):,} judged documents are not in the corpus: {listed(absent, 3)}.")
    judged_queries = [queries[name] for name in queries if name in relevance]
    return Collection(list(documents.values()), judged_queries, relevance)


def collection_files(source: str) -> list[Path]:
    """The corpus, the queries and the judgements that `source` stands for; none if it is no collection."""
    if (folder := _folder_of(source)) is None:
        return []
    return [_part(folder, "corpus.jsonl"), _part(folder, "queries.jsonl"), *_splits(source, folder).values()]


def _corpus_of(source: str) -> str:
    return str(_part(folder, "corpus.jsonl")) if (folder := _folder_of(source)) else source


def _documents(source: str, reading: Reading) -> Iterator[tuple[Document, Record, tuple[str | None, ...]]]:
    """Each with its record, and the columns that it took."""
    numbers, reading = itertools.count(1), Reading(column=reading.column, encoding=reading.encoding)
    for table in read_tables(source, reading, needs_columns=False):
        (column,) = table.choose_texts(pair=False)
        is_beir = "_id" in table.columns and column == "text" and not reading.column
        id_column = "_id" if is_beir else table.find_id()
        if not is_beir:
            table.announce()
        for record in table:
            (text,) = table.texts(record, [column])
            if is_beir:
                text = f"{as_text(record.fields.get('title'), 'title', record.place)} {text}".strip()
            yield Document(id_in(record, id_column, next(numbers)), text), record, (column, id_column)


def _folder_of(source: str) -> Path | None:
    path = user_path(source)
    try:
        above = absolute(path).parent
        folder = above.parent if path.is_file() and above.name == "qrels" else path
        return folder if _find(folder, "corpus.jsonl") and (folder / "qrels").is_dir() else None
    except OSError:  # Such as a list of files that is too long to be one name.
        return None


def _find(folder: Path, name: str) -> Path | None:
    paths = (folder / f"{name}{ending}" for ending in ("", *DECOMPRESSORS))
    return next((path for path in paths if path.is_file()), None)


def _part(folder: Path, name: str) -> Path:
    if (path := _find(folder, name)) is None:
        raise UserError(f"{folder} has no {name}, which a BEIR folder needs.")
    return path


def _splits(source: str, folder: Path) -> dict[str, Path]:
    files = [named] if (named := user_path(source)).is_file() else [*(folder / "qrels").glob("[!.]*.tsv*")]
    return {path.name.partition(".tsv")[0]: path for path in sorted(files, reverse=True)}


def _by_id(path: Path, encoding: str) -> dict[str, Document]:
    documents: dict[str, Document] = {}
    for document, record, _ in _documents(str(path), Reading(encoding=encoding)):
        place = record.place
        if document.id in documents:
            raise UserError(f"{place}: the id {listed([document.id])} is used twice; change one.")
        if len(documents) == MAX_DOCUMENTS:
            raise UserError(
                f"{place}: a collection may have {MAX_DOCUMENTS:,} documents at most; use a part."
            )
        documents[document.id] = document
    return documents


def _judgement_rows(path: Path, encoding: str) -> Iterator[tuple[str, list[str]]]:
    for table in read_tables(str(path), Reading(encoding=encoding), needs_columns=True):
        named = [column for name in ("queryid", "corpusid", "score") if (column := table.find_id([name]))]
        if len(columns := table.columns if table.is_headerless else named) != 3:
            raise UserError(
                f"{path} starts with {listed(table.columns)}; give it the header query-id, corpus-id, score."
            )
        yield from ((record.place, [text_in(record, name).strip() for name in columns]) for record in table)


def _judgements(path: Path, encoding: str, queries: dict[str, Document]) -> dict[str, dict[str, int]]:
    relevance: dict[str, dict[str, int]] = {}
    for place, (query, document, score) in _judgement_rows(path, encoding):
        grade = as_whole(score)
        if grade is None or not document:
            raise UserError(f"{place}: a judgement needs a document's id and a score in digits, such as 1.")
        if query not in queries:
            raise UserError(f"{place}: no query has the id {listed([query])}; add it to queries.jsonl.")
        if relevance.setdefault(query, {}).setdefault(document, grade) != grade:
            raise UserError(f"{place}: this pair was given another score above; remove one.")
    if not relevance:
        raise UserError(f"{path} holds no judgements.")
    return relevance
