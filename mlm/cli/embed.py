"""Writes a vector for each record, as one NumPy array."""

import argparse

import mlm
from mlm.cli.arguments import Parser, record_options
from mlm.console import log
from mlm.errors import UserError
from mlm.files import check_replaceable, user_path
from mlm.tasks.embed.retrieval import read_documents
from mlm.tasks.embed.vectors import VECTORS_START, with_count, write_vectors
from mlm.text.readers.examples import Reading
from mlm.text.readers.inputs import not_empty


def add_arguments(parser: Parser) -> None:
    parser.add_model()
    parser.add_data()
    parser.add_argument("--out", required=True, help="the .npy file to write")
    parser.add_argument("--size", type=int, help="keep only this many of each vector's first values")
    parser.add_argument("--query", action="store_true", help="embed the texts as queries, not as documents")
    parser.add_prefixes()
    parser.add_precision()


def run(arguments: argparse.Namespace) -> None:
    out = user_path(arguments.out)
    check_replaceable(out, (".npy",), VECTORS_START, "array of float32 vectors")
    documents = read_documents(arguments.data, Reading(**record_options(arguments)))
    if arguments.document_prefix is not None and arguments.query:
        raise UserError("--document_prefix does not apply to queries; use --prefix, or drop --query.")
    # With one kind of text, --prefix can mean only that kind.
    prefix = arguments.prefix if arguments.document_prefix is None else arguments.document_prefix
    embedder = mlm.load(arguments.model, precision=arguments.precision).embedder_with(prefix, prefix)
    texts = (document.text for document in not_empty(documents, arguments.data))
    count, width = write_vectors(out, with_count(embedder(texts, size=arguments.size, query=arguments.query)))
    log.info(f"Wrote {out}: {count:,} vectors of {width:,} values.")
