"""Measures a model on some text."""

import argparse
import json

import mlm
from mlm.cli.arguments import Parser, reading_options
from mlm.runtime.process import cache_compilations


def add_arguments(parser: Parser) -> None:
    parser.add_model()
    parser.add_data()
    parser.add_argument("--length", type=int, help="tokens in a row; by default as in training")
    parser.add_json()


def run(arguments: argparse.Namespace) -> None:
    cache_compilations()
    model = mlm.load(arguments.model)
    figures = model.evaluate(arguments.data, length=arguments.length, **reading_options(arguments))
    if arguments.json:
        print(json.dumps(figures))
    else:
        for name, value in figures.items():
            label = name.ljust(max(map(len, figures)) + 2)
            print(f"{label}{value:,}" if isinstance(value, int) else f"{label}{value:.4f}")
