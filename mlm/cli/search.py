"""Finds the documents of a corpus that best fit each query."""

import argparse
import itertools
import sys
from collections.abc import Iterator

import mlm
from mlm.cli.arguments import Parser
from mlm.cli.terminal import as_json, paint, printable
from mlm.console import log
from mlm.errors import UserError
from mlm.inference.indexing import Request
from mlm.inference.search import CANDIDATES, QUERIES_IN_A_BLOCK, Hit, Index, check_request
from mlm.tasks.embed.retrieval import read_documents
from mlm.tasks.predictor import chunks
from mlm.text.readers.examples import Document, Reading
from mlm.text.readers.inputs import PIPE, not_empty

SHOWN_CHARACTERS = 100


def add_arguments(parser: Parser) -> None:
    parser.add_model(required=False)
    parser.add_argument("query", nargs="*", help="each in quotes; with none, standard input is read")
    parser.add_argument("--queries", help="a file with a query in each line or record")
    parser.add_data(required=False)
    parser.add_argument("--index", help="the file that keeps the index; by default one in the cache")
    parser.add_method(passages="on")
    parser.add_argument(
        "--where", action="append", default=[], help="COLUMN=VALUE that hits must have; repeatable"
    )
    parser.add_prefixes()
    parser.add_argument("--size", type=int, help="index only this many of each vector's first values")
    parser.add_argument("--top", type=int, default=10, help="documents for each query; by default 10")
    parser.add_argument("--reranker", help="a model that scores a query and a document together")
    parser.add_argument("--candidates", type=int, default=CANDIDATES, help="documents that it reranks")
    parser.add_precision()
    parser.add_json()


def run(arguments: argparse.Namespace) -> None:
    if not (arguments.data or arguments.index):
        raise UserError("give the corpus in --data, or an earlier --index.")
    if arguments.query and arguments.queries:
        raise UserError("give either queries or --queries.")
    where, blocks = _conditions(arguments.where), _queries(arguments)
    reranker = mlm.load(arguments.reranker, precision=arguments.precision) if arguments.reranker else None
    check_request(arguments.top, arguments.candidates, reranker)
    model = mlm.load(arguments.model, precision=arguments.precision) if arguments.model else None
    options = {name: getattr(arguments, name) for name in vars(Request()).keys() - {"reading"}}
    asked = Request(reading=Reading(column=arguments.column, encoding=arguments.encoding), **options)
    index = Index(model, arguments.data or "", arguments.index, asked)
    for block in blocks:
        texts = [query.text for query in block]
        found = index.search(
            texts, arguments.top, where=where, reranker=reranker, candidates=arguments.candidates
        )
        for query, hits in zip(block, found, strict=True):
            facts = {"id": query.id, "query": query.text, "hits": hits}
            print(as_json(facts) if arguments.json else _listing(query, hits), flush=True)


def _conditions(typed: list[str]) -> dict[str, list[str]]:
    """By column, the values of which a hit must have one."""
    where: dict[str, list[str]] = {}
    for condition in typed:
        column, equals, value = condition.partition("=")
        if not (equals and column.strip()) or column.endswith(("<", ">", "!")):
            raise UserError(f"--where={condition} must be COLUMN=VALUE; repeat the flag for several values.")
        where.setdefault(column, []).append(value)
    return where


def _queries(arguments: argparse.Namespace) -> Iterator[list[Document]]:
    if arguments.query:
        return iter([[Document(str(number), text) for number, text in enumerate(arguments.query, 1)]])
    reading = Reading(encoding=arguments.encoding)
    if arguments.queries in (None, PIPE):
        return _typed(reading)
    queries = not_empty(read_documents(arguments.queries, reading), arguments.queries)
    blocks = chunks(queries, QUERIES_IN_A_BLOCK)
    return itertools.chain([next(blocks)], blocks)  # A faulty file shows before the corpus is indexed.


def _typed(reading: Reading) -> Iterator[list[Document]]:
    """One at a time, since whoever writes to standard input may be waiting for the answer."""
    if sys.stdin.isatty():
        log.info("Type a query on each line; Ctrl-D ends.")
    yield from chunks(read_documents(PIPE, reading), 1)


def _listing(query: Document, hits: list[Hit]) -> str:
    lines, width = [printable(query.text)], max((len(hit.id) for hit in hits), default=0)
    if not hits:
        lines.append("  No document matches.")
    for hit in hits:
        shown, goes_on = hit.passage[:SHOWN_CHARACTERS], hit.start + SHOWN_CHARACTERS < len(hit.text)
        start = "..." * bool(hit.start) + " ".join(shown.split()) + "..." * goes_on
        lines.append(f"{hit.score:8.3f}  {paint(printable(hit.id).ljust(width), 'dim')}  {printable(start)}")
    return "\n".join(lines)
