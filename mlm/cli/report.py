"""Writes one HTML page about some runs."""

import argparse

from mlm.analysis.report.page import report
from mlm.cli.arguments import Parser
from mlm.console import log


def add_arguments(parser: Parser) -> None:
    parser.add_argument("runs", nargs="*", help="work directories, or folders that hold some")
    parser.add_argument(
        "--workdir", "--model", action="append", default=[], help="another way to name one; may be repeated"
    )
    parser.add_argument("--out", help="the .html file to write; by default report.html in the first of them")
    parser.add_argument(
        "--text",
        action=argparse.BooleanOptionalAction,
        help="read the corpus for statistics and examples; by default if it is in local files",
    )


def run(arguments: argparse.Namespace) -> None:
    log.info(f"Wrote {report([*arguments.runs, *arguments.workdir], arguments.out, text=arguments.text)}.")
