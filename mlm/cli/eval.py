"""Measures a model on some text or examples."""

import argparse

import mlm
from mlm.cli.arguments import Parser, task_options
from mlm.cli.terminal import aligned, as_json, printable
from mlm.tasks.predictor import Review

LARGEST_MATRIX = 12  # Classes. With more, the commonest confusions are listed.
SHOWN_CONFUSIONS, SHOWN_CHARACTERS = 15, 100


def add_arguments(parser: Parser) -> None:
    parser.add_model()
    parser.add_data()
    parser.add_task_options()
    parser.add_method(passages="off, as in published scores")
    parser.add_json()


def run(arguments: argparse.Namespace) -> None:
    model = mlm.load(arguments.model, precision=arguments.precision)
    search = {"method": arguments.method, "passages": bool(arguments.passages)}
    review = model.review(arguments.data, **task_options(arguments), **search)
    if arguments.json:
        details = {"confusion": review.confusion, "mistakes": review.mistakes} if review.confusion else {}
        print(as_json({**review.metrics, **details}))
        return
    metrics = {name: x for name, x in review.metrics.items() if not (review.confusion and "/" in name)}
    for name, value in metrics.items():
        label = printable(name).ljust(max(map(len, metrics)) + 2)
        print(f"{label}{value:,}" if isinstance(value, int) else f"{label}{value:.4f}")
    if review.confusion:
        print("", *filter(None, [_by_class(review), _confusion(review), _mistakes(review)]), sep="\n")


def _classes(review: Review) -> list[str]:
    return [name.removeprefix("f1/") for name in review.metrics if name.startswith("f1/")]


def _by_class(review: Review) -> str:
    rows = [["class", "examples", "precision", "recall", "f1"]]
    for name in _classes(review):
        values = (review.metrics.get(f"{metric}/{name}") for metric in rows[0][2:])
        count = sum(review.confusion.get(name, {}).values())
        rows.append([name, f"{count:,}", *("" if x is None else f"{x:.4f}" for x in values)])
    return aligned(rows)


def _confusion(review: Review) -> str:
    if len(names := _classes(review)) <= LARGEST_MATRIX:
        rows = [[label, *(f"{row.get(x, 0):,}" for x in names)] for label, row in review.confusion.items()]
        return "\nConfusion matrix, with a row for each true label:\n" + aligned([["", *names], *rows])
    pairs = [(n, a, b) for a, row in review.confusion.items() for b, n in row.items() if a != b]
    rows = [[a, b, f"{n:,}"] for n, a, b in sorted(pairs, key=lambda pair: -pair[0])[:SHOWN_CONFUSIONS]]
    table = aligned([["label", "prediction", "examples"], *rows], names=2)
    return f"\nCommonest confusions (--json has the whole confusion matrix):\n{table}" * bool(rows)


def _mistakes(review: Review) -> str:
    rows = [["confidence", "label", "prediction", "place", "text"]]
    for each in review.mistakes:
        text = " ".join(" | ".join(each.texts).split())
        text = text[:SHOWN_CHARACTERS] + "..." * (len(text) > SHOWN_CHARACTERS)
        rows.append(
            [f"{each.confidence:.4f}", each.label, each.prediction, each.place.rpartition("/")[2], text]
        )
    return f"\nSurest mistakes:\n{aligned(rows, names=5)}" * bool(review.mistakes)
