"""Plotly figures, as the JSON that plotly.js takes. Each draws about `points` values at most."""

import html
import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from monitorkit.report.run import Run, Series

Trace = dict[str, Any]
Figure = dict[str, Any]

_COLORS = ("#2563eb", "#0d9488", "#9333ea", "#ca8a04", "#475569", "#db2777", "#65a30d", "#0891b2")
_RED, _AMBER, _GREY = "#dc2626", "#ea8a0c", "#64748b"
_CURVE_POINTS = 1500
_HEATMAP_ROWS, _HEATMAP_COLUMNS = 120, 200  # a cell smaller than a pixel could hide its spike
_EVENTS = 200
_LABEL_LENGTH = 100
_LOG_SPAN = 100  # the ratio of highest to lowest value from which a scale is logarithmic


class Curve(NamedTuple):
    name: str
    color: str
    steps: np.ndarray
    values: np.ndarray


def color(index: int) -> str:
    return _COLORS[index % len(_COLORS)]


def curves(lines: Sequence[Curve], points: int) -> Figure:
    traces = [trace for line in lines for trace in _curve(line, points // len(lines))]
    scale = "log" if _is_wide(np.concatenate([line.values for line in lines])) else "linear"
    axis = {"type": scale, "minorloglabels": "complete"}
    return {"data": traces, "layout": {"yaxis": axis, "showlegend": len(lines) > 1}}


def bands(percentiles: Sequence[Curve], points: int) -> Figure:
    """Shades between each pair of percentiles from the outside in, and draws the odd one in the middle."""
    each, pairs = points // len(percentiles), len(percentiles) // 2
    traces = []
    for low, high in zip(percentiles[:pairs], percentiles[::-1], strict=False):
        for edge, fill in ((low, "none"), (high, "tonexty")):
            line, *marks = _curve(edge, each)
            traces += [
                line | {"mode": "lines", "line": {"width": 0}, "fill": fill, "fillcolor": f"{edge.color}26"},
                *marks,
            ]
    if len(percentiles) % 2:
        traces += _curve(percentiles[pairs], each)
    return {"data": traces, "layout": {"showlegend": False}}


def heatmap(series: Series, layers: Sequence[int], points: int) -> Figure:
    """The first layer is at the top, and a cell that holds a non-finite value is red."""
    rows = bin_starts(len(layers), min(_HEATMAP_ROWS, points // 20))
    columns = bin_starts(len(series.steps), min(_HEATMAP_COLUMNS, points // len(rows)))
    cells = pool(pool(series.values, columns)[:, layers].T, rows)
    red = np.logical_or.reduceat(np.logical_or.reduceat(series.nonfinite, columns)[:, layers].T, rows)

    sizes = np.diff([*rows, len(layers)])
    names = [
        _label(series.groups[layers[row]]) + (f" +{size - 1}" if size > 1 else "")
        for row, size in zip(rows, sizes, strict=True)
    ]
    grid = {"type": "heatmap", "x": series.steps[columns].tolist(), "y": names, "hoverongaps": False}
    bar: dict[str, Any] = {"thickness": 10, "outlinewidth": 0, "exponentformat": "e", "len": 0.9}
    shades = {"z": [_numbers(row, 4) for row in cells], "hovertemplate": "%{y}<br>step %{x}: %{z}<extra></extra>"}
    if _is_wide(cells[cells != 0]):
        powers = np.log10(cells.clip(min=np.nanmin(cells[cells > 0])))  # zeros take the lowest colour
        ticks = range(math.ceil(np.nanmin(powers)), math.floor(np.nanmax(powers)) + 1)
        ticks = ticks[:: math.ceil(len(ticks) / 6)]
        bar |= {"tickvals": list(ticks), "ticktext": [f"{10.0**power:g}" for power in ticks]}
        shades = {
            "z": [_numbers(row, 3) for row in powers],
            "customdata": shades["z"],
            "hovertemplate": "%{y}<br>step %{x}: %{customdata}<extra></extra>",
        }
    traces = [grid | shades | {"colorscale": "Viridis", "colorbar": bar}]
    if red.any():
        style = {"colorscale": [[0, _RED], [1, _RED]], "showscale": False}
        hover = "%{y}<br>step %{x}: not finite<extra></extra>"
        traces.append(grid | style | {"z": np.where(red, 1, np.array(None)).tolist(), "hovertemplate": hover})
    axis = {"type": "category", "autorange": "reversed", "showgrid": False}
    return {"data": traces, "layout": {"yaxis": axis, "showlegend": False}}


def histograms(latest: dict[str, dict[str, Any]], points: int) -> Figure:
    traces = []
    for index, (group, histogram) in enumerate(latest.items()):
        counts = np.array(histogram["counts"], dtype=float)
        low, high = histogram["low"], histogram["high"]
        centers = low + (high - low) * (np.arange(len(counts)) + 0.5) / len(counts)
        kept = thin(counts, points // len(latest))
        line = {"color": color(index), "width": 1.5, "shape": "hvh"}
        bins = {"x": _numbers(centers[kept]), "y": _numbers(counts[kept])}
        traces.append(bins | {"name": _label(group), "mode": "lines", "line": line})
    layout = {"xaxis": {"title": {"text": "value"}}, "yaxis": {"type": "log"}, "showlegend": True}
    layout["legend"] = {"orientation": "v", "x": 1, "y": 1, "yanchor": "top"}
    return {"data": traces, "layout": layout}


def events(run: Run) -> list[Trace]:
    """Marks for the strip above any chart of this run."""
    fired = np.unique([step for firings in run.firings.values() for step in firings.steps])
    fired = fired[bin_starts(len(fired), _EVENTS)].tolist()
    hits = {name: np.isin(fired, rule.steps) for name, rule in run.firings.items()}
    rules = [", ".join(name for name in hits if hits[name][index]) for index in range(len(fired))]
    incidents = [verdict["step"] for verdict in run.verdicts]
    kinds = (
        (run.resumes, ["resumed"] * len(run.resumes), "triangle-right", _GREY),
        (fired, [f"{names} fired" for names in rules], "triangle-down", _AMBER),
        (incidents, ["incident"] * len(incidents), "diamond", _RED),
    )
    return [
        _marks(steps, [f"{run.name}: {text}" for text in texts], symbol, shade, height=0.75)
        for steps, texts, symbol, shade in kinds
        if steps
    ]


def _curve(curve: Curve, points: int) -> Iterator[Trace]:
    kept = thin(curve.values, min(points, _CURVE_POINTS))
    steps, values = curve.steps[kept], curve.values[kept]
    bad = ~np.isfinite(values)
    # A line cannot show a point that has no finite neighbour.
    lone = ~bad & np.r_[True, bad[:-1]] & np.r_[bad[1:], True]
    yield {
        "x": steps.tolist(),
        "y": _numbers(values),
        "name": _label(curve.name),
        "mode": "lines+markers" if lone.any() else "lines",
        "line": {"color": curve.color, "width": 1.5},
        "marker": {"size": 3},
        "hovertemplate": "%{fullData.name}<br>step %{x}: %{y}<extra></extra>",
    }
    if bad.any():
        yield _marks(steps[bad].tolist(), [str(value) for value in values[bad]], "x", _RED, height=0.2)


def _marks(steps: list[int], texts: list[str], symbol: str, shade: str, height: float) -> Trace:
    return {
        "x": steps,
        "y": [height] * len(steps),
        "yaxis": "y2",
        "text": [_label(text) for text in texts],
        "mode": "markers",
        "marker": {"symbol": symbol, "color": shade, "size": 7},
        "cliponaxis": False,
        "showlegend": False,
        "hovertemplate": "%{text}<br>step %{x}<extra></extra>",
    }


def _is_wide(values: np.ndarray) -> bool:
    finite = values[np.isfinite(values)]
    return bool(finite.size and finite.min() > 0 and finite.max() / _LOG_SPAN >= finite.min())


def _numbers(values: np.ndarray, digits: int = 6) -> list[float | None]:
    rounded = (float(f"{value:.{digits}g}") for value in values.tolist())
    return [value if math.isfinite(value) else None for value in rounded]


def _label(text: str) -> str:
    """Plotly reads tags in its labels, links among them, and shows their escapes as text."""
    return html.escape(text if len(text) <= _LABEL_LENGTH else f"…{text[-_LABEL_LENGTH:]}", quote=False)


def bin_starts(length: int, bins: int) -> np.ndarray:
    """The first index of each of at most `bins` runs of nearly equal length."""
    bins = min(length, max(bins, 1))
    return np.arange(bins) * length // max(bins, 1)


def thin(values: np.ndarray, points: int) -> np.ndarray:
    """About `points` indices: both ends, and each bin's lowest, highest and first non-finite value."""
    if len(values) <= points:
        return np.arange(len(values))
    finite = np.isfinite(values)
    lows, highs = np.where(finite, values, np.inf), np.where(finite, values, -np.inf)
    kept = {0, len(values) - 1}
    for start, end in pairwise([*bin_starts(len(values), points // 3), len(values)]):
        kept |= {start + int(lows[start:end].argmin()), start + int(highs[start:end].argmax())}
        if not finite[start:end].all():
            kept.add(start + int(finite[start:end].argmin()))
    return np.array(sorted(kept))


def pool(values: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """For each bin of rows, the finite value farthest from its column's median, or NaN if it has none."""
    finite = np.where(np.isfinite(values), values, np.nan)
    lows, highs = np.fmin.reduceat(finite, starts), np.fmax.reduceat(finite, starts)
    middles = lows / 2 + highs / 2
    typical = np.nanmedian(np.where(np.isnan(middles).all(axis=0), 0, middles), axis=0)
    return np.where(middles >= typical, highs, lows)
