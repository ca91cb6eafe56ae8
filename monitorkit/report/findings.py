"""What went wrong in a run, in words."""

from collections import defaultdict
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from monitorkit.errors import plural
from monitorkit.report.run import Firings, Run, Series

_step = attrgetter("step")


class Finding(NamedTuple):
    kind: str
    step: int
    text: str


def findings(run: Run) -> list[Finding]:
    """Incidents, then rules, then non-finite values, each in the order of their steps."""
    incidents = [Finding("incident", verdict["step"], verdict["text"]) for verdict in run.verdicts]
    rules = [_rule(name, firings) for name, firings in run.firings.items()]
    return [found for kind in (incidents, rules, _first_nonfinite(run)) for found in sorted(kind, key=_step)]


def show(value: object) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def _rule(name: str, firings: Firings) -> Finding:
    first, steps = firings.first, firings.steps
    text = f"{name} fired once" if len(steps) == 1 else f"{name} fired {len(steps):,} times up to step {steps[-1]:,}"
    if firings.skipped:
        text += f" and skipped {plural(firings.skipped, 'step')}"
    text += (
        f". {'At first, ' * (len(steps) > 1)}{first.get('stat')} of {first.get('group')} was {show(first.get('value'))}"
    )
    blamed = "including" if first.get("threshold") is None else "most of all in"
    for field, phrase in (("threshold", "against a threshold of"), ("layer", blamed), ("rank", "on rank")):
        if first.get(field) is not None:
            text += f", {phrase} {show(first[field])}"
    return Finding("rule", steps[0], f"{text}.")


def _first_nonfinite(run: Run) -> list[Finding]:
    """One for each monitor, since its stats tend to fail together."""
    found: dict[str, list[Finding]] = defaultdict(list)
    for (monitor, stat), series in run.series.items():
        if series.nonfinite.any():
            found[monitor].append(_nonfinite(f"{monitor}/{stat}", series))
    return [min(stats, key=_step) for stats in found.values()]


def _nonfinite(name: str, series: Series) -> Finding:
    nonfinite = series.nonfinite
    row = nonfinite.any(axis=1).argmax()
    # A layer says more than the total that it spoils.
    column, *others = sorted(np.flatnonzero(nonfinite[row]), key=lambda index: series.groups[index] == "total")
    where = series.groups[column] + (f" and non-finite in {len(others):,} more" if others else "")
    share = f"{nonfinite.sum():,} of its {series.present.sum():,} values"
    text = f"{name} was first {series.values[row, column]} in {where}. Not finite: {share}."
    return Finding("non-finite", int(series.steps[row]), text)
