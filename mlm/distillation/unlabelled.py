"""Examples without labels, which a teacher stands in for."""

import itertools
from collections.abc import Iterator
from typing import Any

from mlm.config import Config
from mlm.console import log
from mlm.errors import UserError
from mlm.tasks.embed.retrieval import read_documents
from mlm.tasks.shipped import TASKS
from mlm.text.readers.examples import Reading, Related


def read_for_student(config: Config, source: str, reading: Reading) -> Iterator[Any]:
    """The task's examples; or bare inputs, if the file has no more than that and no loss needs more."""
    try:
        return _begun(TASKS[config.objective].read(source, reading))
    except UserError as error:
        problem = error
    try:
        bare = _begun(_bare_inputs(config, source, reading))
    except UserError:
        raise problem from None
    needs = {
        "set distil.hard=0": config.distil.hard and config.objective != "embed",
        "add a labelled data.valid": not config.data.valid,
    }
    lacking = " and ".join(need for need, applies in needs.items() if applies)
    on_text = "set objective=masked_lm to distil the encoder on plain text"
    if config.objective == "text_to_text":  # Teacher and student are both shown the target.
        raise UserError(f"{problem}\nOr {on_text}.")
    if lacking:
        raise UserError(f"{problem}\nTo learn the task from bare texts, {lacking}; or {on_text}.")
    log.info(f"Reading {source} as bare inputs, with the teacher's outputs for labels.")
    return bare


def _bare_inputs(config: Config, source: str, reading: Reading) -> Iterator[Any]:
    if config.objective != "embed":
        return TASKS[config.objective].read(source, reading, labelled=False)
    texts = (document.text for document in read_documents(source, reading))
    return (Related(text, text) for text in texts if text.strip())


def _begun(examples: Iterator[Any]) -> Iterator[Any]:
    """The same, after the first has been read, which shows whether the file has the columns."""
    return itertools.chain(list(itertools.islice(examples, 1)), examples)
