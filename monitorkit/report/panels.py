"""Which charts and tables a report has."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from monitorkit.report import figures
from monitorkit.report.figures import Curve, Figure, color
from monitorkit.report.run import Key, Run, Series

T = TypeVar("T")

_HEATMAP_FROM = 3  # layers; fewer are drawn as curves
_SAMPLED_GROUPS = 8  # of a monitor's bands or histograms
_PERCENTILE = re.compile(r"(.*\.|)p(\d+(?:\.\d+)?)")


class Chart(NamedTuple):
    """
    Attributes:
        runs: The indices of the runs that it shows.
        draw: Takes the number of points that the chart may spend.
    """

    title: str
    runs: list[int]
    draw: Callable[[int], Figure]
    over_steps: bool = True


class Table(NamedTuple):
    title: str
    run: int
    columns: dict[str, dict[str, Any]]  # by stat, then by group


def charts(runs: Sequence[Run]) -> dict[str, list[Chart]]:
    """By section. The charts of one stat in several runs are neighbours."""
    sections = {"Curves": _curves, "Layers by step": _heatmaps, "Percentiles": _bands, "Histograms": _histograms}
    return {title: list(section(runs)) for title, section in sections.items()}


def tables(runs: Sequence[Run]) -> list[Table]:
    """The latest values of what has no chart: text, and numbers from a single step."""
    found: dict[tuple[str, int], dict[str, dict[str, Any]]] = defaultdict(dict)
    for (monitor, stat), index, series in _side_by_side(runs):
        charted = (dict, int, float) if series.is_curve else dict
        if cells := {group: value for group, value in series.latest.items() if not isinstance(value, charted)}:
            found[monitor, index][stat] = cells
    return [Table(monitor, index, columns) for (monitor, index), columns in found.items()]


def _side_by_side(runs: Sequence[Run]) -> Iterator[tuple[Key, int, Series]]:
    for key in dict.fromkeys(key for run in runs for key in run.series):
        yield from ((key, index, run.series[key]) for index, run in enumerate(runs) if key in run.series)


def _layers(series: Series) -> list[int]:
    """The columns that make up its heatmap, if it has one."""
    layers = [int(column) for column in np.flatnonzero(series.present.any(axis=0)) if series.groups[column] != "total"]
    return layers if series.is_curve and len(layers) >= _HEATMAP_FROM else []


def _curves(runs: Sequence[Run]) -> Iterator[Chart]:
    found: dict[str, dict[int, Curve]] = defaultdict(dict)
    for (monitor, stat), index, series in _side_by_side(runs):
        # The marks above every chart say more than a rule's running count.
        if series.is_curve and stat != "fired" and stat not in _inner_percentiles(runs[index], monitor):
            for column in np.setdiff1d(np.flatnonzero(series.present.any(axis=0)), _layers(series)):
                group = series.groups[column]
                title = f"{monitor}/{stat}" if group == "total" else f"{monitor}/{stat}/{group}"
                found[title][index] = Curve(runs[index].name, color(index), *series.of(group))
    for title, lines in found.items():
        yield Chart(title, list(lines), partial(figures.curves, list(lines.values())))


def _heatmaps(runs: Sequence[Run]) -> Iterator[Chart]:
    for (monitor, stat), index, series in _side_by_side(runs):
        if stat not in _inner_percentiles(runs[index], monitor) and (layers := _layers(series)):
            yield Chart(f"{monitor}/{stat}", [index], partial(figures.heatmap, series, layers))


def _bands(runs: Sequence[Run]) -> Iterator[Chart]:
    found: dict[str, list[Chart]] = defaultdict(list)
    for index, run in enumerate(runs):
        for monitor in dict.fromkeys(monitor for monitor, _ in run.series):
            for stats in _percentiles(run, monitor):
                family = {stat: run.series[monitor, stat] for stat in stats}
                shared = [group for group in family[stats[0]].latest if all(group in s.latest for s in family.values())]
                for group in _sample(shared):
                    lines = [Curve(stat, color(index), *series.of(group)) for stat, series in family.items()]
                    title = f"{monitor}/{stats[0]} to {stats[-1]}/{group}"
                    found[title].append(Chart(title, [index], partial(figures.bands, lines)))
    return (chart for neighbours in found.values() for chart in neighbours)


def _histograms(runs: Sequence[Run]) -> Iterator[Chart]:
    for (monitor, stat), index, series in _side_by_side(runs):
        if latest := [(group, value) for group, value in series.latest.items() if isinstance(value, dict)]:
            title = f"{monitor}/{stat} at step {series.steps[-1]:,}"
            yield Chart(title, [index], partial(figures.histograms, dict(_sample(latest))), over_steps=False)


def _percentiles(run: Run, monitor: str) -> list[list[str]]:
    """For each tensor of which the monitor has several percentiles, their names from low to high."""
    found: dict[str, dict[float, str]] = defaultdict(dict)
    for (name, stat), series in run.series.items():
        if name == monitor and (match := _PERCENTILE.fullmatch(stat)) and series.is_curve:
            found[match[1]][float(match[2])] = stat
    return [[stats[q] for q in sorted(stats)] for stats in found.values() if len(stats) > 1]


def _inner_percentiles(run: Run, monitor: str) -> set[str]:
    """Those that only the bands show: all but the lowest, the middle and the highest."""
    return {stat for stats in _percentiles(run, monitor) for stat in stats[1:-1] if stat != stats[len(stats) // 2]}


def _sample(groups: list[T]) -> list[T]:
    """Evenly spread over the model's depth, with both ends."""
    return [groups[round(at)] for at in np.linspace(0, len(groups) - 1, min(len(groups), _SAMPLED_GROUPS))]
