"""Writes a vector for each record, as one NumPy array."""

import argparse

import mlm
from mlm.cli.arguments import Parser, record_options
from mlm.console import log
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
    parser.add_precision()


def run(arguments: argparse.Namespace) -> None:
    out = user_path(arguments.out)
    check_replaceable(out, (".npy",), VECTORS_START, "array of float32 vectors")
    documents = read_documents(arguments.data, Reading(**record_options(arguments)))
    embedder = mlm.load(arguments.model, precision=arguments.precision).embedder
    texts = (document.text for document in not_empty(documents, arguments.data))
    count, width = write_vectors(out, with_count(embedder(texts, size=arguments.size, query=arguments.query)))
    log.info(f"Wrote {out}: {count:,} vectors of {width:,} values.")
