"""Examples for fine-tuning, and their readers."""

from mlm.text.tasks.captions import digest_of_captions, read_captions
from mlm.text.tasks.examples import (
    Answer,
    Captioned,
    Collection,
    Document,
    Label,
    Labelled,
    Question,
    Reading,
    Related,
    Tagged,
)
from mlm.text.tasks.fingerprint import fingerprint
from mlm.text.tasks.image_vectors import ImageVector
from mlm.text.tasks.labelled import read_labelled, read_rewrites
from mlm.text.tasks.labels import Labels
from mlm.text.tasks.prompts import Classes
from mlm.text.tasks.questions import read_questions
from mlm.text.tasks.related import read_pairs, read_related
from mlm.text.tasks.retrieval import is_collection, read_collection, read_documents
from mlm.text.tasks.tagged import read_tagged
from mlm.text.tasks.words import join_words, split_words

__all__ = [
    "Answer",
    "Captioned",
    "Classes",
    "Collection",
    "Document",
    "ImageVector",
    "Label",
    "Labelled",
    "Labels",
    "Question",
    "Reading",
    "Related",
    "Tagged",
    "digest_of_captions",
    "fingerprint",
    "is_collection",
    "join_words",
    "read_captions",
    "read_collection",
    "read_documents",
    "read_labelled",
    "read_pairs",
    "read_questions",
    "read_related",
    "read_rewrites",
    "read_tagged",
    "split_words",
]
