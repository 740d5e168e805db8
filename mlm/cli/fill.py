"""Lists candidates for each mask."""

import argparse

import mlm
from mlm.cli.arguments import Parser, one_text
from mlm.cli.terminal import as_json, paint, printable
from mlm.inference.fill import Candidate


def add_arguments(parser: Parser) -> None:
    parser.add_model()
    parser.add_argument("text", nargs="+", help="a text with one [MASK] or more")
    parser.add_argument("--top", type=int, default=5, help="candidates for each mask")
    parser.add_json()


def run(arguments: argparse.Namespace) -> None:
    text = one_text(arguments.text)
    blanks = mlm.load(arguments.model).fill(text, arguments.top)
    if arguments.json:
        print(as_json(blanks))
    else:
        print_candidates(text, blanks)


def print_candidates(text: str, blanks: list[list[Candidate]]) -> None:
    """Prints the text, and a line of candidates for each blank."""
    print(printable(text))
    for candidates in blanks:
        print("   ", ", ".join(f"{paint(printable(c.token), 'green')} {c.score:.1%}" for c in candidates))
