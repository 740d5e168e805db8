"""Prints what a model finds for each input, a line each, or writes it to a table."""

import argparse
import sys
from collections.abc import Iterable
from typing import Any

import mlm
from mlm.cli.arguments import Parser, task_options
from mlm.cli.terminal import as_json, paint, printable
from mlm.console import log
from mlm.errors import UserError
from mlm.files import user_path
from mlm.inference.detect import Detection
from mlm.inference.pretrained import Pretrained
from mlm.inference.results import check_destination
from mlm.tasks.answer.predict import Reply
from mlm.tasks.classify.predict import Choice, Choices, Rating
from mlm.tasks.predictor import CHUNK
from mlm.tasks.shipped import find_task
from mlm.tasks.tag.predict import Tags
from mlm.tasks.text_to_text.predict import Written

_ONE_TEXT_TASKS = ("cola", "sst2", "sst-2")  # GLUE's, as transformers' scripts record them.


def add_arguments(parser: Parser) -> None:
    parser.add_model()
    parser.add_argument("text", nargs="*", help="one input in place of --data: a text, or two for a pair")
    parser.add_data(required=False)
    parser.add_task_options()
    parser.add_argument(
        "--out", help="a .csv, .tsv, .jsonl, .parquet or .xlsx file, for the input with its results"
    )
    parser.add_json()


def run(arguments: argparse.Namespace) -> None:
    # At a terminal, waiting for input that was not asked for would look like a hang.
    if bool(arguments.text) == bool(arguments.data) and (arguments.text or not _is_piped()):
        raise UserError("give either a text or --data; --data=- reads standard input.")
    options, source = task_options(arguments), arguments.data or "-"
    if arguments.out is not None:
        if arguments.text or arguments.json:
            raise UserError("--out takes its inputs from --data, and its format from its ending.")
        check_destination(user_path(arguments.out), source)  # Before a model takes minutes to download.
    model = mlm.load(arguments.model, precision=arguments.precision)
    if arguments.out is not None:
        model.write_predictions(source, arguments.out, **options)
        return
    if arguments.text:
        predictions = model.predict([_one_input(model, arguments.text, arguments.task)], **options)
    else:
        is_typed = source == "-" and not _is_piped()
        predictions = model.predict_file(source, chunk=1 if is_typed else CHUNK, **options)
    for prediction in predictions:
        print(as_json(prediction) if arguments.json else described(prediction), flush=source == "-")


def _is_piped() -> bool:
    return sys.stdin is not None and not sys.stdin.isatty()


def _one_input(model: Pretrained, texts: list[str], task: str | None) -> str | list[str]:
    """One text, or two if the model may read a pair."""
    if len(texts) == 1:
        return texts[0]
    task, loaded = task or model.task, model.loaded
    head = loaded.heads.get(find_task(task).head) if task else None
    pair = task in ("answer", "embed") or (head is not None and head.pair)
    if pair is None and ":" in task:  # A user's task judges for itself.
        return texts
    if pair is None and task == "classify":  # An imported classifier seldom says what it reads.
        pair = loaded.origin.get("config", {}).get("finetuning_task") not in _ONE_TEXT_TASKS
        if pair and len(texts) == 2:
            log.info("Reading the two texts as one pair; for a result each, give them as lines of --data.")
    if not pair or len(texts) > 2:
        raise UserError(
            f"this model reads {'at most a pair of texts' if pair else 'one text'} at a time, and there are "
            f"{len(texts)} arguments; put each text in quotes, and give several inputs as lines of --data."
        )
    return texts


def described(prediction: Any) -> str:
    """One line for a prediction of any kind."""
    match prediction:
        case Choice(label, score):
            return f"{printable(label)}\t{score:.4f}"
        case Choices(labels, scores):
            return "\t".join(f"{printable(label)}\t{scores[label]:.4f}" for label in labels)
        case Rating(score):
            return f"{score:.4f}"
        case Reply(text, _, _, score) | Written(text, score):
            return f"{printable(text)}\t{score:.4f}"
        case Tags(text, words, entities):
            spans = entities or [word for word in words if word.label != "O"]
            return _marked(text, ((span.start, span.end, f" {span.label}") for span in spans), "green")
        case Detection():
            replaced = ((token.start, token.end, "") for token in prediction.tokens if token.replaced)
            return _marked(prediction.text, replaced, "red")
    return printable(prediction if isinstance(prediction, str) else as_json(prediction))


def _marked(text: str, spans: Iterable[tuple[int, int, str]], colour: str) -> str:
    """The text, with each span and its note in brackets."""
    pieces, done = [], 0
    for start, end, note in spans:
        if start >= done:  # The bytes of one character share its place.
            pieces += [printable(text[done:start]), paint(f"[{printable(text[start:end] + note)}]", colour)]
            done = end
    return "".join(pieces) + printable(text[done:])
