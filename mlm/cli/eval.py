"""Measures a model on some text or examples."""

import argparse

import mlm
from mlm.cli.arguments import Parser, task_options
from mlm.cli.terminal import as_json, printable


def add_arguments(parser: Parser) -> None:
    parser.add_model()
    parser.add_data()
    parser.add_task_options()
    parser.add_method(passages="off, as in published scores")
    parser.add_json()


def run(arguments: argparse.Namespace) -> None:
    model = mlm.load(arguments.model, precision=arguments.precision)
    search = {"method": arguments.method, "passages": bool(arguments.passages)}
    metrics = model.evaluate(arguments.data, **task_options(arguments), **search)
    if arguments.json:
        print(as_json(metrics))
    else:
        for name, value in metrics.items():
            label = printable(name).ljust(max(map(len, metrics)) + 2)
            print(f"{label}{value:,}" if isinstance(value, int) else f"{label}{value:.4f}")
