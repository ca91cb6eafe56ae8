"""Every stat: the summary fields that it needs, and how it is computed from them.

Stats use only tensor methods, so a config can be checked and the catalog listed without importing torch.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

    from monitorkit.stats.summary import Summary

# Up to this power, a sum over any float32 values fits float64.
_LARGEST_PLAIN_POWER = 4
_NUMBER = r"(\d+(?:\.\d*)?|\.\d+)"


@dataclass(frozen=True)
class Stat:
    name: str
    doc: str
    needs: tuple[str, ...]
    compute: Callable[[Summary], Tensor]
    defined: Callable[[Summary], Tensor] = lambda s: s["count"] > 0

    def __reduce__(self) -> tuple[object, ...]:
        # `ddp_spawn` pickles the callback, and lambdas do not pickle.
        return find_stat, (self.name,)


def _norm(p: float) -> Stat:
    if p <= 0:
        raise ValueError("the p of a p-norm must be above 0")
    name, doc = f"l{p:g}", f"the {p:g}-norm"
    if p > _LARGEST_PLAIN_POWER:
        return Stat(name, doc, (f"norm{p:g}",), lambda s: s[f"norm{p:g}"])
    return Stat(name, doc, (f"pow{p:g}",), lambda s: s[f"pow{p:g}"] ** (1 / p))


_STATS = [
    _norm(1),
    _norm(2),
    Stat("sumsq", "sum of squares", ("pow2",), lambda s: s["pow2"]),
    Stat("rms", "root mean square", ("pow2",), lambda s: (s["pow2"] / s["count"]).sqrt()),
    Stat("absmean", "mean magnitude", ("pow1",), lambda s: s["pow1"] / s["count"]),
    Stat("absmax", "largest magnitude", ("absmax",), lambda s: s["absmax"]),
    Stat("linf", "the same as absmax", ("absmax",), lambda s: s["absmax"]),
    Stat("mean", "mean", ("mean",), lambda s: s["mean"]),
    Stat(
        "std",
        "standard deviation, with n - 1",
        ("mean", "m2"),
        lambda s: (s["m2"].clamp(min=0) / (s["count"] - 1)).sqrt(),
        defined=lambda s: s["count"] > 1,
    ),
    Stat(
        "kurtosis",
        "fourth standardised moment, 3 for a normal distribution",
        ("mean", "m2", "m3", "m4"),
        lambda s: s["count"] * s["m4"] / s["m2"] ** 2,
        defined=lambda s: ~(s["m2"] <= 0),
    ),
    Stat("min", "smallest value", ("min",), lambda s: s["min"]),
    Stat("max", "largest value", ("max",), lambda s: s["max"]),
    Stat("count", "number of elements", (), lambda s: s["count"]),
    Stat("zero_frac", "share of elements that are exactly zero", ("zeros",), lambda s: s["zeros"] / s["count"]),
    Stat("nan_count", "number of NaNs", ("nans",), lambda s: s["nans"]),
    Stat("inf_count", "number of infinities", ("infs",), lambda s: s["infs"]),
    Stat("nonfinite_count", "number of NaNs and infinities", ("nans", "infs"), lambda s: s["nans"] + s["infs"]),
]
STATS = {stat.name: stat for stat in _STATS}


@dataclass(frozen=True)
class Family:
    """Stats whose name holds a number."""

    name: str
    doc: str
    pattern: str
    build: Callable[[float], Stat]


FAMILIES = [Family("l<p>", "any p-norm, such as l3 or l0.5", f"l{_NUMBER}", _norm)]


def find_stat(name: str) -> Stat | None:
    for family in FAMILIES:
        if match := re.fullmatch(family.pattern, name):
            return family.build(float(match[1]))
    return STATS.get(name)
