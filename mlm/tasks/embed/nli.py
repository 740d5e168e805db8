"""Training pairs for embeddings, made from a corpus of natural language inference."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from mlm.errors import UserError
from mlm.tasks.classify.data import with_labels
from mlm.text.readers.columns import listed
from mlm.text.readers.examples import Related
from mlm.text.readers.names import plain_name
from mlm.text.readers.tables import Table

_LABELS = ("entailment", "contradiction", "neutral", "notentailment")


def is_nli(table: Table, texts: Sequence[str], label: str) -> bool:
    """Whether the names of the columns or of the classes are those of NLI."""
    if (plain_name(texts[0]), plain_name(label)) == ("premise", "label"):
        return True
    names = (*table.values(label), *table.class_names(label))
    return any(plain_name(str(name)) in _LABELS for name in names)


def entailments(table: Table, texts: Sequence[str], label: str) -> Iterator[Related]:
    """Each entailment, with the contradictions of its premise as hard negatives, as in supervised SimCSE."""
    entailed, contrary, count = [], defaultdict[str, dict[str, None]](dict), 0
    for record, given in with_labels(table, texts, [label], table.class_names(label)):
        (premise, hypothesis), count = table.texts(record, texts), count + 1
        if (name := plain_name(str(given))) not in _LABELS:
            raise UserError(
                f"{record.place}: the label {listed([str(given)])} is not one of NLI's. Name numbered "
                "ones in order, as in --config.data.labels=entailment,neutral,contradiction."
            )
        if name == "entailment":
            entailed.append(Related(premise, hypothesis, place=record.place))
        elif name == "contradiction":  # A premise's rows may lie anywhere in the file.
            contrary[premise][hypothesis] = None
    table.origin.say(f"of {count:,} NLI pairs, the {len(entailed):,} entailments are used.")
    return (pair._replace(negatives=tuple(contrary[pair.query])) for pair in entailed)
