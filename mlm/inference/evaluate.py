"""A model's masked-token loss on some text."""

from mlm.config import default_config
from mlm.config.checks import check
from mlm.errors import UserError
from mlm.hub.snapshot import Snapshot
from mlm.models.model import Blueprint
from mlm.objectives import MaskedLM
from mlm.objectives.evaluation import Evaluation
from mlm.pipeline.batches import EvaluationRows
from mlm.pipeline.packing import PackedRows
from mlm.runtime.mesh import Mesh
from mlm.text.corpus import Corpus
from mlm.text.prepare import prepare

_TOKENS_PER_DEVICE = 4_096


def evaluate_masked_lm(snapshot: Snapshot, corpus: Corpus, length: int) -> dict[str, float]:
    """Measures on all of `corpus` in float32, with the model's own masking if it was trained here."""
    if "masked_lm" not in snapshot.heads:
        heads = ", ".join(snapshot.heads) or "none"
        raise UserError(f"this model has no trained masked-LM head to measure (its heads: {heads}).")
    config = default_config()
    config.masking.update(snapshot.history.get("config", {}).get("masking", {}))
    config.data.length = length
    check(config)
    snapshot.architecture.check_length(length, "length")
    store, mesh = prepare(corpus, snapshot.tokenizer), Mesh()
    measure = Evaluation(
        MaskedLM(config, snapshot.tokenizer),
        Blueprint.of(snapshot.architecture, snapshot.heads),
        EvaluationRows.spread_over(PackedRows(store, length, snapshot.tokenizer.special)),
        mesh,
        mesh.size * max(1, _TOKENS_PER_DEVICE // length),
    )
    if not (figures := measure(snapshot.weights)):
        raise UserError(f"{corpus.source} has {store.report.tokens} tokens, too few for any to be chosen.")
    return {"examples": store.report.documents, "tokens": store.report.tokens} | figures
