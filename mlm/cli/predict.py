"""Marks the tokens that a model takes for replaced."""

import argparse
import dataclasses
import json

import mlm
from mlm.cli.arguments import Parser, reading_options
from mlm.cli.terminal import paint, printable
from mlm.errors import UserError
from mlm.inference.detect import Detection
from mlm.runtime.process import cache_compilations
from mlm.text.corpus import Corpus


def add_arguments(parser: Parser) -> None:
    parser.add_model()
    parser.add_argument("text", nargs="*", help="a text to judge, in place of --data")
    parser.add_data(required=False)
    parser.add_json()


def run(arguments: argparse.Namespace) -> None:
    if bool(arguments.text) == bool(arguments.data):
        raise UserError("give either a text or --data.")
    cache_compilations()
    corpus = Corpus.find(arguments.data, **reading_options(arguments)) if arguments.data else None
    for detection in mlm.load(arguments.model).predict(
        corpus.documents() if corpus else [" ".join(arguments.text)]
    ):
        print(json.dumps(dataclasses.asdict(detection)) if arguments.json else marked(detection))


def marked(detection: Detection) -> str:
    """The text, with each token that seems replaced in brackets."""
    pieces, done = [], 0
    for token in detection.tokens:
        if token.replaced and token.start >= done:  # The bytes of one character share its place.
            pieces += [
                printable(detection.text[done : token.start]),
                paint(f"[{printable(token.token)}]", "red"),
            ]
            done = token.end
    return "".join(pieces) + printable(detection.text[done:])
