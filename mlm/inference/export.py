"""Which part of a model an ONNX export holds, and the texts that it is checked on."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, cast

from mlm.config import default_config
from mlm.errors import UserError
from mlm.hub.loaded_model import LoadedModel
from mlm.hub.onnx.exporting import export_onnx
from mlm.hub.onnx.quantising import Inputs
from mlm.inference.opening import head_for, refuse_skipped_prefix, task_of
from mlm.models.model import ModelDef
from mlm.tasks.answer.data import read_questions
from mlm.tasks.answer.objective import Answering
from mlm.tasks.classify.data import read_labelled
from mlm.tasks.clip_text.data import read_captions
from mlm.tasks.embed.data import read_pairs
from mlm.tasks.embed.objective import MEAN_POOLED
from mlm.tasks.embed.retrieval import read_documents
from mlm.tasks.shipped import TASKS
from mlm.tasks.tag.data import read_tagged
from mlm.tasks.tag.objective import Tagging
from mlm.text.readers.examples import Reading
from mlm.text.readers.inputs import PIPE, not_empty

MAX_INPUTS = 1_000


def export_for_task(
    loaded: LoadedModel, task: str, out: Path, *, int8: bool, data: str, reading: Reading
) -> None:
    """Exports the head for `task`, or else the one that the model was last trained with."""
    task = task or task_of(loaded)
    if task == "text_to_text":
        raise UserError(
            "this model writes text a token at a time, a loop that the ONNX export does not hold; "
            "use --format=hf, or --task=embed for its encoder's vectors."
        )
    if ":" in task:
        raise UserError(f"an ONNX graph cannot hold the code of {task}; use --format=hf, or --task=embed.")
    pretraining = [head for head in ("replaced", "masked_lm") if head in loaded.current_heads]
    if pretraining and not task:
        heads = {pretraining[0]: loaded.heads[pretraining[0]], "embed": MEAN_POOLED}
    else:
        spec = head_for(loaded, task or "embed")
        heads = {TASKS[task or "embed"].head: spec}
    refuse_skipped_prefix(heads.get("embed"))
    outputs = list(heads)
    if outputs[0] == "masked_lm" and "mask_decoder" in loaded.heads:
        heads["mask_decoder"] = loaded.heads["mask_decoder"]
    if outputs[0] == "embed" and "temperature" in loaded.current_heads:
        heads["temperature"] = loaded.heads["temperature"]
    narrowed = dataclasses.replace(
        loaded,
        heads=heads,
        weights={name: loaded.weights[name] for name in ModelDef.of(loaded.architecture, heads).shapes},
        last_run=loaded.last_run and dataclasses.replace(loaded.last_run, heads=list(heads)),
    )
    kind = "clip_text" if "temperature" in heads else outputs[0]
    reading = dataclasses.replace(reading, remembered=dict(heads[outputs[0]].reading))
    inputs = _read_inputs(data, reading, kind, heads[outputs[0]].pair) if data else ()
    export_onnx(narrowed, outputs, out, _rules(narrowed, outputs[0]), int8=int8, inputs=inputs)


def _rules(loaded: LoadedModel, head: str) -> dict[str, Any]:
    """How the task decodes, where the export's runner cannot tell from the head."""
    if head not in ("tag", "answer"):
        return {}
    config, spec = default_config(), loaded.heads[head]
    config.data.length = loaded.usual_length(head, spec)
    return cast(Tagging | Answering, TASKS[head](config, loaded.tokenizer, spec)).decoding()


def _read_inputs(data: str, reading: Reading, kind: str, pair: bool | None) -> Inputs:
    def first(inputs: Iterator[Sequence[str]]) -> Inputs:
        return list(itertools.islice(not_empty(inputs, data), MAX_INPUTS))

    if kind == "classify":
        return first(each.texts for each in read_labelled(data, reading, labelled=False, pair=pair))
    if kind == "tag":
        return first([each.text] for each in read_tagged(data, reading, labelled=False))
    if kind == "answer":
        return first((each.question, each.passage) for each in read_questions(data, reading, labelled=False))
    if kind in ("embed", "clip_text"):
        texts = _training_texts(data, reading, kind)
        if reading.pair_column:
            return first(texts)
        if data != PIPE and (kind == "clip_text" or not reading.column):
            with contextlib.suppress(UserError):  # A file such as `eval` takes has no one text column.
                return first(texts)
    return first([each.text] for each in read_documents(data, reading))


def _training_texts(data: str, reading: Reading, kind: str) -> Iterator[Sequence[str]]:
    if kind == "clip_text":
        yield from ([each.caption] for each in read_captions(data, reading) if each.caption)
    else:
        yield from ([text] for each in read_pairs(data, reading) for text in (each.query, each.positive))
