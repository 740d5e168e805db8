"""Trains a tokenizer on files, or shows how one splits a text."""

import argparse
from pathlib import Path

from mlm.cli.arguments import Parser, one_text, reading_options
from mlm.cli.terminal import as_json, printable
from mlm.config import SIZES
from mlm.console import log
from mlm.errors import UserError
from mlm.files import atomically, user_path
from mlm.text.corpus import Corpus
from mlm.text.store.prepare import prepare
from mlm.text.tokenizers import KINDS, Tokenizer, TokenizerSettings
from mlm.text.tokenizers.cache import trained_tokenizer


def add_arguments(parser: Parser) -> None:
    parser.add_data(required=False)
    parser.add_argument("--out", help="a new directory for the tokenizer trained on --data")
    parser.add_argument("--kind", choices=KINDS, default=KINDS[0])
    parser.add_argument("--size", type=int, help=f"pieces; by default up to {SIZES['base'].vocabulary:,}")
    parser.add_argument("--lowercase", action="store_true")
    parser.add_argument("--strip_accents", action="store_true")
    parser.add_model(required=False)
    parser.add_argument("text", nargs="*", help="a text to split with the tokenizer of --model")
    parser.add_json()


def run(arguments: argparse.Namespace) -> None:
    text = one_text(arguments.text)
    if arguments.model and not (arguments.data or arguments.out):
        from mlm.hub.load import find_tokenizer

        tokenizer = find_tokenizer(arguments.model)
    elif arguments.data and arguments.out and not arguments.model:
        tokenizer = _train(arguments, user_path(arguments.out))
    else:
        raise UserError("give --data and --out to train a tokenizer, or --model and a text to try one.")
    encoding = tokenizer.encode_query(text)
    pieces = [tokenizer.piece(token) for token in encoding.ids]
    if arguments.json:
        facts = {"kind": tokenizer.kind, "size": tokenizer.size}
        print(as_json(facts | {"ids": encoding.ids, "pieces": pieces, "offsets": encoding.offsets}))
        return
    print(f"{tokenizer.kind}, {tokenizer.size:,} pieces")
    for token, piece, (start, end) in zip(encoding.ids, pieces, encoding.offsets, strict=True):
        print(f"{token:>7}  {start:>4}-{end:<4} {printable(piece)}")


def _train(arguments: argparse.Namespace, out: Path) -> Tokenizer:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} already holds something; name a new directory with --out.")
    settings = TokenizerSettings(
        kind=arguments.kind,
        size=SIZES["base"].vocabulary if arguments.size is None else arguments.size,
        lowercase=arguments.lowercase,
        strip_accents=arguments.strip_accents,
    )
    corpus = Corpus.find(arguments.data, **reading_options(arguments))
    tokenizer = trained_tokenizer(corpus, settings, exact=arguments.size is not None)
    prepare(corpus, tokenizer)  # For its check of unknown tokens; training will reuse the store.
    with atomically(out.absolute()) as draft:
        tokenizer.save(draft)
    log.info(f"Saved the tokenizer; train with --config.tokenizer.path={out}.")
    return tokenizer
