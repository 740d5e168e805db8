"""How a run went, in a few lines."""

import re
from collections.abc import Mapping
from typing import Any

from mlm.console import log
from mlm.workdir.directory import Workdir, held_out, shortfall

_HEADLINES = (
    *("exact_match", "accuracy", "f1", "pearson", "spearman", "ndcg_at_10"),
    *("text_to_image_recall_at_1", "image_to_text_recall_at_1", "zero_shot_accuracy", "loss"),
)


def headline(metrics: Mapping[str, float]) -> str:
    """Words the main metrics in one line.

    >>> headline({"examples": 90, "loss": 0.3, "accuracy": 0.875, "f1/yes": 0.9})
    'accuracy 0.875, loss 0.300'
    """
    names = [name for name in metrics if name not in ("examples", "score")]
    # A user's task has names of its own, and is judged by the first.
    is_own = names and names[0] not in _HEADLINES and metrics[names[0]] == metrics.get("score")
    shown = [f"{name} {metrics[name]:.3f}" for name in (names if is_own else _HEADLINES) if name in metrics]
    return ", ".join(shown) or "predictions all alike"


def aside(caveat: str, metrics: Mapping[str, float]) -> str:
    """Words what must be read with held-out metrics.

    >>> aside("", {"examples": 90})
    ' (90 examples)'
    """
    if caveat:
        return f" ({caveat})"
    return f" ({metrics['examples']:,.0f} examples)" if "examples" in metrics else ""


def sum_up(workdir: Workdir) -> None:
    """Logs the held-out metrics of the checkpoint that the work directory stands for."""
    record = workdir.record()
    lines = {line["step"]: line for line in workdir.metrics_until(record.steps)}
    lines = {step: workdir.metrics_at(step) for step in workdir.saved_steps() if step not in lines} | lines
    measured = [line for _, line in sorted(lines.items()) if shortfall(line) is not None]
    by_step, step = {line["step"]: held_out(line) for line in measured}, workdir.step_to_use()
    if found := record.data.get("cross_validation"):
        log.info(
            f"--model={workdir.path} has learnt from all {record.data['documents']:,} examples. Over "
            f"{found['folds']} folds, cross-validated accuracy is {found['accuracy']:.3f} ± "
            f"{found['accuracy_std']:.3f} and macro F1 {found['macro_f1']:.3f}."
        )
        if step not in by_step:
            return
    if step not in by_step:
        log.info(f"--model={workdir.path} is step {step:,}, which has no held-out figures.")
    elif "score" in by_step[step]:
        _sum_up_task(workdir, by_step, step, record.caveat)
    else:
        _sum_up_pretraining(workdir, [line for line in measured if line["step"] <= step], record.caveat)
    if both := record.data.get("teacher"):
        _print_side_by_side(both, {} if record.caveat else by_step.get(step, {}))


def _print_side_by_side(both: Mapping[str, Any], student: Mapping[str, float]) -> None:
    """`both` is what `Distillation.facts` found, and `student` the held-out metrics at the end."""
    teacher, sizes, speeds = both["figures"], both["weights"], both["tokens_per_s"]
    rows = [
        ["", "Teacher", "Student", ""],
        ["weights", *(f"{size / 1e6:,.2f}M" for size in sizes), f"{sizes[0] / sizes[1]:.1f} times smaller"],
        ["tokens/s", *(f"{speed:,.0f}" for speed in speeds), f"{speeds[1] / speeds[0]:.1f} times as fast"],
    ]
    for name in (*_HEADLINES, "masked_loss", "likeness"):
        if name in teacher and name in student:
            is_share = not name.endswith("loss") and teacher[name] > 0
            kept = f"{student[name] / teacher[name]:.1%} kept" if is_share else ""
            rows.append([name, f"{teacher[name]:.3f}", f"{student[name]:.3f}", kept])
    for name, teachers, students, remark in rows:
        log.info(f"  {name:<12}{teachers:>10}{students:>10}   {remark}".rstrip())


def _sum_up_task(workdir: Workdir, by_step: dict[int, dict[str, float]], step: int, caveat: str) -> None:
    if not step and len(by_step) > 1:
        best = max((metrics for at, metrics in by_step.items() if at), key=lambda metrics: metrics["score"])
        log.warning(
            f"training did not clearly beat its start, with held-out {headline(best)} against "
            f"{headline(by_step[0])}; so --model={workdir.path} is the start."
        )
        return
    after = headline(by_step[step]) + aside(caveat, by_step[step])
    before = f"; before training, {headline(by_step[0])}" if 0 in by_step else ""
    log.info(f"--model={workdir.path} is step {step:,}, with held-out {after}{before}.")
    if not caveat and 0 in by_step and by_step[0]["score"] > by_step[step]["score"]:
        log.warning("the model was better before training; try a lower train.learning_rate or fewer steps.")


def _sum_up_pretraining(workdir: Workdir, measured: list[dict[str, Any]], caveat: str) -> None:
    first, last = measured[0], measured[-1]
    summary = f"Held-out loss {last['valid_loss']:.3f}"
    if first["step"] == 0:
        summary = f"Held-out loss {first['valid_loss']:.3f} before and {last['valid_loss']:.3f} after"
    gain = last.get("baseline_loss", float("inf")) - last["valid_loss"]
    terms = [name.removeprefix("baseline_") for name in last if re.fullmatch(r"baseline_\w+_loss", name)]
    if "baseline_loss" in last:
        side, kind = "under" if gain >= 0 else "above", "" if terms else "word-frequency "
        summary += f", {abs(gain):.2f} nats {side} the {kind}baseline of {last['baseline_loss']:.3f}"
    log.info(f"{summary}{aside(caveat, {})}.")
    for name, value in last.items():
        metric = name.removeprefix("valid_")
        if metric not in (name, "loss") and (terms or metric != "accuracy"):
            beside = f" (baseline {baseline:.3f})" if (baseline := last.get(f"baseline_{metric}")) else ""
            log.info(f"  {metric} {value:.3f}{beside}")
    if "masked_loss" in terms:  # A further loss may be easy, and would hide this one.
        gain = last["baseline_masked_loss"] - last["valid_masked_loss"]
    if gain < 0.1 and (not terms or "masked_loss" in terms):
        log.warning("the model does little better than word frequencies; it needs more steps or more text.")
    best = min(measured, key=lambda line: line["valid_loss"])
    if not caveat and best is not last and best["step"] in workdir.saved_steps():
        log.info(
            f"It was lowest, {best['valid_loss']:.3f}, at --model={workdir.checkpoints / str(best['step'])}."
        )
