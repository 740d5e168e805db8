"""A pretraining run's objective and text, found again from its record."""

import numpy as np

from mlm.analysis.runs import Run
from mlm.config import Config, default_config, flatten
from mlm.errors import UserError
from mlm.files import is_remote
from mlm.objectives import Objective, find_objective
from mlm.objectives.held_out import Source
from mlm.objectives.packed_text import PackedText
from mlm.objectives.text_data import Texts
from mlm.plugins import SHIPPED
from mlm.text.readers.sources import split_list
from mlm.text.readers.tfds import is_tfds

_SHAPING_ROWS = ("seed", "data.", "masking.", "loss.", "train.")
_DOCUMENTS_MEASURED = 100_000


def objective_of(run: Run) -> Objective | None:
    """The objective that corrupts the run's text, if it is a shipped one: any other is code to import."""
    if run.record.unit != "rows" or run.settings["objective"] not in SHIPPED["objective"]:
        return None
    return find_objective(run.settings["objective"])(_config_of(run), run.workdir.tokenizer())


def data_of(run: Run, objective: Objective, *, remote: bool) -> PackedText:
    """The very text that the run read. A `UserError` says why it cannot be had."""
    config = objective.config
    names = [
        name for part in ("train", "valid") if config.data[part] for name in split_list(config.data[part])
    ]
    if not remote and any(is_remote(name) or is_tfds(name) for name in names):
        raise UserError("it is not in files on this machine; add --text to fetch it.")
    texts = Texts.of(config)
    if any(run.record.data[part] != digest for part, digest in texts.fingerprints().items()):
        raise UserError("it has changed since the run began.")
    return texts.dataset(objective, run.record.architecture.vocab_size)


def statistics_of(run: Run, data: PackedText | None) -> dict[str, dict[str, str]]:
    """Statistics by name, for each source of the text. Without `data`, only what the record has."""
    if data:
        parts = zip(data.sources, data.shares, strict=True)
        return {source.name: _of_source(source, share) for source, share in parts}
    count, tokens = run.record.data["documents"], run.record.data["tokens"]
    metrics = {
        "Examples" if run.record.unit == "examples" else "Documents": f"{count:,}",
        "Tokens": f"{tokens:,}",
        "Mean length": f"{tokens / max(count, 1):,.1f}",
    }
    for name, head in run.record.heads.items():  # The others came with `init`.
        if (head.task or name) == run.settings["objective"] and head.labels[1:]:
            metrics["Labels"] = f"{len(head.labels):,}"
    return {"": metrics}


def _of_source(source: Source, share: float) -> dict[str, str]:
    store, report = source.rows.store, source.rows.store.report
    some = np.arange(0, report.documents, -(-report.documents // _DOCUMENTS_MEASURED))
    lengths = np.percentile(store.offsets[some + 1] - store.offsets[some], [5, 50, 95])
    return {
        "Documents": f"{report.documents:,}",
        "Tokens": f"{report.tokens:,}",
        "Length: 5%, median, 95%": " / ".join(f"{length:,.0f}" for length in lengths),
        "Pieces that occur": f"{np.count_nonzero(store.counts):,} of {len(store.counts):,}",
        "Unknown tokens": f"{report.unknown_share:.2%}",
        "Repeated text": f"{report.repeated_share:.1%}",
    } | ({"Drawn": f"{share:.1%}"} if source.name else {})


def _config_of(run: Run) -> Config:
    config = default_config()
    known = [key for key in flatten(config) if key.startswith(_SHAPING_ROWS)]
    config.update_from_flattened_dict({key: run.settings[key] for key in ("objective", *known)})
    return config
