"""Examples without labels, which a teacher stands in for."""

import itertools
from collections.abc import Iterator
from typing import Any

from mlm.config import Config
from mlm.console import log
from mlm.errors import UserError
from mlm.objectives.tasks import TASKS
from mlm.objectives.tasks.base import reading_of
from mlm.text.tasks import Related, read_documents


def read_for_student(config: Config, source: str) -> Iterator[Any]:
    """The task's examples; or bare inputs, if the file has no more than that and no loss needs more."""
    task, reading = TASKS[config.objective], reading_of(config)
    try:
        examples = task.read(source, reading)
        return itertools.chain([next(examples)], examples)
    except UserError as error:
        if config.objective == "text_to_text":  # Teacher and student are both shown the target.
            raise
        if not config.data.valid or (config.distil.hard and config.objective != "embed"):
            cure = "" if config.objective == "embed" else "set distil.hard=0 and "
            raise UserError(f"{error}\nTo learn from bare texts, {cure}add a labelled data.valid.") from None
    log.info(f"Reading {source} as bare inputs, with the teacher's outputs for labels.")
    if config.objective == "embed":
        texts = (document.text for document in read_documents(source, reading))
        return (Related(text, text) for text in texts if text.strip())
    return task.read(source, reading, labelled=False)
