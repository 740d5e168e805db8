"""A model's pretraining loss on some text."""

import functools
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
import scipy.special

from mlm.config import FURTHER_LOSSES, default_config, override
from mlm.config.checks import check
from mlm.errors import UserError
from mlm.hub.loaded_model import LoadedModel
from mlm.models.model import ModelDef, Weights
from mlm.objectives import find_objective
from mlm.objectives.evaluation import Evaluation, HeldOut, log_frequencies_of
from mlm.objectives.terms import Batch, Term
from mlm.pipeline.batches import EvaluationRows
from mlm.pipeline.items import Item
from mlm.runtime.mesh import Mesh
from mlm.text.corpus import Corpus
from mlm.text.store.prepare import prepare

if TYPE_CHECKING:
    from mlm.hub.onnx.session import Session

_TOKENS_PER_DEVICE = 4_096
_USUAL_LENGTH = 512
# The heads decide, and never the saved config, whose objective may name code to import.
_OBJECTIVE_OF_HEAD = {"masked_lm": "masked_lm", "generator": "replaced_tokens", "generate": "span_corruption"}


def evaluate(loaded: LoadedModel, corpus: Corpus, length: int | None) -> dict[str, float]:
    """Measures on all of `corpus` in float32, with the model's own masking if it was trained here.

    A masked language model's further losses are left out, so that such models can be compared.
    """
    heads = [head for head in (*loaded.current_heads, *loaded.heads) if head in _OBJECTIVE_OF_HEAD]
    if not heads:
        known = ", ".join(loaded.heads) or "none"
        raise UserError(f"this model has no trained masked-LM head to measure (its heads: {known}).")
    run = loaded.last_run
    if length is None:
        length = run.length if run else min(loaded.architecture.max_length, _USUAL_LENGTH)
    config = default_config()
    config.objective = _OBJECTIVE_OF_HEAD[heads[0]]
    loaded.warn_if_stale(heads[0])
    override(config, run.settings if run else {})
    config.loss.update(dict.fromkeys(FURTHER_LOSSES, 0.0))
    config.data.length = length
    check(config)
    loaded.architecture.check_length(length, "length")
    objective = find_objective(config.objective)(config, loaded.tokenizer)
    store, mesh = prepare(corpus, loaded.tokenizer), Mesh(jax.local_devices())
    session = loaded.session(heads[0])
    measure = (functools.partial(_EvaluationOfExport, session) if session else Evaluation)(
        objective.knowing(log_frequencies_of(store.counts, loaded.tokenizer, loaded.architecture.vocab_size)),
        ModelDef.of(loaded.architecture, loaded.heads),
        [HeldOut(EvaluationRows.spread_over(objective.rows(store, length, corpus.source)))],
        mesh,
        mesh.size * max(1, _TOKENS_PER_DEVICE // length),
    )
    if not (metrics := measure(loaded.weights)):
        raise UserError(f"{corpus.source} has {store.report.tokens} tokens, too few for any to be chosen.")
    return {"examples": store.report.documents, "tokens": store.report.tokens} | metrics


class _EvaluationOfExport(Evaluation):
    """The same rows under the same masks, with ONNX Runtime for the masked language model."""

    def __init__(self, session: "Session", *arguments: Any) -> None:
        super().__init__(*arguments)
        self._session, self._terms = session, self._terms_of_graph  # type: ignore[assignment]

    def _terms_of_graph(self, _weights: Weights, _frozen: Weights, batch: Batch) -> dict[str, Term]:
        """A graph takes one text in a row, so packed documents are taken apart."""
        rows = jax.device_get(batch)
        documents = [
            (row, segments == number)
            for row, segments in enumerate(rows["segments"])
            for number in np.unique(segments[rows["chosen"][row]])
        ]
        loss = right = count = 0.0
        for number, logits in self._session.stream([Item(rows["inputs"][place]) for place in documents]):
            chosen = rows["chosen"][documents[number]]
            guesses, targets = logits[chosen], rows["tokens"][documents[number]][chosen]
            loss -= scipy.special.log_softmax(guesses, axis=1)[np.arange(len(targets)), targets].sum()
            right, count = right + (guesses.argmax(axis=1) == targets).sum(), count + len(targets)
        return {"loss": Term(*np.array([loss, count])), "accuracy": Term(*np.array([right, count]))}
