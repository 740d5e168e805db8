"""Prints each sentence's pseudo-log-likelihood, or the accuracy on minimal pairs."""

import argparse
import itertools
import sys
from collections.abc import Iterator
from typing import Any

import mlm
from mlm.cli.arguments import Parser, record_options
from mlm.cli.terminal import aligned, as_json, printable
from mlm.errors import UserError
from mlm.inference.minimal_pairs import MinimalPair, read_sentences_or_pairs
from mlm.inference.score import PairResults
from mlm.tasks.predictor import CHUNK
from mlm.text.readers.examples import Reading

_PAIR_COLUMNS = {
    "pair_column": "in minimal pairs, the column of the bad sentence; --column is the good one's",
    "label_column": "in minimal pairs, the column of the phenomenon",
}


def add_arguments(parser: Parser) -> None:
    parser.add_model()
    parser.add_argument("text", nargs="*", help="sentences in place of --data, each in quotes")
    parser.add_data(required=False)
    for name, purpose in _PAIR_COLUMNS.items():
        parser.add_argument(f"--{name}", f"--config.data.{name}", default="", help=purpose)
    parser.add_argument(
        "--within_word", "--within-word", action="store_true", help="also mask the later pieces of each word"
    )
    parser.add_precision()
    parser.add_json()


def run(arguments: argparse.Namespace) -> None:
    if bool(arguments.text) == bool(arguments.data):
        raise UserError("give either sentences or --data; --data=- reads standard input.")
    columns = {name: getattr(arguments, name) for name in _PAIR_COLUMNS}
    reading = Reading(**record_options(arguments), **columns)
    given: Iterator[Any] = iter(arguments.text or read_sentences_or_pairs(arguments.data, reading))
    given = itertools.chain([first := next(given)], given)
    model = mlm.load(arguments.model, precision=arguments.precision)
    if isinstance(first, MinimalPair):
        results = model.score_pairs(given, within_word=arguments.within_word)
        print(as_json(results) if arguments.json else table(results))
        return
    is_stream = arguments.data == "-"
    chunk = 1 if is_stream and sys.stdin.isatty() else CHUNK
    for score in model.score(given, within_word=arguments.within_word, chunk=chunk):
        plain = f"{score.score:.4f}\t{printable(score.text)}"
        print(as_json(score) if arguments.json else plain, flush=is_stream)


def table(results: PairResults) -> str:
    """Lays out the accuracy of each phenomenon, and of all."""
    rows = [
        [printable(name), f"{each.examples:,}", f"{each.accuracy:.1%}"]
        for name, each in [*results.phenomena.items(), ("all", results)]
    ]
    return aligned([["phenomenon", "pairs", "accuracy"], *rows])
