"""Gathers what the page says about each run, and fills in the template."""

import dataclasses
import os
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path

import jinja2
import numpy as np

from mlm import files
from mlm.analysis.ranking import Comparison
from mlm.analysis.report import charts, health
from mlm.analysis.report.examples import Example, examples
from mlm.analysis.runs import Run, find_runs
from mlm.config import default_config, flatten
from mlm.config.trust import trusting
from mlm.console import log
from mlm.errors import UserError
from mlm.hub.load import load_model
from mlm.objectives import Objective, find_objective
from mlm.objectives.held_out import Source
from mlm.objectives.packed_text import PackedText
from mlm.objectives.text_data import Texts
from mlm.plugins import SHIPPED
from mlm.text.readers.sources import split_list
from mlm.text.readers.tfds import is_tfds
from mlm.workdir.directory import held_out

Table = Mapping[str, Mapping[str, str]]
"""Cells by row, then by column."""

# A report is known by this rule of its style sheet, so a change must keep earlier reports replaceable.
_START = rb"\s*<!doctype html>.*body:has\(#by-step:checked\) #against-step \{"
_SHAPING_ROWS = ("seed", "data.", "masking.", "loss.", "train.")
_DOCUMENTS_MEASURED = 100_000


@dataclasses.dataclass
class Findings:
    """What the page says of one run."""

    warnings: list[str]
    statistics: Table
    examples: list[Example]
    step: int | None  # Of the checkpoint that made the guesses.
    gaps: list[str]  # What could not be shown, and why.


def report(
    runs: files.Place | Sequence[files.Place], out: files.Place | None = None, *, text: bool | None = None
) -> Path:
    """Writes the page for some work directories, or folders of them; by default into the first.

    The statistics and examples need each run's corpus. It is read if it is in local files; with `text`
    true, wherever it is; and with `text` false, not at all. No code that a run names is imported.
    """
    places = [runs] if isinstance(runs, str | os.PathLike) else runs
    with trusting(any_code=True):  # For reading the runs' records alone, which builds no model.
        found = find_runs(places)
    path = files.user_path(out) if out else files.user_path(places[0]) / "report.html"
    files.check_replaceable(path, (".html", ".htm"), _START, "report")
    comparisons = [Comparison.read(files.user_path(place)) for place in places]
    page = _render(found, [each for each in comparisons if each], text)
    with files.atomically(path) as draft:
        draft.write_text(page, encoding="utf-8", errors="replace")
    return path


def _render(runs: Sequence[Run], comparisons: Sequence[Comparison], text: bool | None) -> str:
    groups = list(dict.fromkeys(run.group for run in runs))
    leaders = [next(run for run in runs if run.group == group) for group in groups]
    # Seeds read the same text, so the first speaks for the rest.
    findings = {run.name: _findings(run, text if run in leaders else False) for run in runs}
    settings = _transposed({run.group: {k: _spelled(v) for k, v in run.settings.items()} for run in leaders})
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("page.html").render(
        runs=runs,
        comparisons=comparisons,
        groups=groups,
        leaders=leaders,
        findings=findings,
        unlike=health.unlike(runs),
        overview={run.name: _overview(run) for run in runs},
        axes=charts.AXES,
        charts={axis: charts.charts(runs, axis) for axis in charts.AXES},
        statistics={
            ": ".join(filter(None, [run.group, source])): metrics
            for run in leaders
            for source, metrics in findings[run.name].statistics.items()
        },
        metrics=_transposed({run.name: _metrics(run) for run in runs}),
        settings=settings,
        differences={key: row for key, row in settings.items() if len(set(row.values())) > 1},
    )


def _findings(run: Run, text: bool | None) -> Findings:
    objective, data, loaded, gaps = objective_of(run), None, None, []
    if run.record.unit == "examples":
        gaps.append("Fine-tuning masks nothing; `predict` shows what the model finds.")
    elif objective is None:
        gaps.append("The objective is not a shipped one, and a report does not run its code.")
    elif text is False:
        gaps.append("The text was left out of this report.")
    else:
        try:
            data = data_of(run, objective, remote=bool(text))
        except UserError as error:
            gaps.append(f"The text could not be read: {error}")
            log.warning(f"the text of {run.name} is left out: {error}")
    if run.learns_layers_alone:
        gaps.append("Nothing was masked: the student imitates its teacher's layers on plain text.")
    elif data and run.names_code:
        gaps.append("There are no predictions: the model has code of its own, which a report does not run.")
    elif data:
        try:
            loaded = load_model(str(run.workdir.path))
        except UserError as error:  # A run in progress may have none yet, or delete the one being read.
            gaps.append(f"There are no predictions: {error}")
    if loaded and not {"masked_lm", "generator", "generate"}.intersection(loaded.current_heads):
        loaded = None
        gaps.append("There are no predictions: the run trained no head for them.")
    return Findings(
        warnings=health.warnings(run, objective, data),
        statistics=statistics_of(run, data),
        examples=list(examples(data, loaded)) if data and not run.learns_layers_alone else [],
        step=loaded.history["step"] if loaded else None,
        gaps=gaps,
    )


def objective_of(run: Run) -> Objective | None:
    """The objective that corrupts the run's text, if it is a shipped one: any other is code to import."""
    if run.record.unit != "rows" or run.settings["objective"] not in SHIPPED["objective"]:
        return None
    config = default_config()
    known = [key for key in flatten(config) if key.startswith(_SHAPING_ROWS)]
    config.update_from_flattened_dict({key: run.settings[key] for key in ("objective", *known)})
    return find_objective(config.objective)(config, run.workdir.tokenizer())


def data_of(run: Run, objective: Objective, *, remote: bool) -> PackedText:
    """The very text that the run read. A `UserError` says why it cannot be had."""
    config = objective.config
    names = [name for given in (config.data.train, config.data.valid) if given for name in split_list(given)]
    if not remote and any(files.is_remote(name) or is_tfds(name) for name in names):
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


def _overview(run: Run) -> dict[str, str]:
    arch, speeds = run.record.architecture, run.values("tokens_per_s")
    latest = {"Held-out score": "valid_score", "Held-out loss": "valid_loss", "Baseline": "baseline_loss"}
    latest["Cross-validated accuracy"] = "cv_accuracy"
    totals = {charts.AXES[axis]: run.latest(axis) for axis in ("tokens", "flops", "minutes")}
    totals |= {"Epochs": run.epochs, "Tokens/s": statistics.median(speeds) if speeds else None}
    shares = run.values("utilisation")
    objective = "layers" if run.learns_layers_alone else run.settings["objective"]
    return {
        "Objective": f"{objective}, from a teacher" if run.settings["teacher"] else objective,
        "Model": f"{arch.layers} \N{MULTIPLICATION SIGN} {arch.width}",
        "Steps": f"{run.step:,}" + ("" if run.is_finished else f" of {run.record.steps:,}, unfinished"),
        **{title: charts.compact(value) for title, value in totals.items() if value},
        **{title: f"{x:.3f}" for title, name in latest.items() if (x := run.latest(name)) is not None},
        **({"Utilisation": f"{statistics.median(shares):.1%}"} if shares else {}),
    }


def _metrics(run: Run) -> dict[str, str]:
    metrics = held_out(run.measured[-1], baselines=True) if run.measured else {}
    return {name: f"{value:,.4g}" for name, value in metrics.items()}


def _spelled(value: object) -> str:
    return "" if value is None else str(value)


def _transposed(table: Table) -> Table:
    keys = dict.fromkeys(key for row in table.values() for key in row)
    return {key: {name: row.get(key, "") for name, row in table.items()} for key in keys}
