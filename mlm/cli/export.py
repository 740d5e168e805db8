"""Writes a model for other libraries."""

import argparse

import mlm
from mlm.cli.arguments import Parser


def add_arguments(parser: Parser) -> None:
    parser.add_model()
    parser.add_argument("--format", choices=["hf"], default="hf", help="hf: for Hugging Face transformers")
    parser.add_argument("--out", required=True, help="a new or empty directory")


def run(arguments: argparse.Namespace) -> None:
    mlm.load(arguments.model).export(arguments.out)
