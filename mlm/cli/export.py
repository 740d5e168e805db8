"""Writes a model for other libraries."""

import argparse

import mlm
from mlm.cli.arguments import Parser


def add_arguments(parser: Parser) -> None:
    parser.add_model()
    parser.add_argument("--format", choices=["hf"], default="hf", help="hf: for Hugging Face transformers")
    parser.add_argument("--out", required=True, help="a new or empty directory")
    parser.add_argument("--generator", action="store_true", help="write an ELECTRA-style model's generator")


def run(arguments: argparse.Namespace) -> None:
    model = mlm.load(arguments.model)
    (model.generator_model if arguments.generator else model).export(arguments.out)
