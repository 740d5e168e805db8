"""The prefixes of embedding models that were trained with some, and store none."""

import dataclasses
import re

from mlm.console import log
from mlm.hub.loaded_model import LoadedModel

# By a pattern of the model's name, for queries and for documents. The models' cards give them.
_KNOWN = {
    r"e5-(small|base|large)(?!-instruct)": ("query: ", "passage: "),
    r"bge-(small|base|large)-en": ("Represent this sentence for searching relevant passages: ", ""),
    r"modernbert-embed-(base|large)": ("search_query: ", "search_document: "),
}


def with_known_prefixes(loaded: LoadedModel, name: str) -> LoadedModel:
    """With those of the family that its name or path shows, unless it has its own or was trained here."""
    spec = loaded.heads.get("embed")
    if spec is None or spec.prefix or spec.document_prefix or loaded.last_run:
        return loaded
    for pattern, (query, document) in _KNOWN.items():
        if re.search(rf"(?<![a-z0-9]){pattern}", name.lower()):
            log.info(
                f"Its family's prefixes are the default: {query!r} for queries, {document!r} for documents."
            )
            heads = loaded.heads | {
                "embed": dataclasses.replace(spec, prefix=query, document_prefix=document)
            }
            return dataclasses.replace(loaded, heads=heads, assumes_prefixes=True)
    return loaded
