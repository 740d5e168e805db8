"""Orders variants by a metric, and says which of them the seeds cannot tell apart."""

import dataclasses
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path

from mlm.analysis import stored
from mlm.errors import UserError

SIGNIFICANCE = 0.05
RESULTS = "comparison.json"


@dataclasses.dataclass(frozen=True)
class Spread:
    """One metric over the seeds."""

    mean: float
    deviation: float | None  # The sample's standard deviation, which one seed does not have.
    values: list[float]

    @classmethod
    def of(cls, values: Sequence[float]) -> "Spread":
        """Sums up a value from each seed."""
        return cls(statistics.fmean(values), statistics.stdev(values) if values[1:] else None, list(values))


@dataclasses.dataclass(frozen=True)
class Standing(Spread):
    """A variant's result, and the others from which the seeds cannot tell it apart."""

    name: str
    within_spread_of: list[str]


@dataclasses.dataclass(frozen=True)
class Comparison:
    """What `compare` found."""

    seeds: list[int]
    costs: dict[str, dict[str, float]]  # By variant: `steps`, and a run's mean `tokens`, `flops`, `minutes`.
    rankings: dict[str, list[Standing]]  # By evaluator, best first. A variant without the head is not in it.
    diverged: list[str]
    differences: dict[str, dict[str, object]]  # The resolved settings that differ, each by variant.

    @classmethod
    def read(cls, directory: Path) -> "Comparison | None":
        """The last comparison that ended in `directory`, if any has."""
        if not (saved := stored.read(directory / RESULTS, costs=dict, rankings=dict, differences=dict)):
            return None
        try:
            rankings = {name: [Standing(**each) for each in of] for name, of in saved["rankings"].items()}
            return cls(saved["seeds"], saved["costs"], rankings, saved["diverged"], saved["differences"])
        except (KeyError, TypeError) as error:
            raise UserError(f"{directory / RESULTS} is damaged; run the comparison again.") from error

    def table(self) -> dict[str, dict[str, str]]:
        """Cells by variant and then by evaluator, best first: by the probes if any, or else by the loss."""
        probes = [standings for name, standings in self.rankings.items() if name.startswith("probe")]
        order = [each.name for each in (probes[-1] if probes else self.rankings["loss"])]
        rows = {name: dict.fromkeys(self.rankings, "-") for name in [*order, *self.costs]}
        for evaluator, standings in self.rankings.items():
            scale, digits = (1, 3) if evaluator == "loss" else (100, 1)
            for each in standings:
                numbers = [f"{scale * x:.{digits}f}" for x in (each.mean, each.deviation) if x is not None]
                leads = each is standings[0] or standings[0].name in each.within_spread_of
                rows[each.name][evaluator] = "*" * (leads and len(self.seeds) > 1) + "±".join(numbers)
        return rows

    def notes(self) -> list[str]:
        """What must be read with the table."""
        many = f"Mean±sd of {len(self.seeds)} seeds. * marks the best, and those within its spread."
        notes = [many if self.seeds[1:] else "One seed has no spread, so this order may be chance."]
        if len(self.rankings["loss"]) < len(self.costs):
            notes.append("A dash is for want of a masked-LM head; only --probes measures every objective.")
        if self.diverged:
            notes.append(f"Diverged, and so not ranked: {', '.join(self.diverged)}.")
        return notes


def ranked(values: Mapping[str, Sequence[float]], *, lowest_first: bool) -> list[Standing]:
    """Orders variants by the mean of their seeds' values.

    >>> losses = {"a": [5.0, 5.1, 5.2], "b": [4.0, 4.1, 4.2], "c": [4.0, 4.2, 4.4]}
    >>> [(each.name, each.within_spread_of) for each in ranked(losses, lowest_first=True)]
    [('b', ['c']), ('c', ['b']), ('a', [])]
    """
    spreads = {name: Spread.of(each) for name, each in values.items()}
    order = sorted(spreads, key=lambda name: spreads[name].mean, reverse=not lowest_first)
    rivals = {a: [b for b in order if b != a and not differ(spreads[a], spreads[b])] for a in order}
    return [Standing(**vars(spreads[name]), name=name, within_spread_of=rivals[name]) for name in order]


def differ(one: Spread, other: Spread) -> bool:
    """Whether Welch's two-sided t-test finds a difference. A single seed shows none."""
    import scipy.stats  # Slow to import, and a report needs no test.

    if one.deviation is None or other.deviation is None:
        return False
    if not (one.deviation or other.deviation):
        return one.mean != other.mean
    sides = (x for side in (one, other) for x in (side.mean, side.deviation, len(side.values)))
    return bool(scipy.stats.ttest_ind_from_stats(*sides, equal_var=False).pvalue < SIGNIFICANCE)
