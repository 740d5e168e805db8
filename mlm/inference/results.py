"""Predictions beside the columns of their inputs, as a table."""

import collections
import contextlib
import dataclasses
import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mlm import files
from mlm.console import log
from mlm.errors import UserError
from mlm.tasks.answer.predict import Reply
from mlm.tasks.base import Task
from mlm.tasks.classify.predict import Choice, Choices, Rating
from mlm.tasks.predictor import Predictor
from mlm.tasks.tag.predict import Tags
from mlm.tasks.tag.schemes import entity_types
from mlm.tasks.text_to_text.predict import Written
from mlm.text.digests import digest_of, file_digest
from mlm.text.readers.inputs import LINE, PIPE, not_empty
from mlm.text.readers.records import Record
from mlm.text.readers.sources import find_files
from mlm.text.readers.tfds import is_tfds
from mlm.text.writers import Row, check_ending, write_rows

PREDICTION, CONFIDENCE = "prediction", "confidence"
_OF_HEAD = {"tag": ("entity", "start", "end"), "answer": ("start", "end")}


def check_destination(out: Path, source: str) -> None:
    """Refuses to write over the input, or over anything but earlier predictions as they were written."""
    check_ending(out)
    with files.reading(out):
        if not out.exists():
            return
    inputs = () if source == PIPE or is_tfds(source) else find_files(source)
    if any(path == out or (not files.is_remote(out) and path.resolve() == out.resolve()) for path in inputs):
        raise UserError(f"--out={out} is among the inputs; name another file.")
    if not _receipt(out).exists():
        raise UserError(
            f"{out} exists, and was not written here or has been edited; remove it, or name another --out."
        )


def _receipt(out: Path) -> Path:
    """Where the cache notes that a file of this content holds only predictions. People edit them in place."""
    return files.cache_root() / "digests" / f"{digest_of([PREDICTION, file_digest(out)])}.json"


def write_predictions(predictor: Predictor[Any, Any], source: str, out: Path) -> None:
    """Writes a row for each input of `source`, or for each entity in one."""
    check_destination(out, source)
    task, inputs, renamed = predictor.task, 0, set[str]()
    added = (*_OF_HEAD.get(task.head, ()), PREDICTION, CONFIDENCE)
    by_word = task.head == "tag" and not entity_types(task.spec.labels)
    ahead, behind = itertools.tee(not_empty(_with_columns(task, source), source))

    def free_name(name: str, taken: Row) -> str:
        while name in added or name in taken:
            name = f"input_{name}"
        return name

    def rows() -> Iterator[Row]:
        nonlocal inputs
        for found, (_, own) in zip(predictor.predict(each for each, _ in ahead), behind, strict=True):
            inputs += 1
            renamed.update(own.keys() & added)
            kept = {free_name(name, own) if name in added else name: value for name, value in own.items()}
            yield from (kept | dict(zip(added, cells, strict=False)) for cells in _cells(found, by_word))

    count = write_rows(out, rows(), last=added)
    with contextlib.suppress(UserError):  # A read-only cache only means that it will not be replaced.
        files.write_json(_receipt(out), {"stamp": PREDICTION})
    if renamed:
        log.info(f"The input's own {' and '.join(sorted(renamed))} can be found behind input_.")
    log.info(f"Wrote {out}: {count:,} rows{f' for {inputs:,} texts' * (count != inputs)}.")


def _with_columns(task: Task[Any], source: str) -> Iterator[tuple[Any, Row]]:
    """Each example with its record; or with its text, if it is made of several or has its own reader."""
    last = collections.deque[Record](maxlen=1)
    reading = dataclasses.replace(task.reading, on_record=last.append)
    for example in task.read(source, reading, labelled=False, spec=task.spec):
        record, place = last.pop() if last else None, f"{getattr(example, 'place', '')},"
        is_own = record and place.startswith(f"{record.place},") and not getattr(example, "lines", ())
        if record and is_own:
            yield example, {"text" if name == LINE else name: value for name, value in record.fields.items()}
        else:
            yield example, {f"text{n or ''}": text for n, text in enumerate(task.texts(example))}


def _cells(found: Any, by_word: bool) -> list[tuple[Any, ...]]:
    """The added cells of each row that a prediction gives."""
    match found:
        case Choice(label, score) | Written(label, score):
            return [(label, score)]
        case Choices(labels, scores):
            return [("|".join(labels), math.prod(max(p, 1 - p) for p in scores.values()))]
        case Rating(score):
            return [(score, None)]
        case Reply(answer, start, end, score):
            return [(start, end, answer, score)]
        case Tags(_, words, entities):
            return [(x.text, x.start, x.end, x.label, x.score) for x in (words if by_word else entities)]
    return [(_plain(found), None)]


def _plain(value: Any) -> Any:
    """A user's task may predict anything."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = dataclasses.asdict(value)
    if isinstance(value, dict):
        return {str(name): _plain(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return value.tolist() if hasattr(value, "tolist") else value
