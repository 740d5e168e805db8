"""Writes a model for other libraries."""

import argparse

import mlm
from mlm.cli.arguments import Parser, record_options
from mlm.inference.pretrained import EXPORT_FORMATS


def add_arguments(parser: Parser) -> None:
    parser.add_model()
    parser.add_argument(
        "--format",
        choices=EXPORT_FORMATS,
        default="hf",
        help="hf: for Hugging Face transformers; onnx: for ONNX Runtime",
    )
    parser.add_argument("--out", required=True, help="a new or empty directory")
    parser.add_argument("--generator", action="store_true", help="write an ELECTRA-style model's generator")
    parser.add_argument("--int8", action="store_true", help="onnx: down to a quarter of the size, and faster")
    parser.add_argument("--task", default="", help="onnx: embed, with a model trained for something else")
    parser.add_data(required=False)
    parser.add_argument("--pair_column", "--pair-column", default="", help="the column of the second text")
    parser.epilog = "--int8 is refused unless it agrees with float32 on --data, or on built-in text."


def run(arguments: argparse.Namespace) -> None:
    options = {name: getattr(arguments, name) for name in ("format", "int8", "task", "data", "pair_column")}
    options |= record_options(arguments)
    model = mlm.load(arguments.model)
    (model.generator_model if arguments.generator else model).export(arguments.out, **options)
