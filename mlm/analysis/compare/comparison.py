"""A comparison from start to end."""

import contextlib
import copy
import dataclasses
import itertools
import os
import statistics
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from mlm import files
from mlm.analysis import stored
from mlm.analysis.compare.evaluators import Evaluator, held_out_loss, minimal_pairs, probe
from mlm.analysis.compare.variant import COSTS, Budget, Variant, check_pretrains, directory_name
from mlm.analysis.ranking import RESULTS, Comparison, ranked
from mlm.analysis.suite_tasks import find_tasks
from mlm.config import SIZES, Config, default_config, flatten, is_demonstration, load_config, resolve
from mlm.config.checks import check
from mlm.config.defaults import TEACHERS_OBJECTIVE
from mlm.config.loading import split_size
from mlm.config.sizes import AUTO
from mlm.config.trust import trusts_its_configs
from mlm.console import log
from mlm.errors import UserError
from mlm.hub.load import find_tokenizer
from mlm.objectives.text_data import Texts
from mlm.plugins import SHIPPED
from mlm.runtime.devices import check_accelerator
from mlm.text.digests import digest_of
from mlm.workdir.directory import Workdir

DEFAULT_WORKDIR = Path("runs", "compare")
MAX_RUNS = 1_000
PROBE_STEPS = 300
UNEVEN = 1.1  # Of the most that a variant spent to the least.
OBJECTIVE_SETTINGS = ("objective", "masking", "loss", "generator", "heads")
_NO_DIFFERENCE = {"name", "seed", "tokenizer.path"}


@trusts_its_configs
def compare(
    configs: Config | Mapping[str, Config],
    workdir: files.Place | None = None,
    *,
    objectives: Sequence[str] = (),
    flops: float | None = None,
    tokens: float | None = None,
    minutes: float | None = None,
    seeds: int = 3,
    pairs: files.Place | None = None,
    probes: files.Place | None = None,
    tasks: Sequence[str] = (),
    probe_steps: int = PROBE_STEPS,
) -> Comparison:
    """Pretrains each of `configs` for so many `flops`, `tokens` or `minutes`, and ranks them by name.

    One config may stand alone, to be trained with each of `objectives`, as `with_objective` takes them.
    Seeds count up from the first config's. The evaluators are the held-out loss, the minimal `pairs` in some
    files, and fine-tuning on the `tasks` in the folder `probes`. What `workdir` holds is not done again.
    """
    if isinstance(configs, Mapping) == bool(objectives) or isinstance(objectives, str):
        raise UserError("give a dict of configs by name, or else one config and a list of objectives.")
    if not isinstance(configs, Mapping):
        configs = {name: with_objective(configs, name) for name in objectives}
    budget, root = Budget.of(flops=flops, tokens=tokens, minutes=minutes), _root(workdir)
    _check(configs, seeds)
    if probe_steps < 1 or (tasks and not probes):
        raise UserError("--probe_steps must be 1 or more, and --tasks needs the folder of --probes.")
    check_accelerator()  # Before any budget in minutes is timed on the wrong device, and saved.
    folder = files.user_path(probes or "")
    chosen = find_tasks(folder, tasks) if probes else []
    of_pairs = [minimal_pairs(os.fspath(pairs))] if pairs else []
    texts = {name: Texts.of(config) for name, config in configs.items()}
    if len({each.valid and each.valid.fingerprint for each in texts.values()}) > 1:
        raise UserError("the runs are measured on one text; give them all the same data.valid.")
    variants = _enter(configs, texts, budget, root)

    length, valid = min(variant.length for variant in variants), texts[variants[0].name].valid
    assert valid is not None
    of_tasks = [probe(folder, task, probe_steps, length) for task in chosen]
    evaluators = [held_out_loss(valid, length), *of_pairs, *of_tasks]
    if not chosen and (headless := [variant.name for variant in variants if not variant.fills_masks]):
        log.warning(f"without --probes, nothing ranks {', '.join(headless)}, for want of a masked-LM head.")
    first = next(iter(configs.values())).seed
    numbers = list(range(first, first + seeds))
    # Every variant has its turn before any has a second, so that a fault shows early.
    for number, (seed, variant) in enumerate(itertools.product(numbers, variants), 1):
        if variant.lacks(seed, evaluators) and not variant.has_diverged(numbers):
            log.info(f"\nRun {number} of {seeds * len(variants)}: {variant.name}, seed {seed}.")
            (root / RESULTS).unlink(missing_ok=True)  # A report must not rank runs that have been replaced.
            variant.carry_out(seed, evaluators)
    comparison = _summary(variants, evaluators, numbers)
    stored.write(root / RESULTS, dataclasses.asdict(comparison))
    _warn_if_uneven(comparison, budget)
    if caveat := max(variant.caveat for variant in variants):
        log.warning(f"the held-out loss was {caveat}; name other or more text in data.valid.")
    return comparison


def with_objective(config: Config, name: str) -> Config:
    """A copy of `config` with another objective, but the same model, optimiser, start and data.

    `name` is a value of `objective`, or a config such as `spanbert` to take the `OBJECTIVE_SETTINGS` from.
    """
    source, size = split_size(name)
    if name in SHIPPED["objective"] or (size and size not in (*SIZES, AUTO)):
        paper = default_config()
        paper.objective = name
    else:
        paper = load_config(f"{source}:{size or config.size}")
    if paper.teacher or paper.objective == TEACHERS_OBJECTIVE:
        raise UserError(f"{name} distils, and so has a model of its own; compare it as a whole config.")
    config = copy.deepcopy(config)
    config.update_from_flattened_dict(flatten({key: paper[key] for key in OBJECTIVE_SETTINGS}))
    if config.loss.next_sentence or config.objective == "span_corruption":  # They make rows of their own.
        config.data.sentences = 0.0
    return config


