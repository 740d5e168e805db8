"""What seems to have gone wrong in a run, and what to try."""

import statistics
from collections.abc import Iterator, Sequence

from mlm.analysis.runs import Line, Run
from mlm.objectives import Objective
from mlm.objectives.dataset import MAX_EPOCHS_BY_DEFAULT
from mlm.objectives.packed_text import PackedText
from mlm.text.store.prepare import HIGH_REPEATED_SHARE, HIGH_UNKNOWN_SHARE
from mlm.workdir.directory import held_out

LEAST_GAIN = 0.1  # In nats, over guessing by frequency.
NOTABLE_RISE = 0.05  # Of the held-out loss, as a share of its lowest.
DIVERGED_RISE = 0.25  # Of the training loss, likewise.
SLOWED_TO = 0.6
_FEWEST_LINES = 20  # For a trend.


def warnings(run: Run, objective: Objective | None, data: PackedText | None) -> list[str]:
    """The signs of trouble in a run, each with its cure."""
    signs = [*_of_stability(run), *_of_speed(run), *_of_text(run, data)]
    if run.measured:
        signs += _of_score(run) if run.values("valid_score") else _of_loss(run, objective)
    return signs


def unlike(runs: Sequence[Run]) -> list[str]:
    """What differs between the runs and would move their held-out losses even if they learnt the same."""

    def settings(run: Run, *beginnings: str) -> str:
        return repr([pair for pair in sorted(run.settings.items()) if pair[0].startswith(beginnings)])

    aspects = {
        "objective": [settings(run, "objective", "loss.", "teacher", "distil.") for run in runs],
        "masking": [settings(run, "masking.") for run in runs if run.record.unit == "rows"],
        "tokenizer": [run.workdir.tokenizer().fingerprint for run in runs] if runs[1:] else [],
        "row length": [settings(run, "data.length") for run in runs],
        "held-out text": [run.record.data["valid"] or run.record.data["train"] for run in runs],
    }
    return [aspect for aspect, values in aspects.items() if len(set(values)) > 1]


def _tenths(values: Sequence[float]) -> list[float]:
    """The median of each tenth of a run that is long enough to have a trend."""
    if (count := len(values)) < _FEWEST_LINES:
        return []
    return [statistics.median(values[count * n // 10 : count * (n + 1) // 10]) for n in range(10)]


def _losses_of_this_stage(run: Run) -> list[float]:
    """Those made of the same terms as the latest. A student may turn from one kind of loss to another."""

    def terms(line: Line) -> set[str]:
        return {n for n in line if n.endswith("_loss") and not n.startswith(("valid_", "baseline_"))}

    lines = [line for line in run.lines if "loss" in line]
    return [line["loss"] for line in lines if terms(line) == terms(lines[-1])]


def _of_stability(run: Run) -> Iterator[str]:
    if skipped := run.latest("skipped_steps"):
        yield (
            f"{skipped:,.0f} of {run.step:,} steps had a loss or gradient that was not a finite number, and "
            "were skipped. If that goes on, lower train.learning_rate or set compute.precision=float32."
        )
    losses = _tenths(_losses_of_this_stage(run))
    # A loss near zero rises by large shares all the time.
    if losses and losses[-1] > max((1 + DIVERGED_RISE) * min(losses), min(losses) + DIVERGED_RISE):
        yield (
            f"The training loss has risen from {min(losses):.3g} to {losses[-1]:.3g}, so the run may have "
            "diverged. Try a lower train.learning_rate or a longer train.warmup."
        )


def _of_speed(run: Run) -> Iterator[str]:
    speeds = _tenths(run.values("tokens_per_s"))
    if speeds and speeds[-1] < SLOWED_TO * max(speeds) and not run.settings.get("train.long_share"):
        yield (
            f"Training has slowed from {max(speeds):,.0f} to {speeds[-1]:,.0f} tokens a second. Another "
            "program may be using the machine, or the disk may be slow."
        )


def _of_text(run: Run, data: PackedText | None) -> Iterator[str]:
    if run.record.data["train"] == run.record.data["valid"]:
        yield "The held-out text is the training text, so its metrics flatter. Name other text in data.valid."
    elif run.record.caveat:
        yield f"The held-out metrics were {run.record.caveat}. Name other or more data in data.valid."
    if run.epochs > 1.5 * MAX_EPOCHS_BY_DEFAULT:
        yield f"The model has read its text {run.epochs:,.0f} times, and may know it by heart. Add text."
    for source in data.sources if data else []:
        report, text = source.rows.store.report, source.name or "the text"
        if report.unknown_share >= HIGH_UNKNOWN_SHARE:
            yield (
                f"{report.unknown_share:.1%} of the tokens in {text} are unknown to the tokenizer. Check "
                "data.encoding, or train a tokenizer on this kind of text."
            )
        if report.repeated_share >= HIGH_REPEATED_SHARE:
            yield (
                f"{report.repeated_share:.0%} of {text} repeats earlier lines, which makes the loss look "
                "better than it is. Remove the copies."
            )


def _of_loss(run: Run, objective: Objective | None) -> Iterator[str]:
    last, best = run.measured[-1], min(run.measured, key=lambda line: line["valid_loss"])
    if last["valid_loss"] > (1 + NOTABLE_RISE) * best["valid_loss"]:
        yield (
            f"The held-out loss was lowest at step {best['step']:,} ({best['valid_loss']:.3f}) and has risen "
            f"to {last['valid_loss']:.3f}. If the training loss still falls, the model is learning its text "
            "by heart: add text, or train for fewer steps."
        )
    if 2 * last["step"] < run.record.steps:  # Too early to judge.
        return
    metrics = held_out(last, baselines=True)
    signs = objective.warnings(metrics) if objective else []
    yield from (sign[0].upper() + sign[1:] if sign.startswith("the ") else sign for sign in signs)
    name = "masked_loss" if "baseline_masked_loss" in metrics else "loss"  # A further loss may be easy.
    baseline = metrics.get(f"baseline_{name}")
    if not signs and baseline is not None and baseline - metrics[name] < LEAST_GAIN:
        yield (
            f"The held-out {name.replace('_', ' ')}, {metrics[name]:.3f}, is not clearly better than the "
            f"{baseline:.3f} of guessing by word frequency. It needs more steps or more text."
        )


def _of_score(run: Run) -> Iterator[str]:
    scored = [line for line in run.measured if "valid_score" in line]
    share = run.settings["distil.final_share"] or 1  # A student trains its head in this share of the run.
    if not (later := [line for line in scored if line["step"] > (1 - share) * run.record.steps]):
        return
    first, best = scored[0], max(later, key=lambda line: line["valid_score"])
    if first["step"] == 0 and best["valid_score"] <= first["valid_score"]:
        yield (
            f"The held-out score was {first['valid_score']:.3f} before training, and no checkpoint since is "
            "better. Try another train.learning_rate, and check the labels."
        )
    elif later[-1]["valid_score"] < best["valid_score"] - NOTABLE_RISE:
        yield (
            f"The held-out score has fallen from {best['valid_score']:.3f} at step {best['step']:,} to "
            f"{later[-1]['valid_score']:.3f}. Fewer steps or more examples may do better."
        )
