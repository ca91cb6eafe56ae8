"""Where a finite spike began: the tensors ranked by how early and how far they left their own baseline."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import median

from monitorkit.findings.ring import Kind, Origin, Seen
from monitorkit.findings.words import number

# A tensor has left its baseline when it is this many times as large. A baseline takes this many steps to know.
_DEPARTURE = 3.0
_BASELINE_STEPS = 5
# Steady growth that amounts to a departure shows as more than this between the first two quarters of the past.
_GROWTH = 1.5
_MOST_RANKED = 10


def first_departure(seen: Sequence[Seen], step: int) -> Origin:
    if len({x.step for x in seen if x.step < step}) < _BASELINE_STEPS:
        return Origin("Too few steps were recorded for a baseline, so the evidence does not tell where it began.")
    peaks: dict[object, dict[int, Seen]] = defaultdict(dict)
    for x in seen:
        by_step = peaks[x.place]
        by_step[x.step] = max(by_step.get(x.step, x), x, key=lambda x: x.size)
    departures = [found for by_step in peaks.values() if (found := _departure(by_step, step))]
    if not departures:
        return Origin("No recorded layer left its baseline, so the evidence does not tell where it began.")

    # Gradients are noisy: a layer counts only if it got a fair part of the way that the furthest of its source did.
    furthest = {kind: max((factor for x, factor in departures if x.kind is kind), default=0) for kind in Kind}
    departures = sorted(pair for pair in departures if pair[1] >= furthest[pair[0].kind] ** 0.5)
    first, factor = departures[0]
    finding = f"{first.subject} left the baseline first, and was {number(factor)} times its usual size"
    if first.step != step:
        finding += f" by step {step}"
    origin = Origin.at(first, seen, _layer(first), finding)
    origin.departures = [
        {"layer": _layer(x), "source": x.source, "step": x.step, "factor": factor}
        for x, factor in departures
        if x.kind is not Kind.INPUT or x is first  # any other repeats some output
    ][:_MOST_RANKED]
    return origin


def _departure(by_step: dict[int, Seen], step: int) -> tuple[Seen, float] | None:
    """The reading at which a tensor left its baseline for good, and how far it was from it at `step`."""
    past = [x.size for at, x in by_step.items() if at < step]
    if len(past) < _BASELINE_STEPS or (baseline := _baseline(past)) <= 0:
        return None
    if step not in by_step or by_step[step].size < _DEPARTURE * baseline:
        return None
    # Being early decides the blame, so an early start has to stand out from the tensor's noise too.
    early, start = _DEPARTURE * max(baseline, *past[: len(past) // 2]), step
    while start - 1 in by_step and by_step[start - 1].size >= early:
        start -= 1
    return by_step[start], by_step[step].size / baseline


def _baseline(past: list[float]) -> float:
    """The median. What has been growing all along, as from a zero initialisation, is held against its last value."""
    quarter = max(2, len(past) // 4)
    is_growing = median(past[quarter : 2 * quarter]) > _GROWTH * median(past[:quarter])
    return max(past[-1], median(past)) if is_growing else median(past)


def _layer(x: Seen) -> str | None:
    return None if x.kind is Kind.BATCH else x.layer