def _root(workdir: files.Place | None) -> Path:
    if workdir and "://" in os.fspath(workdir):
        raise UserError(f"--workdir={workdir}: a comparison is kept on a disk; name a directory.")
    if Workdir(root := files.user_path(workdir or DEFAULT_WORKDIR)).has_run():
        raise UserError(f"{root} holds a single run; choose another --workdir.")
    return root


@contextlib.contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{name}: {error}") from error


def _check(configs: Mapping[str, Config], seeds: int) -> None:
    if not 1 <= seeds * len(configs) <= MAX_RUNS:
        raise UserError(f"{len(configs):,} variants at --seeds={seeds} must come to 1 to {MAX_RUNS:,} runs.")
    for one, other in itertools.combinations(configs, 2):
        if directory_name(one).casefold() == directory_name(other).casefold():
            raise UserError(f"{one} and {other} would share a directory; name one otherwise.")
    for name, config in configs.items():
        with _naming(name):
            check(config)
            check_pretrains(config)
            if config.size == AUTO:
                raise UserError("the size auto follows a run's own budget; name a fixed size.")
            if config.hosts.count or config.hosts.detect:
                raise UserError("a comparison runs on one host; leave the hosts settings out.")
            if not (config.data.valid or is_demonstration(config)):
                raise UserError("variants would hold out other rows; name one text in --config.data.valid.")


def _enter(
    configs: Mapping[str, Config], texts: Mapping[str, Texts], budget: Budget, root: Path
) -> list[Variant]:
    tokenizer = _shared_tokenizer(configs, texts, root)
    variants = [
        Variant(name, config, texts[name], tokenizer=tokenizer, budget=budget, root=root)
        for name, config in configs.items()
    ]
    for one, other in itertools.combinations(variants, 2):
        if one.settings == other.settings:
            raise UserError(
                f"{one.name} and {other.name} are the same variant once they share the tokenizer, the budget "
                "and the seeds; drop one."
            )
    for variant in variants:
        with _naming(variant.name):
            variant.settle()
        log.info(f"{variant.name} gets {variant.steps:,} steps.")
    return variants


def _shared_tokenizer(configs: Mapping[str, Config], texts: Mapping[str, Texts], root: Path) -> str:
    """Where to find that of the models which runs start from, if any do, or else the first config's."""
    if len({config.tokenizer.add_words for config in configs.values()}) > 1:
        raise UserError("the runs share one tokenizer, so tokenizer.add_words must be the same for all.")
    models = [model for config in configs.values() for model in (config.init, config.teacher) if model]
    if len({find_tokenizer(model).fingerprint for model in dict.fromkeys(models)}) > 1:
        raise UserError(f"the runs share one tokenizer, but {', '.join(dict.fromkeys(models))} do not.")
    name, first = next(iter(configs.items()))
    log.info(f"All runs use the tokenizer of {models[0] if models else name}.")
    if models or first.tokenizer.path:
        return models[0] if models else first.tokenizer.path
    # It is kept here as well as in the cache, since training it again need not give the same pieces.
    first = resolve(first)
    key = digest_of([first.tokenizer.to_dict(), first.size, texts[name].fingerprints()["train"]])
    if not (directory := root / f"tokenizer-{key[:8]}").exists():
        tokenizer = texts[name].tokenizer(first)
        with files.atomically(directory) as draft:
            tokenizer.save(draft)
    return str(directory)


def _summary(variants: Sequence[Variant], evaluators: Sequence[Evaluator], seeds: list[int]) -> Comparison:
    sound = [variant for variant in variants if not variant.has_diverged(seeds)]
    runs = {variant.name: [variant.metrics(seed) for seed in seeds] for variant in sound}
    costs = {
        variant.name: {"steps": variant.steps}
        | {cost: statistics.fmean(run[cost] for run in runs[variant.name]) for cost in COSTS}
        for variant in sound
    }
    keys = {evaluator.name: [evaluator.key] for evaluator in evaluators}
    if len(of_probes := [each.key for each in evaluators if each.name.startswith("probe/")]) > 1:
        keys["probes"] = of_probes
    rankings = {}
    for evaluator, averaged in keys.items():
        values = {
            name: [statistics.fmean(run[key] for key in averaged) for run in own]
            for name, own in runs.items()
            if own[0][averaged[0]] is not None
        }
        rankings[evaluator] = ranked(values, lowest_first=evaluator == "loss")
    resolved = {variant.name: variant.resolved(seeds[0]) for variant in variants}
    shown = sorted(flatten(default_config()).keys() - _NO_DIFFERENCE, key=lambda key: ("." in key, key))
    settings = {key: {name: own[key] for name, own in resolved.items()} for key in shown}
    differences = {key: values for key, values in settings.items() if len(set(values.values())) > 1}
    return Comparison(seeds, costs, rankings, [name for name in resolved if name not in costs], differences)


def _warn_if_uneven(comparison: Comparison, budget: Budget) -> None:
    spent = [costs[budget.kind] for costs in comparison.costs.values()]
    if spent and max(spent) > UNEVEN * min(spent):
        cause = "the machine's speed changed" if budget.kind == "minutes" else "steps or rows differ in size"
        log.warning(
            f"the variants spent from {min(spent):.3g} to {max(spent):.3g} {budget.kind}, since {cause}; "
            "read the ranking with that in mind."
        )
