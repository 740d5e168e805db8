"""Captions or class labels, each with the vector of its image: in a column, or in a file of their own."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

import xxhash

from mlm.errors import UserError
from mlm.files import is_remote
from mlm.tasks.embed.data import passages_in
from mlm.text.readers.cells import as_whole, cell, text_in
from mlm.text.readers.columns import CAPTION_NAMES, VECTOR_NAMES
from mlm.text.readers.examples import Captioned, Reading
from mlm.text.readers.image_vectors import (
    OTHER_ARRAY_FORMATS,
    VECTOR_FORMATS,
    ImageVector,
    VectorFile,
    as_vector,
    vector_in,
)
from mlm.text.readers.inputs import LINE, Input, find_inputs, not_empty
from mlm.text.readers.records import Record
from mlm.text.readers.streams import DECOMPRESSORS
from mlm.text.readers.tables import Table


def read_captions(source: str, reading: Reading) -> Iterator[Captioned]:
    """Streams an example for each caption, or for each record that has only a label."""
    tables = (
        (Table(each, each.records(needs_columns=True)), named) for each, named in _inputs(source, reading)
    )
    examples = (example for table, named in tables for example in _captioned(table, named, reading))
    return _of_one_width(not_empty(examples, source))


def digest_of_captions(examples: Iterable[Captioned]) -> str:
    """Of all that was read, so a run knows its data again in whichever files that lies."""
    running = xxhash.xxh3_128()
    for each in examples:
        running.update(ascii((each.caption, each.label, each.image.digest)).encode())
    return running.hexdigest()


def _inputs(source: str, reading: Reading) -> Iterator[tuple[Input, Path | None]]:
    """Each file of records, and the file of vectors that `source` names for it, if any."""
    origins = find_inputs(source, reading, also=VECTOR_FORMATS)
    vectors = [
        each.path for each in origins if each.path.suffix.lower() in VECTOR_FORMATS + OTHER_ARRAY_FORMATS
    ]
    origins = [each for each in origins if each.path not in vectors]
    if vectors and len(vectors) != len(origins):
        raise UserError(
            f"{source} has {len(origins):,} files of captions and {len(vectors):,} of vectors; they are "
            "paired in order, so name as many of each, as in captions.txt,images.npy."
        )
    return itertools.zip_longest(origins, vectors)


def _captioned(table: Table, named: Path | None, reading: Reading) -> Iterator[Captioned]:
    if not table.sample:
        if named:
            _check_count(table, 0, VectorFile(named, reading.pair_column))
        return
    images = _with_images(table, named, reading)
    label = table.find("label_column", ["label"], ["class", "classname", "category"])
    caption = LINE if table.is_plain else table.find("column", *CAPTION_NAMES, table.prose)
    if caption is None and label is None:
        caption = table.require("column", "the caption", table.free)
    table.announce()
    names = table.origin.class_names(label) if label and not reading.labels else []
    for record, image in images:
        texts = [] if caption is None else passages_in(record, caption, cell(record, caption))
        kind = text_in(record, label).strip() if label else ""
        if (number := as_whole(kind)) is not None and 0 <= number < len(names):
            kind = names[number]
        if not (texts or kind):
            raise UserError(f"{record.place}: {caption or label!r} is empty; fill it, or remove the image.")
        yield from (Captioned(text.strip(), image, kind, record.place) for text in texts or [""])


def _with_images(table: Table, named: Path | None, reading: Reading) -> Iterator[tuple[Record, ImageVector]]:
    """From the file that was named, or a column called so, or a file beside, or any column of numbers."""
    lists = [name for name in table.free() if any(as_vector(x) is not None for x in table.peek(name)[:3])]
    tiers = ([name for name in table.called(tier) if name in lists] for tier in VECTOR_NAMES)
    usual = next(filter(None, tiers), [])
    in_table = usual or table.taken["pair_column"]
    if file := named or (None if in_table else _beside(table.origin)):
        table.aside = lists
        return _paired(table, VectorFile(file, reading.pair_column))
    if table.is_plain or not (lists or in_table or reading.pair_column):
        path = table.origin.path
        raise UserError(
            f"{path} has no image vectors. Give them in a column of lists, or name their file too, as in "
            f"{path.name},images.npy. To measure pairs of texts instead, add --task=embed."
        )
    column = table.require("pair_column", "the image vector", lambda: usual or lists)
    table.aside = lists
    return ((record, vector_in(record, column)) for record in table)


def _beside(origin: Input) -> Path | None:
    if type(origin) is not Input or is_remote(origin.path):
        return None
    path = origin.path
    stem = path.with_suffix("").stem if path.suffix.lower() in DECOMPRESSORS else path.stem
    found = [file for ending in VECTOR_FORMATS if (file := path.with_name(stem + ending)).is_file()]
    if len(found) > 1:
        raise UserError(
            f"{found[0]} and {found[1].name} could each hold the vectors; name one after a comma."
        )
    if found:
        origin.say("reading the image vectors from the file of the same name beside it.")
    return found[0] if found else None


def _paired(table: Table, vectors: VectorFile) -> Iterator[tuple[Record, ImageVector]]:
    records = (record for record in table if not table.is_plain or record.fields[LINE].strip())
    count, images = 0, iter(vectors)
    for count, record in enumerate(records, 1):
        if count <= vectors.count:
            yield record, next(images)
    _check_count(table, count, vectors)


def _check_count(table: Table, count: int, vectors: VectorFile) -> None:
    if count != vectors.count:
        several = count > vectors.count > 0 and not count % vectors.count
        raise UserError(
            f"{table.origin.path} has {count:,} records, but {vectors.path} has {vectors.count:,} vectors; "
            "each record needs one, in the same order."
            + " List an image's several captions in one JSONL record."
            * several
        )


def _of_one_width(examples: Iterator[Captioned]) -> Iterator[Captioned]:
    first = next(examples)
    for each in itertools.chain([first], examples):
        if each.image.width != first.image.width:
            raise UserError(
                f"{each.place}: the image vector has {each.image.width:,} values, but that of {first.place} "
                f"has {first.image.width:,}; all must come whole from one image model."
            )
        yield each
